//! The real watches and warmer.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::{identity::read_settings, settings::*};
use crate::{
    api::Workloads,
    cache::Cache,
    cluster::{Cluster, ClusterStore, Reviewer},
    credentials::Authority,
    inventory::Inventory,
    resolver::Resolver,
    warming::{self, Warmer},
};

pub fn start(
    authority: Authority,
    cluster: Arc<Cluster>,
    store: Arc<ClusterStore>,
    resolver: Arc<Resolver>,
    cache: Arc<Cache>,
    killed: &CancellationToken,
) -> Workloads {
    let settings = warming::Settings { ttl: TTL, rate: None, has_tiers: true };
    let budget = cache.budget().clone();
    let warmer = Warmer::new(settings, authority, cluster.clone(), resolver, cache);
    let inventory = Inventory::new(cluster.clone(), warmer.clone(), budget);
    tokio::spawn(killed.clone().run_until_cancelled_owned(cluster.clone().watch(store)));
    tokio::spawn(killed.clone().run_until_cancelled_owned(warmer.run()));
    let operators = Reviewer::new(&cluster, read_settings(AUTH_TTL));
    Workloads { cluster, inventory, operators }
}
