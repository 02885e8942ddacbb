//! The bounded store behind the cache. It knows who reads each entry, and evicts fairly.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::{sync::Notify, time::Instant};

use super::eviction::{self, EntryUsage};
use crate::{
    metrics,
    support::{ENTRY_OVERHEAD, Key, bounded_cache},
    sync::budget::{Budget, Tenant},
};

/// An entry that so many tenants read is as safe as it will get.
const MAX_READERS: usize = 4;
/// One part in this many is evicted at a time, since that takes a pass over every entry.
const SLACK: u64 = 16;
/// Eviction begins in the background once less than one part in this many is free.
const HEADROOM: u64 = 64;
/// Many times an ordinary image's entry.
const LARGE_ENTRY: u64 = 256 << 10;
/// For how many grant lifetimes warming adds nothing to a full cache for a tenant that lost an entry in use.
const LOSS_REMEMBERED_FOR: u32 = 12;

/// A value that a [`Store`] can weigh and rank for eviction.
pub trait Stored: Clone + Send + Sync + 'static {
    fn weight(&self) -> usize;
    /// Lists and artifacts, which no admission needs.
    fn is_list_or_artifact(&self) -> bool;
}

#[derive(Clone)]
struct Held<V> {
    value: V,
    reads: Arc<Mutex<Reads>>,
}

struct Reads {
    readers: SmallVec<[Tenant; 2]>,
    last: Instant,
    weight: u32,
}

#[derive(Clone, Copy)]
struct RecentLoss {
    until: Instant,
    largest_loss: u64,
}

/// A map of bounded size that evicts from its heaviest tenant first.
pub struct Store<V> {
    entries: moka::sync::Cache<Key, Held<V>>,
    capacity: u64,
    ttl: Duration,
    /// Never less than the true size: moka's own figure lags behind inserts.
    size: AtomicU64,
    losses: Mutex<HashMap<Tenant, RecentLoss>>,
    nearly_full: Notify,
    budget: Arc<Budget>,
}

impl<V: Stored> Store<V> {
    pub fn new(capacity: u64, ttl: Duration, retention: Duration, budget: Arc<Budget>) -> Self {
        let weigh = |held: &Held<V>| size_of::<Mutex<Reads>>() + held.value.weight();
        let entries = bounded_cache(capacity, weigh).time_to_idle(retention).build();
        Self {
            entries,
            capacity,
            ttl,
            size: 0.into(),
            losses: Mutex::default(),
            nearly_full: Notify::new(),
            budget,
        }
    }

    /// With no `reader`, the entry is looked at but not counted as in use.
    pub fn get(&self, key: &Key, reader: Option<Tenant>) -> Option<V> {
        let held = self.entries.get(key)?;
        if let Some(reader) = reader {
            held.reads.lock().note(reader);
        }
        Some(held.value)
    }

    pub fn contains(&self, key: &Key) -> bool {
        self.entries.contains_key(key)
    }

    pub fn remove(&self, key: &Key) {
        self.entries.invalidate(key);
    }

    /// Calls must not overlap. It evicts only if [`Self::evict_ahead`] has not left room, and the
    /// value is then left out if it is itself what should give way. So is a large one while memory is tight.
    pub fn insert(&self, key: Key, value: V, reader: Tenant) {
        let weight = ENTRY_OVERHEAD + size_of::<Mutex<Reads>>() + value.weight();
        let new = || Reads { readers: SmallVec::new(), last: Instant::now(), weight: 0 };
        let reads = self.entries.get(&key).map_or_else(|| Arc::new(new().into()), |old| old.reads);
        reads.lock().note(reader);
        let before = std::mem::replace(&mut reads.lock().weight, weight as u32);
        let growth = (weight as u64).saturating_sub(before.into());
        // The capacity knows nothing of what workloads and floods have taken meanwhile.
        if growth > LARGE_ENTRY && self.budget.is_tight() {
            reads.lock().weight = before;
            return;
        }
        let may_displace_images = !value.is_list_or_artifact();
        let held = Held { value, reads };

        let overflows = |size: u64| size + growth > self.capacity;
        if overflows(self.size.load(Ordering::Relaxed))
            && overflows(self.settle())
            && !self.evict_for(key, &held)
        {
            return;
        }
        self.entries.insert(key, held);
        let size = self.size.fetch_add(growth, Ordering::Relaxed) + growth;
        self.budget.set_long_lived("cache", size);
        if may_displace_images && self.is_nearly_full() {
            self.nearly_full.notify_one();
        }
    }

    /// Completes once [`Self::evict_ahead`] may have work to do.
    pub async fn nearly_full(&self) {
        self.nearly_full.notified().await;
    }

    /// Makes room before an insert needs it. It reads every entry, and may overlap inserts.
    pub fn evict_ahead(&self) {
        if self.is_nearly_full() {
            let mut all = self.entries.iter().map(|(key, held)| held.usage(*key)).collect();
            self.evict(&eviction::down_to(&mut all, self.capacity, self.goal()));
        }
    }

    /// Whether anything more for `tenant` would only push out something else that it uses.
    pub fn is_full_for(&self, tenant: Tenant) -> bool {
        let free = self.capacity.saturating_sub(self.size.load(Ordering::Relaxed));
        self.losses.lock().get(&tenant).is_some_and(|loss| {
            Instant::now() < loss.until && free < 2 * self.capacity / SLACK + loss.largest_loss
        })
    }

    /// Lets moka catch up, and returns the true size. It must not overlap an insert.
    pub fn settle(&self) -> u64 {
        self.entries.run_pending_tasks();
        let size = self.entries.weighted_size();
        self.size.store(size, Ordering::Relaxed);
        self.budget.set_long_lived("cache", size);
        size
    }

    pub fn len(&self) -> u64 {
        self.entries.entry_count()
    }

    /// False if `new` is among what must go.
    fn evict_for(&self, key: Key, new: &Held<V>) -> bool {
        let others = self.entries.iter().filter(|(other, _)| **other != key);
        let mut all: Vec<_> = others.map(|(key, held)| held.usage(*key)).collect();
        let victims = eviction::choose(&mut all, new.usage(key), self.capacity, self.goal());
        self.evict(&victims);
        self.settle();
        victims.iter().all(|victim| victim.key != key)
    }

    fn is_nearly_full(&self) -> bool {
        self.size.load(Ordering::Relaxed) > self.capacity - self.capacity / HEADROOM
    }

    /// The size that an eviction leaves.
    fn goal(&self) -> u64 {
        self.capacity - self.capacity / SLACK
    }

    fn evict(&self, victims: &[EntryUsage]) {
        let now = Instant::now();
        let mut losses = self.losses.lock();
        losses.retain(|_, loss| now < loss.until);
        for victim in victims {
            self.entries.invalidate(&victim.key);
            metrics::cache_eviction(victim.is_list_or_artifact);
            if !victim.is_list_or_artifact && now - victim.last_read < self.ttl {
                for reader in &victim.readers {
                    let until = now + self.ttl * LOSS_REMEMBERED_FOR;
                    let entry =
                        losses.entry(*reader).or_insert(RecentLoss { until, largest_loss: 0 });
                    entry.largest_loss = entry.largest_loss.max(victim.weight);
                }
            }
        }
    }
}

impl Reads {
    fn note(&mut self, reader: Tenant) {
        self.last = Instant::now();
        if self.readers.len() < MAX_READERS && !self.readers.contains(&reader) {
            self.readers.push(reader);
        }
    }
}

impl<V: Stored> Held<V> {
    fn usage(&self, key: Key) -> EntryUsage {
        let reads = self.reads.lock();
        EntryUsage {
            key,
            weight: reads.weight.into(),
            is_list_or_artifact: self.value.is_list_or_artifact(),
            readers: reads.readers.clone(),
            last_read: reads.last,
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    const CAPACITY: u64 = 1 << 20;

    #[derive(Clone)]
    struct Item {
        is_list: bool,
    }

    impl Stored for Item {
        fn weight(&self) -> usize {
            1024
        }

        fn is_list_or_artifact(&self) -> bool {
            self.is_list
        }
    }

    /// Inserts until the headroom is reached, and gives the count.
    fn fill(store: &Store<Item>, item: Item) -> u64 {
        let mut count = 0_u64;
        while !store.is_nearly_full() {
            store.insert(Key::of(&[&count.to_le_bytes()]), item.clone(), Tenant::of("shop"));
            count += 1;
        }
        count
    }

    fn store() -> Store<Item> {
        Store::new(CAPACITY, Duration::from_secs(60), Duration::from_secs(600), Budget::new(None))
    }

    #[test]
    fn room_is_made_in_the_background_before_an_insert_needs_it() {
        let store = store();
        let count = fill(&store, Item { is_list: false });
        store.settle();
        assert_eq!(store.len(), count);
        assert!(store.nearly_full().now_or_never().is_some());

        store.evict_ahead();
        assert!(store.settle() <= store.goal());
        assert!(store.contains(&Key::of(&[&(count - 1).to_le_bytes()])));
    }

    #[test]
    fn while_memory_is_tight_only_small_values_are_kept() {
        #[derive(Clone)]
        struct Weighing(u64);
        impl Stored for Weighing {
            fn weight(&self) -> usize {
                self.0 as usize
            }
            fn is_list_or_artifact(&self) -> bool {
                false
            }
        }
        let keeps = |weight, resident| {
            let (minute, key) = (Duration::from_secs(60), Key::of(&[b"key"]));
            let budget = Budget::measured_by(Some(256 << 20), resident);
            let store = Store::new(128 << 20, minute, minute, budget);
            store.insert(key, Weighing(weight), Tenant::of("shop"));
            store.contains(&key)
        };
        assert!(keeps(LARGE_ENTRY, || Some(200 << 20)));
        assert!(!keeps(LARGE_ENTRY, || Some(240 << 20)));
        assert!(keeps(8 << 10, || Some(240 << 20)));
    }

    #[test]
    fn a_list_starts_no_eviction() {
        let store = store();
        fill(&store, Item { is_list: true });
        assert!(store.nearly_full().now_or_never().is_none());
    }
}
