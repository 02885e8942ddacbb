//! The real daemon, wired to the simulated registries, API server and tiers.

use std::sync::Arc;

use tokio::{sync::watch, time::Instant};
use tokio_util::sync::CancellationToken;

use super::{
    client, identity, process::ProcessId, settings::*, store::Place, tier::Connection,
    world::SharedWorld,
};
use crate::{
    api::{self, Api, Authentication, Trust, push::Pushes},
    cache::{self, Cache, tier::SealedTier},
    image::{Nodes, SeenNodes, StatedNodes},
    resolver::{self, FetchLimits, Resolver},
    support::Secret,
    sync::budget::Budget,
};

/// A limit that no history reaches.
const AMPLE: usize = 1 << 20;
const AMPLE_LIMITS: FetchLimits =
    FetchLimits { registry_concurrency: AMPLE, namespace_concurrency: AMPLE, max_pending: AMPLE };
const LOW_LIMITS: FetchLimits =
    FetchLimits { registry_concurrency: 2, namespace_concurrency: 1, max_pending: 2 };
const AMPLE_CACHE: u64 = 64 << 20;
/// Room for about twenty entries.
const SMALL_CACHE: u64 = 16 << 10;

/// One running replica, as a transport sees it.
pub struct Daemon {
    pub process: ProcessId,
    pub api: Arc<Api>,
    pub budget: Arc<Budget>,
    pub trust: Trust,
    pub authentication: Arc<Authentication>,
    pub pushes: Pushes,
    /// Ends its background work and its calls.
    pub killed: CancellationToken,
}

impl Daemon {
    pub fn kill(&self, world: &SharedWorld) {
        world.lock().processes[self.process].killed = Some(Instant::now());
        self.killed.cancel();
    }
}

/// It finds in the tiers whatever earlier daemons left there.
pub fn start(world: &SharedWorld, replica: usize) -> Arc<Daemon> {
    let setup = world.lock().setup;
    let process = world.lock().new_process(replica);
    let killed = CancellationToken::new();
    let (key, cluster) = (Secret::new("simulation"), identity::cluster(world));
    let (keyrings, store, authorities) = identity::keyrings(&cluster, &key);
    let budget = Budget::new(None);

    let connect = |place| Arc::new(Connection { world: world.clone(), process, place });
    let mut tiers = Vec::new();
    if setup.has_private_tier {
        tiers.extend(SealedTier::private(
            connect(Place::Private { replica }),
            &key,
            budget.clone(),
        ));
    }
    if setup.has_shared_tier {
        tiers.extend(SealedTier::shared(connect(Place::Shared), &key, budget.clone()));
    }
    let size = if setup.has_small_cache { SMALL_CACHE } else { AMPLE_CACHE };
    let cache = Cache::new(
        cache::Settings { size, ttl: TTL, retention: MAX_STALE },
        tiers,
        None,
        budget.clone(),
    );
    tokio::spawn(killed.clone().run_until_cancelled_owned(cache.clone().follow_replicas()));
    tokio::spawn(killed.clone().run_until_cancelled_owned(cache.clone().keep_up()));

    let platforms = ARCHITECTURES.map(|name| format!("linux/{name}").parse().unwrap());
    let settings = resolver::Settings {
        trust_policy: None,
        ttl: TTL,
        max_stale: MAX_STALE,
        negative_ttl: NEGATIVE_TTL,
        nodes: watch::channel(Nodes::new(
            StatedNodes { platforms: platforms.to_vec(), runtime: None },
            SeenNodes::default(),
        ))
        .1,
        namespaces: Vec::new(),
        limits: if setup.has_low_limits { LOW_LIMITS } else { AMPLE_LIMITS },
    };
    let client = client::client(world, process, budget.clone());
    let resolver = Resolver::new(settings, keyrings, client, cache.clone(), Default::default());
    let authentication = identity::authentication(&cluster);
    let workloads = super::workloads::start(
        authorities.workloads,
        cluster,
        store,
        resolver.clone(),
        cache,
        &killed,
    );
    let limits = api::CallLimits { calls: AMPLE, streams: AMPLE };
    let trust = Trust::new(&authorities.callers);
    let api = Api::new(
        limits,
        budget.clone(),
        authorities.callers,
        resolver,
        Some(workloads),
        Default::default(),
    );
    let pushes = Pushes::new(&api);
    Arc::new(Daemon { process, api, budget, trust, authentication, pushes, killed })
}
