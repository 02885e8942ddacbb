//! The registry protocol: HTTP, token exchange, mirrors, the address guard and digest checks.
//!
//! Every request is made for an [`Access`], and nothing here remembers a credential by host.

mod auth;
pub mod challenge;
mod error;
mod exchange;
mod guard;
mod host;
mod hosts;
pub mod hosts_dir;
pub mod limits;
pub mod link;
mod pull;
mod referrers;
mod tags;
mod throttle;
mod token;
mod transport;
mod verdict;

use std::{sync::Arc, time::Duration};

pub use error::{Error, Refusal};
pub use hosts::{HostRule, Hosts};
use moka::sync::Cache;
pub use tags::Progress;
pub use transport::{HttpTransport, Roots, Transport};
use url::Url;
pub use verdict::{Approach, Granted, Verdict};

use crate::{
    credentials::Access,
    support::{Key, bounded_cache, budget::Budget},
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

    pub fn hosts(&self) -> &Hosts {
        &self.hosts
    }

    pub fn timeout(&self) -> Duration {
        self.settings.timeout
    }

    /// Fails if the pulls left to this credential should be kept for callers.
    pub fn check_reserve(&self, access: &Access) -> Result<(), Error> {
        self.throttles.check_reserve(access)
    }

    pub fn report_metrics(&self) {
        self.throttles.report();
    }

    fn host(&self, access: &Access) -> Arc<host::Host> {
        let root = access.endpoint().api_root.as_deref().unwrap_or_default();
        self.known_hosts.get_with([access.host(), root].concat(), Arc::default)
    }

    fn repository_url(&self, access: &Access, resource: &str) -> Result<Url, Error> {
        let mut url = self.url(access, &format!("{}/{resource}", access.repository().path()))?;
        if access.mirror().is_some() {
            url.query_pairs_mut().append_pair("ns", access.repository().registry());
        }
        Ok(url)
    }

    fn url(&self, access: &Access, path: &str) -> Result<Url, Error> {
        let (endpoint, host) = (access.endpoint(), access.host());
        let scheme =
            if endpoint.plain_http || self.hosts.is_plain_http(host) { "http" } else { "https" };
        let root = endpoint.api_root.as_deref().unwrap_or("/v2");
        Url::parse(&format!("{scheme}://{host}{root}/{path}")).map_err(|error| {
            Error::NotAllowed(format!("{host} is not an address that can be dialled: {error}"))
        })
    }
}
