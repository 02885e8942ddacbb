//! Where requests wait for their turn. That time is the daemon's own, and is no sign of an outage.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use tokio::time::{Instant, sleep, timeout_at};

use super::breaker::{CircuitBreaker, Overdue};
use crate::{
    credentials::StoreError,
    sync::{Capacity, FairQueue, Permit, Priority, budget::Tenant},
};

/// From the sending of a request.
pub const READ_TIMEOUT: Duration = Duration::from_secs(5);
/// The longest wait for a turn while the API server answers.
const QUEUE_TIMEOUT: Duration = Duration::from_secs(20);
/// A request is overdue after this many ticks, and one more for each that is in flight beside it.
/// A daemon that is short of CPU ticks late, as it also reads the reply late.
const OVERDUE_TICKS: u32 = 10;
const TICK: Duration = Duration::from_millis(25);

/// The requests of one class, such as reviews, and whether the API server answers that class.
pub struct RequestQueue {
    /// Nobody waits in this one: a request that gets no permit is shed.
    pending: Arc<FairQueue<Tenant>>,
    running: Arc<FairQueue<Tenant>>,
    in_flight: AtomicU32,
    pub breaker: Arc<CircuitBreaker>,
}

impl RequestQueue {
    /// `pending` counts those that are `running` too.
    pub fn new(running: Capacity, pending: Capacity) -> Self {
        Self {
            pending: Arc::new(FairQueue::new(pending)),
            running: Arc::new(FairQueue::new(running)),
            in_flight: AtomicU32::new(0),
            breaker: Arc::default(),
        }
    }

    /// Waits for the right to send. All go in the foreground, since a caller may join any read.
    pub async fn acquire(&self, tenant: Tenant) -> Result<[Permit<Tenant>; 2], StoreError> {
        let pending = self.pending.try_acquire(tenant, Priority::Foreground);
        let pending = pending.map_err(|_| self.refusal())?;
        let outage = async {
            sleep(READ_TIMEOUT).await;
            self.breaker.opens().await;
        };
        tokio::select! {
            biased;
            running = self.running.acquire(tenant, Priority::Foreground) => Ok([pending, running]),
            () = outage => Err(no_answer()),
            () = sleep(QUEUE_TIMEOUT) => Err(self.refusal()),
        }
    }

    fn refusal(&self) -> StoreError {
        if self.breaker.is_open() {
            return StoreError::Unavailable("it leaves requests unanswered".to_owned());
        }
        StoreError::Overloaded("too many of its requests wait for their turn".to_owned())
    }

    /// Whether requests wait here although the API server answers.
    pub fn is_backlogged(&self) -> bool {
        self.running.has_waiting() && !self.breaker.is_open()
    }

    /// Waits for the reply to a request that is sent now, and tells of it if that is late.
    pub async fn await_reply<T>(
        &self,
        reply: impl Future<Output = T>,
        overdue: &Overdue,
    ) -> Result<T, StoreError> {
        let sent_at = Instant::now();
        let _in_flight = InFlight::new(&self.in_flight);
        let mut reply = pin!(timeout_at(sent_at + READ_TIMEOUT, reply));
        let outcome = tokio::select! {
            biased;
            outcome = &mut reply => {
                self.breaker.note_prompt_reply();
                outcome
            }
            () = self.until_overdue() => {
                overdue.set();
                self.breaker.note_silence(sent_at, sent_at + READ_TIMEOUT);
                reply.await
            }
        };
        let Ok(reply) = outcome else {
            self.breaker.note_silence(sent_at, Instant::now() + READ_TIMEOUT);
            return Err(no_answer());
        };
        Ok(reply)
    }

    /// The daemon's own burst slows the API server down, so each request in it is given longer.
    async fn until_overdue(&self) {
        let mut ticks = 0;
        let mut most_beside = 0;
        while ticks < OVERDUE_TICKS + most_beside {
            sleep(TICK).await;
            ticks += 1;
            most_beside = most_beside.max(self.in_flight.load(Ordering::Relaxed) - 1);
        }
    }
}

pub fn no_answer() -> StoreError {
    StoreError::Unavailable(format!("no answer within {READ_TIMEOUT:?}"))
}

/// Counts one request until it is dropped.
struct InFlight<'a>(&'a AtomicU32);

impl<'a> InFlight<'a> {
    fn new(count: &'a AtomicU32) -> Self {
        count.fetch_add(1, Ordering::Relaxed);
        Self(count)
    }
}

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}
