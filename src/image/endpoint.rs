//! Where a registry's images are fetched from, as the operator declared it.

use std::borrow::Cow;

use http::HeaderMap;
use url::{Position, Url};

use super::{DOCKER_HUB, Repository, Rewrite};
use crate::support::{Key, Secret};

const DOCKER_HUB_API: &str = "registry-1.docker.io";

/// A mirror, or a registry's own address with the node's settings for it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Endpoint {
    /// `host[:port]`. `None` is the image's own registry, whichever that is.
    pub authority: Option<String>,
    pub plain_http: bool,
    /// Whether to go on without TLS if the host has none.
    pub may_lack_tls: bool,
    /// The API root, with no closing slash. `None` is `/v2`.
    pub api_root: Option<String>,
    /// The repository's path here, if that is another.
    pub path: Option<String>,
    /// As declared. A route turns them into `path`.
    pub rewrites: Vec<Rewrite>,
    /// The full name that a short one stands for here, unless that is Docker Hub's.
    pub qualified: Option<Repository>,
    /// Whether a mirror goes untold which registry it stands in for.
    pub omits_origin: bool,
    pub capabilities: Capabilities,
    pub tls: TlsSettings,
    /// Every value is marked sensitive.
    pub headers: HeaderMap,
    pub logins: MirrorLogins,
    /// From `_default`, so it serves registries that tenants choose, whose realms and redirects it
    /// may relay. Its headers and client certificate go to `authority` alone.
    pub is_default: bool,
    /// Why the daemon cannot ask it as a node would, and so does not ask it.
    pub obstacle: Option<String>,
    /// One sentence for each of its settings that is unknown, and so not followed.
    pub unfollowed: Vec<String>,
}

/// Whose logins an endpoint is offered.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum MirrorLogins {
    /// Anyone's for the endpoint's own name, which is no runtime's rule.
    #[default]
    OwnName,
    /// Those for the image's name, or failing that the node's for the endpoint's own.
    Image,
    /// Only the node's for the endpoint's own name, as CRI-O has it at another host than the image's.
    Node,
}

impl Endpoint {
    /// The `host[:port]` to connect to for images of `registry`.
    pub fn host<'a>(&'a self, registry: &'a str) -> &'a str {
        match self.authority.as_deref().unwrap_or(registry) {
            DOCKER_HUB => DOCKER_HUB_API,
            host => host,
        }
    }

    /// This endpoint's host, unless it is `registry` itself.
    pub fn mirror(&self, registry: &str) -> Option<&str> {
        let host = self.authority.as_deref()?;
        let bare = |host: &str| host.trim_end_matches(":443").to_ascii_lowercase();
        let is_origin = bare(host) == bare(registry)
            || (registry == DOCKER_HUB && bare(host) == DOCKER_HUB_API);
        (!is_origin).then_some(host)
    }

    /// The `host/path` under which this endpoint serves `repository`.
    pub fn own_name<'a>(&self, repository: &'a Repository) -> Cow<'a, str> {
        let path = self.path_of(repository);
        let Some(mirror) = self.mirror(repository.registry()) else {
            return match self.path {
                Some(_) => [repository.registry(), "/", path].concat().into(),
                None => repository.as_str().into(),
            };
        };
        let root = self.api_root.as_deref().unwrap_or_default();
        let prefix = root.strip_prefix("/v2").or_else(|| root.strip_suffix("/v2")).unwrap_or(root);
        [mirror, prefix, "/", path].concat().into()
    }

    /// The path to ask for.
    pub fn path_of<'a>(&'a self, repository: &'a Repository) -> &'a str {
        self.path.as_deref().unwrap_or(repository.path())
    }

    /// As on a node: logins are picked by the image's name, and headers reach the token service too.
    pub fn takes_image_logins(&self) -> bool {
        self.logins == MirrorLogins::Image
    }

    /// The `host/path` that credentials are matched against.
    pub fn login_name<'a>(&self, repository: &'a Repository) -> Cow<'a, str> {
        if self.takes_image_logins() {
            repository.as_str().into()
        } else {
            self.own_name(repository)
        }
    }

    /// containerd's fetcher asks every host for content, even one whose `capabilities` lack `pull`.
    pub fn is_fetched_from(&self) -> bool {
        self.capabilities.pull || self.takes_image_logins()
    }

    /// Whether a token service on another host gets the headers too.
    pub fn shares_headers(&self) -> bool {
        self.takes_image_logins() && !self.is_default
    }

    /// The settings for a connection to `url`: this endpoint, its token service or its storage.
    pub fn tls_for(&self, url: &Url) -> Cow<'_, TlsSettings> {
        if self.is_default && self.host("") != &url[Position::BeforeHost..Position::AfterPort] {
            return Cow::Owned(TlsSettings { identity: None, ..self.tls.clone() });
        }
        Cow::Borrowed(&self.tls)
    }

    /// Whether merely using it presents a credential of the operator's.
    pub fn carries_credentials(&self) -> bool {
        self.tls.identity.is_some() || !self.headers.is_empty()
    }
}

/// What a host may be asked for, as in containerd's `hosts.toml`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities {
    /// May serve content by digest.
    pub pull: bool,
    /// Is trusted to say which digest a tag names.
    pub resolve: bool,
    pub referrers: bool,
}

impl Default for Capabilities {
    fn default() -> Self {
        Self { pull: true, resolve: true, referrers: true }
    }
}

/// Whom to trust at one host, and how to prove ourselves to it.
#[derive(Clone, Debug, Default)]
pub struct TlsSettings {
    /// PEM bundles trusted beside the system's roots.
    pub roots: Vec<Vec<u8>>,
    /// Client certificates, each with its chain and key, in PEM.
    pub identity: Option<Secret>,
    pub skip_verify: bool,
}

impl TlsSettings {
    /// The same for equal settings.
    pub fn key(&self) -> Key {
        let identity = self.identity.as_ref().map(Secret::expose).unwrap_or_default();
        Key::of(&[&self.roots.concat(), identity, &[u8::from(self.skip_verify)]])
    }
}

impl PartialEq for TlsSettings {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}
