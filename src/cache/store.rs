//! The bounded store behind the cache. It knows who reads each entry, and evicts fairly.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use dashmap::DashMap;
use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::{sync::Notify, time::Instant};

use super::eviction::{self, EntryUsage};
use crate::{
    metrics,
    support::Key,
    sync::budget::{Budget, Tenant},
};

const BUDGET_PART: &str = "cache";
/// Enough that a pass over every entry holds up any one look-up only briefly.
const SHARDS: usize = 256;
/// An entry's key and pointer, in a table that is about half full.
const SLOT_BYTES: usize = 72;
/// An entry that so many tenants read is as safe as it will get.
const MAX_READERS: usize = 4;
/// One part in this many is evicted at a time, since that takes a pass over every entry.
const SLACK: u64 = 16;
/// Eviction begins in the background once less than one part in this many is free.
const HEADROOM: u64 = 64;
/// Many times an ordinary image's entry.
const LARGE_ENTRY: u64 = 256 << 10;
/// How often in one retention the entries that have outlived it are dropped.
const SWEEPS_PER_RETENTION: u32 = 8;
/// For how many grant lifetimes warming adds nothing to a full cache for a tenant that lost an entry in use.
const LOSS_REMEMBERED_FOR: u32 = 12;

/// A value that a [`Store`] can weigh and rank for eviction.
pub trait Stored: Clone + Send + Sync + 'static {
    fn weight(&self) -> usize;
    /// Lists and artifacts, which no admission needs.
    fn is_list_or_artifact(&self) -> bool;
}

struct Entry<V> {
    value: V,
    weight: u64,
    readers: SmallVec<[Tenant; 2]>,
    last_read: Instant,
}

#[derive(Clone, Copy)]
struct RecentLoss {
    until: Instant,
    largest_loss: u64,
}

/// A map of bounded size that evicts from its heaviest tenant first.
///
/// It is the one long-lived part of the daemon that can give memory up. So it takes no more than the
/// others leave, whatever size it was given. Large entries together take no more memory than is
/// really unused, since they would keep for good what calls need for a moment.
pub struct Store<V> {
    entries: DashMap<Key, Box<Entry<V>>>,
    max_size: u64,
    ttl: Duration,
    retention: Duration,
    size: AtomicU64,
    /// The part of `size` that is large entries.
    large_size: AtomicU64,
    swept: Mutex<Instant>,
    losses: Mutex<HashMap<Tenant, RecentLoss>>,
    nearly_full: Notify,
    budget: Arc<Budget>,
}

impl<V: Stored> Store<V> {
    pub fn new(max_size: u64, ttl: Duration, retention: Duration, budget: Arc<Budget>) -> Self {
        Self {
            entries: DashMap::with_shard_amount(SHARDS),
            max_size,
            ttl,
            retention,
            size: 0.into(),
            large_size: 0.into(),
            swept: Mutex::new(Instant::now()),
            losses: Mutex::default(),
            nearly_full: Notify::new(),
            budget,
        }
    }

    /// With no `reader`, the entry is looked at but not counted as in use.
    pub fn get(&self, key: &Key, reader: Option<Tenant>) -> Option<V> {
        let mut entry = self.entries.get_mut(key)?;
        if let Some(reader) = reader {
            entry.note(reader);
        }
        Some(entry.value.clone())
    }

    pub fn contains(&self, key: &Key) -> bool {
        self.entries.contains_key(key)
    }

    pub fn remove(&self, key: &Key) {
        if let Some((_, entry)) = self.entries.remove(key) {
            self.uncount(&entry);
        }
    }

    /// It evicts only if [`Self::evict_ahead`] has not left room, and the value is then left out if
    /// it is itself what should give way.
    pub fn insert(&self, key: Key, value: V, reader: Tenant) {
        let weight = (SLOT_BYTES + size_of::<Entry<V>>() + value.weight()) as u64;
        let old = self.entries.get(&key).map(|old| (old.weight, old.readers.clone()));
        let (before, readers) = old.unwrap_or_default();
        let may_displace_images = !value.is_list_or_artifact();
        let mut entry = Box::new(Entry { value, weight, readers, last_read: Instant::now() });
        entry.note(reader);

        let growth = weight.saturating_sub(before);
        if growth > LARGE_ENTRY && !self.evict_large(Some(entry.usage(key))) {
            return;
        }
        let overflows = growth > 0 && self.size() + growth > self.capacity();
        if overflows && !self.evict_for(entry.usage(key)) {
            return;
        }
        self.size.fetch_add(weight, Ordering::Relaxed);
        self.large_size.fetch_add(entry.large_weight(), Ordering::Relaxed);
        if let Some(old) = self.entries.insert(key, entry) {
            self.uncount(&old);
        }
        self.budget.set_long_lived(BUDGET_PART, self.size());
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
        self.evict_large(None);
        if self.is_nearly_full() {
            let capacity = self.capacity();
            self.evict(&eviction::down_to(&mut self.usages(None, 0), capacity, goal(capacity)));
        }
    }

    /// Whether anything more for `tenant` would only push out something else that it uses.
    pub fn is_full_for(&self, tenant: Tenant) -> bool {
        let Some(loss) = self.losses.lock().get(&tenant).copied() else { return false };
        let capacity = self.capacity();
        let free = capacity.saturating_sub(self.size());
        Instant::now() < loss.until && free < 2 * capacity / SLACK + loss.largest_loss
    }

    /// Drops what nobody has read for the retention, and notices if memory has become short.
    pub fn keep_up(&self) {
        let now = Instant::now();
        let mut swept = self.swept.lock();
        if now - *swept >= self.retention / SWEEPS_PER_RETENTION {
            *swept = now;
            self.entries.retain(|_, entry| {
                let has_expired = now - entry.last_read >= self.retention;
                if has_expired {
                    self.uncount(entry);
                }
                !has_expired
            });
        }
        self.budget.set_long_lived(BUDGET_PART, self.size());
        if self.size() > self.capacity() || self.large_excess(0) > 0 {
            self.nearly_full.notify_one();
        }
    }

    pub fn size(&self) -> u64 {
        self.size.load(Ordering::Relaxed)
    }

    pub fn len(&self) -> u64 {
        self.entries.len() as u64
    }

    fn capacity(&self) -> u64 {
        self.max_size.min(self.budget.room_for(BUDGET_PART))
    }

    fn is_nearly_full(&self) -> bool {
        let capacity = self.capacity();
        self.size() > capacity - capacity / HEADROOM
    }

    fn uncount(&self, entry: &Entry<V>) {
        self.size.fetch_sub(entry.weight, Ordering::Relaxed);
        self.large_size.fetch_sub(entry.large_weight(), Ordering::Relaxed);
    }

    fn usages(&self, except: Option<Key>, heavier_than: u64) -> Vec<EntryUsage> {
        let others = self.entries.iter().filter(|entry| Some(*entry.key()) != except);
        let heavy = others.filter(|entry| entry.weight > heavier_than);
        heavy.map(|entry| entry.usage(*entry.key())).collect()
    }

    /// What large entries must give up, with `more` bytes of them. Each byte given up becomes unused.
    fn large_excess(&self, more: u64) -> u64 {
        match self.large_size.load(Ordering::Relaxed) + more {
            0 => 0,
            large => large.saturating_sub(self.budget.unused()) / 2,
        }
    }

    /// False if `new` is among what must go.
    fn evict_large(&self, new: Option<EntryUsage>) -> bool {
        let excess = self.large_excess(new.as_ref().map_or(0, |new| new.weight));
        if excess == 0 {
            return true;
        }
        let key = new.as_ref().map(|new| new.key);
        let mut large = self.usages(key, LARGE_ENTRY);
        large.extend(new);
        let victims = eviction::heaviest_first(&mut large, excess);
        self.evict(&victims);
        victims.iter().all(|victim| Some(victim.key) != key)
    }

    /// False if `new` is among what must go.
    fn evict_for(&self, new: EntryUsage) -> bool {
        let (key, capacity) = (new.key, self.capacity());
        let victims =
            eviction::choose(&mut self.usages(Some(key), 0), new, capacity, goal(capacity));
        self.evict(&victims);
        victims.iter().all(|victim| victim.key != key)
    }

    fn evict(&self, victims: &[EntryUsage]) {
        let now = Instant::now();
        let mut losses = self.losses.lock();
        losses.retain(|_, loss| now < loss.until);
        for victim in victims {
            self.remove(&victim.key);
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
        self.budget.set_long_lived(BUDGET_PART, self.size());
    }
}

/// The size that an eviction leaves.
fn goal(capacity: u64) -> u64 {
    capacity - capacity / SLACK
}

impl<V: Stored> Entry<V> {
    fn large_weight(&self) -> u64 {
        if self.weight > LARGE_ENTRY { self.weight } else { 0 }
    }

    fn note(&mut self, reader: Tenant) {
        self.last_read = Instant::now();
        if self.readers.len() < MAX_READERS && !self.readers.contains(&reader) {
            self.readers.push(reader);
        }
    }

    fn usage(&self, key: Key) -> EntryUsage {
        EntryUsage {
            key,
            weight: self.weight,
            is_list_or_artifact: self.value.is_list_or_artifact(),
            readers: self.readers.clone(),
            last_read: self.last_read,
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    const CAPACITY: u64 = 1 << 20;
    const RETENTION: Duration = Duration::from_secs(600);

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
        Store::new(CAPACITY, Duration::from_secs(60), RETENTION, Budget::new(None))
    }

    #[test]
    fn room_is_made_in_the_background_before_an_insert_needs_it() {
        let store = store();
        let count = fill(&store, Item { is_list: false });
        assert_eq!(store.len(), count);
        assert!(store.nearly_full().now_or_never().is_some());

        store.evict_ahead();
        assert!(store.size() <= goal(CAPACITY));
        assert!(store.contains(&Key::of(&[&(count - 1).to_le_bytes()])));
    }

    #[test]
    fn it_gives_way_to_the_other_long_lived_parts() {
        let budget = Budget::measured_by(Some(4 * CAPACITY), || None);
        let store = Store::new(CAPACITY, Duration::from_secs(60), RETENTION, budget.clone());
        fill(&store, Item { is_list: false });
        store.nearly_full().now_or_never();

        budget.set_long_lived("workloads", 2 * CAPACITY);
        store.keep_up();
        assert!(store.nearly_full().now_or_never().is_some());
        store.evict_ahead();
        assert!((CAPACITY / 4..CAPACITY / 4 * 3).contains(&store.size()), "{}", store.size());
        assert_eq!(budget.usage().long_lived, 2 * CAPACITY + store.size());
    }

    #[tokio::test(start_paused = true)]
    async fn what_nobody_reads_is_dropped_after_the_retention() {
        let (store, read) = (store(), Key::of(&[&0_u64.to_le_bytes()]));
        let each = fill(&store, Item { is_list: false });
        let each = store.size() / each;
        tokio::time::advance(RETENTION / 2).await;
        store.get(&read, Some(Tenant::of("shop")));
        tokio::time::advance(RETENTION / 2).await;
        store.keep_up();
        assert!(store.contains(&read));
        assert_eq!((store.len(), store.size()), (1, each));
    }

    #[test]
    fn as_memory_runs_short_the_heaviest_tenants_large_values_give_way() {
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
        const MIB: u64 = 1 << 20;
        static RESIDENT: AtomicU64 = AtomicU64::new(100 * MIB);
        let budget =
            Budget::measured_by(Some(256 * MIB), || Some(RESIDENT.load(Ordering::Relaxed)));
        let store = Store::new(128 * MIB, RETENTION, RETENTION, budget);
        let key = |name: &str| Key::of(&[name.as_bytes()]);
        let keeps = |name, weight, tenant| {
            store.insert(key(name), Weighing(weight), Tenant::of(tenant));
            store.contains(&key(name))
        };
        assert!(keeps("list", MIB, "light") && keeps("artifact", 15 * MIB, "heavy"));

        RESIDENT.store(250 * MIB, Ordering::Relaxed);
        store.keep_up();
        assert!(store.nearly_full().now_or_never().is_some());
        store.evict_ahead();
        assert!(store.contains(&key("list")) && !store.contains(&key("artifact")));
        assert!(!keeps("artifact", 15 * MIB, "heavy"));
        assert!(keeps("image", 8 << 10, "heavy") && keeps("config", MIB, "light"));
    }

    #[test]
    fn a_list_starts_no_eviction() {
        let store = store();
        fill(&store, Item { is_list: true });
        assert!(store.nearly_full().now_or_never().is_none());
    }
}
