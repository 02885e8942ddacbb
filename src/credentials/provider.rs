//! What a kubelet plugin, cloud identity or credential helper implements.

use std::{collections::BTreeMap, time::Duration};

use futures::future::BoxFuture;

use super::{Account, Login, TokenError};
use crate::support::Key;

/// Issues logins for the daemon's own identity. Its caller adds the timeout, the token cache,
/// coalescing, renewal and the limit to namespaces.
pub trait Provider: Send + Sync + 'static {
    /// Shown in answers, errors and metrics, and named by `--source-namespace`.
    fn name(&self) -> &str;

    fn identity(&self) -> ProviderIdentity;

    /// Whether `repository`, as `host[:port]/path`, is one of this provider's own. Runs on every
    /// look-up, so it does no I/O. `issue` is called for nothing else.
    fn covers(&self, repository: &str) -> bool;

    /// The future is dropped at the timeout.
    fn issue<'a>(&'a self, repository: &'a str) -> BoxFuture<'a, Result<Issued, ProviderError>>;

    /// `Some` if it can also act as a pod's ServiceAccount.
    fn for_accounts(&self) -> Option<&dyn AccountProvider> {
        None
    }
}

/// Who a provider's logins stand for. Grants are stored under it, so it outlasts token rotation and
/// restarts, and changes with any setting that may change the access.
#[derive(Clone, Debug)]
pub enum ProviderIdentity {
    /// One that the settings name, such as a role's ARN. It is the same for every daemon.
    #[cfg_attr(not(any(feature = "aws", feature = "azure", feature = "google")), allow(dead_code))]
    Named(String),
    /// One that is found where the daemon runs, such as a node's role. Two daemons with equal
    /// settings may differ in access, so neither may use the other's grants.
    Ambient(Key),
}

impl ProviderIdentity {
    pub(super) fn as_bytes(&self) -> &[u8] {
        match self {
            Self::Named(name) => name.as_bytes(),
            Self::Ambient(key) => &key.0,
        }
    }
}

/// Issues logins for a ServiceAccount, from its token and annotations.
pub trait AccountProvider: Send + Sync {
    fn terms(&self) -> &AccountTerms;

    /// Why an account with these annotations does not take part, such as "has no annotation x".
    fn objection(&self, annotations: &BTreeMap<String, String>) -> Option<String>;

    fn issue_as<'a>(
        &'a self,
        account: &'a Account,
        repository: &'a str,
    ) -> BoxFuture<'a, Result<Issued, ProviderError>>;
}

/// How a provider uses a pod's ServiceAccount.
pub struct AccountTerms {
    /// The annotations that it reads. They are part of the fingerprint.
    pub annotation_keys: Vec<String>,
    /// Whatever else the logins depend on, besides the account.
    pub identity: ProviderIdentity,
    pub own_identity: OwnIdentity,
}

/// When a provider that acts as accounts may act as the daemon instead.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OwnIdentity {
    Never,
    /// For a call that names no pod, as the kubelet runs a plugin for a pod without an account.
    WithoutPod,
    /// Where `--source-namespace` says so, or without a cluster.
    #[cfg_attr(not(any(feature = "aws", feature = "azure", feature = "google")), allow(dead_code))]
    WhenAllowed,
}

/// What one run of a provider returned.
#[derive(Debug)]
pub struct Issued {
    /// Each login under its Docker config key. Those whose key matches a repository are tried, in the
    /// kubelet's order. May be empty.
    pub logins: Vec<(String, Login)>,
    pub reuse: Reuse,
    /// How long the logins stay valid. Zero means that they are not cached.
    pub lifetime: Duration,
}

/// Which later look-ups the same logins serve: a plugin's `cacheKeyType`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reuse {
    Repository,
    Registry,
    Global,
}

/// The message goes to callers and logs, so it holds no credential and no raw output.
#[derive(Clone, Debug, thiserror::Error)]
pub enum ProviderError {
    /// A timeout, connection failure, 429 or 5xx. An earlier answer may be served as stale.
    #[error("{0}")]
    Unavailable(String),
    /// The identity was refused, or the provider is broken or misconfigured.
    #[error("{0}")]
    Failed(String),
    /// A program exited with an error, which does not tell an outage from a refusal.
    #[error("{0}")]
    Exited(String),
}

impl ProviderError {
    /// The same kind of error, with its message rewritten.
    #[cfg(any(feature = "aws", feature = "google"))]
    pub(super) fn map_message(self, rewrite: impl FnOnce(String) -> String) -> Self {
        match self {
            Self::Unavailable(message) => Self::Unavailable(rewrite(message)),
            Self::Failed(message) => Self::Failed(rewrite(message)),
            Self::Exited(message) => Self::Exited(rewrite(message)),
        }
    }
}

impl From<TokenError> for ProviderError {
    fn from(error: TokenError) -> Self {
        match error {
            TokenError::Unavailable(why) => Self::Unavailable(why),
            TokenError::Refused(why) => Self::Failed(why),
        }
    }
}
