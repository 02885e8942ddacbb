//! Runs a provider under a timeout, and reuses and renews what it issues.

use std::{sync::Arc, time::Duration};

use backon::ExponentialBuilder;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};
use tracing::Instrument;

use super::{Account, Issued, Login, Pattern, Provider, ProviderError, Reuse, pattern::matching};
use crate::{
    metrics,
    support::Key,
    sync::{
        Cached, Lifetime, Loaded, RefreshCache, RefreshSettings, Refreshable, Stopping, Ticket,
    },
};

const CAPACITY: u64 = 16 << 20;
/// The share of a token's life after which a new one is asked for in the background.
const RENEW_AT: f64 = 0.75;
/// The share after which it is no longer presented: it could lapse on the way.
const RETIRE_AT: f64 = 0.9;
/// Any tenant can provoke a refusal, so refusals may not force a new token more often than this.
const FORCED_RENEWAL_INTERVAL: Duration = Duration::from_secs(2);
/// How long a lease that could not be renewed is used before the provider is run again.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_secs(1))
    .with_max_delay(Duration::from_secs(30));

/// One provider, and the leases of all whom it acts for.
pub struct CachedProvider {
    pub provider: Arc<dyn Provider>,
    timeout: Duration,
    leases: Arc<RefreshCache<LoginsKey, Arc<IssuedLogins>>>,
}

/// The account, if any, and the scope.
type LoginsKey = (Option<Key>, String);

/// A provider as one identity: an account's, or the daemon's own.
pub struct ActingProvider {
    cached: Arc<CachedProvider>,
    account: Option<Account>,
    last_forced: Mutex<Option<Instant>>,
}

/// The logins that one run of a provider gave.
#[derive(Debug)]
pub struct IssuedLogins {
    logins: Vec<(Pattern, Login)>,
    reuse: Reuse,
    /// The repository, registry or nothing, by `reuse`.
    scope: String,
    pub issued_at: Instant,
    lifetime: Duration,
}

impl IssuedLogins {
    pub fn logins(&self, repository: &str) -> impl Iterator<Item = &Login> {
        matching(self.logins.iter(), repository).into_iter().map(|(_, login)| login)
    }

    pub fn is_single_use(&self) -> bool {
        self.lifetime.is_zero()
    }

    fn loaded(self: &Arc<Self>) -> Loaded<Arc<Self>> {
        let refresh_after = self.lifetime.mul_f64(RENEW_AT);
        let lifetime =
            Lifetime { refresh_after, ..Lifetime::fixed(self.lifetime.mul_f64(RETIRE_AT)) };
        Loaded::new(self.clone(), self.issued_at, lifetime)
    }
}

impl Refreshable for Arc<IssuedLogins> {
    type Error = ProviderError;

    fn weight(&self) -> usize {
        self.logins.iter().flat_map(|(_, login)| login.parts()).map(<[u8]>::len).sum()
    }
}

impl From<Stopping> for ProviderError {
    fn from(stopping: Stopping) -> Self {
        Self::Unavailable(stopping.to_string())
    }
}

impl CachedProvider {
    pub fn new(provider: Arc<dyn Provider>, timeout: Duration) -> Arc<Self> {
        let settings =
            RefreshSettings { capacity: CAPACITY, backoff: BACKOFF, ..Default::default() };
        Arc::new(Self { provider, timeout, leases: RefreshCache::new(settings) })
    }
}

impl ActingProvider {
    pub fn new(cached: Arc<CachedProvider>, account: Option<Account>) -> Self {
        Self { cached, account, last_forced: Mutex::default() }
    }

    pub fn provider(&self) -> &dyn Provider {
        &*self.cached.provider
    }

    pub fn account(&self) -> Option<&Account> {
        self.account.as_ref()
    }

    pub async fn lease(
        self: &Arc<Self>,
        repository: &str,
    ) -> Result<Arc<IssuedLogins>, ProviderError> {
        for reuse in [Reuse::Repository, Reuse::Registry, Reuse::Global] {
            let key = self.key(scope(reuse, repository));
            if let Some(cached) = self.cached.leases.peek(&key)
                && let Some(lease) = cached.usable()
            {
                if cached.is_due() {
                    self.refresh(&lease.scope, Some(&cached), repository);
                }
                return Ok(lease.clone());
            }
        }
        // Most answers serve a whole registry, so share a run by registry and see what it covers.
        let mut ticket = self.refresh(scope(Reuse::Registry, repository), None, repository);
        match ticket.wait().await.ok_or(Stopping)?.result() {
            Ok(lease) if lease.scope == scope(lease.reuse, repository) => Ok(lease),
            Err(error) if ticket.leads || matches!(error, ProviderError::Unavailable(_)) => {
                Err(error)
            }
            _ => self.refresh(repository, None, repository).wait().await.ok_or(Stopping)?.result(),
        }
    }

    /// Whether a login for `repository` has to wait for a run that is under way.
    pub fn is_awaited(&self, repository: &str) -> bool {
        let leases = &self.cached.leases;
        let keys = [Reuse::Repository, Reuse::Registry, Reuse::Global]
            .map(|reuse| self.key(scope(reuse, repository)));
        keys.iter().any(|key| leases.is_loading(key))
            && keys.iter().filter_map(|key| leases.peek(key)).all(|held| held.usable().is_none())
    }

    /// Gives up a lease that the registry refused. False if a newer one is not to be had yet.
    pub fn discard(&self, lease: &Arc<IssuedLogins>) -> bool {
        if lease.is_single_use() {
            return false;
        }
        let mut is_too_soon = false;
        self.cached.leases.discard(&self.key(&lease.scope), |current| {
            if !Arc::ptr_eq(current, lease) {
                return false;
            }
            let mut last_forced = self.last_forced.lock();
            is_too_soon = last_forced.is_some_and(|at| at.elapsed() < FORCED_RENEWAL_INTERVAL);
            if !is_too_soon {
                *last_forced = Some(Instant::now());
            }
            !is_too_soon
        });
        !is_too_soon
    }

    fn key(&self, scope: &str) -> LoginsKey {
        (self.account().map(Account::key), scope.to_owned())
    }

    /// Runs the provider for `repository`, once for all who expect a lease of the same scope.
    fn refresh(
        self: &Arc<Self>,
        expected_scope: &str,
        seen: Option<&Cached<Arc<IssuedLogins>>>,
        repository: &str,
    ) -> Ticket<Arc<Cached<Arc<IssuedLogins>>>> {
        self.cached.leases.refresh(&self.key(expected_scope), seen, |_| {
            self.clone().load(expected_scope.to_owned(), repository.to_owned())
        })
    }

    async fn load(
        self: Arc<Self>,
        expected_scope: String,
        repository: String,
    ) -> Result<Loaded<Arc<IssuedLogins>>, ProviderError> {
        let lease = self.new_lease(&repository).await?;
        if lease.is_single_use() {
            return Ok(Loaded::uncached(lease));
        }
        if lease.scope == expected_scope {
            return Ok(lease.loaded());
        }
        self.cached.leases.insert(&self.key(&lease.scope), lease.loaded());
        Ok(Loaded::uncached(lease))
    }

    async fn run(&self, repository: &str) -> Result<Issued, ProviderError> {
        match (self.account(), self.provider().for_accounts()) {
            (None, _) => self.provider().issue(repository).await,
            (Some(account), Some(provider)) => provider.issue_as(account, repository).await,
            (Some(account), None) => {
                Err(ProviderError::Failed(format!("it cannot act as {account}")))
            }
        }
    }

    async fn new_lease(&self, repository: &str) -> Result<Arc<IssuedLogins>, ProviderError> {
        let issued_at = Instant::now();
        let provider = self.provider().name();
        let timed_out = |_| {
            Err(ProviderError::Unavailable(format!(
                "timed out after {:?} (--provider-timeout)",
                self.cached.timeout
            )))
        };
        let span = tracing::debug_span!("provider", name = provider);
        let issued = timeout(self.cached.timeout, self.run(repository))
            .instrument(span)
            .await
            .unwrap_or_else(timed_out);
        metrics::provider_request(provider, issued.is_ok());
        let issued = issued.inspect_err(|error| {
            let account = self.account().map(tracing::field::display);
            tracing::warn!(provider, account, %error, "credential provider failed");
        })?;
        let logins = issued
            .logins
            .into_iter()
            .filter_map(|(key, login)| Some((Pattern::from_key(&key)?, login)));
        Ok(Arc::new(IssuedLogins {
            logins: logins.collect(),
            reuse: issued.reuse,
            scope: scope(issued.reuse, repository).to_owned(),
            issued_at,
            lifetime: issued.lifetime,
        }))
    }
}

fn scope(reuse: Reuse, repository: &str) -> &str {
    match reuse {
        Reuse::Repository => repository,
        Reuse::Registry => repository.split('/').next().unwrap_or(repository),
        Reuse::Global => "",
    }
}
