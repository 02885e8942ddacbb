//! When a job is next due.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use tokio::time::Instant;

use crate::support::jittered;

/// A grant is renewed after this share of its life, at the next tick of its job's phase.
const RENEW_FROM: f64 = 0.6;
/// The time between ticks, as a share of a grant's life.
const TICK: f64 = 0.15;
const MIN_RENEWAL: Duration = Duration::from_millis(250);

pub const OUTAGE_BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_secs(1))
    .with_max_delay(Duration::from_secs(60))
    .without_max_times();
pub const REFUSAL_BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_secs(6))
    .with_max_delay(Duration::from_secs(300))
    .without_max_times();

/// Spreads renewals over the ticks of a clock, so that jobs of one phase fall due together.
pub struct Renewals {
    ttl: Duration,
    epoch: Instant,
}

impl Renewals {
    pub fn new(ttl: Duration) -> Self {
        Self { ttl, epoch: Instant::now() }
    }

    /// When to renew a grant that was proved at `proved`.
    pub fn due(&self, proved: Instant, phase: u16) -> Instant {
        let earliest = proved + self.ttl.mul_f64(RENEW_FROM);
        let tick = self.ttl.mul_f64(TICK).as_nanos().max(1);
        let offset = tick * u128::from(phase) / (1 << u16::BITS);
        let into_tick = ((earliest - self.epoch).as_nanos() + offset) % tick;
        let due = earliest + Duration::from_nanos((tick - into_tick) as u64);
        due.max(Instant::now() + MIN_RENEWAL)
    }
}

/// When to try again after a failure. A job keeps only its count of `earlier_failures`.
pub fn retry_at(backoff: ExponentialBuilder, earlier_failures: u8) -> Instant {
    let delay = backoff.build().nth(earlier_failures.into()).unwrap_or_default();
    // The crate's own jitter would add up to the whole delay again, and so pass the longest.
    Instant::now() + jittered(delay, 0.9, 1.1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_grant_is_renewed_at_60_to_75_percent_of_its_life() {
        let renewals = Renewals::new(Duration::from_secs(100));
        let proved = Instant::now();
        for phase in [0, 1, 30_000, u16::MAX] {
            let age = renewals.due(proved, phase) - proved;
            assert!((60..=75).contains(&age.as_secs()), "{phase}: {age:?}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn the_wait_doubles_with_each_failure_up_to_the_longest() {
        for (backoff, failures, seconds) in [
            (OUTAGE_BACKOFF, 0, 1.),
            (OUTAGE_BACKOFF, 3, 8.),
            (OUTAGE_BACKOFF, u8::MAX, 60.),
            (REFUSAL_BACKOFF, 0, 6.),
            (REFUSAL_BACKOFF, u8::MAX, 300.),
        ] {
            let wait = retry_at(backoff, failures) - Instant::now();
            assert!((0.89..1.11).contains(&(wait.as_secs_f64() / seconds)), "{wait:?}");
        }
    }
}
