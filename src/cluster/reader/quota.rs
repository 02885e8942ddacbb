//! The rate limit on reads that may find nothing, shared among namespaces.

use std::{pin::pin, sync::Arc, time::Duration};

use tokio::time::{sleep, timeout};

use crate::{
    credentials::{Read, StoreError},
    sync::{Capacity, FairQueue, Permit, Priority, budget::Tenant},
};

/// How many absent names a namespace may have had of late, before its new ones are paced.
const ABSENCES: Capacity = Capacity::new(usize::MAX, 8);
const ABSENCE_HOLD: Duration = Duration::from_secs(60);
/// Unpaced reads go a few at a time, so that their absences are counted before more begin.
const UNPACED_READS: Capacity = Capacity::new(usize::MAX, 4);
/// Callers alternate with background work.
const PACED_READS: Capacity = Capacity::new(10, 5).alternating();
const PACED_HOLD: Duration = Duration::from_secs(1);
/// A slower read gives up its permit, or the first caller after an outage would wait for the
/// reads that hang in it.
const SLOW_READ: Duration = Duration::from_secs(2);

/// Admits reads of objects that may not exist.
///
/// A namespace's new names are taken to exist, until several have not. After that, and for a name
/// that was absent before, a read needs one of ten permits. If it finds nothing, it keeps the
/// permit for a second more. So no second holds more than ten of those, while reads that do find
/// something are not slowed.
pub struct ReadQuota {
    /// Nobody waits in this one: it only counts.
    absences: Arc<FairQueue<Tenant>>,
    unpaced: Arc<FairQueue<Tenant>>,
    paced: Arc<FairQueue<Tenant>>,
}

/// The right to read one name.
pub struct ReadPermit {
    permit: Permit<Tenant>,
    namespace: Tenant,
    is_paced: bool,
}

impl ReadQuota {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            absences: Arc::new(FairQueue::new(ABSENCES)),
            unpaced: Arc::new(FairQueue::new(UNPACED_READS)),
            paced: Arc::new(FairQueue::new(PACED_READS)),
        })
    }

    /// Waits only for the namespace's own reads. `None` if it has had too many absent names.
    pub(super) async fn unpaced(
        &self,
        namespace: Tenant,
        priority: Priority,
    ) -> Option<ReadPermit> {
        let permit = self.unpaced.acquire(namespace, priority).await;
        drop(self.absences.try_acquire(namespace, Priority::Foreground).ok()?);
        Some(ReadPermit { permit, namespace, is_paced: false })
    }

    pub(super) async fn paced(&self, namespace: Tenant, priority: Priority) -> ReadPermit {
        let permit = self.paced.acquire(namespace, priority).await;
        ReadPermit { permit, namespace, is_paced: true }
    }

    /// Runs `read`, and counts it if it finds nothing.
    pub(super) async fn spend<T>(
        &self,
        permit: ReadPermit,
        read: impl Future<Output = Read<T>>,
    ) -> Read<T> {
        let ReadPermit { permit, namespace, is_paced } = permit;
        let mut read = pin!(read);
        let (outcome, permit) = match timeout(SLOW_READ, &mut read).await {
            Ok(outcome) => (outcome, Some(permit)),
            Err(_) => {
                drop(permit);
                (read.await, None)
            }
        };
        if matches!(outcome.value, Ok(None) | Err(StoreError::Forbidden)) {
            if is_paced {
                hold(permit, PACED_HOLD);
            } else {
                hold(self.absences.try_acquire(namespace, Priority::Foreground).ok(), ABSENCE_HOLD);
            }
        }
        outcome
    }
}

fn hold(permit: Option<Permit<Tenant>>, time: Duration) {
    if let Some(permit) = permit {
        tokio::spawn(async move {
            sleep(time).await;
            drop(permit);
        });
    }
}
