//! Reuse of the API server's answers, and the last of them while it gives none.

use std::{
    borrow::Borrow,
    hash::Hash,
    sync::{Arc, Weak},
    time::Duration,
};

use futures::{FutureExt, future::join_all};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use super::{
    entries::{Entries, Held, Source},
    read::{READ_TIMEOUT, Read, ReadSettings},
    renewal,
};
use crate::{
    credentials::{CircuitBreaker, StoreError},
    sync::{SingleFlight, Ticket},
};

/// The pause after a failed read, where callers wait for the next.
const URGENT_RETRY: Duration = Duration::from_millis(250);

/// How long to wait for a new answer when a lapsed one could stand in. Some wait is needed, or an
/// idle caller would get one more use of what was revoked long ago.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Patience {
    /// For what may be a hit. None at all while the API server is known to be silent or failing.
    Short,
    Long,
}

#[derive(Clone, Copy, Debug)]
pub struct Wish {
    pub max_age: Duration,
    pub patience: Patience,
    /// As against warming's.
    pub is_callers: bool,
}

pub struct ReadCache<K, T> {
    settings: ReadSettings,
    entries: Entries<K, T>,
    flights: SingleFlight<K, Read<T>>,
    breaker: Arc<CircuitBreaker>,
    /// Counts `forget`s, so that a read which one overtook is not kept.
    forgettings: Mutex<u64>,
}

impl<K, T> ReadCache<K, T>
where
    K: Clone + Eq + Hash + Send + Sync + 'static,
    T: Held,
{
    pub fn new(settings: ReadSettings, breaker: Arc<CircuitBreaker>, capacity: u64) -> Arc<Self> {
        let entries = Entries::new(capacity, settings.memory());
        let (flights, forgettings) = Default::default();
        let cache = Arc::new(Self { settings, entries, flights, breaker, forgettings });
        if renewal::places(&settings) > 0 {
            tokio::spawn(Self::renew_in_rounds(Arc::downgrade(&cache)));
        }
        cache
    }

    /// The last answer if it is young enough, else a new one.
    pub async fn get(
        self: &Arc<Self>,
        key: K,
        wish: Wish,
        source: impl FnOnce() -> Source<T>,
    ) -> Read<T> {
        let entry = self.entries.get(&key);
        let known = entry.as_ref().and_then(|entry| entry.source.clone());
        let source = known.unwrap_or_else(|| Arc::new(source()));
        source.note_use(wish.is_callers);
        match entry.map(|entry| entry.read.clone()) {
            Some(last) if last.is_younger_than(wish.max_age) => {
                if last.is_due(&self.settings) {
                    self.start(&key, Some(&last), &source);
                }
                Read { doubt: None, ..last }
            }
            Some(last) if last.has_just_failed() && last.may_stand_in(&self.settings) => last,
            last => Box::pin(self.replace(key, last, wish.patience, source)).await,
        }
    }

    pub fn last(&self, key: &K) -> Option<Read<T>> {
        self.entries.get(key).map(|entry| entry.read.clone())
    }

    /// What `get` would give, if it had nothing to ask.
    pub fn at_hand<Q: Eq + Hash + ?Sized>(&self, key: &Q, wish: Wish) -> Option<Read<T>>
    where
        K: Borrow<Q>,
    {
        let entry = self.entries.get(key)?;
        if !entry.read.is_younger_than(wish.max_age) || entry.read.is_due(&self.settings) {
            return None;
        }
        entry.source.iter().for_each(|source| source.note_use(wish.is_callers));
        Some(Read { doubt: None, ..entry.read.clone() })
    }

    /// Makes the next `get` read again.
    pub fn forget(&self, key: &K) {
        let mut forgettings = self.forgettings.lock();
        *forgettings += 1;
        self.entries.remove(key);
    }

    async fn replace(
        self: &Arc<Self>,
        key: K,
        last: Option<Read<T>>,
        patience: Patience,
        source: Arc<Source<T>>,
    ) -> Read<T> {
        let may_stand_in = |read: &Read<T>| read.may_stand_in(&self.settings);
        let mut ticket = self.start(&key, last.as_ref(), &source);
        if let Some(last) = last.filter(may_stand_in) {
            let is_in_vain = self.breaker.is_presumed() || last.is_failing(&self.settings);
            if (patience == Patience::Long || !is_in_vain)
                && let Some(read) = self.wait_briefly(&mut ticket, patience).await
            {
                return read;
            }
            if let Some(last) = self.last(&key).filter(may_stand_in) {
                let late = || StoreError::Unavailable("it is slow to answer".to_owned());
                return Read { doubt: Some(last.doubt.unwrap_or_else(late)), ..last };
            }
        }
        let stopping = || Read::outage("the daemon is stopping");
        let outcome = ticket.wait().await.unwrap_or_else(stopping);
        // That read began before this call, and the outage that it met may be over.
        if !ticket.leads && outcome.failed_at.is_some() && !outcome.is_present() {
            return self.start(&key, Some(&outcome), &source).wait().await.unwrap_or_else(stopping);
        }
        outcome
    }

    /// Whoever waits in vain spares all others the wait.
    async fn wait_briefly(
        &self,
        ticket: &mut Ticket<Read<T>>,
        patience: Patience,
    ) -> Option<Read<T>> {
        let wait = Duration::from_millis(match patience {
            Patience::Short => 250,
            Patience::Long => 1000,
        });
        let read = timeout_at(ticket.started + wait, ticket.wait()).await.ok().flatten();
        if read.is_none() {
            self.breaker.presume_until(ticket.started + READ_TIMEOUT);
        }
        read
    }

    /// A round is so short that what is first read in one falls due only in the next.
    async fn renew_in_rounds(cache: Weak<Self>) {
        while let Some(cache) = cache.upgrade() {
            let round = cache.settings.renewal_period();
            let chosen = renewal::choose(cache.entries.iter(), &cache.settings);
            let renewals = join_all(chosen.iter().map(|key| cache.renew_when_due(key)));
            let _ = timeout(round, renewals.then(|_| std::future::pending::<()>())).await;
        }
    }

    async fn renew_when_due(self: &Arc<Self>, key: &K) {
        let mut started = None;
        while let Some(entry) = self.entries.get(key)
            && let Some(source) = &entry.source
        {
            let Read { read_at, failed_at, .. } = entry.read;
            let last_try = started.max(failed_at).map_or(read_at, |at| at.max(read_at));
            let due = last_try + self.settings.renewal_period();
            if due > Instant::now() {
                sleep_until(due).await;
                continue;
            }
            let mut ticket = self.start(key, Some(&entry.read), source);
            started = Some(ticket.started);
            self.wait_briefly(&mut ticket, Patience::Short).await;
        }
    }

    fn start(
        self: &Arc<Self>,
        key: &K,
        seen: Option<&Read<T>>,
        source: &Arc<Source<T>>,
    ) -> Ticket<Read<T>> {
        self.flights.join(key.clone(), || {
            let answer = (source.ask)(seen.and_then(|seen| seen.value.clone().ok().flatten()));
            let seen = seen.map(|seen| seen.read_at);
            self.clone().read_and_keep(key.clone(), seen, answer, source.clone())
        })
    }

    async fn read_and_keep(
        self: Arc<Self>,
        key: K,
        seen: Option<Instant>,
        answer: impl Future<Output = Result<Option<T>, StoreError>>,
        source: Arc<Source<T>>,
    ) -> Read<T> {
        match self.last(&key) {
            // Another read landed between the caller's look and this task's start.
            Some(last) if Some(last.read_at) > seen && last.failed_at.is_none() => return last,
            Some(Read { failed_at: Some(at), .. }) => sleep_until(at + URGENT_RETRY).await,
            _ => {}
        }
        let (asked_at, forgettings_before) = (Instant::now(), *self.forgettings.lock());
        let answer = timeout(READ_TIMEOUT, answer).await.unwrap_or_else(|_| {
            self.breaker.presume_until(Instant::now() + READ_TIMEOUT);
            Err(StoreError::Unavailable(format!("no answer within {READ_TIMEOUT:?}")))
        });
        let read = match answer {
            Ok(value) => Read::new(Ok(value), asked_at),
            Err(error) => Read::after_failure(self.last(&key), error, asked_at, &self.settings),
        };
        let forgettings = self.forgettings.lock();
        if *forgettings == forgettings_before {
            self.entries.insert(key, read.clone(), source);
        }
        read
    }
}
