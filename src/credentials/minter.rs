//! Runs a provider under a timeout, and reuses and renews what it mints.

use std::{sync::Arc, time::Duration};

use moka::sync::Cache;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};
use tracing::Instrument;

use super::{Login, Pattern, Provider, ProviderError, Reuse, pattern::matching};
use crate::{
    metrics,
    support::{SingleFlight, Ticket, bounded_cache},
};

const CAPACITY: u64 = 4 << 20;
/// The share of a token's life after which a new one is minted behind the caller's back.
const RENEW_AT: f64 = 0.75;
/// The share after which it is no longer presented: it could lapse on the way.
const RETIRE_AT: f64 = 0.9;
/// Any tenant can provoke a refusal, so refusals may not force a new token more often than this.
const FORCED_RENEWAL_INTERVAL: Duration = Duration::from_secs(2);

pub struct Minter {
    provider: Arc<dyn Provider>,
    timeout: Duration,
    leases: Cache<String, Arc<Lease>>,
    flights: SingleFlight<String, Result<Arc<Lease>, ProviderError>>,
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

impl Minter {
    pub fn new(provider: Arc<dyn Provider>, timeout: Duration) -> Self {
        let weigh = |lease: &Arc<Lease>| {
            lease.logins.iter().flat_map(|(_, login)| login.parts()).map(<[u8]>::len).sum()
        };
        let leases = bounded_cache(CAPACITY, weigh).build();
        Self {
            provider,
            timeout,
            leases,
            flights: SingleFlight::default(),
            last_forced: Mutex::default(),
        }
    }

    pub fn provider(&self) -> &dyn Provider {
        &*self.provider
    }

    pub async fn lease(self: &Arc<Self>, repository: &str) -> Result<Arc<Lease>, ProviderError> {
        let mut cached = [Reuse::Repository, Reuse::Registry, Reuse::Global]
            .into_iter()
            .filter_map(|reuse| self.leases.get(scope(reuse, repository)));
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
        if !self.leases.get(&lease.scope).is_some_and(|current| Arc::ptr_eq(&current, lease)) {
            return true;
        }
        let mut last_forced = self.last_forced.lock();
        if last_forced.is_some_and(|at| at.elapsed() < FORCED_RENEWAL_INTERVAL) {
            return false;
        }
        *last_forced = Some(Instant::now());
        self.leases.invalidate(&lease.scope);
        true
    }

    fn start(
        self: &Arc<Self>,
        flight: &str,
        repository: &str,
    ) -> Ticket<Result<Arc<Lease>, ProviderError>> {
        self.flights.join(flight.to_owned(), || self.clone().mint(repository.to_owned()))
    }

    async fn mint(self: Arc<Self>, repository: String) -> Result<Arc<Lease>, ProviderError> {
        let minted_at = Instant::now();
        let timed_out = |_| {
            Err(ProviderError::Unavailable(format!(
                "timed out after {:?} (--provider-timeout)",
                self.timeout
            )))
        };
        let span = tracing::debug_span!("provider", name = self.provider.name());
        let minted = timeout(self.timeout, self.provider.mint(&repository))
            .instrument(span)
            .await
            .unwrap_or_else(timed_out);
        metrics::provider_request(self.provider.name(), minted.is_ok());
        let minted = minted.inspect_err(|error| {
            tracing::warn!(provider = self.provider.name(), %error, "credential provider failed");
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
            self.leases.insert(lease.scope.clone(), lease.clone());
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
