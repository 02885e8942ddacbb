//! Where Secrets, ServiceAccounts and their tokens come from.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::future::BoxFuture;
use tokio::time::Instant;

use super::PullSecret;
use crate::{support::Secret, sync::Priority};

/// Pull secrets and ServiceAccounts, as last read from the API server.
///
/// A `cached_` method gives what the one after it would, if that needs no wait.
pub trait SecretStore: Send + Sync + 'static {
    fn cached_secret(
        &self,
        namespace: &str,
        name: &str,
        purpose: ReadPurpose,
    ) -> Option<Read<Arc<PullSecret>>>;

    fn secret<'a>(
        &'a self,
        namespace: &'a str,
        name: &'a str,
        purpose: ReadPurpose,
    ) -> BoxFuture<'a, Read<Arc<PullSecret>>>;

    fn cached_service_account(
        &self,
        namespace: &str,
        name: &str,
        purpose: ReadPurpose,
    ) -> Option<Read<Arc<StoredAccount>>>;

    fn service_account<'a>(
        &'a self,
        namespace: &'a str,
        name: &'a str,
        purpose: ReadPurpose,
    ) -> BoxFuture<'a, Read<Arc<StoredAccount>>>;

    /// Whether reads wait in the daemon's own queue, while the API server answers.
    fn is_backlogged(&self) -> bool;
}

/// `Ok(None)` means that there is no such ServiceAccount.
pub type IssuedToken<'a> = BoxFuture<'a, Result<Option<Secret>, StoreError>>;

/// Issues the tokens of ServiceAccounts.
pub trait TokenSource: Send + Sync + 'static {
    /// A new, short-lived token, good for `audience` alone.
    fn token<'a>(&'a self, namespace: &'a str, name: &'a str, audience: &'a str)
    -> IssuedToken<'a>;
}

/// How recent an answer of the API server must be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reading {
    /// Within the TTL, for what may be a hit.
    Reuse,
    /// Within a second, because a caller is about to be refused or warming looks for a change.
    Again,
}

/// Why an answer is wanted, which decides how old it may be and how long the wait for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ReadPurpose {
    pub reading: Reading,
    pub priority: Priority,
}

/// What the API server last said of one object or caller.
#[derive(Clone)]
pub struct Read<T> {
    /// `Ok(None)` means that there is no such object.
    pub value: Result<Option<T>, StoreError>,
    /// When the API server was asked for `value`.
    pub read_at: Instant,
    /// Why `value` could not be renewed, so that it may be out of date.
    pub renewal_error: Option<StoreError>,
}

/// What is kept of a ServiceAccount.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StoredAccount {
    pub uid: String,
    pub pull_secrets: Vec<String>,
    /// Those that no provider reads may be left out.
    pub annotations: BTreeMap<String, String>,
}

impl StoredAccount {
    /// The bytes of memory that it holds.
    pub fn weight(&self) -> usize {
        let texts = self.pull_secrets.iter().chain(self.annotations.values());
        128 + texts.map(|text| 96 + text.len()).sum::<usize>()
    }
}

/// Why the API server did not give what it was asked for.
#[derive(Clone, Debug, thiserror::Error)]
pub enum StoreError {
    #[error("forbidden")]
    Forbidden,
    #[error("{0}")]
    Unavailable(String),
    /// The daemon gave the read up for its own load.
    #[error("{0}")]
    Overloaded(String),
    /// The reply is past a limit.
    #[error("{0}")]
    TooLarge(String),
}

/// Tells a restarting API server from a denial. Such a server forbids everything until it has
/// loaded its roles, so a 403 for what was allowed before is an outage until it has lasted.
#[derive(Clone, Copy, Debug)]
pub struct DenialGrace {
    length: Duration,
    first_403: Option<Instant>,
}

impl DenialGrace {
    /// For a single request: a read by name, a review or a token.
    pub const OF_REQUESTS: Self = Self::new(Duration::from_secs(10));

    pub const fn new(length: Duration) -> Self {
        Self { length, first_403: None }
    }

    /// Starts the grace period, unless an earlier 403 has.
    pub fn note_403(&mut self) {
        self.first_403.get_or_insert_with(Instant::now);
    }

    pub fn is_over(&self) -> bool {
        self.first_403.is_some_and(|at| at.elapsed() >= self.length)
    }
}
