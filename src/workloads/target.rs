//! Keeps one image warm for one scope.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, Semaphore},
    time::{Instant, sleep, sleep_until},
};

use super::{Warmer, pace::Pace};
use crate::{
    credentials::{PodScope, Principal, Scope},
    metrics,
    model::{Failure, ImageRef, proto::CacheStatus},
    resolver::{Provenance, Request},
    support::{Key, jittered},
};

/// A grant is renewed between these shares of its life. One younger than half is left alone, since
/// a caller or another replica has just renewed it.
const RENEW_FROM: f64 = 0.6;
const RENEW_UNTIL: f64 = 0.8;
const MIN_RENEWAL: Duration = Duration::from_millis(250);
/// The first and the longest wait between tries.
const OUTAGE_BACKOFF: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(60));
const REFUSAL_BACKOFF: (Duration, Duration) = (Duration::from_secs(6), Duration::from_secs(300));
/// While an image fails, its Secrets are reread so that one which appears is noticed: often at first.
const CREDENTIAL_POLL: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(10));

#[derive(Clone, Debug, Default, PartialEq)]
pub enum State {
    #[default]
    Pending,
    Ready,
    /// The registry is down, and the last grant stands in.
    Stale,
    Failing(Arc<Failure>),
}

pub struct Target {
    pub scope: Arc<PodScope>,
    pub image: ImageRef,
    pub pace: Arc<Pace>,
    /// Its namespace's places in the queue for that pace, so that a large one holds up no other.
    pub share: Arc<Semaphore>,
    /// Shared by every scope that uses the image: the first pays the pull, and the rest a HEAD.
    pub turn: Arc<tokio::sync::Mutex<()>>,
    pub state: Mutex<State>,
    /// Says that its credentials may have changed, or its grant gone.
    pub nudge: Notify,
}

impl Warmer {
    pub(super) async fn keep_warm(self: Arc<Self>, target: Arc<Target>) {
        let (mut failures, mut troubled_since) = (0, None);
        loop {
            // Boxed, since thousands of these tasks spend their lives asleep.
            let (credentials, result) = Box::pin(self.warm(&target)).await;
            let (state, due) = self.plan(result, failures);
            let is_ready = state == State::Ready;
            failures = if is_ready { 0 } else { failures + 1 };
            troubled_since = if is_ready { None } else { troubled_since.or(Some(Instant::now())) };
            self.record(&target, state);
            loop {
                let poll = troubled_since
                    .map(|since| (since.elapsed() / 8).clamp(CREDENTIAL_POLL.0, CREDENTIAL_POLL.1));
                tokio::select! {
                    () = sleep_until(due) => break,
                    () = sleep(poll.unwrap_or_default()), if poll.is_some() => {}
                    () = target.nudge.notified() => troubled_since = troubled_since.and(Some(Instant::now())),
                }
                if Box::pin(self.is_outdated(&target, credentials, is_ready)).await {
                    failures = 0;
                    break;
                }
            }
        }
    }

    #[tracing::instrument(level = "debug", skip_all, fields(namespace = target.scope.namespace, image = %target.image))]
    async fn warm(&self, target: &Target) -> (Option<Key>, Result<Provenance, Failure>) {
        let _share = target.share.acquire().await;
        let _turn = target.turn.lock().await;
        let _slot = target
            .pace
            .take(|| self.resolver.has_callers_waiting(target.image.repository().registry()))
            .await;
        let _turn_among_replicas = self.cache.take_turn(&target.image.to_string()).await;
        let request = self.request(&target.scope).with_max_age(self.settings.ttl / 2);
        let credentials = self.resolver.credentials_version(&request, &target.image).await;
        let result =
            self.resolver.config(&request, &target.image, &self.resolver.for_every_node()).await;
        let status = result.as_ref().ok().map(|answered| answered.provenance.status);
        metrics::warmed(status);
        if matches!(status, Some(CacheStatus::Hit | CacheStatus::Static)) {
            target.pace.refund();
        }
        (credentials, result.map(|answered| answered.provenance))
    }

    fn plan(&self, result: Result<Provenance, Failure>, failures: u32) -> (State, Instant) {
        let now = Instant::now();
        let backoff = |(first, longest): (Duration, Duration)| {
            jittered(longest.min(first * 2_u32.pow(failures.min(10))), 0.9, 1.1)
        };
        match result {
            Ok(provenance) if provenance.status == CacheStatus::Stale => {
                (State::Stale, now + backoff(OUTAGE_BACKOFF))
            }
            Ok(provenance) => {
                let proved = provenance.proved.map_or(now, |proved| proved.instant);
                (
                    State::Ready,
                    (proved + jittered(self.settings.ttl, RENEW_FROM, RENEW_UNTIL))
                        .max(now + MIN_RENEWAL),
                )
            }
            Err(failure) => {
                let wait = backoff(if failure.reason.is_transient() {
                    OUTAGE_BACKOFF
                } else {
                    REFUSAL_BACKOFF
                });
                (
                    State::Failing(Arc::new(failure.clone())),
                    now + wait.max(failure.retry_after.unwrap_or_default()),
                )
            }
        }
    }

    fn record(&self, target: &Target, state: State) {
        let before = std::mem::replace(&mut *target.state.lock(), state.clone());
        if let State::Failing(failure) = &state
            && !matches!(&before, State::Failing(before) if before.reason == failure.reason)
        {
            let (namespace, reason) = (&target.scope.namespace, failure.reason.as_str());
            tracing::info!(namespace, image = %target.image, reason, error = %failure, "cannot warm an image");
        }
        self.progress.send_replace(());
    }

    async fn is_outdated(
        &self,
        target: &Target,
        credentials: Option<Key>,
        was_ready: bool,
    ) -> bool {
        let request = self.request(&target.scope);
        self.resolver.credentials_version(&request, &target.image).await != credentials
            || (was_ready
                && !self.resolver.is_static(&request, &target.image)
                && !matches!(self.resolver.peek(&request, &target.image, false).await, Ok(Some(_))))
    }

    pub(super) fn request(&self, scope: &Arc<PodScope>) -> Request {
        self.resolver
            .request(self.authority.authorize(Principal::Warmer, Scope::Pod(scope.clone())))
    }
}
