//! The flags of `--http-listen` and what it serves.

use std::path::PathBuf;

use clap::{Args, ValueEnum};

use crate::{
    admission::{GroupKind, Rules},
    server::Address,
};

/// CloudNativePG, and EDB's edition of it.
const UNPINNED_OWNERS: [&str; 2] =
    ["Cluster.postgresql.cnpg.io", "Cluster.postgresql.k8s.enterprisedb.io"];

/// The flags that say what the HTTP listener serves.
#[derive(Args, Debug)]
pub struct HttpFlags {
    /// Address, or unix:PATH, for JSON, Gatekeeper, admission, push events and --serve-images
    #[arg(long, value_name = "ADDRESS", value_delimiter = ',')]
    pub http_listen: Vec<Address>,
    /// What admission does to a pod
    #[arg(long, value_name = "STEP", value_delimiter = ',', requires = "http_listen")]
    admit: Vec<Step>,
    /// What admission does with an image that it cannot judge [default: allow, but deny one that must be signed]
    #[arg(long, value_name = "ACTION")]
    admit_on_outage: Option<OnOutage>,
    /// Kinds of operator whose pods are not pinned, since it compares their images as text
    #[arg(long, value_name = "KIND.GROUP", value_delimiter = ',', default_values = UNPINNED_OWNERS)]
    admit_unpinned_owner: Vec<GroupKind>,
    /// Tokens, one a line, with which the API server may call the webhooks as PATH/TOKEN
    #[arg(long, value_name = "FILE", requires = "admit")]
    pub admit_token_file: Option<PathBuf>,
    /// Accept certificates from this CA as the user imgmeta:gatekeeper
    #[arg(long, value_name = "FILE", requires_all = ["http_listen", "tls_cert_file"])]
    pub gatekeeper_ca_file: Option<PathBuf>,
    /// Tokens, one a line, with which registries may call /push/KIND
    #[arg(long, value_name = "FILE", requires = "http_listen")]
    pub push_token_file: Option<PathBuf>,
    /// Serve workloads' images under /v2/, read-only, to callers that may get layers
    #[arg(long, requires = "http_listen")]
    pub serve_images: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Step {
    Pin,
    Platforms,
    Pullable,
    Signed,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum OnOutage {
    Allow,
    Deny,
}

impl HttpFlags {
    /// `None` if admission is off.
    pub fn admission(&self) -> Option<Rules> {
        (!self.admit.is_empty()).then(|| Rules {
            pin: self.admit.contains(&Step::Pin) || self.admit.contains(&Step::Signed),
            platforms: self.admit.contains(&Step::Platforms),
            pullable: self.admit.contains(&Step::Pullable),
            signed: self.admit.contains(&Step::Signed),
            admits_unverified_on_outage: self.admit_on_outage == Some(OnOutage::Allow),
            deny_on_outage: self.admit_on_outage == Some(OnOutage::Deny),
            unpinned_owners: self.admit_unpinned_owner.clone(),
        })
    }
}
