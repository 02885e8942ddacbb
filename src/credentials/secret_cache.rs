//! Reuse of reads from the API server, and the last read while it is down.

use std::{sync::Arc, time::Duration};

use moka::sync::Cache;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout, timeout_at};
use tracing::Instrument;

use super::StoreError;
use crate::support::{SingleFlight, bounded_cache};

const CAPACITY: u64 = 16 << 20;
const READ_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a read may keep callers waiting when an earlier one could serve them.
const PATIENCE: Duration = Duration::from_secs(1);
const RETRY_AFTER_OUTAGE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Read<T> {
    pub value: Result<Option<T>, StoreError>,
    /// When the API server gave `value`.
    pub read_at: Instant,
    /// Set when a later read failed, so that `value` may be out of date.
    pub failed_at: Option<Instant>,
}

/// Keyed by `namespace/name`.
pub struct SecretCache<T> {
    cache: Cache<String, Read<T>>,
    flights: SingleFlight<String, Read<T>>,
    max_stale: Duration,
    /// Counts `forget`s, so that a read which one overtook is not kept.
    forgettings: Mutex<u64>,
}

impl<T: Clone + Send + Sync + 'static> SecretCache<T> {
    pub fn new(ttl: Duration, max_stale: Duration, weigh: fn(&T) -> usize) -> Arc<Self> {
        let weigh =
            move |read: &Read<T>| 128 + read.value.iter().flatten().map(weigh).sum::<usize>();
        let cache =
            bounded_cache(CAPACITY, weigh).time_to_live(ttl.max(max_stale) + PATIENCE).build();
        Arc::new(Self {
            cache,
            flights: SingleFlight::default(),
            max_stale,
            forgettings: Mutex::new(0),
        })
    }

    /// The last read if it is younger than `max_age`, else a new one. `read` gets the last value.
    pub async fn get<F>(
        self: &Arc<Self>,
        name: String,
        max_age: Duration,
        read: impl FnOnce(Option<T>) -> F,
    ) -> Read<T>
    where
        F: Future<Output = Result<Option<T>, StoreError>> + Send + 'static,
    {
        match self.cache.get(&name) {
            Some(last) if self.is_current(&last, max_age) => last,
            last => Box::pin(self.refresh(name, max_age, last, read)).await,
        }
    }

    /// What `get` would give without a new read.
    pub fn current(&self, name: &str, max_age: Duration) -> Option<Read<T>> {
        self.cache.get(name).filter(|last| self.is_current(last, max_age))
    }

    /// Makes the next `get` read again.
    pub fn forget(&self, name: &str) {
        let mut forgettings = self.forgettings.lock();
        *forgettings += 1;
        self.cache.invalidate(name);
    }

    fn is_current(&self, read: &Read<T>, max_age: Duration) -> bool {
        match read.failed_at {
            None => read.read_at.elapsed() < max_age,
            Some(failed_at) => {
                failed_at.elapsed() < RETRY_AFTER_OUTAGE
                    && (read.value.is_err() || self.may_serve(read))
            }
        }
    }

    fn may_serve(&self, read: &Read<T>) -> bool {
        read.value.is_ok() && read.read_at.elapsed() < self.max_stale
    }

    async fn refresh<F>(
        self: &Arc<Self>,
        name: String,
        max_age: Duration,
        last: Option<Read<T>>,
        read: impl FnOnce(Option<T>) -> F,
    ) -> Read<T>
    where
        F: Future<Output = Result<Option<T>, StoreError>> + Send + 'static,
    {
        let mut ticket = self.flights.join(name.clone(), || {
            let read = read(last.clone().and_then(|last| last.value.ok().flatten()));
            self.clone().read_and_keep(name.clone(), max_age, read)
        });
        if let Ok(Some(read)) = timeout_at(ticket.started + PATIENCE, ticket.wait()).await {
            return read;
        }
        if let Some(last) = self.cache.get(&name).filter(|last| self.may_serve(last)) {
            return Read { failed_at: Some(Instant::now()), ..last };
        }
        ticket.wait().await.unwrap_or_else(|| outage("the daemon is stopping".to_owned()))
    }

    async fn read_and_keep(
        self: Arc<Self>,
        name: String,
        max_age: Duration,
        read: impl Future<Output = Result<Option<T>, StoreError>>,
    ) -> Read<T> {
        // Another read may have landed between the caller's look and this task's start.
        if let Some(last) = self.current(&name, max_age) {
            return last;
        }
        let (read_at, forgettings_before) = (Instant::now(), *self.forgettings.lock());
        let timed_out =
            |_| Err(StoreError::Unavailable(format!("no answer within {READ_TIMEOUT:?}")));
        let read = read.instrument(tracing::debug_span!("secret", name));
        let read = match timeout(READ_TIMEOUT, read).await.unwrap_or_else(timed_out) {
            Err(StoreError::Unavailable(cause)) => {
                match self.cache.get(&name).filter(|last| self.may_serve(last)) {
                    Some(last) => Read { failed_at: Some(Instant::now()), ..last },
                    None => outage(cause),
                }
            }
            value => Read { value, read_at, failed_at: None },
        };
        let forgettings = self.forgettings.lock();
        if *forgettings == forgettings_before {
            self.cache.insert(name, read.clone());
        }
        read
    }
}

fn outage<T>(cause: String) -> Read<T> {
    let now = Instant::now();
    Read { value: Err(StoreError::Unavailable(cause)), read_at: now, failed_at: Some(now) }
}
