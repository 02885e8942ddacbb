//! Whether the API server has stopped answering.

use parking_lot::Mutex;
use tokio::time::Instant;

/// While it is open, a call that has an earlier answer does not wait for a new one. So one call
/// finds out about an outage for all the others.
#[derive(Default)]
pub struct CircuitBreaker {
    open_until: Mutex<Option<Instant>>,
}

impl CircuitBreaker {
    pub fn open_until(&self, time: Instant) {
        let mut until = self.open_until.lock();
        *until = until.max(Some(time));
    }

    pub fn is_open(&self) -> bool {
        self.open_until.lock().is_some_and(|time| Instant::now() < time)
    }

    /// To be called whenever the API server answers anything.
    pub fn close(&self) {
        *self.open_until.lock() = None;
    }
}
