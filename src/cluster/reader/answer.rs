//! One answer of the API server, how long it holds, and how to ask for it again.

use std::{sync::Arc, time::Duration};

use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{
    credentials::{DenialGrace, Read, ReadSettings, StoreError},
    sync::{Cached, Lifetime, Loaded, Priority, Refreshable, Stopping, budget::Tenant},
};

pub const READ_TIMEOUT: Duration = Duration::from_secs(5);
/// The share of an answer's life after which it is renewed in the background.
const RENEW_AT: f64 = 0.8;
const MIN_RETENTION: Duration = Duration::from_secs(600);
/// An entry's key, times and query.
const ENTRY_BYTES: usize = 512;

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
    pub(super) send: Box<dyn Fn(Option<T>) -> PendingReply<T> + Send + Sync>,
    last_use: Mutex<LastUse>,
}

/// The greater is the likelier to be wanted by a caller soon.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct LastUse {
    by_caller: Option<Instant>,
    pub by_anyone: Instant,
}

impl<T> ApiRead<T> {
    /// `send` is given the last payload.
    pub fn new<F>(tenant: Tenant, send: impl Fn(Option<T>) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Option<T>, StoreError>> + Send + 'static,
    {
        let last_use = Mutex::new(LastUse { by_caller: None, by_anyone: Instant::now() });
        Self { tenant, send: Box::new(move |last| Box::pin(send(last))), last_use }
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
        Cached::Kept(loaded, failure) => {
            Read { renewal_error: Some(failure.error.error.clone()), ..read_of_answer(loaded) }
        }
        Cached::Failed(failure) => Read {
            value: Err(failure.error.error.clone()),
            read_at: failure.at,
            renewal_error: None,
        },
    }
}

/// A read that the daemon gave up before it had an outcome.
pub fn unanswered<T>(cause: impl ToString) -> Read<T> {
    let value = Err(StoreError::Unavailable(cause.to_string()));
    Read { value, read_at: Instant::now(), renewal_error: None }
}
