//! What a refresh cache holds for one key, and how long that may be used.

use std::time::Duration;

use tokio::time::Instant;

use crate::sync::budget::Tenant;

/// A value that a [`RefreshCache`](super::RefreshCache) can hold.
///
/// A definite no, such as "not found", is a value too, since it must replace an earlier yes.
pub trait Refreshable: Clone + Send + Sync + 'static {
    /// A load that gave no answer. It leaves a valid value in place.
    type Error: Clone + From<Stopping> + Send + Sync + 'static;

    /// The bytes of memory that it holds.
    fn weight(&self) -> usize;

    /// Whose share of the cache it takes. Without a tenant it is limited only by the capacity.
    fn tenant(&self) -> Option<Tenant> {
        None
    }
}

/// The task of a load was torn down, as it is at exit.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("the daemon is stopping")]
pub struct Stopping;

/// The three ages at which the use of a value changes.
#[derive(Clone, Copy, Debug)]
pub struct Lifetime {
    /// From this age, a use of the value also starts a load in the background.
    pub refresh_after: Duration,
    /// From this age, a caller waits for the load.
    pub fresh_for: Duration,
    /// Up to this age, the value is used when the load fails.
    pub valid_for: Duration,
}

impl Lifetime {
    /// For a value that is neither refreshed ahead nor used past its time.
    pub fn fixed(length: Duration) -> Self {
        Self { refresh_after: length, fresh_for: length, valid_for: length }
    }
}

/// A value with its age.
#[derive(Clone)]
pub struct Loaded<V> {
    pub value: V,
    /// When it was asked for. Its age counts from here, so a slow reply extends nothing.
    pub asked_at: Instant,
    /// `None` if it is not to be stored.
    pub(super) lifetime: Option<Lifetime>,
}

impl<V> Loaded<V> {
    pub fn new(value: V, asked_at: Instant, lifetime: Lifetime) -> Self {
        Self { value, asked_at, lifetime: Some(lifetime) }
    }

    /// A value for those who wait for this load, and for nobody after them.
    pub fn uncached(value: V) -> Self {
        Self { value, asked_at: Instant::now(), lifetime: None }
    }

    pub fn is_fresh(&self) -> bool {
        self.lifetime.is_some_and(|lifetime| self.asked_at.elapsed() < lifetime.fresh_for)
    }

    pub fn is_valid(&self) -> bool {
        self.lifetime.is_some_and(|lifetime| self.asked_at.elapsed() < lifetime.valid_for)
    }

    fn is_ageing(&self) -> bool {
        self.lifetime.is_some_and(|lifetime| self.asked_at.elapsed() >= lifetime.refresh_after)
    }
}

/// The last of the loads of one key that have failed in a row.
#[derive(Clone)]
pub struct LoadFailure<E> {
    pub error: E,
    pub at: Instant,
    /// How many failed just before it.
    pub(super) earlier_failures: usize,
    pub(super) backoff: Duration,
}

/// How the last load of one key ended.
pub enum Cached<V: Refreshable> {
    /// It gave this value.
    Loaded(Loaded<V>),
    /// It failed, and this earlier value was still valid then.
    Kept(Loaded<V>, LoadFailure<V::Error>),
    /// It failed, and there was no valid value.
    Failed(LoadFailure<V::Error>),
}

impl<V: Refreshable> Cached<V> {
    /// The value, whatever its age.
    pub fn loaded(&self) -> Option<&Loaded<V>> {
        match self {
            Self::Loaded(loaded) | Self::Kept(loaded, _) => Some(loaded),
            Self::Failed(_) => None,
        }
    }

    pub fn failure(&self) -> Option<&LoadFailure<V::Error>> {
        match self {
            Self::Loaded(_) => None,
            Self::Kept(_, failure) | Self::Failed(failure) => Some(failure),
        }
    }

    /// What those who waited for the load are given.
    pub fn result(&self) -> Result<V, V::Error> {
        match self {
            Self::Loaded(loaded) | Self::Kept(loaded, _) => Ok(loaded.value.clone()),
            Self::Failed(failure) => Err(failure.error.clone()),
        }
    }

    /// The value, if a caller need not wait for a load: it is fresh, or valid during a back-off.
    pub fn usable(&self) -> Option<&V> {
        let loaded = self.loaded()?;
        if loaded.is_fresh() || (self.is_backing_off() && loaded.is_valid()) {
            Some(&loaded.value)
        } else {
            None
        }
    }

    /// Whether a use of the value should start a load in the background.
    pub fn is_due(&self) -> bool {
        self.loaded().is_some_and(Loaded::is_ageing) && !self.is_backing_off()
    }

    pub fn is_backing_off(&self) -> bool {
        self.failure().is_some_and(|failure| failure.at.elapsed() < failure.backoff)
    }
}
