//! Runs each job's look-up as the scheduler hands it out, and records what it found.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{sync::OnceCell, task::JoinSet, time::Instant};

use super::{
    failure_log::FailureLog,
    job::{DigestPrefix, ImageLocation, Job, JobKey, Outcome, PolicyChoice, Task},
    jobs::Jobs,
    policy,
    queue::{Class, Feedback, Run},
    reader::WorkloadReader,
    runnable::check_runnable,
    scheduler::{Next, Scheduler},
    timing::{OUTAGE_BACKOFF, REFUSAL_BACKOFF, Renewals, retry_at},
};
use crate::{
    cache::tier::Lease,
    cluster::Cluster,
    image::{
        CacheStatus, ConfigQuery, Failure, ImageRef, ImageView, Reason,
        pod::{UserRule, may_run_anywhere},
    },
    metrics,
    resolver::{
        Answered, Effort, Provenance, Request, TagSearch, TopManifest, VerifyOptions,
        digest_within, load_config, parse_image, select_tag,
    },
    sync::{Sample, WeakMap},
};

/// The age that makes a look-up ask the registry. Not zero, which would pass over a static entry.
const REVALIDATION_AGE: Duration = Duration::from_millis(1);
/// Bounds on a throttled namespace's pause. Its other credentials may not be throttled.
const MIN_PAUSE: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(10);

type LookUpResult = Result<(Outcome, Provenance), Failure>;

/// Carries out the jobs.
pub struct Worker {
    cluster: Arc<Cluster>,
    reader: Arc<WorkloadReader>,
    jobs: Arc<Jobs>,
    scheduler: Arc<Scheduler>,
    renewals: Renewals,
    failure_log: FailureLog,
    /// This replica's lease on an image, so that only the first replica pays for the pull.
    leases: WeakMap<ImageRef, OnceCell<Option<Lease>>>,
}

impl Worker {
    pub fn new(
        cluster: Arc<Cluster>,
        reader: Arc<WorkloadReader>,
        jobs: Arc<Jobs>,
        scheduler: Arc<Scheduler>,
    ) -> Self {
        let renewals = Renewals::new(reader.ttl);
        let (failure_log, leases) = (FailureLog::new(), WeakMap::default());
        Self { cluster, reader, jobs, scheduler, renewals, failure_log, leases }
    }

    /// Works for as long as it is polled.
    pub async fn run(self) {
        let worker = Arc::new(self);
        let mut tasks = JoinSet::new();
        loop {
            tokio::select! {
                (job, run) = worker.scheduler.next() => {
                    tasks.spawn(worker.clone().run_job(job, run));
                }
                Some(ended) = tasks.join_next() => {
                    // The scheduler would count that look-up as running for good.
                    if let Err(Ok(panic)) = ended.map_err(|error| error.try_into_panic()) {
                        std::panic::resume_unwind(panic);
                    }
                }
            }
        }
    }

    async fn run_job(self: Arc<Self>, job: Arc<Job>, run: Run) {
        let effort = Arc::new(Mutex::new(Effort::default()));
        let result = if run.class == Class::Load {
            self.load(&job.key).await
        } else {
            let mut request = self.reader.request(&job.key.scope).with_max_age(self.max_age(&job));
            request.effort = Some(effort.clone());
            Some(self.look_up(&request, &job.key, run.class).await)
        };
        let Some(result) = result else {
            return self.scheduler.finish(&job, &run, Feedback::default(), Next::Fetch);
        };
        let status = result.as_ref().map(|(_, provenance)| provenance.status);
        metrics::warmed(status.ok());
        let is_pull = matches!(job.key.task, Task::Pull { .. });
        let feedback = feedback(*effort.lock(), status, is_pull);
        let due = self.next_due(&job, &run, &result);
        let outcome = match result {
            Ok((_, provenance)) if is_pull && provenance.status == CacheStatus::Stale => {
                Outcome::Stale
            }
            Ok((outcome, _)) => outcome,
            Err(failure) => self.failing(&job.key, failure).await,
        };
        self.record(&job, run.class, outcome);
        self.scheduler.finish(&job, &run, feedback, Next::SleepUntil(due));
    }

    fn max_age(&self, job: &Job) -> Duration {
        let mut state = job.state.lock();
        if std::mem::take(&mut state.must_revalidate) {
            return REVALIDATION_AGE;
        }
        match state.outcome {
            // Whatever would be a hit will do for now.
            Outcome::Pending => self.reader.ttl,
            // A younger grant has just been renewed, by a caller or another replica.
            _ => self.reader.ttl / 2,
        }
    }

    /// Takes a hit from the cache's tiers. `None` if they have none.
    async fn load(&self, key: &JobKey) -> Option<LookUpResult> {
        let Task::Pull { placement, is_volume, user } = &key.task else { return None };
        let image = key.image()?;
        let request = self.reader.request(&key.scope);
        let query = self.reader.query(placement, *is_volume);
        let read = load_config(&self.reader.resolver, &request, &image, &query).await?;
        Some(self.ready(&request, &image, read, &query, *user).await)
    }

    async fn look_up(&self, request: &Request, key: &JobKey, class: Class) -> LookUpResult {
        let image = parse_image(&key.image)?;
        self.look_up_image(request, key, &image, class).await
    }

    #[tracing::instrument(name = "warm", level = "debug", skip_all, fields(namespace = key.scope.namespace, %image))]
    async fn look_up_image(
        &self,
        request: &Request,
        key: &JobKey,
        image: &ImageRef,
        class: Class,
    ) -> LookUpResult {
        match &key.task {
            Task::Pull { placement, is_volume, user } => {
                // One lease serves every namespace that is after this image just now.
                let lease = self.leases.get(image.clone(), Default::default);
                if class != Class::Renewal {
                    let take = async || self.reader.cache.acquire_lease(&image.to_string()).await;
                    lease.get_or_init(take).await;
                }
                let query = self.reader.query(placement, *is_volume);
                let read = self.reader.resolver.config(request, image, &query).await?;
                self.ready(request, image, read, &query, *user).await
            }
            Task::Verify => Box::pin(self.verify(request, image)).await,
            Task::Select { policy, placement, is_volume } => {
                let search = TagSearch {
                    repository: image.repository().clone(),
                    policy: Arc::new(policy::parse(policy, image)?),
                    placement: placement.clone(),
                    is_volume: *is_volume,
                    runners_up: 0,
                };
                Box::pin(self.select(request, key, image, &search)).await
            }
        }
    }

    /// The outcome for an image that was read, if the pod could run it.
    async fn ready(
        &self,
        request: &Request,
        image: &ImageRef,
        read: Answered<Arc<ImageView>>,
        query: &ConfigQuery,
        user: UserRule,
    ) -> LookUpResult {
        check_runnable(&read.value, query, user, may_run_anywhere(&read.value))?;
        let location = match read.provenance.proved {
            None => ImageLocation::Static,
            Some(proved) => match self.reader.resolver.grant_handle(request, image).await {
                Some(handle) => ImageLocation::Cached { proved: proved.instant, handle },
                None => ImageLocation::Lost,
            },
        };
        let digest = read.value.digest.as_ref().map(DigestPrefix::of);
        Ok((Outcome::Ready { location, digest }, read.provenance))
    }

    async fn select(
        &self,
        request: &Request,
        key: &JobKey,
        image: &ImageRef,
        search: &TagSearch,
    ) -> LookUpResult {
        let mut for_configs = self.reader.request(&key.scope);
        for_configs.effort.clone_from(&request.effort);
        let resolver = &self.reader.resolver;
        let chosen = select_tag(resolver, request, &for_configs, search).await?;
        let selected = chosen.value.chosen.selected;
        let own_entry = digest_within(resolver, &for_configs, image, &selected).await?;
        let choice = PolicyChoice { selected, own_entry };
        Ok((Outcome::Selected(Arc::new(choice)), chosen.provenance))
    }

    /// Fails where it could not be told whether the image is signed.
    async fn verify(&self, request: &Request, image: &ImageRef) -> LookUpResult {
        let resolver = &self.reader.resolver;
        let policy = resolver.trust_policy().ok_or_else(Failure::stopping)?;
        let top = TopManifest::read(resolver, request, image).await?;
        let verified = top.verify(resolver, request, &policy, VerifyOptions::default()).await;
        if let Some(failure) = verified.value.failure().filter(|it| !it.reason.is_unverified()) {
            return Err(failure.clone());
        }
        Ok((Outcome::Judged(Arc::new((top.value.digest, verified.value))), verified.provenance))
    }

    /// Counts a failure or ends a run of them, and says when to look again.
    fn next_due(&self, job: &Job, run: &Run, result: &LookUpResult) -> Instant {
        let mut state = job.state.lock();
        let (backoff, retry_after) = match result {
            Ok((_, provenance)) if provenance.status != CacheStatus::Stale => {
                state.failures = 0;
                let proved = provenance.proved.map_or(run.started, |proved| proved.instant);
                return self.renewals.due(proved, job.phase);
            }
            Ok(_) => (OUTAGE_BACKOFF, None),
            Err(failure) if failure.reason.is_transient() => (OUTAGE_BACKOFF, failure.retry_after),
            Err(failure) => (REFUSAL_BACKOFF, failure.retry_after),
        };
        let due = retry_at(backoff, state.failures);
        state.failures = state.failures.saturating_add(1);
        due.max(Instant::now() + retry_after.unwrap_or_default())
    }

    async fn failing(&self, key: &JobKey, failure: Failure) -> Outcome {
        let failure = Arc::new(failure);
        let outcome = Outcome::Failing { failure: failure.clone(), credentials: None };
        if !outcome.awaits_credentials() {
            return outcome;
        }
        Outcome::Failing { failure, credentials: self.reader.credentials_version(key).await }
    }

    /// Keeps the outcome, and announces it if a reader of the inventory could tell the difference.
    fn record(&self, job: &Job, class: Class, outcome: Outcome) {
        let before = std::mem::replace(&mut job.state.lock().outcome, outcome.clone());
        let has_changed = match (&before, &outcome) {
            (Outcome::Ready { digest: old, location }, Outcome::Ready { digest, .. }) => {
                old != digest
                    || class != Class::Renewal
                    || !self.reader.would_hit(&job.key, location)
            }
            (Outcome::Selected(old), Outcome::Selected(new)) => old != new,
            (Outcome::Judged(old), Outcome::Judged(new)) => old != new,
            (Outcome::Failing { failure: old, .. }, Outcome::Failing { failure, .. }) => {
                old.reason != failure.reason
            }
            _ => true,
        };
        if !has_changed {
            return;
        }
        if let Outcome::Failing { failure, .. } = &outcome {
            self.failure_log.note(&self.cluster, &job.key, failure);
        }
        self.jobs.announce(job);
    }
}

/// What a look-up has shown of its registry.
fn feedback(effort: Effort, result: Result<CacheStatus, &Failure>, is_pull: bool) -> Feedback {
    if effort.was_throttled {
        let pause = match result {
            Ok(CacheStatus::Stale) => MIN_PAUSE,
            Ok(_) => Duration::ZERO,
            Err(failure) => failure.retry_after.unwrap_or_default().clamp(MIN_PAUSE, MAX_PAUSE),
        };
        return Feedback { sample: Some(Sample::Throttled), pause };
    }
    if effort.exchanges == 0 {
        return Feedback::default();
    }
    // How long a tag list takes depends on its length.
    let latency = if is_pull { Some(effort.took / effort.exchanges) } else { None };
    let sample = match result {
        Ok(CacheStatus::Stale) => Sample::Unavailable,
        Ok(_) => Sample::Served(latency),
        Err(failure) if failure.reason == Reason::RegistryUnavailable => Sample::Unavailable,
        Err(_) => Sample::Refused(latency),
    };
    Feedback { sample: Some(sample), pause: Duration::ZERO }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn only_a_request_to_the_registry_gives_a_sample() {
        let asked =
            Effort { exchanges: 2, took: 2 * SECOND, was_throttled: false, ..Default::default() };
        let sample = |effort, status, is_pull| feedback(effort, Ok(status), is_pull).sample;
        assert_eq!(sample(Effort::default(), CacheStatus::Hit, true), None);
        assert_eq!(sample(asked, CacheStatus::Miss, true), Some(Sample::Served(Some(SECOND))));
        assert_eq!(sample(asked, CacheStatus::Miss, false), Some(Sample::Served(None)));
        assert_eq!(sample(asked, CacheStatus::Stale, true), Some(Sample::Unavailable));
    }

    #[test]
    fn one_credentials_long_pause_stops_its_namespace_only_briefly() {
        let throttled = Effort { was_throttled: true, ..Effort::default() };
        let mut failure = Reason::RateLimited.because("429");
        failure.retry_after = Some(600 * SECOND);
        let expected = Feedback { sample: Some(Sample::Throttled), pause: MAX_PAUSE };
        assert_eq!(feedback(throttled, Err(&failure), true), expected);
    }
}
