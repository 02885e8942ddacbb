//! The registry protocol: HTTP, token exchange, mirrors, the address guard and digest checks.
//!
//! Every request is made for an [`Access`], and nothing here remembers a credential by host.

mod auth;
mod call;
pub mod challenge;
mod error;
mod exchange;
mod guard;
mod host;
mod hosts;
pub mod hosts_dir;
pub mod limits;
pub mod link;
mod outage;
mod pull;
mod referrers;
mod request;
mod tags;
mod throttle;
mod token;
mod transport;
mod verdict;

use std::{sync::Arc, time::Duration};

pub use error::{Error, Refusal};
pub use hosts::{Endpoints, HostRule, Hosts, MirrorCredentials};
use moka::sync::Cache;
pub use referrers::Referrers;
pub use tags::Progress;
pub use throttle::RetryPolicy;
pub use transport::{HttpTransport, Transport};
use url::Url;
pub use verdict::{Approach, Granted, Verdict};

pub use crate::support::tls::Roots;
use crate::{
    credentials::Access,
    support::{Key, bounded_cache},
    sync::budget::{Budget, Reservation},
};

const MAX_KNOWN_HOSTS: u64 = 1024;
const CHALLENGES_CAPACITY: u64 = 2 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// For one request.
    pub timeout: Duration,
    /// A token outlives the password it was issued for, so it is reused no longer than a grant.
    pub max_token_age: Duration,
    /// Whether a loopback registry that does not speak TLS is reached without.
    pub loopback_http: bool,
}

pub struct Client {
    settings: Settings,
    hosts: Hosts,
    budget: Arc<Budget>,
    transport: Box<dyn Transport>,
    known_hosts: Cache<String, Arc<host::Host>>,
    /// Of repositories that named one other than their host's.
    challenges: Cache<Key, challenge::Challenge>,
    tokens: token::Tokens,
    throttles: throttle::Throttles,
}

/// Requests made with one credential, for one subject at one endpoint.
#[derive(Clone)]
pub struct Session {
    client: Arc<Client>,
    access: Access,
    host: Arc<host::Host>,
    retry_policy: RetryPolicy,
}

impl Client {
    pub fn new(
        settings: Settings,
        hosts: Hosts,
        transport: impl Transport,
        budget: Arc<Budget>,
    ) -> Arc<Self> {
        Arc::new(Self {
            settings,
            hosts,
            budget,
            transport: Box::new(transport),
            known_hosts: Cache::builder()
                .max_capacity(MAX_KNOWN_HOSTS)
                .eviction_policy(moka::policy::EvictionPolicy::lru())
                .build(),
            challenges: bounded_cache(CHALLENGES_CAPACITY, challenge::Challenge::weight).build(),
            tokens: token::Tokens::new(settings.max_token_age),
            throttles: throttle::Throttles::new(),
        })
    }

    pub fn session(self: &Arc<Self>, access: &Access, retry_policy: RetryPolicy) -> Session {
        let root = access.endpoint().api_root.as_deref().unwrap_or_default();
        let host = self.known_hosts.get_with([access.host(), root].concat(), Arc::default);
        Session { client: self.clone(), access: access.clone(), host, retry_policy }
    }

    pub fn hosts(&self) -> &Hosts {
        &self.hosts
    }

    pub fn timeout(&self) -> Duration {
        self.settings.timeout
    }

    /// An empty reservation, charged to whoever `access` is for.
    pub fn account(&self, access: &Access) -> Reservation {
        self.budget.account(access.tenant())
    }

    /// Fails if the pulls left to this credential should be kept for callers.
    pub fn check_reserve(&self, access: &Access) -> Result<(), Error> {
        self.throttles.check_reserve(access)
    }

    pub fn report_metrics(&self) {
        self.throttles.report();
    }
}

impl Session {
    pub fn access(&self) -> &Access {
        &self.access
    }

    pub fn retry_policy(&self) -> RetryPolicy {
        self.retry_policy
    }

    fn account(&self) -> Reservation {
        self.client.account(&self.access)
    }

    fn repository_url(&self, resource: &str) -> Result<Url, Error> {
        let repository = self.access.repository();
        let mut url = self.url(&format!("{}/{resource}", repository.path()))?;
        if self.access.mirror().is_some() {
            url.query_pairs_mut().append_pair("ns", repository.registry());
        }
        Ok(url)
    }

    fn url(&self, path: &str) -> Result<Url, Error> {
        let (endpoint, host) = (self.access.endpoint(), self.access.host());
        let is_plain = endpoint.plain_http || self.client.hosts.is_plain_http(host);
        let scheme = if is_plain { "http" } else { "https" };
        let root = endpoint.api_root.as_deref().unwrap_or("/v2");
        Url::parse(&format!("{scheme}://{host}{root}/{path}")).map_err(|error| {
            Error::NotAllowed(format!("{host} is not an address that can be dialled: {error}"))
        })
    }
}
