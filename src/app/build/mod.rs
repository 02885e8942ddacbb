//! From flags to parts. Every bad setting is reported together, before anything is bound.

mod callers;
mod cluster;
mod http;
mod problems;
mod registries;
mod sources;

use std::sync::Arc;

use problems::Problems;
use tokio::task::JoinSet;

use super::config::Config;
use crate::{
    api::{self, Api, Authentication},
    cache::{
        self, Cache,
        tier::{
            SealedTier,
            valkey::{self, Valkey},
        },
    },
    credentials::Provider,
    resolver::{self, Resolver, StaticImages},
    server::Tls,
    support::{Lifecycle, Secret, budget::Budget},
};

const MIN_CACHE_KEY_BYTES: usize = 32;

pub struct App {
    pub api: Arc<Api>,
    pub lifecycle: Lifecycle,
    pub has_cluster: bool,
    pub authentication: Option<Arc<Authentication>>,
    pub tls: Option<Tls>,
    pub http: http::Http,
    /// Watches, warming and the like. They stop when this is dropped.
    pub background: JoinSet<()>,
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
        let cluster = cluster::connect(config, location.as_ref(), &mut problems).await;
        let key = cache_key(config, &mut problems).unwrap_or_default();
        let budget = Budget::new(None);
        let roots = registries::roots(config, &mut problems);
        let client = registries::client(config, &roots, has_cluster, &budget, &mut problems);
        let keyrings =
            sources::keyrings(config, &roots, cluster.as_ref(), helpers, &key, &mut problems);
        let statics = static_images(config, &mut problems);
        let tls = callers::tls(config, has_cluster, &mut problems);
        let http = http::Http::read(config, cluster.as_ref(), &mut problems);
        let valkey = valkey_target(config, &mut problems);
        let (Some(client), Some((keyrings, authorities)), []) = (client, keyrings, &*problems.0)
        else {
            return Err(problems.0);
        };

        let (size, retention) = (config.cache.cache_size.as_u64(), config.retention());
        let mut tier = None;
        if let Some(target) = valkey {
            let valkey = Valkey::start(target, config.valkey.valkey_timeout, retention).await;
            tier = SealedTier::new(Arc::new(valkey), &key);
        }
        let cache = Cache::new(cache::Settings { size, retention }, tier, budget.clone());
        let settings = resolver_settings(config);
        let resolver = Resolver::new(settings, keyrings.clone(), client, cache.clone(), statics);

        let mut background = JoinSet::new();
        background.spawn(cache.clone().follow_replicas());
        let workloads = cluster.clone().map(|cluster| {
            let (authority, resolver) = (authorities.workloads, resolver.clone());
            cluster::workloads(
                config,
                authority,
                cluster,
                keyrings,
                resolver,
                cache,
                &mut background,
            )
        });
        let authentication = callers::authentication(config, cluster.as_ref());
        let (calls, streams) = (config.load.max_calls as usize, config.load.max_streams as usize);
        let (limits, lifecycle) = (api::Limits { calls, streams }, Lifecycle::default());
        let api =
            Api::new(limits, budget, authorities.callers, resolver, workloads, lifecycle.clone());
        Ok(Self { api, lifecycle, has_cluster, authentication, tls, http, background })
    }
}

fn resolver_settings(config: &Config) -> resolver::Settings {
    resolver::Settings {
        ttl: config.cache.ttl,
        max_stale: config.cache.max_stale,
        negative_ttl: config.cache.negative_ttl,
        platforms: config.cache.platforms.as_slice().into(),
        namespaces: config.cluster.namespace.clone(),
        limits: resolver::Limits {
            registry_concurrency: config.load.registry_concurrency as usize,
            namespace_concurrency: config.load.namespace_concurrency as usize,
            max_pending: config.load.max_pending as usize,
        },
    }
}

/// The operator's, or a random one that lasts as long as the process.
fn cache_key(config: &Config, problems: &mut Problems) -> Option<Secret> {
    let Some(path) = &config.valkey.cache_key_file else {
        let mut key = [0; MIN_CACHE_KEY_BYTES];
        return problems
            .note("cannot make a cache key", aws_lc_rs::rand::fill(&mut key))
            .map(|()| Secret::new(key));
    };
    let key = Secret::new(problems.read("--cache-key-file", path)?);
    let is_long_enough = key.expose().len() >= MIN_CACHE_KEY_BYTES;
    problems.note(
        "--cache-key-file",
        is_long_enough.then_some(key).ok_or("it must hold at least 32 bytes"),
    )
}

fn static_images(config: &Config, problems: &mut Problems) -> StaticImages {
    let bytes =
        config.cache.static_images.as_ref().and_then(|path| problems.read("--static-images", path));
    bytes
        .and_then(|bytes| problems.note("--static-images", StaticImages::parse(&bytes)))
        .unwrap_or_default()
}

fn valkey_target(config: &Config, problems: &mut Problems) -> Option<valkey::Target> {
    let flags = &config.valkey;
    let url = String::from_utf8_lossy(flags.valkey_url.as_ref()?.expose());
    let mut target: valkey::Target = problems.note("--valkey-url", url.parse())?;
    if let Some(path) = &flags.valkey_password_file {
        let password = Secret::new(problems.read("--valkey-password-file", path)?);
        target.password = Some(Secret::new(password.expose().trim_ascii_end()));
    }
    target.roots =
        flags.valkey_ca_file.as_ref().and_then(|path| problems.read("--valkey-ca-file", path));
    Some(target)
}
