//! The flags for reaching registries.

use std::{path::PathBuf, time::Duration};

use clap::Args;

use super::values::positive_duration;
use crate::{
    image::{Platform, Runtime},
    registry::{HostRule, MirrorCredentials},
};

/// The flags that say how registries are asked.
#[derive(Args, Debug)]
pub struct RegistryFlags {
    #[command(flatten)]
    pub reach: ReachFlags,
    /// The only registries that images may name [default: all]
    #[arg(long, value_name = "HOST[:PORT]", value_delimiter = ',')]
    pub allow_registry: Vec<HostRule>,
    /// Refuse loopback, link-local and metadata addresses without a cluster too
    #[arg(long)]
    pub guard_addresses: bool,
}

/// The flags that the other commands share when they run without a daemon.
#[derive(Args, Debug)]
pub struct ReachFlags {
    /// Registries reached without TLS
    #[arg(long, env = "IMGMETA_PLAIN_HTTP", value_name = "HOST[:PORT]", value_delimiter = ',')]
    pub plain_http: Vec<HostRule>,
    /// Mirrors, CAs and client certificates, in containerd's certs.d layout
    #[arg(long, env = "IMGMETA_HOSTS_DIR", value_name = "DIR")]
    pub hosts_dir: Option<PathBuf>,
    /// CRI-O's mirrors, blocks and short names: a registries.conf, with the .d folder beside it
    #[arg(long, env = "IMGMETA_REGISTRIES_CONF", value_name = "PATH")]
    pub registries_conf: Option<PathBuf>,
    /// Which name picks the logins that a mirror is offered
    #[arg(
        long,
        env = "IMGMETA_MIRROR_CREDENTIALS",
        value_name = "NAME",
        value_enum,
        default_value_t
    )]
    pub mirror_credentials: MirrorCredentials,
    /// Platforms besides those of the cluster's Nodes, such as a pool's that is scaled to zero
    #[arg(long, env = "IMGMETA_PLATFORMS", value_name = "PLATFORM", value_delimiter = ',')]
    pub platforms: Vec<Platform>,
    /// containerd or cri-o, for where no Node says which [default: containerd, or cri-o with --registries-conf]
    #[arg(long, env = "IMGMETA_RUNTIME", value_name = "NAME")]
    pub runtime: Option<Runtime>,
    /// PEM roots to trust beside the system's
    #[arg(long, env = "IMGMETA_CA_FILE", value_name = "FILE", value_delimiter = ',')]
    pub ca_file: Vec<PathBuf>,
    /// Loopback or link-local hosts that images may lead to, where addresses are guarded
    #[arg(long, env = "IMGMETA_ALLOW_ADDRESS", value_name = "HOST[:PORT]", value_delimiter = ',')]
    pub allow_address: Vec<HostRule>,
    /// Rules that say who must have signed which images; it is reloaded when it changes
    #[arg(long, value_name = "FILE")]
    pub trust_policy: Option<PathBuf>,
    /// Limit for one request to a registry
    #[arg(long, env = "IMGMETA_REGISTRY_TIMEOUT", value_name = "DURATION", value_parser = positive_duration, default_value = "5s")]
    pub registry_timeout: Duration,
}
