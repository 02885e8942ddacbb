//! What a kubelet plugin, cloud identity or credential helper implements.

use std::time::Duration;

use futures::future::BoxFuture;

use super::Login;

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
