//! From flags to the cluster and its warmer.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::watch::{Receiver, Sender},
    task::JoinSet,
    time::timeout,
};

use super::{Problems, openshift::OpenShiftFollower};
use crate::{
    api::Workloads,
    app::config::Config,
    cache::Cache,
    cluster::{self, Cluster, ClusterStore, Location, ReadSettings, Reviewer},
    credentials::Authority,
    image::{Nodes, Runtime, SeenNodes, StatedNodes},
    inventory::{Exporter, Inventory},
    registry::Hosts,
    resolver::Resolver,
    sync::budget::Budget,
    warming::{self, Warmer},
};

/// How long the start waits for the first list of Nodes. Until it is in, answers have a caveat.
const FIRST_NODES_TIMEOUT: Duration = Duration::from_secs(5);

pub fn location(config: &Config) -> Option<Location> {
    let flags = &config.cluster;
    let in_cluster =
        || Location::in_cluster(&flags.service_account_dir).filter(|_| !flags.no_cluster);
    let kubeconfig = || flags.kubeconfig.clone().map(Location::Kubeconfig);
    flags.location.clone().or_else(kubeconfig).or_else(in_cluster)
}

pub fn read_settings(config: &Config, ttl: Duration) -> ReadSettings {
    let (max_stale, renewal_rate) = (config.cache.max_stale, config.cluster.api_renewal_rate);
    ReadSettings { ttl, max_stale, renewal_rate }
}

pub async fn connect(
    config: &Config,
    location: Option<&Location>,
    budget: &Arc<Budget>,
    problems: &mut Problems,
) -> Option<Arc<Cluster>> {
    let flags = &config.cluster;
    let settings = cluster::Settings {
        namespaces: flags.namespace.clone(),
        watch_workloads: !flags.no_watch,
        watch_secrets: flags.watch_secrets,
        watch_nodes: !flags.no_nodes,
    };
    let client = problems.note("cannot use the cluster", location?.client().await)?;
    Some(Cluster::new(client, &settings, budget.clone()))
}

pub fn stated_nodes(config: &Config) -> StatedNodes {
    let reach = &config.registries.reach;
    // Only CRI-O reads such a file.
    let implied = if reach.registries_conf.is_some() { Some(Runtime::CriO1_34) } else { None };
    StatedNodes { platforms: reach.platforms.clone(), runtime: reach.runtime.or(implied) }
}

/// `None` if CRI-O's settings cannot come from the API server, or the operator has given them.
pub fn openshift(
    config: &Config,
    cluster: Option<&Arc<Cluster>>,
    hosts: &Hosts,
    nodes: Receiver<Arc<Nodes>>,
) -> Option<OpenShiftFollower> {
    if config.registries.reach.registries_conf.is_some() {
        return None;
    }
    Some(OpenShiftFollower::new(cluster?.clone(), hosts.clone(), nodes))
}

/// Waits for the first list of Nodes, and then keeps `nodes` current.
pub async fn follow_nodes(
    config: &Config,
    cluster: Arc<Cluster>,
    nodes: Sender<Arc<Nodes>>,
    background: &mut JoinSet<()>,
) {
    let mut stated = stated_nodes(config);
    _ = timeout(FIRST_NODES_TIMEOUT, cluster.nodes_listed()).await;
    if stated.runtime.is_none() && cluster.hides_openshift_nodes().await {
        stated.runtime = Some(Runtime::CriO1_34);
        nodes.send_replace(Nodes::new(stated.clone(), SeenNodes::default()));
    }
    cluster.publish_nodes(&stated, &nodes);
    background.spawn(cluster.follow_nodes(stated, nodes));
}

/// Starts the watches and warming.
pub fn workloads(
    config: &Config,
    authority: Authority,
    cluster: Arc<Cluster>,
    store: Arc<ClusterStore>,
    resolver: Arc<Resolver>,
    cache: Arc<Cache>,
    background: &mut JoinSet<()>,
) -> Workloads {
    let flags = &config.cluster;
    let thread = warming::thread::handle();
    let settings = warming::Settings {
        ttl: config.cache.ttl,
        rate: flags.warm_rate,
        has_tiers: config.cache.cache_dir.is_some() || config.valkey.valkey_url.is_some(),
    };
    let budget = cache.budget().clone();
    let warmer = Warmer::new(settings, authority, cluster.clone(), resolver, cache);
    let inventory = Inventory::new(cluster.clone(), warmer.clone(), budget);
    // Not on warming's thread: a deleted Secret must count at once, however busy that is.
    match flags.one_shot {
        true => background.spawn(cluster.clone().list_once(store)),
        false => background.spawn(cluster.clone().watch(store)),
    };
    background.spawn_on(warmer.clone().account_for_memory(), &thread);
    if !flags.no_warm {
        background.spawn_on(warmer.run(), &thread);
    }
    if flags.workload_metrics {
        let max_series = flags.workload_metrics_max_series as usize;
        background.spawn_on(Exporter { inventory: inventory.clone(), max_series }.run(), &thread);
    }
    let operators = Reviewer::new(&cluster, read_settings(config, config.callers.auth_ttl));
    Workloads { cluster, inventory, operators }
}
