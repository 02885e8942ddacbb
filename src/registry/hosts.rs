//! Which endpoints serve a registry, and which registries may be named at all.

use std::{collections::HashMap, str::FromStr, sync::Arc};

use url::Url;

use crate::{
    credentials::host_matches,
    model::{Endpoint, Failure, Reason, split_port},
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

pub struct Hosts {
    declared: HashMap<String, Vec<Arc<Endpoint>>>,
    default: Vec<Arc<Endpoint>>,
    plain_http: Vec<HostRule>,
    /// Empty allows all.
    allowed: Vec<HostRule>,
}

impl Hosts {
    pub fn new(
        declared: HashMap<String, Vec<Endpoint>>,
        plain_http: Vec<HostRule>,
        allowed: Vec<HostRule>,
    ) -> Self {
        let shared = |(registry, endpoints): (String, Vec<_>)| {
            (registry.to_ascii_lowercase(), endpoints.into_iter().map(Arc::new).collect())
        };
        let mut declared: HashMap<_, Vec<_>> = declared.into_iter().map(shared).collect();
        let default = declared.remove("_default").unwrap_or_else(|| vec![Arc::default()]);
        Self { declared, default, plain_http, allowed }
    }

    /// In the order to try, ending with the registry itself.
    pub fn endpoints(&self, registry: &str) -> Result<&[Arc<Endpoint>], Failure> {
        if !self.allowed.is_empty() && !self.allowed.iter().any(|rule| rule.covers(registry, 443)) {
            return Err(Reason::RegistryNotAllowed
                .because(format!("{registry} is not in --allow-registry")));
        }
        if self.declared.is_empty() {
            return Ok(&self.default);
        }
        Ok(self.declared.get(&registry.to_ascii_lowercase()).unwrap_or(&self.default))
    }

    pub fn is_plain_http(&self, authority: &str) -> bool {
        self.plain_http.iter().any(|rule| rule.covers(authority, 80))
    }

    pub fn all_endpoints(&self) -> impl Iterator<Item = &Arc<Endpoint>> {
        self.declared.values().flatten().chain(&self.default)
    }

    /// Every host that the operator spelled out. A glob or `_default` spells out none.
    pub fn named(&self) -> Vec<HostRule> {
        let declared = self.declared.iter().flat_map(|(registry, endpoints)| {
            endpoints.iter().map(move |endpoint| (endpoint.host(registry), endpoint))
        });
        let defaults = self
            .default
            .iter()
            .filter_map(|endpoint| Some((endpoint.authority.as_deref()?, endpoint)));
        let endpoints = declared.chain(defaults).filter_map(|(authority, endpoint)| {
            let rule: HostRule = authority.parse().ok()?;
            Some(HostRule {
                port: rule.port.or(Some(if endpoint.plain_http { 80 } else { 443 })),
                ..rule
            })
        });
        let flags = self.plain_http.iter().chain(&self.allowed).cloned();
        endpoints.chain(flags).filter(|rule| !rule.host.contains('*')).collect()
    }
}
