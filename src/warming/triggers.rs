//! What has a job run before it is due: its workload, its credentials, the nodes, the trust policy
//! or a push.

use std::{collections::HashMap, sync::Arc, time::Duration};

use tokio::{
    task::consume_budget,
    time::{Instant, sleep, sleep_until},
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    job::{JobKey, Outcome, Task},
    jobs::{Jobs, NamespaceJobs},
    queue::Class,
    reader::WorkloadReader,
    scheduler::Scheduler,
};
use crate::{
    cluster::{Cluster, Revision},
    support::by,
};

/// A rollout's many events, or a flood of pushes, are taken together.
const DEBOUNCE: Duration = Duration::from_millis(100);
/// A sweep over a large cluster is followed by a rest this many times as long.
const REST_FACTOR: u32 = 3;
/// The same after a change of Nodes. An autoscaler makes many, and few of them concern any job.
const NODES_REST_FACTOR: u32 = 20;
/// While an image fails, its Secrets are reread so that one which appears is noticed: often at first.
const MIN_CREDENTIAL_POLL: Duration = Duration::from_secs(1);
const MAX_CREDENTIAL_POLL: Duration = Duration::from_secs(10);
/// The least time between two rechecks of one namespace.
const RECHECK_INTERVAL: Duration = Duration::from_millis(500);

/// Follows the cluster and the cache, and adds, removes and requeues jobs to match.
pub struct Triggers {
    pub cluster: Arc<Cluster>,
    pub reader: Arc<WorkloadReader>,
    pub jobs: Arc<Jobs>,
    pub scheduler: Arc<Scheduler>,
}

/// One namespace, as far as its jobs have been brought in line with it.
struct Followed {
    revision: Revision,
    jobs: Arc<NamespaceJobs>,
    _credentials: AbortOnDropHandle<()>,
}

impl Triggers {
    /// Works for as long as it is polled. The jobs of the first lists are queued in `first_class`.
    pub async fn run(self, first_class: Class) {
        let triggers = Arc::new(self);
        tokio::join!(
            triggers.follow_bindings(first_class),
            triggers.follow_invalidations(),
            triggers.follow_nodes(),
            triggers.follow_trust_policy(),
        );
    }

    async fn follow_bindings(self: &Arc<Self>, mut class: Class) {
        let mut changes = self.cluster.changes();
        let mut followed = HashMap::new();
        loop {
            changes.mark_unchanged();
            let began = Instant::now();
            self.reconcile(&mut followed, class).await;
            self.jobs.mark_complete();
            class = Class::Changed;
            sleep(began.elapsed() * REST_FACTOR).await;
            if changes.changed().await.is_err() {
                return;
            }
            sleep(DEBOUNCE).await;
        }
    }

    async fn reconcile(self: &Arc<Self>, followed: &mut HashMap<Arc<str>, Followed>, class: Class) {
        let revisions = self.cluster.revisions();
        let is_gone = |name: &Arc<str>| revisions.binary_search_by(|one| one.0.cmp(name)).is_err();
        for (name, gone) in followed.extract_if(|name, _| is_gone(name)) {
            gone.jobs.reconcile(&[], false, &self.scheduler, class);
            self.jobs.remove_namespace(&name);
        }
        for (name, revision) in revisions {
            let namespace = followed.entry(name.clone()).or_insert_with(|| self.follow(&name));
            let before = std::mem::replace(&mut namespace.revision, revision);
            if before.credentials != revision.credentials {
                namespace.jobs.all().iter().for_each(|job| self.jobs.recheck(job));
            }
            if before.workloads != revision.workloads {
                let verifies = self.reader.trust_policy().is_some();
                namespace.jobs.reconcile(
                    &self.cluster.bindings(&name),
                    verifies,
                    &self.scheduler,
                    class,
                );
                consume_budget().await;
            }
        }
    }

    fn follow(self: &Arc<Self>, namespace: &Arc<str>) -> Followed {
        let jobs = self.jobs.add_namespace(namespace.clone());
        let task = tokio::spawn(self.clone().follow_credentials(jobs.clone()));
        Followed { revision: Revision::default(), jobs, _credentials: AbortOnDropHandle::new(task) }
    }

    async fn follow_credentials(self: Arc<Self>, jobs: Arc<NamespaceJobs>) {
        let mut notified_at = Instant::now();
        let mut next_poll = None;
        loop {
            let was_notified = by(next_poll, jobs.recheck_wanted.notified()).await.is_some();
            let began = Instant::now();
            if was_notified {
                notified_at = began;
            }
            // Boxed, since these tasks spend their lives asleep.
            let is_waiting = Box::pin(self.recheck(&jobs)).await;
            let period =
                (notified_at.elapsed() / 8).clamp(MIN_CREDENTIAL_POLL, MAX_CREDENTIAL_POLL);
            next_poll = if is_waiting { Some(Instant::now() + period) } else { None };
            sleep_until(began + RECHECK_INTERVAL).await;
        }
    }

    /// Requeues the jobs whose credentials have changed, and says whether any waits for that.
    async fn recheck(&self, jobs: &NamespaceJobs) -> bool {
        let mut is_waiting = false;
        for job in jobs.all() {
            let needs_recheck = std::mem::take(&mut job.state.lock().needs_recheck);
            let outcome = job.outcome();
            is_waiting |= outcome.awaits_credentials();
            if (needs_recheck || outcome.awaits_credentials())
                && self.is_outdated(&job.key, &outcome).await
            {
                job.state.lock().failures = 0;
                self.scheduler.requeue(&job);
            }
            consume_budget().await;
        }
        is_waiting
    }

    async fn is_outdated(&self, key: &JobKey, outcome: &Outcome) -> bool {
        let Some(image) = key.image() else { return false };
        match (outcome, &key.task) {
            (Outcome::Failing { credentials, .. }, _) => {
                self.reader.credentials_version(key).await != *credentials
            }
            // A first look-up that is under way may have read the old credentials.
            (Outcome::Pending, _) | (_, Task::Select { .. } | Task::Verify) => true,
            (_, Task::Pull { placement, is_volume, .. }) => {
                let is_stale = matches!(outcome, Outcome::Stale);
                let query = self.reader.query(placement, *is_volume);
                let peeked = self.reader.peek(&key.scope, &image, &query, is_stale).await;
                !matches!(peeked, Ok(Some(_)))
            }
        }
    }

    /// Another type of node has images of its own to read, and may mend a binding or break it.
    async fn follow_nodes(&self) {
        let mut changes = self.reader.resolver.node_changes();
        let mut before = changes.borrow_and_update().clone();
        while changes.changed().await.is_ok() {
            let began = Instant::now();
            let now = changes.borrow_and_update().clone();
            for jobs in self.jobs.namespaces() {
                for job in jobs.all() {
                    if let Task::Pull { placement, .. } = &job.key.task
                        && before.query_for(placement) != now.query_for(placement)
                    {
                        self.scheduler.requeue(&job);
                    }
                    consume_budget().await;
                }
            }
            before = now;
            sleep(DEBOUNCE.max(began.elapsed() * NODES_REST_FACTOR)).await;
        }
    }

    async fn follow_trust_policy(&self) {
        let Some(mut changes) = self.reader.resolver.trust_policy_changes() else { return };
        while changes.changed().await.is_ok() {
            for jobs in self.jobs.namespaces() {
                let all = jobs.all();
                let verifying = all.iter().filter(|job| job.key.task == Task::Verify);
                verifying.for_each(|job| self.scheduler.requeue(job));
                consume_budget().await;
            }
        }
    }

    /// An invalidation names no binding, so each is asked whether it is meant.
    async fn follow_invalidations(&self) {
        let mut invalidations = self.reader.cache.invalidations();
        while invalidations.changed().await.is_ok() {
            let began = Instant::now();
            for jobs in self.jobs.namespaces() {
                for job in jobs.all() {
                    let tried_at = job.state.lock().tried_at;
                    if tried_at.is_some_and(|since| self.reader.is_invalidated(&job.key, since)) {
                        self.scheduler.requeue(&job);
                    }
                }
                consume_budget().await;
            }
            sleep(DEBOUNCE.max(began.elapsed() * REST_FACTOR)).await;
        }
    }
}
