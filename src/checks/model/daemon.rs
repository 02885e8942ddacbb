//! The real daemon, wired to the simulated registries, API server and tier.

use std::{collections::HashMap, sync::Arc};

use futures::future::BoxFuture;
use serde_json::json;
use tokio::time::Instant;

use super::{registries::Network, settings::*, world::SharedWorld};
use crate::{
    api::{self, Api, Authentication, Workloads},
    cache::{
        self, Cache,
        tier::{SealedTier, Tier},
    },
    cluster::{self, Cluster, Reviewer},
    credentials::{
        self, Fingerprinter, Keyrings, Login, Minted, Provider, ProviderError, Reuse, Sources,
    },
    model::Endpoint,
    registry::{self, Client, Hosts},
    resolver::{self, Limits, Resolver},
    support::Secret,
    workloads::{self, Warmer},
};

/// Limits and the cache are ample, since shedding and eviction only ever take answers away.
const AMPLE: usize = 1 << 20;

pub struct Daemon {
    pub api: Arc<Api>,
    pub authentication: Arc<Authentication>,
}

pub fn start(world: &SharedWorld, has_mirror: bool, tier: Option<Arc<dyn Tier>>) -> Arc<Daemon> {
    let (key, cluster) = (Secret::new("simulation"), cluster(world));
    let fingerprinter = Fingerprinter::new(&key);
    let lent_to = HashMap::from([(CLOUD.user.into(), vec![CLOUD_NAMESPACE.into()])]);
    let sources = Sources::new(vec![Arc::new(Cloud)], REGISTRY_TIMEOUT, lent_to, &fingerprinter);
    let settings = credentials::Settings { secret_ttl: SECRET_TTL, max_stale: MAX_STALE };
    let (keyrings, authorities) =
        Keyrings::new(settings, Some(cluster.clone()), sources, fingerprinter);

    let tier = tier.and_then(|tier| SealedTier::new(tier, &key));
    let cache = Cache::new(cache::Settings { size: 64 << 20, retention: MAX_STALE }, tier);
    let settings = resolver::Settings {
        ttl: TTL,
        max_stale: MAX_STALE,
        negative_ttl: NEGATIVE_TTL,
        platforms: ["linux/amd64".parse().unwrap()].into(),
        namespaces: Vec::new(),
        limits: Limits {
            registry_concurrency: AMPLE,
            namespace_concurrency: AMPLE,
            max_pending: AMPLE,
        },
    };
    let client = client(world, has_mirror);
    let resolver =
        Resolver::new(settings, keyrings.clone(), client, cache.clone(), Default::default());
    let settings = workloads::Settings { ttl: TTL, rate: 20 };
    let warmer =
        Warmer::new(settings, authorities.workloads, cluster.clone(), resolver.clone(), cache);
    tokio::spawn(cluster.clone().watch(keyrings));
    tokio::spawn(warmer.clone().run());

    let reviewer = Some(Reviewer::new(&cluster, AUTH_TTL));
    let (limits, workloads) =
        (api::Limits { calls: AMPLE, streams: AMPLE }, Workloads { cluster, warmer });
    Arc::new(Daemon {
        api: Api::new(limits, authorities.callers, resolver, Some(workloads), Default::default()),
        authentication: Arc::new(Authentication {
            reviewer,
            token_audience: Some("imgmeta".into()),
        }),
    })
}

fn cluster(world: &SharedWorld) -> Arc<Cluster> {
    let (server, world) = (world.lock().cluster.server.clone(), world.clone());
    let client = server.client(move |path, request| {
        let mut world = world.lock();
        let (now, latency) = (Instant::now(), latency(&mut world.luck_of(path)));
        let cluster = &mut world.cluster;
        if cluster.down_until.is_some_and(|end| now < end) {
            cluster.last_outage = Some(now + latency).max(cluster.last_outage);
            return (latency, Some((503, json!({ "status": "Failure", "code": 503 }))));
        }
        (latency, cluster.review(request).map(|reviewed| (201, reviewed)))
    });
    let settings =
        cluster::Settings { namespaces: Vec::new(), watch_workloads: true, watch_secrets: false };
    Cluster::new(client, &settings)
}

fn client(world: &SharedWorld, has_mirror: bool) -> Arc<Client> {
    let mirror = Endpoint { authority: Some(MIRROR.into()), ..Endpoint::default() };
    let declared = has_mirror.then(|| (BEARER.into(), vec![mirror, Endpoint::default()]));
    let hosts = Hosts::new(declared.into_iter().collect(), Vec::new(), Vec::new());
    let settings =
        registry::Settings { timeout: REGISTRY_TIMEOUT, max_token_age: TTL, loopback_http: false };
    Client::new(settings, hosts, Network(world.clone()))
}

struct Cloud;

impl Provider for Cloud {
    fn name(&self) -> &str {
        CLOUD.user
    }

    fn identity(&self) -> &[u8] {
        b"role"
    }

    fn covers(&self, repository: &str) -> bool {
        repository.starts_with(CLOUD.host)
    }

    fn mint<'a>(&'a self, _: &'a str) -> BoxFuture<'a, Result<Minted, ProviderError>> {
        let login = Login::basic(CLOUD.user, Secret::new(CLOUD.password()));
        let logins = vec![(CLOUD.host.into(), login)];
        Box::pin(async { Ok(Minted { logins, reuse: Reuse::Registry, lifetime: MAX_STALE }) })
    }
}
