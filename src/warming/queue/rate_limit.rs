//! Keeping starts apart.

use std::time::Duration;

use tokio::time::Instant;

/// Starts may catch up by this much, since timers are coarser than the fastest rate.
const CATCH_UP: Duration = Duration::from_millis(20);

/// The earliest time for the next start.
pub struct RateLimit {
    next_start: Instant,
}

impl RateLimit {
    pub fn new() -> Self {
        Self { next_start: Instant::now() }
    }

    pub fn next_start(&self) -> Instant {
        self.next_start
    }

    pub fn charge(&mut self, interval: Duration, now: Instant) {
        self.next_start = self.next_start.max(now - CATCH_UP) + interval;
    }

    /// Undoes the charge for a start that cost nothing after all.
    pub fn refund(&mut self, interval: Duration) {
        self.next_start -= interval;
    }
}
