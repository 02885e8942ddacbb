//! Which route each runtime takes to a repository, and which registries may be named at all.

use std::{collections::HashMap, path::Path, str::FromStr, sync::Arc};

use parking_lot::RwLock;
use url::Url;

use super::{
    NamedBy, PullRoute, guard,
    registries_conf::{self, Pull, RegistriesConf},
    reload,
    route::Endpoints,
};
use crate::{
    credentials::host_matches,
    image::{
        CaveatReason, Endpoint, Failure, MirrorLogins, OpenShiftConfig, Reason, Repository,
        Rewrite, Runtime, Selector, TlsSettings, split_port,
    },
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

/// What is known of the registry settings of the nodes that run CRI-O.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum CriOSettings {
    /// Nothing suggests that they have any beyond those in `--hosts-dir`.
    #[default]
    Unstated,
    /// OpenShift's API may have some, and this is why they have not been read.
    Unread(String),
    Known(Arc<RegistriesConf>),
}

impl From<&OpenShiftConfig> for CriOSettings {
    fn from(config: &OpenShiftConfig) -> Self {
        Self::Known(Arc::new(config.into()))
    }
}

/// Where each runtime pulls each name from. Clones share what is declared.
#[derive(Clone)]
pub struct Hosts {
    table: Arc<RwLock<Table>>,
    mirror_credentials: MirrorCredentials,
    plain_http: Vec<HostRule>,
    /// Empty allows all.
    allowed: Vec<HostRule>,
    /// Set in a pod, whose loopback is not the node's: the addresses there to use all the same.
    own_loopback: Option<Vec<HostRule>>,
}

#[derive(Default)]
struct Table {
    declared: HashMap<String, Endpoints>,
    default: Endpoints,
    cri_o: CriOSettings,
    /// Every host that the operator spelled out. A glob or `_default` spells out none.
    named: Vec<HostRule>,
}

impl Hosts {
    pub fn new(
        mirror_credentials: MirrorCredentials,
        plain_http: Vec<HostRule>,
        allowed: Vec<HostRule>,
    ) -> Self {
        let table = Arc::default();
        let hosts = Self { table, mirror_credentials, plain_http, allowed, own_loopback: None };
        hosts.declare(HashMap::new());
        hosts
    }

    /// For a daemon in a pod. A loopback mirror in a node's own files is then out of its reach,
    /// unless `reachable` or `--plain-http` names it.
    pub fn in_pod(self, reachable: &[HostRule]) -> Self {
        Self { own_loopback: Some([reachable, &self.plain_http].concat()), ..self }
    }

    /// Replaces containerd's endpoints for every registry.
    pub fn declare(&self, mut declared: HashMap<String, Vec<Endpoint>>) {
        let logins = match self.mirror_credentials {
            MirrorCredentials::Host => MirrorLogins::OwnName,
            MirrorCredentials::Image => MirrorLogins::Image,
        };
        let shared = |endpoints: Vec<Endpoint>| -> Endpoints {
            endpoints.into_iter().map(|it| Arc::new(Endpoint { logins, ..it })).collect()
        };
        let default = declared.remove("_default").unwrap_or_else(|| vec![Endpoint::default()]);
        let default = shared(default.into_iter().map(for_any_registry).collect());
        let declared =
            declared.into_iter().map(|(name, it)| (name.to_ascii_lowercase(), shared(it)));
        let mut table = self.table.write();
        table.declared = declared.collect();
        table.default = default;
        table.named = self.named_in(&table);
    }

    /// Replaces what is known of CRI-O's settings.
    pub fn declare_for_cri_o(&self, settings: CriOSettings) {
        let mut table = self.table.write();
        table.cri_o = settings;
        table.named = self.named_in(&table);
    }

    /// Declares what a `registries.conf` holds now, and again whenever that changes.
    pub fn follow_registries_conf(&self, path: &Path) -> Result<(), String> {
        let hosts = self.clone();
        reload::follow(path, registries_conf::load, move |conf| {
            conf.unfollowed.iter().for_each(|key| tracing::warn!("--registries-conf: {key}"));
            hosts.declare_for_cri_o(CriOSettings::Known(Arc::new(conf)));
            Ok(())
        })
    }

    /// How a node with `runtime` pulls from `repository`. `selector` is set for a manifest.
    pub fn route(
        &self,
        repository: &Repository,
        selector: Option<&Selector>,
        named_by: NamedBy,
        runtime: Runtime,
    ) -> Result<PullRoute, Failure> {
        let table = self.table.read();
        let unknown = match &table.cri_o {
            CriOSettings::Known(conf) if runtime.is_cri_o() || conf.is_openshifts => {
                let tls_of = &|host: &str| table.tls_of(host);
                let route = conf.route(Pull { repository, selector, named_by, runtime, tls_of })?;
                return self.within_reach(route, repository);
            }
            _ if !runtime.is_cri_o() => {
                return Ok(PullRoute::of_containerd(self.declared_endpoints(&table, repository)?));
            }
            CriOSettings::Unread(cause) => Some(format!("OpenShift's mirrors are unknown: {cause}")),
            _ => repository.short_name().map(|_| {
                "the name has no registry, and without --registries-conf it is a guess that CRI-O takes it for Docker Hub's".to_owned()
            }),
        };
        let mut route = PullRoute::of_cri_o(self.declared_endpoints(&table, repository)?);
        if named_by == NamedBy::Tag {
            route.caveat = unknown.map(|cause| CaveatReason::NodeConfigUnknown.because(cause));
        }
        Ok(route)
    }

    pub fn is_plain_http(&self, authority: &str) -> bool {
        self.plain_http.iter().any(|rule| rule.covers(authority, 80))
    }

    /// Whether the operator spelled out this very host.
    pub fn names(&self, url: &Url) -> bool {
        self.table.read().named.iter().any(|rule| rule.covers_url(url))
    }

    /// Why a mirror that `--hosts-dir` has at `url` cannot be asked, if that is so.
    pub(super) fn obstacle_to(&self, url: &Url) -> Option<String> {
        // Any other folder was written for the daemon, and means its own loopback.
        if self.mirror_credentials == MirrorCredentials::Image {
            self.on_nodes_loopback(url)
        } else {
            None
        }
    }

    fn on_nodes_loopback(&self, url: &Url) -> Option<String> {
        let reachable = self.own_loopback.as_ref()?;
        if !guard::is_loopback(url) || reachable.iter().any(|rule| rule.covers_url(url)) {
            return None;
        }
        Some(
            "it is on the node's loopback, which a pod does not share (--allow-address)".to_owned(),
        )
    }

    fn check_allowed(&self, registry: &str) -> Result<(), Failure> {
        if self.allowed.is_empty() || self.allowed.iter().any(|rule| rule.covers(registry, 443)) {
            return Ok(());
        }
        Err(Reason::RegistryNotAllowed.because(format!("{registry} is not in --allow-registry")))
    }

    fn declared_endpoints(
        &self,
        table: &Table,
        repository: &Repository,
    ) -> Result<Endpoints, Failure> {
        self.check_allowed(repository.registry())?;
        let endpoints = table.endpoints_of(repository.registry());
        if endpoints.iter().all(|endpoint| endpoint.rewrites.is_empty()) {
            return Ok(endpoints.clone());
        }
        let rewritten =
            endpoints.iter().map(|endpoint| match Rewrite::apply(&endpoint.rewrites, repository) {
                Ok(None) => endpoint.clone(),
                Ok(path) => Arc::new(Endpoint { path, ..Endpoint::clone(endpoint) }),
                Err(why) => Arc::new(Endpoint { obstacle: Some(why), ..Endpoint::clone(endpoint) }),
            });
        Ok(rewritten.collect())
    }

    /// Marks the endpoints that the daemon may not ask. Fails if no name on the route is allowed.
    fn within_reach(
        &self,
        route: PullRoute,
        repository: &Repository,
    ) -> Result<PullRoute, Failure> {
        let allowed = |endpoint: &Arc<Endpoint>| {
            self.check_allowed(endpoint.qualified.as_ref().unwrap_or(repository).registry())
        };
        route.endpoints.iter().map(allowed).reduce(Result::or).transpose()?;
        let marked = route.endpoints.iter().map(|endpoint| {
            let on_loopback = || {
                let url = format!("https://{}", endpoint.authority.as_ref()?).parse().ok()?;
                self.on_nodes_loopback(&url)
            };
            match allowed(endpoint).err().map(|failure| failure.message).or_else(on_loopback) {
                None => endpoint.clone(),
                obstacle => Arc::new(Endpoint { obstacle, ..Endpoint::clone(endpoint) }),
            }
        });
        Ok(PullRoute { endpoints: marked.collect(), ..route.clone() })
    }

    fn named_in(&self, table: &Table) -> Vec<HostRule> {
        let own = table.declared.iter().flat_map(|(registry, endpoints)| {
            endpoints.iter().map(move |endpoint| (endpoint.host(registry), endpoint))
        });
        let defaults = table.default.iter().filter_map(|it| Some((it.authority.as_deref()?, it)));
        let asked = own.chain(defaults).filter(|(_, endpoint)| endpoint.obstacle.is_none());
        let mut addresses: Vec<_> = asked
            .map(|(authority, it)| (authority, if it.plain_http { 80 } else { 443 }))
            .collect();
        if let CriOSettings::Known(conf) = &table.cri_o {
            for (authority, is_insecure) in conf.hosts() {
                let url = format!("https://{authority}").parse();
                if url.is_ok_and(|url| self.on_nodes_loopback(&url).is_none()) {
                    addresses.push((authority, 443));
                    addresses.extend(is_insecure.then_some((authority, 80)));
                }
            }
        }
        let endpoints = addresses.into_iter().filter_map(|(authority, default_port)| {
            let rule: HostRule = authority.parse().ok()?;
            Some(HostRule { port: rule.port.or(Some(default_port)), ..rule })
        });
        let flags = self.plain_http.iter().chain(&self.allowed).cloned();
        endpoints.chain(flags).filter(|rule| !rule.host.contains('*')).collect()
    }
}

impl Table {
    fn endpoints_of(&self, registry: &str) -> &Endpoints {
        if self.declared.is_empty() {
            return &self.default;
        }
        self.declared.get(&registry.to_ascii_lowercase()).unwrap_or(&self.default)
    }

    /// Those in the host's own folder, which has the same layout for CRI-O.
    fn tls_of(&self, host: &str) -> TlsSettings {
        let endpoints = self.declared.get(&host.to_ascii_lowercase());
        let own = endpoints.and_then(|all| all.iter().find(|it| it.authority.is_none()));
        own.map(|endpoint| endpoint.tls.clone()).unwrap_or_default()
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
