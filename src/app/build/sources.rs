//! From flags to keyrings and the daemon's own credentials.

use std::{collections::HashMap, sync::Arc};

use super::Problems;
use crate::{
    app::config::Config,
    cluster::Cluster,
    credentials::{
        self, Authorities, DOCKER_CONFIG_SOURCE, Fingerprinter, Keyrings, Provider, SecretStore,
        Sources, providers,
    },
    registry::Roots,
    resolver::STATIC_SOURCE,
    support::{Secret, root_cause},
};

pub fn keyrings(
    config: &Config,
    roots: &Roots,
    cluster: Option<&Arc<Cluster>>,
    helpers: Vec<Arc<dyn Provider>>,
    key: &Secret,
    problems: &mut Problems,
) -> Option<(Arc<Keyrings>, Authorities)> {
    let fingerprinter = Fingerprinter::new(key);
    let sources = sources(config, roots, helpers, &fingerprinter, problems)?;
    let (secret_ttl, max_stale) = (config.cluster.secret_ttl, config.cache.max_stale);
    let store = cluster.map(|cluster| cluster.clone() as Arc<dyn SecretStore>);
    Some(Keyrings::new(
        credentials::Settings { secret_ttl, max_stale },
        store,
        sources,
        fingerprinter,
    ))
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
