//! From flags to keyrings and the daemon's own credentials.

use std::{collections::HashMap, sync::Arc};

use super::{
    Problems,
    cluster::{location, read_settings},
};
use crate::{
    app::config::Config,
    cluster::{Cluster, ClusterStore},
    credentials::{
        DOCKER_CONFIG_SOURCE, Fingerprinter, Keyrings, Provider, SecretStore, Sources, TokenIssuer,
        providers,
    },
    registry::Roots,
    resolver::STATIC_SOURCE,
    support::{Secret, root_cause},
};

/// With the store that they read, which the watches keep current.
pub fn keyrings(
    config: &Config,
    roots: &Roots,
    cluster: Option<&Arc<Cluster>>,
    helpers: Vec<Arc<dyn Provider>>,
    key: &Secret,
    problems: &mut Problems,
) -> Option<(Arc<Keyrings>, Option<Arc<ClusterStore>>)> {
    let fingerprinter = Fingerprinter::new(key);
    let issuer = token_issuer(config, cluster, problems);
    let sources = sources(config, roots, helpers, issuer, &fingerprinter, problems)?;
    let settings = read_settings(config, config.cluster.secret_ttl);
    let store = cluster.map(|cluster| {
        ClusterStore::new(cluster, settings, fingerprinter.clone(), sources.annotation_keys())
    });
    let secrets = store.clone().map(|store| store as Arc<dyn SecretStore>);
    Some((Keyrings::new(secrets, sources, fingerprinter), store))
}

fn token_issuer(
    config: &Config,
    cluster: Option<&Arc<Cluster>>,
    problems: &mut Problems,
) -> Option<TokenIssuer> {
    if !config.sources.providers.service_account_tokens {
        return None;
    }
    let location =
        location(config).ok_or("tokens come from the API server, and there is no cluster");
    let api_audiences = problems.note("--service-account-tokens", location)?.audiences();
    Some(TokenIssuer { source: cluster?.token_source(), api_audiences })
}

fn sources(
    config: &Config,
    roots: &Roots,
    helpers: Vec<Arc<dyn Provider>>,
    issuer: Option<TokenIssuer>,
    fingerprinter: &Fingerprinter,
    problems: &mut Problems,
) -> Option<Sources> {
    let flags = &config.sources;
    let http =
        problems.note("--ca-file", roots.client().build().map_err(|error| root_cause(&error)))?;
    let api_audiences = issuer.as_ref().map_or(&[][..], |issuer| &issuer.api_audiences);
    let has_cluster = location(config).is_some();
    // A plugin serves every namespace by default, and the daemon's own cloud identity must not.
    let may_act_as_daemon = |plugin: &str| {
        !has_cluster || flags.source_namespace.iter().any(|(source, _)| source == plugin)
    };
    let built = providers::build(&flags.providers, &http, api_audiences, may_act_as_daemon)
        .map_err(|found| problems.0.extend(found));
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
    if let Some(issuer) = issuer {
        sources.use_account_tokens(issuer);
    }
    if has_cluster {
        sources.restrict_cloud_identities();
    }
    sources.set_key_rules(flags.key_rules);
    if let Some(path) = &flags.docker_config {
        problems.note(
            "--docker-config",
            sources.follow_docker_config(path.clone(), fingerprinter.clone()),
        );
    }
    Some(sources)
}
