//! The real service, wired to the simulated registries and API server.

use std::{collections::HashMap, sync::Arc};

use futures::future::BoxFuture;
use tokio::sync::Semaphore;

use super::{
    cluster::ApiServer,
    registries::Network,
    world::{
        BEARER, CLOUD, CLOUD_NAMESPACE, MAX_STALE, MIRROR, NEGATIVE_TTL, REGISTRY_TIMEOUT,
        SECRET_TTL, SharedWorld, TTL,
    },
};
use crate::{
    cache::{self, Cache},
    credentials::{
        self, Fingerprinter, Keyrings, Login, Minted, Provider, ProviderError, Reuse, Sources,
    },
    endpoint::Endpoint,
    grpc::Service,
    lifecycle::Lifecycle,
    registry::{self, Client, Hosts},
    resolver::{self, Limits, Resolver, StaticImages},
    secret::Secret,
};

/// Limits and the cache are ample, since shedding and eviction only ever take answers away.
const AMPLE: usize = 1 << 20;

pub fn start(world: &SharedWorld, has_mirror: bool) -> Arc<Service> {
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
    let cache = Cache::new(cache::Settings { size: 64 << 20, retention: MAX_STALE }, None);
    let (keyrings, client) = (keyrings(world), client(world, has_mirror));
    Arc::new(Service {
        resolver: Resolver::new(settings, keyrings, client, cache, StaticImages::default()),
        workloads: None,
        authentication: None,
        lifecycle: Lifecycle::default(),
        streams: Arc::new(Semaphore::new(AMPLE)),
    })
}

fn keyrings(world: &SharedWorld) -> Arc<Keyrings> {
    let fingerprinter = Fingerprinter::new(&Secret::new("simulation"));
    let lent_to = HashMap::from([(CLOUD.user.into(), vec![CLOUD_NAMESPACE.into()])]);
    let sources = Sources::new(vec![Arc::new(Cloud)], REGISTRY_TIMEOUT, lent_to, &fingerprinter);
    let settings = credentials::Settings { secret_ttl: SECRET_TTL, max_stale: MAX_STALE };
    let store = Arc::new(ApiServer(world.clone()));
    Arc::new(Keyrings::new(settings, Some(store), sources, fingerprinter))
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
