//! What all requests to registries share, and how a session is built from it.

use std::{sync::Arc, time::Duration};

use moka::{policy::EvictionPolicy, sync::Cache};

use super::{
    Error, Hosts, RetryPolicy, Session, Transport,
    auth::Authenticator,
    challenges::{Challenges, HostChallenge, RepositoryChallenges},
    exchange::{Exchange, HttpClient, Scheme},
    health::HostHealth,
    request::Requester,
    throttle::Throttles,
    tokens::BearerTokens,
};
use crate::{credentials::Access, sync::budget::Budget};

const MAX_KNOWN_HOSTS: u64 = 1024;

/// The operator's settings for the registry client.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// For one request.
    pub timeout: Duration,
    /// A token outlives the password it was issued for, so it is reused no longer than a grant.
    pub max_token_age: Duration,
    /// Whether a loopback registry that does not speak TLS is reached without.
    pub loopback_http: bool,
}

/// The daemon's one client for all registries.
pub struct Client {
    http: Arc<HttpClient>,
    known_hosts: Cache<String, KnownHost>,
    challenges: Arc<RepositoryChallenges>,
    tokens: Arc<BearerTokens>,
}

/// What has been learnt about one registry host, whoever asked.
#[derive(Clone, Default)]
struct KnownHost {
    scheme: Arc<Scheme>,
    challenge: Arc<HostChallenge>,
    health: Arc<HostHealth>,
}

impl Client {
    pub fn new(
        settings: Settings,
        hosts: Hosts,
        transport: impl Transport,
        budget: Arc<Budget>,
    ) -> Arc<Self> {
        let http = HttpClient {
            transport: Box::new(transport),
            hosts,
            budget,
            throttles: Throttles::new(),
            timeout: settings.timeout,
            loopback_http: settings.loopback_http,
        };
        Arc::new(Self {
            http: Arc::new(http),
            known_hosts: Cache::builder()
                .max_capacity(MAX_KNOWN_HOSTS)
                .eviction_policy(EvictionPolicy::lru())
                .build(),
            challenges: Arc::default(),
            tokens: Arc::new(BearerTokens::new(settings.max_token_age)),
        })
    }

    pub fn session(&self, access: &Access, retry_policy: RetryPolicy) -> Session {
        let root = access.endpoint().api_root.as_deref().unwrap_or_default();
        // Or one insecure scope would take TLS from the rest of its host.
        let security = if access.endpoint().may_lack_tls { " insecure" } else { "" };
        let key = [access.host(), root, security].concat();
        let host = self.known_hosts.get_with(key, KnownHost::default);
        let exchange = Arc::new(Exchange::new(self.http.clone(), access.clone(), host.scheme));
        let challenges = Challenges::new(exchange.clone(), host.challenge, self.challenges.clone());
        let authenticator = Authenticator::new(exchange.clone(), challenges, self.tokens.clone());
        Session::new(Requester::new(exchange, authenticator, host.health, retry_policy))
    }

    pub fn hosts(&self) -> &Hosts {
        &self.http.hosts
    }

    pub fn timeout(&self) -> Duration {
        self.http.timeout
    }

    /// Fails if the pulls left to this credential should be kept for callers.
    pub fn check_reserve(&self, access: &Access) -> Result<(), Error> {
        self.http.throttles.check_reserve(access)
    }

    pub fn report_metrics(&self) {
        self.http.throttles.report();
    }
}
