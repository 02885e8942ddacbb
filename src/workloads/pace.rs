//! How fast one registry is warmed.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::{Instant, sleep, sleep_until},
};

pub const CONCURRENCY: usize = 4;
const YIELD_POLL: Duration = Duration::from_millis(25);
/// Callers that never stop missing slow warming to a trickle, but cannot end it for everyone else.
const MAX_YIELD: Duration = Duration::from_secs(5);

pub struct Pace {
    slots: Semaphore,
    spacing: Duration,
    next: Mutex<Instant>,
}

impl Pace {
    pub fn new(per_second: u32) -> Self {
        let spacing = Duration::from_secs(1) / per_second.max(1);
        Self { slots: Semaphore::new(CONCURRENCY), spacing, next: Mutex::new(Instant::now()) }
    }

    pub async fn take(
        &self,
        callers_are_waiting: impl Fn() -> bool,
    ) -> Option<SemaphorePermit<'_>> {
        let slot = self.slots.acquire().await.ok();
        let due = {
            let mut next = self.next.lock();
            let due = Instant::now().max(*next);
            *next = due + self.spacing;
            due
        };
        sleep_until(due).await;
        while callers_are_waiting() && due.elapsed() < MAX_YIELD {
            sleep(YIELD_POLL).await;
        }
        slot
    }

    /// For a look-up that turned out to cost no request.
    pub fn refund(&self) {
        *self.next.lock() -= self.spacing;
    }
}
