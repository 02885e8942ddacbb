//! One answer of the API server, how long it holds, and how to ask for it again.

use std::{sync::Arc, time::Duration};

use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::breaker::Overdue;
use crate::{
    credentials::{DenialGrace, Read, StoreError},
    sync::{Cached, Lifetime, Loaded, Priority, Refreshable, Stopping, budget::Tenant},
};

/// The share of an answer's life after which it is renewed in the background.
const RENEW_AT: f64 = 0.8;
const MIN_RETENTION: Duration = Duration::from_secs(600);
/// An entry's key, times and query.
const ENTRY_BYTES: usize = 512;

/// How long the API server's answers are used.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReadSettings {
    pub ttl: Duration,
    /// How long an answer is valid while the API server gives no other.
    pub max_stale: Duration,
    /// How many answers a second may be renewed with nobody asking for them.
    pub renewal_rate: u32,
}

impl ReadSettings {
    pub(super) fn renewal_period(&self) -> Duration {
        self.ttl.mul_f64(RENEW_AT)
    }

    /// How long an answer that nobody uses is held.
    pub(super) fn retention(&self) -> Duration {
        self.ttl.max(self.max_stale).max(MIN_RETENTION)
    }

    pub(super) fn lifetime_of<T>(&self, answer: &Answer<T>) -> Lifetime {
        match answer {
            Answer::Present(..) => Lifetime {
                refresh_after: self.renewal_period(),
                fresh_for: self.ttl,
                valid_for: self.max_stale.max(self.ttl),
            },
            // A no gives no access, so it may outlast any outage.
            Answer::Absent(_) | Answer::Forbidden(_) => Lifetime {
                refresh_after: Duration::MAX,
                fresh_for: self.ttl,
                valid_for: Duration::MAX,
            },
        }
    }
}

/// What is kept of an object that exists, or of a review that says yes.
pub trait Payload: Clone + Send + Sync + 'static {
    /// In bytes, with what its query holds.
    fn weight(&self) -> usize;

    /// Whose it is, where only the answer can say.
    fn tenant(&self) -> Option<Tenant> {
        None
    }
}

/// `Ok(None)` is a no.
type PendingReply<T> = BoxFuture<'static, Result<Option<T>, StoreError>>;

/// The way to ask the API server about one key, and when its answer was last used.
pub struct ApiRead<T> {
    pub(super) tenant: Tenant,
    pub(super) send: Box<dyn Fn(Option<T>, Overdue) -> PendingReply<T> + Send + Sync>,
    /// Of the request that is under way.
    pub(super) overdue: Overdue,
    last_use: Mutex<LastUse>,
}

/// The greater is the likelier to be wanted by a caller soon.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct LastUse {
    pub by_caller: Option<Instant>,
    pub by_anyone: Instant,
}

impl<T> ApiRead<T> {
    /// `send` is given the last payload.
    pub fn new<F>(
        tenant: Tenant,
        send: impl Fn(Option<T>, Overdue) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Option<T>, StoreError>> + Send + 'static,
    {
        let last_use = Mutex::new(LastUse { by_caller: None, by_anyone: Instant::now() });
        Self {
            tenant,
            send: Box::new(move |last, overdue| Box::pin(send(last, overdue))),
            overdue: Overdue::default(),
            last_use,
        }
    }

    pub(super) fn note_use(&self, priority: Priority) {
        let mut last_use = self.last_use.lock();
        last_use.by_anyone = Instant::now();
        if priority == Priority::Foreground {
            last_use.by_caller = Some(last_use.by_anyone);
        }
    }

    pub(super) fn last_use(&self) -> LastUse {
        *self.last_use.lock()
    }
}

/// A definite answer. Only a yes keeps its query, since a review's holds the caller's token.
#[derive(Clone)]
pub enum Answer<T> {
    Present(T, Arc<ApiRead<T>>),
    /// There is no such object, or the review says no.
    Absent(Tenant),
    /// The daemon itself may not ask.
    Forbidden(Tenant),
}

impl<T> Answer<T> {
    pub fn payload(&self) -> Option<&T> {
        match self {
            Self::Present(payload, _) => Some(payload),
            Self::Absent(_) | Self::Forbidden(_) => None,
        }
    }

    pub fn query(&self) -> Option<&Arc<ApiRead<T>>> {
        match self {
            Self::Present(_, query) => Some(query),
            Self::Absent(_) | Self::Forbidden(_) => None,
        }
    }
}

impl<T: Payload> Refreshable for Answer<T> {
    type Error = ReadOutage;

    fn weight(&self) -> usize {
        ENTRY_BYTES + self.payload().map_or(0, T::weight)
    }

    fn tenant(&self) -> Option<Tenant> {
        Some(match self {
            Self::Present(payload, query) => payload.tenant().unwrap_or(query.tenant),
            Self::Absent(tenant) | Self::Forbidden(tenant) => *tenant,
        })
    }
}

/// A read that gave no answer, or a 403 that is not yet a denial.
#[derive(Clone)]
pub struct ReadOutage {
    pub error: StoreError,
    /// Carried from one failed read to the next.
    pub grace: DenialGrace,
}

impl ReadOutage {
    /// Whether the daemon itself gave the read up, which excuses no use of an old answer.
    pub fn is_own(&self) -> bool {
        matches!(self.error, StoreError::Overloaded(_) | StoreError::TooLarge(_))
    }
}

impl From<Stopping> for ReadOutage {
    fn from(stopping: Stopping) -> Self {
        let error = StoreError::Unavailable(stopping.to_string());
        Self { error, grace: DenialGrace::OF_REQUESTS }
    }
}

/// Whether this is a yes that may still be used while the API server gives no other answer.
pub fn is_valid_yes<T>(loaded: &Loaded<Answer<T>>) -> bool {
    loaded.value.payload().is_some() && loaded.is_valid()
}

/// An answer as its user sees it.
pub fn read_of_answer<T: Payload>(loaded: &Loaded<Answer<T>>) -> Read<T> {
    let value = match &loaded.value {
        Answer::Present(payload, _) => Ok(Some(payload.clone())),
        Answer::Absent(_) => Ok(None),
        Answer::Forbidden(_) => Err(StoreError::Forbidden),
    };
    Read { value, read_at: loaded.asked_at, renewal_error: None }
}

/// The outcome of the last read as its user sees it.
pub fn read_of<T: Payload>(cached: &Cached<Answer<T>>) -> Read<T> {
    match cached {
        Cached::Loaded(loaded) => read_of_answer(loaded),
        Cached::Kept(loaded, failure) if !failure.error.is_own() => {
            Read { renewal_error: Some(failure.error.error.clone()), ..read_of_answer(loaded) }
        }
        Cached::Kept(loaded, _) if loaded.is_fresh() => read_of_answer(loaded),
        Cached::Kept(_, failure) | Cached::Failed(failure) => Read {
            value: Err(failure.error.error.clone()),
            read_at: failure.at,
            renewal_error: None,
        },
    }
}

/// A read that the daemon gave up before it had an outcome.
pub fn unanswered<T>(cause: impl ToString) -> Read<T> {
    let value = Err(StoreError::Overloaded(cause.to_string()));
    Read { value, read_at: Instant::now(), renewal_error: None }
}
