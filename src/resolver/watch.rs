//! Following a tag, or a policy's choice.
//!
//! There is no shared poller. Watchers of one repository wake on the same ticks and accept any answer
//! from after the tick, so the cache and coalescing give those with one credential a single request.
//! Each thereby proves its own identity on every poll, and a slow one holds up nobody.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep_until};

use super::{Answered, Request, Resolver, TagChoice, TagSearch, select_tag, tags};
use crate::{
    credentials::Subject,
    image::{CacheStatus, Failure, ImageRef, Repository},
    support::Key,
};

/// Or an invalidation that is dated ahead, by another replica's clock, would set off a spin.
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(50);
const FIRST_RETRY: Duration = Duration::from_secs(1);

/// What a watch follows.
pub enum Polled {
    Image(ImageRef),
    Policy(TagSearch),
}

/// The schedule of one caller's polls.
pub struct PollSchedule {
    resolver: Arc<Resolver>,
    watched: Polled,
    interval: Duration,
    polled_at: Instant,
    /// The next poll needs an answer from after this.
    tick: Option<Instant>,
    /// Polls begun since the last live answer.
    failed_polls: u32,
}

impl PollSchedule {
    pub fn new(resolver: Arc<Resolver>, watched: Polled, interval: Duration) -> Self {
        Self { resolver, watched, interval, polled_at: Instant::now(), tick: None, failed_polls: 1 }
    }

    pub async fn poll(&mut self, request: &Request) -> Result<Answered<TagChoice>, Failure> {
        self.polled_at = request.asked_at;
        let max_age = self
            .tick
            .map_or(self.interval, |tick| request.asked_at - tick + Duration::from_nanos(1));
        let recent = request.clone().with_max_age(max_age);
        let result = match &self.watched {
            Polled::Image(image) => {
                let pinned = tags::pin(&self.resolver, &recent, image.clone()).await;
                pinned.map(|pinned| pinned.map(TagChoice::of))
            }
            Polled::Policy(search) => select_tag(&self.resolver, &recent, request, search).await,
        };
        let is_live = match &result {
            Ok(answered) => answered.provenance.status != CacheStatus::Stale,
            Err(failure) => !failure.reason.is_transient(),
        };
        if is_live {
            self.failed_polls = 0;
        }
        result
    }

    /// Waits for the next tick, or for an invalidation.
    pub async fn wait(&mut self) {
        let (repository, subject) = match &self.watched {
            Polled::Image(image) => {
                (image.repository(), Subject::Manifest(image.selector().clone()))
            }
            Polled::Policy(search) => (&search.repository, Subject::Tags),
        };
        // After a blip, do not wait out an interval that may be hours long.
        let period = match self.failed_polls {
            0 => self.interval,
            failed_polls => self.interval.min(FIRST_RETRY * 2_u32.pow(failed_polls.min(9) - 1)),
        };
        let tick = self.next_tick(repository, period);
        self.failed_polls = self.failed_polls.saturating_add(1);
        let invalidated = async {
            self.resolver.cache.invalidated(repository, &subject, self.polled_at).await;
            sleep_until(self.polled_at + MIN_POLL_INTERVAL).await;
        };
        tokio::select! {
            () = sleep_until(tick) => self.tick = Some(tick),
            () = invalidated => {}
        }
    }

    /// Each repository has a phase of its own, so that polls are spread over the interval.
    fn next_tick(&self, repository: &Repository, period: Duration) -> Instant {
        let period = period.as_nanos().max(1);
        let [a, b, ..] = Key::of(&[repository.as_str().as_bytes()]).0;
        let phase = period * u128::from(u16::from_le_bytes([a, b])) / (1 << 16);
        let now = Instant::now();
        let into_period = ((now - self.resolver.started).as_nanos() + phase) % period;
        now + Duration::from_nanos((period - into_period) as u64)
    }
}
