//! What a kubelet plugin, cloud identity or credential helper implements.

use std::{collections::BTreeMap, time::Duration};

use futures::future::BoxFuture;

use super::{Account, Login, TokenError};

/// Mints logins for the daemon's own identity. Its caller adds the timeout, the token cache,
/// coalescing, renewal and the limit to namespaces.
pub trait Provider: Send + Sync + 'static {
    /// Shown in answers, errors and metrics, and named by `--source-namespace`.
    fn name(&self) -> &str;

    /// Who the logins stand for, such as a role or a plugin's configuration. Grants are filed under
    /// it, so it must outlast token rotation and differ wherever the access may differ.
    fn identity(&self) -> &[u8];

    /// Whether `repository`, as `host[:port]/path`, is one of this provider's own. Runs on every
    /// look-up, so it does no I/O. `mint` is called for nothing else.
    fn covers(&self, repository: &str) -> bool;

    /// The future is dropped at the timeout.
    fn mint<'a>(&'a self, repository: &'a str) -> BoxFuture<'a, Result<Minted, ProviderError>>;

    /// `Some` if it can also act as a pod's ServiceAccount.
    fn for_accounts(&self) -> Option<&dyn AccountProvider> {
        None
    }
}

/// Mints logins for a ServiceAccount, from its token and annotations.
pub trait AccountProvider: Send + Sync {
    fn terms(&self) -> &AccountTerms;

    /// Why an account with these annotations does not take part, such as "has no annotation x".
    fn objection(&self, annotations: &BTreeMap<String, String>) -> Option<String>;

    fn mint_as<'a>(
        &'a self,
        account: &'a Account,
        repository: &'a str,
    ) -> BoxFuture<'a, Result<Minted, ProviderError>>;
}

pub struct AccountTerms {
    /// The annotations that it reads. They are part of the fingerprint.
    pub annotation_keys: Vec<String>,
    /// Whatever else the logins depend on, besides the account.
    pub identity: Vec<u8>,
    pub own_identity: OwnIdentity,
}

/// When a provider that acts as accounts may act as the daemon instead.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OwnIdentity {
    Never,
    /// For a call that names no pod, as the kubelet runs a plugin for a pod without an account.
    WithoutPod,
    /// Where `--source-namespace` says so, or without `--service-account-tokens`.
    #[cfg_attr(not(any(feature = "aws", feature = "azure", feature = "google")), allow(dead_code))]
    WhenLent,
}

#[derive(Debug)]
pub struct Minted {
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
}

impl From<TokenError> for ProviderError {
    fn from(error: TokenError) -> Self {
        match error {
            TokenError::Unavailable(why) => Self::Unavailable(why),
            TokenError::Refused(why) => Self::Failed(why),
        }
    }
}
