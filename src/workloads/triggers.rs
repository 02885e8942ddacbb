//! What has a target looked up before it is due: its workload, its credentials, the nodes or a push.

use std::{
    collections::HashMap,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use tokio::{
    task::consume_budget,
    time::{Instant, sleep, sleep_until, timeout_at},
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Warmer,
    queue::Class,
    roster::Roster,
    runnable,
    target::{State, Target, Task},
};
use crate::cluster::Revision;

/// A rollout's many events, or a flood of pushes, are taken together.
const SETTLE: Duration = Duration::from_millis(100);
/// A pass over a large cluster is followed by a rest this many times as long.
const REST: u32 = 3;
/// While an image fails, its Secrets are reread so that one which appears is noticed: often at first.
const CREDENTIAL_POLL: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(10));
/// The least time between two checks of one namespace's doubts.
const DOUBT_INTERVAL: Duration = Duration::from_millis(500);

struct Followed {
    revision: Revision,
    roster: Arc<Roster>,
    _credentials: AbortOnDropHandle<()>,
}

impl Warmer {
    pub(super) async fn follow_bindings(self: &Arc<Self>) {
        let (mut changes, mut followed) = (self.cluster.changes(), HashMap::new());
        let mut class = Class::Backlog;
        loop {
            changes.mark_unchanged();
            let began = Instant::now();
            self.reconcile(&mut followed, class).await;
            self.is_reconciled.store(true, Ordering::Release);
            class = Class::Changed;
            sleep(began.elapsed() * REST).await;
            if changes.changed().await.is_err() {
                return;
            }
            sleep(SETTLE).await;
        }
    }

    async fn reconcile(self: &Arc<Self>, followed: &mut HashMap<Arc<str>, Followed>, class: Class) {
        let revisions = self.cluster.revisions();
        let is_gone = |name: &Arc<str>| revisions.binary_search_by(|one| one.0.cmp(name)).is_err();
        for (name, gone) in followed.extract_if(|name, _| is_gone(name)) {
            gone.roster.reconcile(&[], &self.agenda, class);
            self.rosters.write().remove(&name);
        }
        for (name, revision) in revisions {
            let namespace = followed.entry(name.clone()).or_insert_with(|| {
                let roster = Arc::new(Roster::default());
                self.rosters.write().insert(name.clone(), roster.clone());
                let task = tokio::spawn(self.clone().follow_credentials(roster.clone()));
                let _credentials = AbortOnDropHandle::new(task);
                Followed { revision: Revision::default(), roster, _credentials }
            });
            let (before, roster) =
                (std::mem::replace(&mut namespace.revision, revision), &namespace.roster);
            if before.credentials != revision.credentials {
                roster.all().iter().for_each(|target| roster.doubt(target));
            }
            if before.workloads != revision.workloads {
                roster.reconcile(&self.cluster.bindings(&name), &self.agenda, class);
                consume_budget().await;
            }
        }
    }

    async fn follow_credentials(self: Arc<Self>, roster: Arc<Roster>) {
        let (mut troubled_since, mut poll) = (Instant::now(), None);
        loop {
            let is_nudged = match poll {
                Some(poll) => timeout_at(poll, roster.nudge.notified()).await.is_ok(),
                None => {
                    roster.nudge.notified().await;
                    true
                }
            };
            let began = Instant::now();
            if is_nudged {
                troubled_since = began;
            }
            // Boxed, since these tasks spend their lives asleep.
            let is_troubled = Box::pin(self.check_credentials(&roster)).await;
            let period = (troubled_since.elapsed() / 8).clamp(CREDENTIAL_POLL.0, CREDENTIAL_POLL.1);
            poll = is_troubled.then(|| Instant::now() + period);
            sleep_until(began + DOUBT_INTERVAL).await;
        }
    }

    /// Whether any target waits for other credentials.
    async fn check_credentials(&self, roster: &Roster) -> bool {
        let mut is_troubled = false;
        for target in roster.all() {
            let (state, is_doubted) = {
                let record = &mut *target.record.lock();
                (record.state.clone(), std::mem::take(&mut record.is_doubted))
            };
            is_troubled |= state.awaits_credentials();
            if (is_doubted || state.awaits_credentials()) && self.is_outdated(&target, &state).await
            {
                target.record.lock().failures = 0;
                self.agenda.hasten(&target);
            }
            consume_budget().await;
        }
        is_troubled
    }

    async fn is_outdated(&self, target: &Target, state: &State) -> bool {
        let (request, Some(image)) = (self.request(&target.goal.scope), target.goal.image()) else {
            return false;
        };
        match (state, &target.goal.task) {
            (State::Failing { credentials, .. }, _) => {
                self.resolver.credentials_version(&request, &image).await != *credentials
            }
            // A first look-up that is under way may have read the old credentials.
            (State::Pending, _) | (_, Task::Select(_)) => true,
            (_, Task::Pull { placement, is_volume, .. }) => {
                let is_stale = matches!(state, State::Stale);
                let query = runnable::query(&self.resolver, placement, *is_volume);
                let peeked = self.resolver.peek_config(&request, &image, &query, is_stale);
                !matches!(peeked.await, Ok(Some(_)))
            }
        }
    }

    /// A new platform has images of its own to read, and may mend a binding or break it.
    pub(super) async fn follow_platforms(&self) {
        let mut platforms = self.resolver.node_platforms();
        platforms.mark_unchanged();
        while platforms.changed().await.is_ok() {
            for roster in self.all_rosters() {
                roster.all().iter().for_each(|target| self.agenda.hasten(target));
                consume_budget().await;
            }
        }
    }

    /// An invalidation names no binding, so each is asked whether it is meant.
    pub(super) async fn follow_invalidations(&self) {
        let mut signal = self.cache.invalidations();
        while signal.changed().await.is_ok() {
            let began = Instant::now();
            for roster in self.all_rosters() {
                for target in roster.all() {
                    let tried_at = target.record.lock().tried_at;
                    if tried_at.is_some_and(|since| self.is_invalidated(&target.goal, since)) {
                        self.agenda.hasten(&target);
                    }
                }
                consume_budget().await;
            }
            sleep(SETTLE.max(began.elapsed() * REST)).await;
        }
    }
}
