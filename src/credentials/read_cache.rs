//! Reuse of the API server's answers, and the last of them while it gives none.

use std::{borrow::Borrow, hash::Hash, sync::Arc, time::Duration};

use moka::sync::Cache;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use super::{Silence, StoreError};
use crate::support::{SingleFlight, Ticket, bounded_cache};

pub const READ_TIMEOUT: Duration = Duration::from_secs(5);
/// A restarting API server forbids everything until it has loaded its roles. A 403 is a denial only
/// once it has lasted this long.
pub const LASTING_DENIAL: Duration = Duration::from_secs(10);
/// The share of an answer's life after which it is renewed behind the caller's back.
const RENEW_AT: f64 = 0.8;
/// The pauses after a failed read: where an earlier answer stands in, and where callers wait.
const RELAXED_RETRY: Duration = Duration::from_secs(1);
const URGENT_RETRY: Duration = Duration::from_millis(250);
const SHORTEST_MEMORY: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug)]
pub struct Lifetimes {
    pub ttl: Duration,
    pub max_stale: Duration,
}

/// How long to wait for a new answer when a lapsed one could stand in. Some wait is needed, or an
/// idle caller would get one more use of what was revoked long ago.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Patience {
    /// For what may be a hit. None at all while the API server is known to be silent.
    Short,
    Long,
}

#[derive(Clone)]
pub struct Read<T> {
    pub value: Result<Option<T>, StoreError>,
    /// When the API server was asked for `value`.
    pub read_at: Instant,
    /// Why `value` could not be renewed, so that it may be out of date.
    pub doubt: Option<StoreError>,
    failed_at: Option<Instant>,
    denied_since: Option<Instant>,
}

impl<T> Read<T> {
    fn new(value: Result<Option<T>, StoreError>, read_at: Instant) -> Self {
        Self { value, read_at, doubt: None, failed_at: None, denied_since: None }
    }

    pub fn outage(cause: impl Into<String>) -> Self {
        let now = Instant::now();
        Self { failed_at: Some(now), ..Self::new(Err(StoreError::Unavailable(cause.into())), now) }
    }

    pub fn is_present(&self) -> bool {
        matches!(self.value, Ok(Some(_)))
    }

    pub fn is_absent(&self) -> bool {
        matches!(self.value, Ok(None) | Err(StoreError::Forbidden))
    }

    pub fn is_younger_than(&self, age: Duration) -> bool {
        (self.is_present() || self.is_absent()) && self.read_at.elapsed() < age
    }

    fn has_just_failed(&self) -> bool {
        self.failed_at.is_some_and(|at| at.elapsed() < RELAXED_RETRY)
    }
}

pub struct ReadCache<K, T> {
    lifetimes: Lifetimes,
    cache: Cache<K, Read<T>>,
    flights: SingleFlight<K, Read<T>>,
    silence: Arc<Silence>,
    /// Counts `forget`s, so that a read which one overtook is not kept.
    forgettings: Mutex<u64>,
}

impl<K, T> ReadCache<K, T>
where
    K: Clone + Eq + Hash + Send + Sync + 'static,
    T: Clone + Send + Sync + 'static,
{
    pub fn new(
        lifetimes: Lifetimes,
        silence: Arc<Silence>,
        capacity: u64,
        weigh: fn(&T) -> usize,
    ) -> Arc<Self> {
        let weigh =
            move |read: &Read<T>| 192 + read.value.iter().flatten().map(weigh).sum::<usize>();
        let memory = lifetimes.ttl.max(lifetimes.max_stale).max(SHORTEST_MEMORY);
        let cache = bounded_cache(capacity, weigh).time_to_live(memory).build();
        let (flights, forgettings) = Default::default();
        Arc::new(Self { lifetimes, cache, flights, silence, forgettings })
    }

    /// The last answer if it is younger than `max_age`, else a new one. `read` gets the last value.
    pub async fn get<F>(
        self: &Arc<Self>,
        key: K,
        max_age: Duration,
        patience: Patience,
        read: impl Fn(Option<T>) -> F,
    ) -> Read<T>
    where
        F: Future<Output = Result<Option<T>, StoreError>> + Send + 'static,
    {
        match self.last(&key) {
            Some(last) if last.is_younger_than(max_age) => {
                if self.is_due(&last) {
                    self.start(&key, Some(&last), &read);
                }
                Read { doubt: None, ..last }
            }
            Some(last) if last.has_just_failed() && self.may_stand_in(&last) => last,
            last => Box::pin(self.renew(key, last, patience, read)).await,
        }
    }

    pub fn last<Q: Eq + Hash + ?Sized>(&self, key: &Q) -> Option<Read<T>>
    where
        K: Borrow<Q>,
    {
        self.cache.get(key)
    }

    /// What `get` would give, if it had nothing to ask.
    pub fn at_hand<Q: Eq + Hash + ?Sized>(&self, key: &Q, max_age: Duration) -> Option<Read<T>>
    where
        K: Borrow<Q>,
    {
        let last =
            self.last(key).filter(|last| last.is_younger_than(max_age) && !self.is_due(last));
        last.map(|last| Read { doubt: None, ..last })
    }

    /// Makes the next `get` read again.
    pub fn forget(&self, key: &K) {
        let mut forgettings = self.forgettings.lock();
        *forgettings += 1;
        self.cache.invalidate(key);
    }

    fn is_due(&self, read: &Read<T>) -> bool {
        let is_ageing = read.read_at.elapsed() >= self.lifetimes.ttl.mul_f64(RENEW_AT);
        is_ageing && read.is_present() && !read.has_just_failed()
    }

    fn may_stand_in(&self, read: &Read<T>) -> bool {
        read.is_present() && read.is_younger_than(self.lifetimes.max_stale.max(self.lifetimes.ttl))
    }

    async fn renew<F>(
        self: &Arc<Self>,
        key: K,
        last: Option<Read<T>>,
        patience: Patience,
        read: impl Fn(Option<T>) -> F,
    ) -> Read<T>
    where
        F: Future<Output = Result<Option<T>, StoreError>> + Send + 'static,
    {
        let mut ticket = self.start(&key, last.as_ref(), &read);
        if last.is_some_and(|last| self.may_stand_in(&last)) {
            if patience == Patience::Long || !self.silence.is_presumed() {
                let wait = Duration::from_millis(match patience {
                    Patience::Short => 250,
                    Patience::Long => 1000,
                });
                if let Ok(Some(read)) = timeout_at(ticket.started + wait, ticket.wait()).await {
                    return read;
                }
                self.silence.presume_until(ticket.started + READ_TIMEOUT);
            }
            if let Some(last) = self.last(&key).filter(|last| self.may_stand_in(last)) {
                let late = StoreError::Unavailable("it is slow to answer".to_owned());
                return Read { doubt: Some(late), ..last };
            }
        }
        let stopping = || Read::outage("the daemon is stopping");
        let outcome = ticket.wait().await.unwrap_or_else(stopping);
        // That read began before this call, and the outage that it met may be over.
        if !ticket.leads && outcome.failed_at.is_some() && !outcome.is_present() {
            return self.start(&key, Some(&outcome), &read).wait().await.unwrap_or_else(stopping);
        }
        outcome
    }

    fn start<F>(
        self: &Arc<Self>,
        key: &K,
        seen: Option<&Read<T>>,
        read: &impl Fn(Option<T>) -> F,
    ) -> Ticket<Read<T>>
    where
        F: Future<Output = Result<Option<T>, StoreError>> + Send + 'static,
    {
        self.flights.join(key.clone(), || {
            let read = read(seen.and_then(|seen| seen.value.clone().ok().flatten()));
            self.clone().read_and_keep(key.clone(), seen.map(|seen| seen.read_at), read)
        })
    }

    async fn read_and_keep(
        self: Arc<Self>,
        key: K,
        seen: Option<Instant>,
        read: impl Future<Output = Result<Option<T>, StoreError>>,
    ) -> Read<T> {
        match self.last(&key) {
            // Another read landed between the caller's look and this task's start.
            Some(last) if Some(last.read_at) > seen && last.failed_at.is_none() => return last,
            Some(Read { failed_at: Some(at), .. }) => sleep_until(at + URGENT_RETRY).await,
            _ => {}
        }
        let (asked_at, forgettings_before) = (Instant::now(), *self.forgettings.lock());
        let answer = timeout(READ_TIMEOUT, read).await.unwrap_or_else(|_| {
            self.silence.presume_until(Instant::now() + READ_TIMEOUT);
            Err(StoreError::Unavailable(format!("no answer within {READ_TIMEOUT:?}")))
        });
        let read = match answer {
            Ok(value) => Read::new(Ok(value), asked_at),
            Err(error) => self.after_failure(self.last(&key), error, asked_at),
        };
        let forgettings = self.forgettings.lock();
        if *forgettings == forgettings_before {
            self.cache.insert(key, read.clone());
        }
        read
    }

    fn after_failure(
        &self,
        last: Option<Read<T>>,
        error: StoreError,
        asked_at: Instant,
    ) -> Read<T> {
        let now = Instant::now();
        let denied_since = last.as_ref().and_then(|last| last.denied_since);
        let (is_kept, denied_since) = match (&error, &last) {
            (_, None) => (false, None),
            (StoreError::Unavailable(_), Some(last)) => {
                (self.may_stand_in(last) || last.is_absent(), denied_since)
            }
            (StoreError::Forbidden, Some(last)) => {
                let since = denied_since.unwrap_or(now);
                (self.may_stand_in(last) && now - since < LASTING_DENIAL, Some(since))
            }
        };
        match (last.filter(|_| is_kept), error) {
            (Some(last), error) => {
                Read { doubt: Some(error), failed_at: Some(now), denied_since, ..last }
            }
            (None, StoreError::Unavailable(cause)) => Read::outage(cause),
            (None, StoreError::Forbidden) => Read::new(Err(StoreError::Forbidden), asked_at),
        }
    }
}
