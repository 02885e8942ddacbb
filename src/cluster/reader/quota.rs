//! The rate limit on reads that may find nothing, shared among namespaces.

use std::{pin::pin, sync::Arc, time::Duration};

use tokio::time::{sleep, timeout};

use super::answer::READ_TIMEOUT;
use crate::{
    credentials::{Read, StoreError},
    sync::{Capacity, FairQueue, Permit, Priority, budget::Tenant},
};

/// Two of the ten are kept for a caller's first read of a likely name.
const READS: Capacity = Capacity::new(10, 10).with_background(8, 8);
const READ_HOLD: Duration = Duration::from_secs(1);
/// Each namespace may have four new names that are taken to exist.
const LIKELY_NAMES: Capacity = Capacity::new(usize::MAX, 4);
const LIKELY_NAME_HOLD: Duration = Duration::from_secs(60);
/// The other names get half of the reads. Callers alternate with background work.
const UNLIKELY_NAMES: Capacity = Capacity::new(5, 5).alternating();
/// A slower read gives up its permits, or the first caller after an outage would wait for the
/// reads that hang in it.
const SLOW_READ: Duration = Duration::from_secs(2);

/// Admits reads of objects that may not exist.
///
/// Such a read needs one of ten permits. If it finds nothing, it keeps the permit for a second
/// more. So no second holds more than ten of those, while reads that do find something are not
/// slowed. A read first queues by namespace, as a likely name or an unlikely one.
pub struct ReadQuota {
    likely_names: Arc<FairQueue<Tenant>>,
    unlikely_names: Arc<FairQueue<Tenant>>,
    reads: Arc<FairQueue<Likelihood>>,
}

/// Whether a name is expected to exist.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Likelihood {
    Likely,
    /// It was absent before, or its namespace has had too many absent names of late.
    Unlikely,
}

/// The right to queue for a read of one name.
pub struct NamePermit {
    permit: Permit<Tenant>,
    likelihood: Likelihood,
    /// In the queue of reads.
    priority: Priority,
}

impl ReadQuota {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            likely_names: Arc::new(FairQueue::new(LIKELY_NAMES)),
            unlikely_names: Arc::new(FairQueue::new(UNLIKELY_NAMES)),
            reads: Arc::new(FairQueue::new(READS)),
        })
    }

    pub(super) async fn for_new_name(&self, namespace: Tenant, priority: Priority) -> NamePermit {
        tokio::select! {
            biased;
            // Always in the foreground, so that callers and warming share the namespace's four.
            permit = self.likely_names.acquire(namespace, Priority::Foreground) => {
                NamePermit { permit, likelihood: Likelihood::Likely, priority }
            }
            permit = self.for_unlikely_name(namespace, priority) => permit,
        }
    }

    pub(super) async fn for_unlikely_name(
        &self,
        namespace: Tenant,
        priority: Priority,
    ) -> NamePermit {
        let permit = self.unlikely_names.acquire(namespace, priority).await;
        NamePermit { permit, likelihood: Likelihood::Unlikely, priority: Priority::Background }
    }

    /// Runs `read` as soon as the rate allows. `None` if that is not in time.
    pub(super) async fn spend<T>(
        &self,
        name: NamePermit,
        read: impl Future<Output = Read<T>>,
    ) -> Option<Read<T>> {
        let queueing = self.reads.acquire(name.likelihood, name.priority);
        let permit = timeout(READ_TIMEOUT, queueing).await.ok()?;

        let mut read = pin!(read);
        let Ok(outcome) = timeout(SLOW_READ, &mut read).await else {
            drop((permit, name));
            return Some(read.await);
        };
        if matches!(outcome.value, Ok(None) | Err(StoreError::Forbidden)) {
            hold(permit, READ_HOLD);
            let time = match name.likelihood {
                Likelihood::Likely => LIKELY_NAME_HOLD,
                Likelihood::Unlikely => READ_HOLD,
            };
            hold(name.permit, time);
        }
        Some(outcome)
    }
}

fn hold(permit: impl Send + 'static, time: Duration) {
    tokio::spawn(async move {
        sleep(time).await;
        drop(permit);
    });
}
