//! From flags to the cluster and its warmer.

use std::sync::Arc;

use tokio::task::JoinSet;

use super::Problems;
use crate::{
    api::Workloads,
    app::config::Config,
    cache::Cache,
    cluster::{self, Cluster, Location},
    credentials::{Authority, Keyrings},
    resolver::Resolver,
    workloads::{self, Warmer},
};

pub fn location(config: &Config) -> Option<Location> {
    let flags = &config.cluster;
    let in_cluster =
        || Location::in_cluster(&flags.service_account_dir).filter(|_| !flags.no_cluster);
    let kubeconfig = || flags.kubeconfig.clone().map(Location::Kubeconfig);
    flags.location.clone().or_else(kubeconfig).or_else(in_cluster)
}

pub async fn connect(
    config: &Config,
    location: Option<&Location>,
    problems: &mut Problems,
) -> Option<Arc<Cluster>> {
    let flags = &config.cluster;
    let settings = cluster::Settings {
        namespaces: flags.namespace.clone(),
        watch_workloads: !flags.no_watch,
        watch_secrets: flags.watch_secrets,
    };
    let client = problems.note("cannot use the cluster", location?.client().await)?;
    Some(Cluster::new(client, &settings))
}

/// Starts the watches and warming.
pub fn workloads(
    config: &Config,
    authority: Authority,
    cluster: Arc<Cluster>,
    keyrings: Arc<Keyrings>,
    resolver: Arc<Resolver>,
    cache: Arc<Cache>,
    background: &mut JoinSet<()>,
) -> Workloads {
    let settings = workloads::Settings { ttl: config.cache.ttl, rate: config.cluster.warm_rate };
    let warmer = Warmer::new(settings, authority, cluster.clone(), resolver, cache);
    background.spawn(cluster.clone().watch(keyrings));
    if !config.cluster.no_warm {
        background.spawn_on(warmer.clone().run(), &workloads::thread::handle());
    }
    Workloads { cluster, warmer }
}
