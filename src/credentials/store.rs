//! Where Secrets, ServiceAccounts and their tokens come from.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Dialect, Held};
use crate::support::Secret;

/// The two Secret types that the kubelet reads, each with its data key.
pub const PULL_SECRET_TYPES: [(&str, &str, Dialect); 2] = [
    ("kubernetes.io/dockerconfigjson", ".dockerconfigjson", Dialect::ConfigJson),
    ("kubernetes.io/dockercfg", ".dockercfg", Dialect::Dockercfg),
];

/// `Ok(None)` means that there is no such object.
pub type Stored<'a, T> = BoxFuture<'a, Result<Option<T>, StoreError>>;

pub trait SecretStore: Send + Sync + 'static {
    fn secret<'a>(&'a self, namespace: &'a str, name: &'a str) -> Stored<'a, StoredSecret>;

    fn service_account<'a>(
        &'a self,
        namespace: &'a str,
        name: &'a str,
    ) -> Stored<'a, StoredAccount>;

    /// A new, short-lived token of a ServiceAccount, good for `audience` alone.
    fn token<'a>(
        &'a self,
        namespace: &'a str,
        name: &'a str,
        audience: &'a str,
    ) -> Stored<'a, Secret>;

    /// Whether `secret` would give it without a request.
    fn watches_secret(&self, _namespace: &str, _name: &str) -> bool {
        false
    }

    /// Whether `service_account` would give it without a request.
    fn watches_service_account(&self, _namespace: &str, _name: &str) -> bool {
        false
    }

    fn breaker(&self) -> Arc<CircuitBreaker>;
}

#[derive(Clone, Debug)]
pub struct StoredSecret {
    pub type_name: String,
    /// The value under the key that its type calls for. Empty for any other type.
    pub data: Secret,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct StoredAccount {
    pub uid: String,
    pub pull_secrets: Vec<String>,
    /// Those that no provider reads may be left out.
    pub annotations: BTreeMap<String, String>,
}

impl Held for Arc<StoredAccount> {
    fn weight(&self) -> usize {
        let texts = self.pull_secrets.iter().chain(self.annotations.values());
        128 + texts.map(|text| 96 + text.len()).sum::<usize>()
    }
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum StoreError {
    #[error("forbidden")]
    Forbidden,
    #[error("{0}")]
    Unavailable(String),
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

/// Whether the API server has stopped answering. One call finds that out for all the others.
#[derive(Default)]
pub struct CircuitBreaker {
    presumed_until: Mutex<Option<Instant>>,
}

impl CircuitBreaker {
    pub fn presume_until(&self, time: Instant) {
        let mut until = self.presumed_until.lock();
        *until = until.max(Some(time));
    }

    pub(super) fn is_presumed(&self) -> bool {
        self.presumed_until.lock().is_some_and(|time| Instant::now() < time)
    }

    /// To be called whenever the API server answers anything.
    pub fn end(&self) {
        *self.presumed_until.lock() = None;
    }
}
