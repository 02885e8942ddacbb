//! The storage of a refresh cache. Entries past their tenant's share evict only each other.

use std::{borrow::Borrow, hash::Hash, sync::Arc, time::Duration};

use moka::sync::Cache;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::cached::{Cached, Refreshable};
use crate::{
    support::bounded_cache,
    sync::{WeakMap, budget::Tenant},
};

/// A tenant's share is one part in this many of the capacity.
const SHARES: u64 = 64;
/// What an entry without a value is taken to weigh.
const FAILURE_BYTES: usize = 512;

#[derive(Clone)]
struct Weighed<V: Refreshable> {
    cached: Arc<Cached<V>>,
    weight: usize,
    /// `weight` bytes of its tenant's share.
    permit: Option<Arc<OwnedSemaphorePermit>>,
}

/// Two least-recently-used caches of equal capacity. A key is in at most one of them.
pub struct Segments<K, V: Refreshable> {
    protected: Cache<K, Weighed<V>>,
    /// Values past their tenant's share, and failures.
    overflow: Cache<K, Weighed<V>>,
    shares: WeakMap<Tenant, Semaphore>,
    share_bytes: usize,
}

impl<K: Clone + Eq + Hash + Send + Sync + 'static, V: Refreshable> Segments<K, V> {
    pub fn new(capacity: u64, retention: Option<Duration>) -> Self {
        let segment = || {
            let builder = bounded_cache(capacity, |entry: &Weighed<V>| entry.weight);
            match retention {
                Some(retention) => builder.time_to_live(retention).build(),
                None => builder.build(),
            }
        };
        Self {
            protected: segment(),
            overflow: segment(),
            shares: WeakMap::default(),
            share_bytes: (capacity / SHARES) as usize,
        }
    }

    pub fn get<Q: Eq + Hash + ?Sized>(&self, key: &Q) -> Option<Arc<Cached<V>>>
    where
        K: Borrow<Q>,
    {
        let entry = self.protected.get(key).or_else(|| self.overflow.get(key))?;
        Some(entry.cached)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Arc<K>, Arc<Cached<V>>)> {
        self.protected.iter().chain(&self.overflow).map(|(key, entry)| (key, entry.cached))
    }

    pub fn insert(&self, key: &K, cached: Arc<Cached<V>>) {
        let value = cached.loaded().map(|loaded| &loaded.value);
        let weight = value.map_or(FAILURE_BYTES, V::weight);
        let tenant = value.and_then(V::tenant);
        let permit = tenant.and_then(|tenant| self.reserve(key, tenant, weight));
        let is_protected = value.is_some() && (tenant.is_none() || permit.is_some());
        let entry = Weighed { cached, weight, permit };
        if is_protected {
            self.protected.insert(key.clone(), entry);
            self.overflow.invalidate(key);
        } else {
            self.overflow.insert(key.clone(), entry);
            self.protected.invalidate(key);
        }
    }

    pub fn remove(&self, key: &K) {
        self.protected.invalidate(key);
        self.overflow.invalidate(key);
    }

    /// `None` if the tenant's share is full.
    fn reserve(&self, key: &K, tenant: Tenant, weight: usize) -> Option<Arc<OwnedSemaphorePermit>> {
        // Moka drops a replaced entry late, so its successor takes over the permit.
        if let Some(replaced) = self.protected.get(key)
            && replaced.weight == weight
            && replaced.permit.is_some()
        {
            return replaced.permit;
        }
        let share = self.shares.get(tenant, || Semaphore::new(self.share_bytes));
        share.try_acquire_many_owned(weight.try_into().ok()?).ok().map(Arc::new)
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::{
        super::cached::{Lifetime, Loaded, Stopping},
        *,
    };

    #[derive(Clone)]
    struct Block(Tenant, usize);

    impl Refreshable for Block {
        type Error = Stopping;

        fn weight(&self) -> usize {
            self.1
        }

        fn tenant(&self) -> Option<Tenant> {
            Some(self.0)
        }
    }

    #[test]
    fn a_tenant_with_many_large_entries_loses_only_its_own() {
        let segments = Segments::new(1 << 20, None);
        let insert = |tenant: &str, n: usize, size: usize| {
            let block = Block(Tenant::of(tenant), size);
            let loaded = Loaded::new(block, Instant::now(), Lifetime::fixed(Duration::MAX));
            segments.insert(&format!("{tenant}/{n}"), Arc::new(Cached::Loaded(loaded)));
        };
        insert("quiet", 0, 1000);
        (0..1000).for_each(|n| insert("loud", n, 10_000));
        segments.protected.run_pending_tasks();
        segments.overflow.run_pending_tasks();

        assert!(segments.get("quiet/0").is_some() && segments.get("loud/999").is_some());
        assert!(segments.get("loud/500").is_none());
    }
}
