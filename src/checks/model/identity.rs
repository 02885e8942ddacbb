//! The real keyrings and reviews, on the simulated API server and cloud.

use std::{collections::HashMap, sync::Arc};

use futures::future::BoxFuture;
use serde_json::json;
use tokio::time::Instant;

use super::{settings::*, world::SharedWorld};
use crate::{
    api::Authentication,
    cluster::{self, Cluster, Reviewer},
    credentials::{
        self, Authorities, Fingerprinter, Keyrings, Login, Minted, Provider, ProviderError, Reuse,
        Sources,
    },
    support::Secret,
};

pub fn keyrings(cluster: &Arc<Cluster>, key: &Secret) -> (Arc<Keyrings>, Authorities) {
    let fingerprinter = Fingerprinter::new(key);
    let lent_to = HashMap::from([(CLOUD.user.into(), vec![CLOUD_NAMESPACE.into()])]);
    let sources = Sources::new(vec![Arc::new(Cloud)], REGISTRY_TIMEOUT, lent_to, &fingerprinter);
    let settings = credentials::Settings { secret_ttl: SECRET_TTL, max_stale: MAX_STALE };

    Keyrings::new(settings, Some(cluster.clone()), sources, fingerprinter)
}

pub fn authentication(cluster: &Arc<Cluster>) -> Arc<Authentication> {
    let reviewer = Some(Reviewer::new(cluster, AUTH_TTL));
    Authentication::new(reviewer, vec!["imgmeta".into()])
}

pub fn cluster(world: &SharedWorld) -> Arc<Cluster> {
    let (server, world) = (world.lock().cluster.server.clone(), world.clone());
    let client = server.client(move |path, request| {
        let mut world = world.lock();
        let (now, latency) = (Instant::now(), latency(&mut world.luck_of(path)) / 2);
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
