//! The bounded store behind the cache. It knows who reads each entry, and makes room fairly.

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
use tokio::time::Instant;

use super::eviction::{self, Candidate};
use crate::{
    metrics,
    support::{ENTRY_OVERHEAD, Key, bounded_cache},
    sync::budget::{Budget, Tenant},
};

/// An entry that so many tenants read is as safe as it will get.
const MAX_READERS: usize = 4;
/// Room is made for one part in this many at a time, since it takes a pass over every entry.
const SLACK: u64 = 16;
/// For how many grant lifetimes a tenant that lost an entry in use is not warmed back to the brim.
const CROWDED_FOR: u32 = 12;

pub trait Stored: Clone + Send + Sync + 'static {
    fn weight(&self) -> usize;
    /// Lists and artifacts, which no admission needs.
    fn is_bulk(&self) -> bool;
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
struct Crowded {
    until: Instant,
    largest_loss: u64,
}

pub struct Store<V> {
    entries: moka::sync::Cache<Key, Held<V>>,
    capacity: u64,
    ttl: Duration,
    /// Never less than the true size: moka's own figure lags behind inserts.
    size: AtomicU64,
    crowded: Mutex<HashMap<Tenant, Crowded>>,
    budget: Arc<Budget>,
}

impl<V: Stored> Store<V> {
    pub fn new(capacity: u64, ttl: Duration, retention: Duration, budget: Arc<Budget>) -> Self {
        let weigh = |held: &Held<V>| size_of::<Mutex<Reads>>() + held.value.weight();
        let entries = bounded_cache(capacity, weigh).time_to_idle(retention).build();
        Self { entries, capacity, ttl, size: 0.into(), crowded: Mutex::default(), budget }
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

    /// Callers take turns at this. The value is left out if it is itself what should give way.
    pub fn insert(&self, key: Key, value: V, reader: Tenant) {
        let weight = ENTRY_OVERHEAD + size_of::<Mutex<Reads>>() + value.weight();
        let new = || Reads { readers: SmallVec::new(), last: Instant::now(), weight: 0 };
        let reads = self.entries.get(&key).map_or_else(|| Arc::new(new().into()), |old| old.reads);
        reads.lock().note(reader);
        let before = std::mem::replace(&mut reads.lock().weight, weight as u32);
        let growth = (weight as u64).saturating_sub(before.into());
        let held = Held { value, reads };

        let overflows = |size: u64| size + growth > self.capacity;
        if overflows(self.size.load(Ordering::Relaxed))
            && overflows(self.settle())
            && !self.make_room(key, &held)
        {
            return;
        }
        self.entries.insert(key, held);
        let size = self.size.fetch_add(growth, Ordering::Relaxed) + growth;
        self.budget.set_long_lived("cache", size);
    }

    /// Whether anything more for `tenant` would only push out something else that it uses.
    pub fn is_full_for(&self, tenant: Tenant) -> bool {
        let free = self.capacity.saturating_sub(self.size.load(Ordering::Relaxed));
        self.crowded.lock().get(&tenant).is_some_and(|crowded| {
            Instant::now() < crowded.until
                && free < 2 * self.capacity / SLACK + crowded.largest_loss
        })
    }

    /// Lets moka catch up, and returns the true size. Callers take turns at this too.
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
    fn make_room(&self, key: Key, new: &Held<V>) -> bool {
        let others = self.entries.iter().filter(|(other, _)| **other != key);
        let mut all: Vec<_> = others.map(|(key, held)| held.candidate(*key)).collect();
        let (now, new) = (Instant::now(), new.candidate(key));
        let goal = self.capacity - self.capacity / SLACK;
        let victims = eviction::choose(&mut all, new, self.capacity, goal);

        let mut crowded = self.crowded.lock();
        crowded.retain(|_, crowded| now < crowded.until);
        for victim in &victims {
            self.entries.invalidate(&victim.key);
            metrics::cache_eviction(victim.is_bulk);
            if !victim.is_bulk && now - victim.last_read < self.ttl {
                for reader in &victim.readers {
                    let until = now + self.ttl * CROWDED_FOR;
                    let entry =
                        crowded.entry(*reader).or_insert(Crowded { until, largest_loss: 0 });
                    entry.largest_loss = entry.largest_loss.max(victim.weight);
                }
            }
        }
        drop(crowded);
        self.settle();
        victims.iter().all(|victim| victim.key != key)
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
    fn candidate(&self, key: Key) -> Candidate {
        let reads = self.reads.lock();
        Candidate {
            key,
            weight: reads.weight.into(),
            is_bulk: self.value.is_bulk(),
            readers: reads.readers.clone(),
            last_read: reads.last,
        }
    }
}
