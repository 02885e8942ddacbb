//! From flags to parts. Every bad setting is reported together, before anything is bound.

mod cache;
mod callers;
mod cluster;
mod http;
mod openshift;
mod problems;
mod registries;
mod sources;
mod summary;

use std::sync::Arc;

use problems::Problems;
pub use summary::log_settings;
use tokio::{sync::watch, task::JoinSet};

use super::config::Config;
use crate::{
    api::{self, Api, Authentication, Trust},
    cache::Cache,
    credentials::{Authorities, MadeBy, Provider},
    image::{Nodes, SeenNodes},
    resolver::{self, Resolver, StaticImages},
    server::Tls,
    signatures::{TrustPolicy, follow_policy},
    support::Lifecycle,
};

/// A daemon, wired and not yet listening.
pub struct App {
    pub api: Arc<Api>,
    /// To be flushed at the end.
    pub cache: Arc<Cache>,
    pub lifecycle: Lifecycle,
    /// For the listeners that trust their callers, and for admission tokens.
    pub trust: Trust,
    pub authentication: Option<Arc<Authentication>>,
    pub tls: Option<Tls>,
    pub http: http::HttpListeners,
    /// Watches, warming and the like. They stop when this is dropped.
    pub background: JoinSet<()>,
}

/// Only this module can make one, and so only it can make a daemon's authorities.
pub struct Wiring(());

impl MadeBy for Authorities {
    type Maker = Wiring;
}

impl App {
    /// `helpers` are providers besides those that `config` names.
    pub async fn build(
        config: &Config,
        helpers: Vec<Arc<dyn Provider>>,
    ) -> Result<Self, Vec<String>> {
        let mut problems = Problems::default();
        let location = cluster::location(config);
        let has_cluster = location.is_some();
        let budget = cache::budget(config);
        let cluster = cluster::connect(config, location.as_ref(), &budget, &mut problems).await;
        let key = cache::key(config, &mut problems).unwrap_or_default();
        let roots = registries::roots(config, &mut problems);
        let client = registries::client(config, &roots, has_cluster, &budget, &mut problems);
        let keyrings =
            sources::keyrings(config, &roots, cluster.as_ref(), helpers, &key, &mut problems);
        let statics = static_images(config, &mut problems);
        let trust_policy = trust_policy(config, &mut problems);
        let tls = callers::tls(config, has_cluster, &mut problems);
        let http = http::HttpListeners::read(config, cluster.as_ref(), &mut problems);
        let valkey = cache::valkey_target(config, &mut problems);
        let replicas = cache::replicas(config, &key, &mut problems);
        let (Some(client), Some((keyrings, store)), []) = (client, keyrings, &*problems.0) else {
            return Err(problems.0);
        };

        let mut background = JoinSet::new();
        let cache =
            cache::start(config, &key, valkey, replicas, budget.clone(), &mut background).await;
        let nodes =
            watch::Sender::new(Nodes::new(cluster::stated_nodes(config), SeenNodes::default()));
        let settings = resolver_settings(config, nodes.subscribe(), trust_policy);
        let openshift =
            cluster::openshift(config, cluster.as_ref(), client.hosts(), nodes.subscribe());
        let resolver = Resolver::new(settings, keyrings, client, cache.clone(), statics);

        let authorities = Authorities::new(Wiring(()));
        let workloads = cluster.clone().zip(store).map(|(cluster, store)| {
            let (authority, resolver) = (authorities.workloads, resolver.clone());
            cluster::workloads(
                config,
                authority,
                cluster,
                store,
                resolver,
                cache.clone(),
                &mut background,
            )
        });
        if let Some(cluster) = &cluster {
            cluster::follow_nodes(config, cluster.clone(), nodes, &mut background).await;
        }
        if let Some(mut openshift) = openshift {
            openshift.refresh().await;
            background.spawn(openshift.run());
        }
        let trust = Trust::new(&authorities.callers);
        let authentication = callers::authentication(config, cluster.as_ref());
        let (calls, streams) = (config.load.max_calls as usize, config.load.max_streams as usize);
        let (limits, lifecycle) = (api::CallLimits { calls, streams }, Lifecycle::default());
        let api =
            Api::new(limits, budget, authorities.callers, resolver, workloads, lifecycle.clone());
        Ok(Self { api, cache, lifecycle, trust, authentication, tls, http, background })
    }
}

fn resolver_settings(
    config: &Config,
    nodes: watch::Receiver<Arc<Nodes>>,
    trust_policy: Option<watch::Receiver<Arc<TrustPolicy>>>,
) -> resolver::Settings {
    resolver::Settings {
        ttl: config.cache.ttl,
        max_stale: config.cache.max_stale,
        negative_ttl: config.cache.negative_ttl,
        nodes,
        trust_policy,
        namespaces: config.cluster.namespace.clone(),
        limits: resolver::FetchLimits {
            registry_concurrency: config.load.registry_concurrency as usize,
            namespace_concurrency: config.load.namespace_concurrency as usize,
            max_pending: config.load.max_pending as usize,
        },
    }
}

fn trust_policy(
    config: &Config,
    problems: &mut Problems,
) -> Option<watch::Receiver<Arc<TrustPolicy>>> {
    let path = config.registries.reach.trust_policy.clone();
    if path.is_none() && config.http.admission().is_some_and(|rules| rules.signed) {
        problems.0.push("--admit signed: set --trust-policy, which says who must sign".to_owned());
    }
    problems.note("--trust-policy", follow_policy(path?))
}

fn static_images(config: &Config, problems: &mut Problems) -> StaticImages {
    let bytes =
        config.cache.static_images.as_ref().and_then(|path| problems.read("--static-images", path));
    bytes
        .and_then(|bytes| problems.note("--static-images", StaticImages::parse(&bytes)))
        .unwrap_or_default()
}
