//! Which endpoints serve a registry, and which registries may be named at all.

use std::{collections::HashMap, str::FromStr, sync::Arc};

use parking_lot::RwLock;
use url::Url;

use crate::{
    credentials::host_matches,
    image::{Endpoint, Failure, Reason, split_port},
};

/// `HOST[:PORT]` from a flag. Without a port it covers every port.
#[derive(Clone, Debug)]
pub struct HostRule {
    host: String,
    port: Option<u16>,
}

impl HostRule {
    /// `default_port` stands in where `authority` has none.
    fn covers(&self, authority: &str, default_port: u16) -> bool {
        let (host, port) = split_port(authority);
        let port = port.map_or(Some(default_port), |port| port.parse().ok());
        (self.port.is_none() || self.port == port)
            && (self.host == host || host_matches(&self.host, &host.to_ascii_lowercase()))
    }

    pub fn covers_url(&self, url: &Url) -> bool {
        self.covers(
            url.host_str().unwrap_or_default(),
            url.port_or_known_default().unwrap_or_default(),
        )
    }
}

impl FromStr for HostRule {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "expected HOST or HOST:PORT, with no scheme or path";
        let (host, port) = split_port(text);
        let is_legal = |b: u8| {
            b.is_ascii_alphanumeric()
                || b"-._*".contains(&b)
                || (host.starts_with('[') && b"[:]".contains(&b))
        };
        if host.is_empty() || !host.bytes().all(is_legal) {
            return Err(EXPECTED);
        }
        Ok(Self {
            host: host.to_ascii_lowercase(),
            port: port.map(str::parse).transpose().map_err(|_| EXPECTED)?,
        })
    }
}

/// Which name picks the logins that a mirror is offered.
#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub enum MirrorCredentials {
    /// The mirror's own, so that no login reaches a host that it was not written for
    #[default]
    Host,
    /// The image's, as on a node
    Image,
}

/// In the order to try, ending with the registry itself.
pub type Endpoints = Arc<[Arc<Endpoint>]>;

/// Clones share what is declared.
#[derive(Clone)]
pub struct Hosts {
    table: Arc<RwLock<Table>>,
    mirror_credentials: MirrorCredentials,
    plain_http: Vec<HostRule>,
    /// Empty allows all.
    allowed: Vec<HostRule>,
}

#[derive(Default)]
struct Table {
    declared: HashMap<String, Endpoints>,
    default: Endpoints,
    /// Every host that the operator spelled out. A glob or `_default` spells out none.
    named: Vec<HostRule>,
}

impl Hosts {
    pub fn new(
        mirror_credentials: MirrorCredentials,
        plain_http: Vec<HostRule>,
        allowed: Vec<HostRule>,
    ) -> Self {
        let hosts = Self { table: Arc::default(), mirror_credentials, plain_http, allowed };
        hosts.declare(HashMap::new());
        hosts
    }

    /// Replaces every registry's endpoints.
    pub fn declare(&self, mut declared: HashMap<String, Vec<Endpoint>>) {
        let takes_image_logins = self.mirror_credentials == MirrorCredentials::Image;
        let shared = |endpoints: Vec<Endpoint>| -> Endpoints {
            endpoints
                .into_iter()
                .map(|it| Arc::new(Endpoint { takes_image_logins, ..it }))
                .collect()
        };
        let default = declared.remove("_default").unwrap_or_else(|| vec![Endpoint::default()]);
        let default = shared(default.into_iter().map(for_any_registry).collect());
        let declared =
            declared.into_iter().map(|(name, it)| (name.to_ascii_lowercase(), shared(it)));
        let declared: HashMap<_, _> = declared.collect();

        let own = declared.iter().flat_map(|(registry, endpoints)| {
            endpoints.iter().map(move |endpoint| (endpoint.host(registry), endpoint))
        });
        let defaults =
            default.iter().filter_map(|endpoint| Some((endpoint.authority.as_deref()?, endpoint)));
        let endpoints = own.chain(defaults).filter_map(|(authority, endpoint)| {
            let rule: HostRule = authority.parse().ok()?;
            let port = rule.port.or(Some(if endpoint.plain_http { 80 } else { 443 }));
            Some(HostRule { port, ..rule })
        });
        let flags = self.plain_http.iter().chain(&self.allowed).cloned();
        let named = endpoints.chain(flags).filter(|rule| !rule.host.contains('*')).collect();
        *self.table.write() = Table { declared, default, named };
    }

    pub fn endpoints(&self, registry: &str) -> Result<Endpoints, Failure> {
        if !self.allowed.is_empty() && !self.allowed.iter().any(|rule| rule.covers(registry, 443)) {
            return Err(Reason::RegistryNotAllowed
                .because(format!("{registry} is not in --allow-registry")));
        }
        let table = self.table.read();
        if table.declared.is_empty() {
            return Ok(table.default.clone());
        }
        Ok(table.declared.get(&registry.to_ascii_lowercase()).unwrap_or(&table.default).clone())
    }

    pub fn is_plain_http(&self, authority: &str) -> bool {
        self.plain_http.iter().any(|rule| rule.covers(authority, 80))
    }

    /// Whether the operator spelled out this very host.
    pub fn names(&self, url: &Url) -> bool {
        self.table.read().named.iter().any(|rule| rule.covers_url(url))
    }
}

/// An endpoint of `_default` that has no address is whichever host a tenant names, so it gets none
/// of the operator's credentials.
fn for_any_registry(mut endpoint: Endpoint) -> Endpoint {
    if endpoint.authority.is_none() && endpoint.carries_credentials() {
        tracing::warn!(
            "--hosts-dir: _default has a header or client certificate for no host in particular, \
             which is not used; move it to the folder of the registry that needs it"
        );
        endpoint.headers.clear();
        endpoint.tls.identity = None;
    }
    Endpoint { is_default: true, ..endpoint }
}
