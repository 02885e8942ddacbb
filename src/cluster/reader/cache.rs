//! Reuse of the API server's answers, and of the last of them while it gives none.

use std::{
    borrow::Borrow,
    hash::Hash,
    sync::{Arc, Weak},
    time::Duration,
};

use backon::ExponentialBuilder;
use futures::future::join_all;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::{
    answer::{
        Answer, ApiRead, Payload, ReadOutage, ReadSettings, is_valid_yes, read_of, read_of_answer,
        unanswered,
    },
    breaker::CircuitBreaker,
    renewal,
};
use crate::{
    credentials::{DenialGrace, Read, ReadPurpose, Reading, StoreError},
    sync::{Cached, Loaded, RefreshCache, RefreshSettings, Stopping, Ticket},
};

/// A look-up that is about to fail reads its Secrets again, but no more often than this.
const REREAD_INTERVAL: Duration = Duration::from_secs(1);
/// Such a look-up waits this long for the answer, even from an API server that is slow.
const REREAD_WAIT: Duration = Duration::from_secs(1);
/// It does not grow, since it adds to the time that a revocation takes after an outage.
const BACKOFF: ExponentialBuilder =
    ExponentialBuilder::new().with_min_delay(Duration::from_secs(1)).with_factor(1.0);
const RETRY_INTERVAL: Duration = Duration::from_millis(250);

/// The outcome of one read.
type Outcome<T> = Arc<Cached<Answer<T>>>;

/// The API server's answers of one kind: about Secrets, ServiceAccounts, tokens or access.
pub struct Reader<K, T: Payload> {
    settings: ReadSettings,
    /// How long a 403 is reused. It is at most the TTL.
    denial_ttl: Duration,
    answers: Arc<RefreshCache<K, Answer<T>>>,
    breaker: Arc<CircuitBreaker>,
}

impl<K: Clone + Eq + Hash + Send + Sync + 'static, T: Payload> Reader<K, T> {
    pub fn new(
        settings: ReadSettings,
        denial_ttl: Duration,
        capacity: u64,
        breaker: Arc<CircuitBreaker>,
    ) -> Arc<Self> {
        let answers = RefreshCache::new(RefreshSettings {
            capacity,
            retention: Some(settings.retention()),
            backoff: BACKOFF,
            retry_interval: RETRY_INTERVAL,
        });
        let reader = Arc::new(Self { settings, denial_ttl, answers, breaker });
        if renewal::limit(&settings) > 0 {
            tokio::spawn(Self::renew_periodically(Arc::downgrade(&reader)));
        }
        reader
    }

    /// The last answer if it is young enough, else a new one.
    pub async fn get(
        &self,
        key: &K,
        purpose: ReadPurpose,
        query: impl FnOnce() -> ApiRead<T>,
    ) -> Read<T> {
        let seen = self.answers.peek(key);
        if let Some(read) = seen.as_ref().and_then(|seen| self.reuse(key, seen, purpose)) {
            return read;
        }
        let known = seen.as_ref().and_then(|seen| seen.loaded()?.value.query().cloned());
        let query = known.unwrap_or_else(|| Arc::new(query()));
        query.note_use(purpose.priority);
        // Boxed, so that the future of a hit stays small.
        Box::pin(self.replace(key, seen, purpose.reading, query)).await
    }

    /// What `get` would give, if that needs no wait.
    pub fn cached<Q>(&self, key: &Q, purpose: ReadPurpose) -> Option<Read<T>>
    where
        K: Borrow<Q>,
        Q: Eq + Hash + ToOwned<Owned = K> + ?Sized,
    {
        self.reuse(key, &*self.answers.peek(key)?, purpose)
    }

    /// The outcome of the last read, whatever its age.
    pub(super) fn last(&self, key: &K) -> Option<Outcome<T>> {
        self.answers.peek(key)
    }

    /// Whether the last answer, whatever its age, was a yes. `None` if there has been none.
    pub fn was_present(&self, key: &K) -> Option<bool> {
        match self.last(key)?.loaded()?.value {
            Answer::Present(..) => Some(true),
            Answer::Absent(_) => Some(false),
            Answer::Forbidden(_) => None,
        }
    }

    /// Makes the next `get` read again.
    pub fn invalidate(&self, key: &K) {
        self.answers.invalidate(key);
    }

    fn reuse<Q: ToOwned<Owned = K> + ?Sized>(
        &self,
        key: &Q,
        cached: &Cached<Answer<T>>,
        purpose: ReadPurpose,
    ) -> Option<Read<T>> {
        let loaded = cached.loaded()?;
        let read = if loaded.asked_at.elapsed() < self.max_age(&loaded.value, purpose.reading) {
            read_of_answer(loaded)
        } else if cached.is_backing_off() && is_valid_yes(loaded) {
            read_of(cached)
        } else {
            return None;
        };
        if let Some(query) = loaded.value.query() {
            query.note_use(purpose.priority);
            if cached.is_due() {
                self.refresh(&key.to_owned(), Some(cached), query);
            }
        }
        Some(read)
    }

    fn max_age(&self, answer: &Answer<T>, reading: Reading) -> Duration {
        let ttl = match answer {
            Answer::Present(..) | Answer::Absent(_) => self.settings.ttl,
            Answer::Forbidden(_) => self.denial_ttl,
        };
        match reading {
            Reading::Reuse => ttl,
            Reading::Again => ttl.min(REREAD_INTERVAL),
        }
    }

    /// Waits for a new answer. The last is used in its place only if the API server is at fault.
    async fn replace(
        &self,
        key: &K,
        seen: Option<Outcome<T>>,
        reading: Reading,
        query: Arc<ApiRead<T>>,
    ) -> Read<T> {
        let has_valid_yes = |outcome: &Outcome<T>| outcome.loaded().is_some_and(is_valid_yes);
        let mut ticket = self.refresh(key, seen.as_deref(), &query);
        if let Some(seen) = seen.filter(has_valid_yes) {
            // Some wait is needed, or an idle caller would get one more use of what was revoked
            // long ago. What may be a hit is spared it during a known outage.
            if (reading == Reading::Again || !self.is_known_outage(&seen))
                && let Some(outcome) = self.await_answer(&mut ticket, &query, reading).await
            {
                return read_of(&outcome);
            }
            if let Some(last) = self.last(key).filter(has_valid_yes) {
                return read_in_outage(&last);
            }
        }
        let mut outcome = ticket.wait().await;
        // That read began before this call, and the outage that it met may be over.
        if let Some(joined) = &outcome
            && !ticket.leads
            && joined.failure().is_some()
            && joined.loaded().is_none_or(|loaded| loaded.value.payload().is_none())
        {
            let mut ticket = self.refresh(key, Some(joined), &query);
            outcome = ticket.wait().await;
        }
        outcome.map_or_else(|| unanswered(Stopping), |outcome| read_of(&outcome))
    }

    /// A failure is believed for as long as an answer would be, but a 403 only until it is a denial.
    fn is_known_outage(&self, cached: &Cached<Answer<T>>) -> bool {
        let has_just_failed = cached.failure().is_some_and(|failure| {
            let outage = &failure.error;
            failure.at.elapsed() < self.settings.ttl && !outage.grace.is_over() && !outage.is_own()
        });
        has_just_failed || self.breaker.is_open()
    }

    /// `None` once the API server is late with this request, or with all. Time in the daemon's own
    /// queue does not count, or a burst would let callers use what has been revoked.
    async fn await_answer(
        &self,
        ticket: &mut Ticket<Outcome<T>>,
        query: &ApiRead<T>,
        reading: Reading,
    ) -> Option<Outcome<T>> {
        let started = ticket.started;
        let late = async {
            if reading == Reading::Again {
                sleep_until(started + REREAD_WAIT).await;
            }
            tokio::select! {
                () = query.overdue.wait() => {}
                () = self.breaker.opens() => {}
            }
        };
        tokio::select! {
            biased;
            outcome = ticket.wait() => outcome,
            () = late => None,
        }
    }

    /// Chooses anew in each renewal period. What is first read in one falls due only in the next.
    async fn renew_periodically(reader: Weak<Self>) {
        while let Some(reader) = reader.upgrade() {
            let period_end = Instant::now() + reader.settings.renewal_period();
            let chosen = renewal::choose(reader.answers.iter(), &reader.settings);
            let renewals = join_all(chosen.iter().map(|key| reader.renew_when_due(key)));
            _ = timeout_at(period_end, renewals).await;
            sleep_until(period_end).await;
        }
    }

    async fn renew_when_due(&self, key: &K) {
        let mut started = None;
        while let Some(cached) = self.last(key)
            && let Some(loaded) = cached.loaded()
            && let Some(query) = loaded.value.query()
        {
            let failed_at = cached.failure().map(|failure| failure.at);
            let last_try = started.max(failed_at).unwrap_or(loaded.asked_at).max(loaded.asked_at);
            let due = last_try + self.settings.renewal_period();
            if due > Instant::now() {
                sleep_until(due).await;
                continue;
            }
            let mut ticket = self.refresh(key, Some(&cached), query);
            started = Some(ticket.started);
            ticket.wait().await;
        }
    }

    fn refresh(
        &self,
        key: &K,
        seen: Option<&Cached<Answer<T>>>,
        query: &Arc<ApiRead<T>>,
    ) -> Ticket<Outcome<T>> {
        self.answers.refresh(key, seen, |previous| {
            let last = previous.and_then(Cached::loaded).cloned();
            let failure = previous.and_then(Cached::failure);
            let grace = failure.map_or(DenialGrace::OF_REQUESTS, |failure| failure.error.grace);
            ask(query.clone(), last, grace, self.settings)
        })
    }
}

/// The last answer, for want of the one that is awaited.
fn read_in_outage<T: Payload>(last: &Cached<Answer<T>>) -> Read<T> {
    let mut read = match last {
        Cached::Kept(loaded, failure) if failure.error.is_own() => read_of_answer(loaded),
        _ => read_of(last),
    };
    let slow = || StoreError::Unavailable("it is slow to answer".to_owned());
    read.renewal_error.get_or_insert_with(slow);
    read
}

/// Sends `query`, and tells an answer from an outage.
async fn ask<T: Payload>(
    query: Arc<ApiRead<T>>,
    last: Option<Loaded<Answer<T>>>,
    mut grace: DenialGrace,
    settings: ReadSettings,
) -> Result<Loaded<Answer<T>>, ReadOutage> {
    let asked_at = Instant::now();
    let payload = last.as_ref().and_then(|last| last.value.payload().cloned());
    let reply = (query.send)(payload, query.overdue.clone()).await;
    query.overdue.clear();
    let answer = match reply {
        Ok(Some(payload)) => Answer::Present(payload, query),
        Ok(None) => Answer::Absent(query.tenant),
        Err(error @ StoreError::Forbidden) => {
            grace.note_403();
            if last.as_ref().is_some_and(is_valid_yes) && !grace.is_over() {
                return Err(ReadOutage { error, grace });
            }
            Answer::Forbidden(query.tenant)
        }
        Err(error) => return Err(ReadOutage { error, grace }),
    };
    let lifetime = settings.lifetime_of(&answer);
    Ok(Loaded::new(answer, asked_at, lifetime))
}
