//! A cache for values that expire and are loaded from elsewhere, such as tokens.

mod cached;
mod segments;
#[cfg(test)]
mod tests;

use std::{borrow::Borrow, collections::HashSet, hash::Hash, sync::Arc, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
use cached::LoadFailure;
pub use cached::{Cached, Lifetime, Loaded, Refreshable, Stopping};
use parking_lot::Mutex;
use segments::Segments;
use tokio::time::{Instant, sleep_until};

use super::{SingleFlight, Ticket};

/// By this many failures in a row, any back-off has reached its longest delay.
const MAX_COUNTED_FAILURES: usize = 32;

/// The size of a [`RefreshCache`], and how soon it repeats a failed load.
#[derive(Clone, Copy, Debug, Default)]
pub struct RefreshSettings {
    /// In bytes. Values past their tenant's share, and failures, may take as many again.
    pub capacity: u64,
    /// How long an entry stays in memory after its last load. `None` is until it is evicted.
    pub retention: Option<Duration>,
    /// How long a valid value is used after a failed load, before a use starts the next.
    pub backoff: ExponentialBuilder,
    /// The least time between a failed load and the next, even for callers who have no value.
    pub retry_interval: Duration,
}

/// Loads a key once for all who want it, refreshes the value before it expires, and keeps it for
/// as long as it is valid while loads fail.
///
/// Each `load` argument is given what the cache holds for the key, and is called only if no load
/// of that key is running. Its future runs in a task that no caller can cancel, so it must bound
/// its own time. It must ask nothing before it is polled.
pub struct RefreshCache<K, V: Refreshable> {
    settings: RefreshSettings,
    entries: Segments<K, V>,
    flights: SingleFlight<K, Arc<Cached<V>>>,
    /// The keys whose running load may be stored. Every write to `entries` holds this lock.
    storable: Mutex<HashSet<K>>,
}

impl<K: Clone + Eq + Hash + Send + Sync + 'static, V: Refreshable> RefreshCache<K, V> {
    pub fn new(settings: RefreshSettings) -> Arc<Self> {
        Arc::new(Self {
            settings,
            entries: Segments::new(settings.capacity, settings.retention),
            flights: SingleFlight::default(),
            storable: Mutex::default(),
        })
    }

    /// The cached value if it is usable, and otherwise the outcome of a load.
    pub async fn get<F>(
        self: &Arc<Self>,
        key: &K,
        load: impl FnOnce(Option<&Cached<V>>) -> F,
    ) -> Result<V, V::Error>
    where
        F: Future<Output = Result<Loaded<V>, V::Error>> + Send + 'static,
    {
        let seen = self.peek(key);
        if let Some(cached) = &seen
            && let Some(value) = cached.usable()
        {
            if cached.is_due() {
                self.refresh(key, Some(cached), load);
            }
            return Ok(value.clone());
        }
        let mut ticket = self.refresh(key, seen.as_deref(), load);
        ticket.wait().await.ok_or(Stopping)?.result()
    }

    /// What is held for `key`, whatever its age. It starts nothing.
    pub fn peek<Q: Eq + Hash + ?Sized>(&self, key: &Q) -> Option<Arc<Cached<V>>>
    where
        K: Borrow<Q>,
    {
        self.entries.get(key)
    }

    pub fn is_loading(&self, key: &K) -> bool {
        self.flights.is_running(key)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Arc<K>, Arc<Cached<V>>)> {
        self.entries.iter()
    }

    /// Joins the running load of `key`, or starts one. `seen` is the entry that the caller wants
    /// replaced: if a newer value has arrived since it looked, nothing is loaded.
    pub fn refresh<F>(
        self: &Arc<Self>,
        key: &K,
        seen: Option<&Cached<V>>,
        load: impl FnOnce(Option<&Cached<V>>) -> F,
    ) -> Ticket<Arc<Cached<V>>>
    where
        F: Future<Output = Result<Loaded<V>, V::Error>> + Send + 'static,
    {
        let seen = seen.and_then(Cached::loaded).map(|loaded| loaded.asked_at);
        self.flights.join(key.clone(), || {
            let loading = load(self.peek(key).as_deref());
            self.clone().load_and_store(key.clone(), seen, loading)
        })
    }

    /// Stores a value that the load of another key has brought.
    pub fn insert(&self, key: &K, loaded: Loaded<V>) {
        let _writing = self.storable.lock();
        self.store(key, Arc::new(Cached::Loaded(loaded)));
    }

    /// Drops the entry because its source has changed. A running load may have read the old state,
    /// so that is not stored either.
    pub fn invalidate(&self, key: &K) {
        let mut storable = self.storable.lock();
        storable.remove(key);
        self.entries.remove(key);
    }

    /// Drops the value if it is the one that was refused. A newer one stays, so that many
    /// refusals at once cause one load.
    pub fn discard(&self, key: &K, is_refused: impl FnOnce(&V) -> bool) {
        let _writing = self.storable.lock();
        if let Some(cached) = self.peek(key)
            && cached.loaded().is_some_and(|loaded| is_refused(&loaded.value))
        {
            self.entries.remove(key);
        }
    }

    async fn load_and_store(
        self: Arc<Self>,
        key: K,
        seen: Option<Instant>,
        loading: impl Future<Output = Result<Loaded<V>, V::Error>>,
    ) -> Arc<Cached<V>> {
        if let Some(current) = self.peek(&key) {
            if let Cached::Loaded(loaded) = &*current
                && Some(loaded.asked_at) > seen
                && loaded.is_fresh()
            {
                return current;
            }
            if let Some(failure) = current.failure()
                && failure.at.elapsed() < self.settings.retry_interval
            {
                sleep_until(failure.at + self.settings.retry_interval).await;
            }
        }
        self.storable.lock().insert(key.clone());
        let result = loading.await;

        let mut storable = self.storable.lock();
        let cached = Arc::new(match result {
            Ok(loaded) => Cached::Loaded(loaded),
            Err(error) => self.after_failure(self.peek(&key).as_deref(), error),
        });
        if storable.remove(&key) {
            self.store(&key, cached.clone());
        }
        cached
    }

    fn after_failure(&self, previous: Option<&Cached<V>>, error: V::Error) -> Cached<V> {
        let earlier_failures = match previous.and_then(Cached::failure) {
            Some(failure) => MAX_COUNTED_FAILURES.min(failure.earlier_failures + 1),
            None => 0,
        };
        let mut delays = self.settings.backoff.without_max_times().build();
        let backoff = delays.nth(earlier_failures).unwrap_or_default();
        let failure = LoadFailure { error, at: Instant::now(), earlier_failures, backoff };
        match previous.and_then(Cached::loaded) {
            Some(loaded) if loaded.is_valid() => Cached::Kept(loaded.clone(), failure),
            _ => Cached::Failed(failure),
        }
    }

    fn store(&self, key: &K, cached: Arc<Cached<V>>) {
        let is_of_later_use = match cached.loaded() {
            Some(loaded) => loaded.lifetime.is_some(),
            None => !self.settings.retry_interval.is_zero(),
        };
        if is_of_later_use {
            self.entries.insert(key, cached);
        } else {
            self.entries.remove(key);
        }
    }
}
