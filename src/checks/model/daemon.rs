//! The real daemon, wired to the simulated registries, API server and tier.

use std::sync::Arc;

use tokio::sync::watch;

use super::{client, identity, settings::*, world::SharedWorld};
use crate::{
    api::{self, Api, Authentication},
    cache::{
        self, Cache,
        tier::{SealedTier, Tier},
    },
    model::NodePlatforms,
    resolver::{self, Limits, Resolver},
    support::{Secret, budget::Budget},
};

/// Limits and the cache are ample, since shedding and eviction only ever take answers away.
const AMPLE: usize = 1 << 20;

pub struct Daemon {
    pub api: Arc<Api>,
    pub authentication: Arc<Authentication>,
}

pub fn start(world: &SharedWorld, has_mirror: bool, tier: Option<Arc<dyn Tier>>) -> Arc<Daemon> {
    let (key, cluster) = (Secret::new("simulation"), identity::cluster(world));
    let (keyrings, authorities) = identity::keyrings(&cluster, &key);
    let budget = Budget::new(None);

    // One hostile store plays both parts.
    let seal = if has_mirror { SealedTier::private } else { SealedTier::shared };
    let tier = tier.and_then(|tier| seal(tier, &key, budget.clone())).into_iter().collect();
    let cache = Cache::new(
        cache::Settings { size: 64 << 20, ttl: TTL, retention: MAX_STALE },
        tier,
        None,
        budget.clone(),
    );
    let settings = resolver::Settings {
        ttl: TTL,
        max_stale: MAX_STALE,
        negative_ttl: NEGATIVE_TTL,
        nodes: watch::channel(NodePlatforms::new(&["linux/amd64".parse().unwrap()], Vec::new())).1,
        namespaces: Vec::new(),
        limits: Limits {
            registry_concurrency: AMPLE,
            namespace_concurrency: AMPLE,
            max_pending: AMPLE,
        },
    };
    let client = client::client(world, has_mirror, budget.clone());
    let resolver =
        Resolver::new(settings, keyrings.clone(), client, cache.clone(), Default::default());
    let authentication = identity::authentication(&cluster);
    let workloads =
        super::workloads::start(authorities.workloads, cluster, keyrings, resolver.clone(), cache);
    let limits = api::Limits { calls: AMPLE, streams: AMPLE };
    let api = Api::new(
        limits,
        budget,
        authorities.callers,
        resolver,
        Some(workloads),
        Default::default(),
    );
    Arc::new(Daemon { api, authentication })
}
