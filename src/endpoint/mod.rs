//! Where a registry's images are fetched from, as the operator declared it.

pub mod hosts_dir;

use http::HeaderMap;

use crate::secret::Secret;

/// A mirror, or a registry's own address with settings from `--hosts-dir`.
#[derive(Clone, Debug, Default)]
pub struct Endpoint {
    /// `host[:port]`. `None` is the image's own registry, whichever that is.
    pub authority: Option<String>,
    pub plain_http: bool,
    /// The API root, with no closing slash. `None` is `/v2`.
    pub api_root: Option<String>,
    pub capabilities: Capabilities,
    pub tls: TlsSettings,
    /// Sent to this endpoint's own origin only. Every value is marked sensitive.
    pub headers: HeaderMap,
}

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

#[derive(Clone, Debug, Default)]
pub struct TlsSettings {
    /// PEM bundles trusted beside the system's roots.
    pub roots: Vec<Vec<u8>>,
    /// A client certificate chain and its key, in PEM.
    pub identity: Option<Secret>,
    pub skip_verify: bool,
}
