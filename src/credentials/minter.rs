//! Runs a provider under a timeout, and reuses and renews what it mints.

use std::{sync::Arc, time::Duration};

use moka::sync::Cache;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};
use tracing::Instrument;

use super::{Account, Login, Minted, Pattern, Provider, ProviderError, Reuse, pattern::matching};
use crate::{
    metrics,
    support::{Key, bounded_cache},
    sync::{SingleFlight, Ticket},
};

const CAPACITY: u64 = 16 << 20;
/// The share of a token's life after which a new one is minted behind the caller's back.
const RENEW_AT: f64 = 0.75;
/// The share after which it is no longer presented: it could lapse on the way.
const RETIRE_AT: f64 = 0.9;
/// Any tenant can provoke a refusal, so refusals may not force a new token more often than this.
const FORCED_RENEWAL_INTERVAL: Duration = Duration::from_secs(2);

/// One provider, and the leases of all whom it acts for.
pub struct Mint {
    pub provider: Arc<dyn Provider>,
    timeout: Duration,
    leases: Cache<LeaseKey, Arc<Lease>>,
    flights: SingleFlight<LeaseKey, Result<Arc<Lease>, ProviderError>>,
}

/// The account, if any, and the scope.
type LeaseKey = (Option<Key>, String);

/// A provider as one identity: an account's, or the daemon's own.
pub struct Minter {
    mint: Arc<Mint>,
    account: Option<Account>,
    last_forced: Mutex<Option<Instant>>,
}

#[derive(Debug)]
pub struct Lease {
    logins: Vec<(Pattern, Login)>,
    reuse: Reuse,
    /// The repository, registry or nothing, by `reuse`.
    scope: String,
    pub minted_at: Instant,
    lifetime: Duration,
}

impl Lease {
    pub fn logins(&self, repository: &str) -> impl Iterator<Item = &Login> {
        matching(self.logins.iter(), repository).into_iter().map(|(_, login)| login)
    }

    pub fn is_single_use(&self) -> bool {
        self.lifetime.is_zero()
    }

    fn is_past(&self, share: f64) -> bool {
        self.minted_at.elapsed().as_secs_f64() >= self.lifetime.as_secs_f64() * share
    }
}

impl Mint {
    pub fn new(provider: Arc<dyn Provider>, timeout: Duration) -> Arc<Self> {
        let weigh = |lease: &Arc<Lease>| {
            lease.logins.iter().flat_map(|(_, login)| login.parts()).map(<[u8]>::len).sum()
        };
        let leases = bounded_cache(CAPACITY, weigh).build();
        Arc::new(Self { provider, timeout, leases, flights: SingleFlight::default() })
    }
}

impl Minter {
    pub fn new(mint: Arc<Mint>, account: Option<Account>) -> Self {
        Self { mint, account, last_forced: Mutex::default() }
    }

    pub fn provider(&self) -> &dyn Provider {
        &*self.mint.provider
    }

    pub fn account(&self) -> Option<&Account> {
        self.account.as_ref()
    }

    pub async fn lease(self: &Arc<Self>, repository: &str) -> Result<Arc<Lease>, ProviderError> {
        let mut cached = [Reuse::Repository, Reuse::Registry, Reuse::Global]
            .into_iter()
            .filter_map(|reuse| self.mint.leases.get(&self.key(scope(reuse, repository))));
        let registry = scope(Reuse::Registry, repository);
        if let Some(lease) = cached.find(|lease| !lease.is_past(RETIRE_AT)) {
            if lease.is_past(RENEW_AT) {
                self.start(registry, repository);
            }
            return Ok(lease);
        }
        // Most answers serve a whole registry, so share a run by registry and see what it covers.
        let stopped = || Err(ProviderError::Unavailable("the daemon is stopping".to_owned()));
        let mut ticket = self.start(registry, repository);
        match ticket.wait().await.unwrap_or_else(stopped) {
            Ok(lease) if lease.scope == scope(lease.reuse, repository) => Ok(lease),
            Err(error) if ticket.leads || matches!(error, ProviderError::Unavailable(_)) => {
                Err(error)
            }
            _ => self.start(repository, repository).wait().await.unwrap_or_else(stopped),
        }
    }

    /// Gives up a lease that the registry refused. False if a newer one is not to be had yet.
    pub fn discard(&self, lease: &Arc<Lease>) -> bool {
        if lease.is_single_use() {
            return false;
        }
        let key = self.key(&lease.scope);
        if !self.mint.leases.get(&key).is_some_and(|current| Arc::ptr_eq(&current, lease)) {
            return true;
        }
        let mut last_forced = self.last_forced.lock();
        if last_forced.is_some_and(|at| at.elapsed() < FORCED_RENEWAL_INTERVAL) {
            return false;
        }
        *last_forced = Some(Instant::now());
        self.mint.leases.invalidate(&key);
        true
    }

    fn key(&self, scope: &str) -> LeaseKey {
        (self.account().map(Account::key), scope.to_owned())
    }

    fn start(
        self: &Arc<Self>,
        flight: &str,
        repository: &str,
    ) -> Ticket<Result<Arc<Lease>, ProviderError>> {
        self.mint.flights.join(self.key(flight), || self.clone().mint(repository.to_owned()))
    }

    async fn run(&self, repository: &str) -> Result<Minted, ProviderError> {
        match (self.account(), self.provider().for_accounts()) {
            (None, _) => self.provider().mint(repository).await,
            (Some(account), Some(provider)) => provider.mint_as(account, repository).await,
            (Some(account), None) => {
                Err(ProviderError::Failed(format!("it cannot act as {account}")))
            }
        }
    }

    async fn mint(self: Arc<Self>, repository: String) -> Result<Arc<Lease>, ProviderError> {
        let (minted_at, provider) = (Instant::now(), self.provider().name());
        let timed_out = |_| {
            Err(ProviderError::Unavailable(format!(
                "timed out after {:?} (--provider-timeout)",
                self.mint.timeout
            )))
        };
        let span = tracing::debug_span!("provider", name = provider);
        let minted = timeout(self.mint.timeout, self.run(&repository))
            .instrument(span)
            .await
            .unwrap_or_else(timed_out);
        metrics::provider_request(provider, minted.is_ok());
        let minted = minted.inspect_err(|error| {
            let account = self.account().map(tracing::field::display);
            tracing::warn!(provider, account, %error, "credential provider failed");
        })?;
        let logins = minted
            .logins
            .into_iter()
            .filter_map(|(key, login)| Some((Pattern::from_key(&key)?, login)));
        let lease = Arc::new(Lease {
            logins: logins.collect(),
            reuse: minted.reuse,
            scope: scope(minted.reuse, &repository).to_owned(),
            minted_at,
            lifetime: minted.lifetime,
        });
        if !lease.is_single_use() {
            self.mint.leases.insert(self.key(&lease.scope), lease.clone());
        }
        Ok(lease)
    }
}

fn scope(reuse: Reuse, repository: &str) -> &str {
    match reuse {
        Reuse::Repository => repository,
        Reuse::Registry => repository.split('/').next().unwrap_or(repository),
        Reuse::Global => "",
    }
}
