//! The real watches and warmer.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::settings::*;
use crate::{
    api::Workloads,
    cache::Cache,
    cluster::Cluster,
    credentials::{Authority, Keyrings},
    resolver::Resolver,
    workloads::{self, Warmer},
};

pub fn start(
    authority: Authority,
    cluster: Arc<Cluster>,
    keyrings: Arc<Keyrings>,
    resolver: Arc<Resolver>,
    cache: Arc<Cache>,
    killed: &CancellationToken,
) -> Workloads {
    let settings = workloads::Settings { ttl: TTL, ceiling: None };
    let warmer = Warmer::new(settings, authority, cluster.clone(), resolver, cache);
    tokio::spawn(killed.clone().run_until_cancelled_owned(cluster.clone().watch(keyrings)));
    tokio::spawn(killed.clone().run_until_cancelled_owned(warmer.clone().run()));
    Workloads { cluster, warmer }
}
