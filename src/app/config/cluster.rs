//! The flags for the cluster and warming.

use std::{path::PathBuf, time::Duration};

use clap::{Args, value_parser};

use super::values::{COUNTS, duration, namespace};

/// The flags that say which cluster is read, and what of it is watched.
#[derive(Args, Debug)]
pub struct ClusterFlags {
    /// The cluster to use [default: the one it runs in, if any]
    #[arg(long, value_name = "FILE", conflicts_with = "no_cluster")]
    pub kubeconfig: Option<PathBuf>,
    /// Folder of the in-cluster token and ca.crt
    #[arg(
        long,
        value_name = "DIR",
        default_value = "/var/run/secrets/kubernetes.io/serviceaccount"
    )]
    pub service_account_dir: PathBuf,
    /// Ignore the cluster that the daemon runs in
    #[arg(long)]
    pub no_cluster: bool,
    /// Namespaces to serve and watch [default: all]
    #[arg(long, value_delimiter = ',', value_parser = namespace)]
    pub namespace: Vec<String>,
    /// Watch no workload: no bindings or warming
    #[arg(long)]
    pub no_watch: bool,
    /// Watch no Node, so that only --platforms says what pods may land on
    #[arg(long)]
    pub no_nodes: bool,
    /// Watch pull Secrets instead of reading them by name
    #[arg(long)]
    pub watch_secrets: bool,
    /// How long one read of a Secret or ServiceAccount is reused
    #[arg(long, value_name = "DURATION", value_parser = duration, default_value = "10s")]
    pub secret_ttl: Duration,
    /// Secrets, ServiceAccounts and reviews to renew ahead of callers, each per second
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u32).range(..=1000), default_value = "10")]
    pub api_renewal_rate: u32,
    /// Fetch nothing ahead of callers
    #[arg(long)]
    pub no_warm: bool,
    /// The most images to warm or renew per second and registry [default: as the registry allows]
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u32).range(COUNTS))]
    pub warm_rate: Option<u32>,
    /// Export each container's status, running digests and newer tag as metrics
    #[arg(long)]
    pub workload_metrics: bool,
    /// The cap on those series
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u32).range(COUNTS), default_value = "20000")]
    pub workload_metrics_max_series: u32,
    /// Set by the other commands, which follow kubectl's rules.
    #[arg(skip)]
    pub location: Option<crate::cluster::Location>,
    /// Set by a command that lists the workloads once, and watches none.
    #[arg(skip)]
    pub one_shot: bool,
}
