//! The answers that are held. Those past their tenant's share push out only each other.

use std::{borrow::Borrow, hash::Hash, sync::Arc, time::Duration};

use futures::future::BoxFuture;
use moka::sync::Cache;
use parking_lot::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::Instant,
};

use super::read::Read;
use crate::{
    credentials::StoreError,
    support::bounded_cache,
    sync::{WeakMap, budget::Tenant},
};

/// A tenant's share is one part in this many of the capacity.
const SHARES: u64 = 64;
/// An entry's key, times and source.
const ENTRY_BYTES: usize = 512;

type Answer<T> = BoxFuture<'static, Result<Option<T>, StoreError>>;

/// What the API server said.
pub trait Held: Clone + Send + Sync + 'static {
    /// In bytes, with what its source holds.
    fn weight(&self) -> usize;

    /// Whose it is, where only the answer can say.
    fn tenant(&self) -> Option<Tenant> {
        None
    }
}

/// The way to ask for one key again, and who has wanted it.
pub struct Source<T> {
    tenant: Tenant,
    pub(super) ask: Box<dyn Fn(Option<T>) -> Answer<T> + Send + Sync>,
    usage: Mutex<Usage>,
}

/// The greater is the likelier to be wanted by a caller soon.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Usage {
    by_caller: Option<Instant>,
    pub by_anyone: Instant,
}

impl<T> Source<T> {
    /// `ask` gets the last value.
    pub fn new<F>(tenant: Tenant, ask: impl Fn(Option<T>) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Option<T>, StoreError>> + Send + 'static,
    {
        let usage = Mutex::new(Usage { by_caller: None, by_anyone: Instant::now() });
        Self { tenant, ask: Box::new(move |last| Box::pin(ask(last))), usage }
    }

    pub(super) fn note_use(&self, is_callers: bool) {
        let (usage, now) = (&mut *self.usage.lock(), Instant::now());
        *usage = Usage { by_caller: is_callers.then_some(now).or(usage.by_caller), by_anyone: now };
    }

    pub(super) fn usage(&self) -> Usage {
        *self.usage.lock()
    }
}

pub struct Entry<T> {
    pub read: Read<T>,
    /// Only beside a value that is present, since a review's holds the caller's token.
    pub source: Option<Arc<Source<T>>>,
    pub tenant: Tenant,
    weight: usize,
    /// `weight` bytes of the tenant's share.
    claim: Option<Arc<OwnedSemaphorePermit>>,
}

pub struct Entries<K, T> {
    within_share: Cache<K, Arc<Entry<T>>>,
    past_share: Cache<K, Arc<Entry<T>>>,
    shares: WeakMap<Tenant, Semaphore>,
    share_bytes: usize,
}

impl<K, T> Entries<K, T>
where
    K: Eq + Hash + Send + Sync + 'static,
    T: Held,
{
    /// Holds `capacity` bytes within shares, and as many past them.
    pub fn new(capacity: u64, lifetime: Duration) -> Self {
        let cache = || {
            let weigh = |entry: &Arc<Entry<T>>| entry.weight;
            bounded_cache(capacity, weigh).time_to_live(lifetime).build()
        };
        Self {
            within_share: cache(),
            past_share: cache(),
            shares: WeakMap::default(),
            share_bytes: (capacity / SHARES) as usize,
        }
    }

    pub fn get<Q: Eq + Hash + ?Sized>(&self, key: &Q) -> Option<Arc<Entry<T>>>
    where
        K: Borrow<Q>,
    {
        self.within_share.get(key).or_else(|| self.past_share.get(key))
    }

    pub fn iter(&self) -> impl Iterator<Item = (Arc<K>, Arc<Entry<T>>)> {
        self.within_share.iter().chain(&self.past_share)
    }

    pub fn insert(&self, key: K, read: Read<T>, source: Arc<Source<T>>)
    where
        K: Clone,
    {
        let value = read.value.as_ref().ok().and_then(Option::as_ref);
        let weight = ENTRY_BYTES + value.map_or(0, T::weight);
        let tenant = value.and_then(T::tenant).unwrap_or(source.tenant);
        // Moka drops a replaced entry late, so a renewal takes over its claim.
        let replaced = self.within_share.get(&key).filter(|last| last.weight == weight);
        let claim = replaced.and_then(|last| last.claim.clone()).or_else(|| {
            let share = self.shares.get(tenant, || Semaphore::new(self.share_bytes));
            share.try_acquire_many_owned(weight.try_into().ok()?).ok().map(Arc::new)
        });
        let (into, out_of) = match claim {
            Some(_) => (&self.within_share, &self.past_share),
            None => (&self.past_share, &self.within_share),
        };
        let source = read.is_present().then_some(source);
        into.insert(key.clone(), Arc::new(Entry { read, source, tenant, weight, claim }));
        out_of.invalidate(&key);
    }

    pub fn remove(&self, key: &K) {
        self.within_share.invalidate(key);
        self.past_share.invalidate(key);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Held for usize {
        fn weight(&self) -> usize {
            *self
        }
    }

    #[test]
    fn a_tenant_with_many_large_entries_loses_only_its_own() {
        let entries = Entries::new(1 << 20, Duration::from_secs(3600));
        let insert = |tenant: &str, n: usize, size: usize| {
            let source = Source::new(Tenant::of(tenant), async |_| Ok(None));
            let read = Read::new(Ok(Some(size)), Instant::now());
            entries.insert(format!("{tenant}/{n}"), read, source.into());
        };
        insert("quiet", 0, 1000);
        (0..1000).for_each(|n| insert("loud", n, 10_000));
        entries.within_share.run_pending_tasks();
        entries.past_share.run_pending_tasks();

        assert!(entries.get("quiet/0").is_some() && entries.get("loud/999").is_some());
        assert!(entries.get("loud/500").is_none());
    }
}
