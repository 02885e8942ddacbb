//! From flags to parts. Every bad setting is reported together, before anything is bound.

use std::{collections::HashMap, fs, path::Path, sync::Arc};

use tokio::{sync::Semaphore, task::JoinSet};

use crate::{
    cache::{self, Cache, shared},
    cluster::{self, Cluster, Location, Reviewer},
    config::Config,
    credentials::{
        self, DOCKER_CONFIG_SOURCE, Fingerprinter, Keyrings, Provider, SecretStore, Sources,
        providers,
    },
    endpoint::hosts_dir,
    grpc::{Authentication, Service, Tls, Workloads},
    lifecycle::Lifecycle,
    registry::{self, Client, Hosts, HttpTransport, Roots},
    resolver::{self, Resolver, STATIC_SOURCE, StaticImages},
    secret::Secret,
    text::root_cause,
    warm::{self, Warmer},
};

const MIN_CACHE_KEY_BYTES: usize = 32;

pub struct App {
    /// As for a caller in the daemon's own pod.
    pub service: Service,
    pub authentication: Option<Arc<Authentication>>,
    pub tls: Option<Tls>,
    /// Watches, warming and the like. They stop when this is dropped.
    pub background: JoinSet<()>,
}

#[derive(Default)]
struct Problems(Vec<String>);

impl Problems {
    fn note<T>(&mut self, flag: &str, result: Result<T, impl ToString>) -> Option<T> {
        result.map_err(|error| self.0.push(format!("{flag}: {}", error.to_string()))).ok()
    }

    fn read(&mut self, flag: &str, path: &Path) -> Option<Vec<u8>> {
        self.note(&format!("{flag} {}", path.display()), fs::read(path))
    }
}

impl App {
    /// `helpers` are providers besides those that `config` names.
    pub async fn build(
        config: &Config,
        helpers: Vec<Arc<dyn Provider>>,
    ) -> Result<Self, Vec<String>> {
        let mut problems = Problems::default();
        let location = location(config);
        let cluster = match &location {
            Some(location) => problems.note(
                "cannot use the cluster",
                Cluster::new(location, &cluster_settings(config)).await,
            ),
            None => None,
        };
        let key = cache_key(config, &mut problems).unwrap_or_default();
        let fingerprinter = Fingerprinter::new(&key);
        let roots = roots(config, &mut problems);
        let client = registry_client(config, &roots, location.is_some(), &mut problems);
        let sources = sources(config, &roots, helpers, &fingerprinter, &mut problems);
        let statics = static_images(config, &mut problems);
        let tls = tls(config, location.is_some(), &mut problems);
        let valkey = valkey_target(config, &mut problems);
        let (Some(client), Some(sources), true) = (client, sources, problems.0.is_empty()) else {
            return Err(problems.0);
        };

        let retention = config.retention();
        let shared = match valkey {
            Some(target) => {
                shared::Shared::start(target, &key, config.valkey.valkey_timeout, retention).await
            }
            None => None,
        };
        let cache = Cache::new(
            cache::Settings { size: config.cache.cache_size.as_u64(), retention },
            shared,
        );
        let reuse = credentials::Settings {
            secret_ttl: config.cluster.secret_ttl,
            max_stale: config.cache.max_stale,
        };
        let store = cluster.clone().map(|cluster| cluster as Arc<dyn SecretStore>);
        let keyrings = Arc::new(Keyrings::new(reuse, store, sources, fingerprinter));
        let resolver = Resolver::new(
            resolver_settings(config),
            keyrings.clone(),
            client,
            cache.clone(),
            statics,
        );

        let mut background = JoinSet::new();
        background.spawn(cache.clone().follow_replicas());
        let workloads = cluster.clone().map(|cluster| {
            let settings = warm::Settings { ttl: config.cache.ttl, rate: config.cluster.warm_rate };
            let warmer = Warmer::new(settings, cluster.clone(), resolver.clone(), cache);
            background.spawn(cluster.clone().watch(keyrings));
            if !config.cluster.no_warm {
                background.spawn_on(warmer.clone().run(), &warm::thread::handle());
            }
            Workloads { cluster, warmer }
        });
        let callers = &config.callers;
        let authentication = authenticates(config).then(|| {
            let reviewer = cluster.map(|cluster| Reviewer::new(&cluster, callers.auth_ttl));
            Arc::new(Authentication { reviewer, token_audience: callers.token_audience.clone() })
        });
        let streams = Arc::new(Semaphore::new(config.load.max_streams as usize));
        let service = Service {
            resolver,
            workloads,
            authentication: None,
            lifecycle: Lifecycle::default(),
            streams,
        };
        Ok(Self { service, authentication, tls, background })
    }
}

fn location(config: &Config) -> Option<Location> {
    let flags = &config.cluster;
    let in_cluster =
        || Location::in_cluster(&flags.service_account_dir).filter(|_| !flags.no_cluster);
    flags.kubeconfig.clone().map(Location::Kubeconfig).or_else(in_cluster)
}

fn cluster_settings(config: &Config) -> cluster::Settings {
    let flags = &config.cluster;
    cluster::Settings {
        namespaces: flags.namespace.clone(),
        watch_workloads: !flags.no_watch,
        watch_secrets: flags.watch_secrets,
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

fn roots(config: &Config, problems: &mut Problems) -> Roots {
    let mut roots = Roots::system();
    for path in &config.registries.reach.ca_file {
        if let Some(bundle) = problems.read("--ca-file", path) {
            problems.note(&format!("--ca-file {}", path.display()), roots.add(&bundle));
        }
    }
    roots
}

fn registry_client(
    config: &Config,
    roots: &Roots,
    has_cluster: bool,
    problems: &mut Problems,
) -> Option<Arc<Client>> {
    let reach = &config.registries.reach;
    let declared =
        reach.hosts_dir.as_ref().and_then(|dir| problems.note("--hosts-dir", hosts_dir::load(dir)));
    let hosts = Hosts::new(
        declared.unwrap_or_default(),
        reach.plain_http.clone(),
        config.registries.allow_registry.clone(),
    );
    let exempt = has_cluster.then(|| [hosts.named(), reach.allow_address.clone()].concat());
    let transport =
        problems.note("--ca-file or --hosts-dir", HttpTransport::new(roots, &hosts, exempt))?;
    let settings = registry::Settings {
        timeout: reach.registry_timeout,
        max_token_age: config.cache.ttl,
        loopback_http: !has_cluster,
    };
    Some(Client::new(settings, hosts, transport))
}

fn sources(
    config: &Config,
    roots: &Roots,
    helpers: Vec<Arc<dyn Provider>>,
    fingerprinter: &Fingerprinter,
    problems: &mut Problems,
) -> Option<Sources> {
    let flags = &config.sources;
    let http =
        problems.note("--ca-file", roots.client().build().map_err(|error| root_cause(&error)))?;
    let built = providers::build(&flags.providers, &http).map_err(|found| problems.0.extend(found));
    let are_all_known = built.is_ok();
    let providers = [built.unwrap_or_default(), helpers].concat();
    let mut limits: HashMap<String, Vec<String>> = HashMap::new();
    for (source, namespace) in &flags.source_namespace {
        // A misspelt name would leave the real source open to every namespace.
        let is_known = !are_all_known
            || providers.iter().any(|provider| provider.name() == source)
            || (source == DOCKER_CONFIG_SOURCE && flags.docker_config.is_some())
            || (source == STATIC_SOURCE && config.cache.static_images.is_some());
        problems.note(
            "--source-namespace",
            is_known.then_some(()).ok_or(format!("no source named {source} is configured")),
        );
        limits.entry(source.clone()).or_default().push(namespace.clone());
    }
    let mut sources = Sources::new(providers, flags.provider_timeout, limits, fingerprinter);
    if let Some(path) = &flags.docker_config {
        problems.note(
            "--docker-config",
            sources.follow_docker_config(path.clone(), fingerprinter.clone()),
        );
    }
    Some(sources)
}

fn static_images(config: &Config, problems: &mut Problems) -> StaticImages {
    let bytes =
        config.cache.static_images.as_ref().and_then(|path| problems.read("--static-images", path));
    bytes
        .and_then(|bytes| problems.note("--static-images", StaticImages::parse(&bytes)))
        .unwrap_or_default()
}

fn authenticates(config: &Config) -> bool {
    config.callers.token_audience.is_some() || config.callers.client_ca_file.is_some()
}

fn tls(config: &Config, has_cluster: bool, problems: &mut Problems) -> Option<Tls> {
    let flags = &config.callers;
    for address in config
        .listeners
        .listen
        .iter()
        .filter(|address| address.is_beyond_loopback() && !authenticates(config))
    {
        problems.0.push(format!(
            "--listen {address}: beyond loopback, any caller could use any namespace's pull secrets; \
             turn on caller authentication with --tls-cert-file and --token-audience or --client-ca-file"
        ));
    }
    if flags.token_audience.is_some() && !has_cluster {
        problems.0.push(
            "--token-audience: tokens are reviewed by the API server, and there is no cluster"
                .to_owned(),
        );
    }
    let (certificate, key) = flags.tls_cert_file.clone().zip(flags.tls_key_file.clone())?;
    problems.note(
        "--tls-cert-file, --tls-key-file or --client-ca-file",
        Tls::follow(certificate, key, flags.client_ca_file.clone()),
    )
}

fn valkey_target(config: &Config, problems: &mut Problems) -> Option<shared::Target> {
    let flags = &config.valkey;
    let url = String::from_utf8_lossy(flags.valkey_url.as_ref()?.expose());
    let mut target: shared::Target = problems.note("--valkey-url", url.parse())?;
    if let Some(path) = &flags.valkey_password_file {
        let password = Secret::new(problems.read("--valkey-password-file", path)?);
        target.password = Some(Secret::new(password.expose().trim_ascii_end()));
    }
    target.roots =
        flags.valkey_ca_file.as_ref().and_then(|path| problems.read("--valkey-ca-file", path));
    Some(target)
}
