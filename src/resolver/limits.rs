//! Limits that keep one tenant or one slow registry from using up the daemon. Hits pass none of them.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{Mutex, OwnedMutexGuard},
    time::timeout,
};

use crate::{
    image::{Failure, Reason},
    registry,
    support::Key,
    sync::{Capacity, FairQueue, NoPermit, Permit, Priority, WeakMap, budget::Tenant},
};

/// Another tenant's pull may hang, so it is waited for a fifth of a request's limit, and at most this.
const MAX_LOCK_TIMEOUT: Duration = Duration::from_secs(5);
/// How many slow pulls of one object are waited for, one after another, before all pull their own.
const LOCK_ATTEMPTS: u8 = 3;

/// The flags that bound the load on registries.
#[derive(Clone, Copy, Debug)]
pub struct FetchLimits {
    pub registry_concurrency: usize,
    pub namespace_concurrency: usize,
    pub max_pending: usize,
}

impl FetchLimits {
    /// A quarter of a registry's permits is always kept for callers.
    pub fn warming_concurrency(&self) -> usize {
        (self.registry_concurrency * 3 / 4).max(1)
    }
}

/// Counts the look-ups that wait for registries, and queues their fetches.
pub struct Limiter {
    /// Nobody waits in these two: a look-up that gets no permit is shed.
    pending: Arc<FairQueue<Tenant>>,
    pending_by_registry: QueuePerHost,
    max_pending: usize,
    fetches: QueuePerHost,
}

/// Counts one look-up as pending until it is dropped.
pub struct Pending {
    _permits: [Permit<Tenant>; 2],
}

impl Limiter {
    pub fn new(limits: FetchLimits) -> Self {
        let max_pending = limits.max_pending;
        let warming = limits.warming_concurrency();
        let fetches = Capacity::new(limits.registry_concurrency, limits.namespace_concurrency)
            .with_background(warming, warming);
        let pending_at_one = Capacity::new(max_pending, max_pending.div_ceil(2));
        Self {
            pending: Arc::new(FairQueue::new(Capacity::new(max_pending * 2, max_pending))),
            pending_by_registry: QueuePerHost::new(pending_at_one),
            max_pending,
            fetches: QueuePerHost::new(fetches),
        }
    }

    /// Counts a caller that has missed, or sheds it.
    pub fn admit(&self, tenant: Tenant, registry: &str) -> Result<Pending, Failure> {
        let max = self.max_pending;
        let shed = |count: usize, whom: &str| {
            Reason::Overloaded
                .because(format!("{count} look-ups are already waiting for {whom} (--max-pending)"))
        };
        let queue = self.pending_by_registry.get(registry);
        let here = queue.try_acquire(tenant, Priority::Foreground).map_err(|why| match why {
            NoPermit::TenantAtLimit => shed(max.div_ceil(2), "this namespace on this registry"),
            NoPermit::AllHeld => shed(max, "this registry"),
        })?;
        let anywhere =
            self.pending.try_acquire(tenant, Priority::Foreground).map_err(|why| match why {
                NoPermit::TenantAtLimit => shed(max, "this namespace"),
                NoPermit::AllHeld => shed(max * 2, "registries"),
            })?;
        Ok(Pending { _permits: [here, anywhere] })
    }

    /// A permit to fetch from `host`, if one is free now.
    pub fn try_acquire(
        &self,
        host: &str,
        tenant: Tenant,
        priority: Priority,
    ) -> Option<Permit<Tenant>> {
        self.fetches.get(host).try_acquire(tenant, priority).ok()
    }

    /// Waits for a permit to fetch from `host`.
    pub async fn acquire(
        &self,
        host: &str,
        tenant: Tenant,
        priority: Priority,
        limit: Duration,
    ) -> Result<Permit<Tenant>, registry::Error> {
        let queue = self.fetches.get(host);
        timeout(limit, queue.acquire(tenant, priority)).await.map_err(|_| {
            registry::Error::Overloaded(format!(
                "no fetch from {host} could start within {limit:?} (--namespace-concurrency, --registry-concurrency)"
            ))
        })
    }
}

struct QueuePerHost {
    capacity: Capacity,
    queues: WeakMap<String, FairQueue<Tenant>>,
}

impl QueuePerHost {
    fn new(capacity: Capacity) -> Self {
        Self { capacity, queues: WeakMap::default() }
    }

    fn get(&self, host: &str) -> Arc<FairQueue<Tenant>> {
        self.queues.get(host.to_ascii_lowercase(), || FairQueue::new(self.capacity))
    }
}

/// A lock for each object, so that one of the credentials that want it pulls it for all.
#[derive(Default)]
pub struct PullLocks(WeakMap<Key, Mutex<()>>);

impl PullLocks {
    pub fn try_lock(&self, object: Key) -> Option<OwnedMutexGuard<()>> {
        self.0.get(object, Mutex::default).try_lock_owned().ok()
    }

    /// `None` if those who hold it take too long, given the limit on one request.
    pub async fn lock(
        &self,
        mut object: Key,
        request_timeout: Duration,
    ) -> Option<OwnedMutexGuard<()>> {
        let limit = MAX_LOCK_TIMEOUT.min(request_timeout / 5);
        for _ in 0..LOCK_ATTEMPTS {
            match timeout(limit, self.0.get(object, Mutex::default).lock_owned()).await {
                Ok(guard) => return Some(guard),
                // All who gave up on this holder meet at the next lock.
                Err(_) => object = Key::of(&[&object.0]),
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    fn limiter() -> Limiter {
        Limiter::new(FetchLimits {
            registry_concurrency: 1,
            namespace_concurrency: 1,
            max_pending: 2,
        })
    }

    #[test]
    fn a_look_up_that_is_shed_is_told_which_count_is_full() {
        let limiter = limiter();
        let admit = |tenant: &str, registry: &str| limiter.admit(Tenant::of(tenant), registry);
        let is_shed = |tenant: &str, registry: &str, whom: &str| {
            let message = admit(tenant, registry).err().unwrap().message;
            assert!(message.ends_with(&format!("for {whom} (--max-pending)")), "{message}");
        };
        let _first = [admit("red", "a"), admit("red", "b"), admit("blue", "a")].map(Result::unwrap);
        is_shed("red", "A", "this namespace on this registry");
        is_shed("red", "c", "this namespace");
        is_shed("green", "a", "this registry");
        let _last = admit("green", "c").unwrap();
        is_shed("blue", "d", "registries");
    }

    #[tokio::test(start_paused = true)]
    async fn a_caller_overtakes_warming_which_then_starts_without_delay() {
        let limiter = limiter();
        let acquire = |priority| limiter.acquire("a", Tenant::of("red"), priority, MINUTE).boxed();
        let held = acquire(Priority::Background).await.unwrap();
        let mut warming = acquire(Priority::Background);
        let mut caller = acquire(Priority::Foreground);
        assert!((&mut warming).now_or_never().is_none());
        assert!((&mut caller).now_or_never().is_none());
        drop(held);
        assert!((&mut warming).now_or_never().is_none());
        drop(caller.await.unwrap());
        assert!(warming.now_or_never().unwrap().is_ok());
    }
}
