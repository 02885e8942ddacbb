//! From flags to the registry client.

use std::sync::Arc;

use super::Problems;
use crate::{
    app::config::Config,
    registry::{self, Client, Hosts, HttpTransport, Roots, hosts_dir},
    support::budget::Budget,
};

pub fn roots(config: &Config, problems: &mut Problems) -> Roots {
    let mut roots = Roots::system();
    for path in &config.registries.reach.ca_file {
        if let Some(bundle) = problems.read("--ca-file", path) {
            problems.note(&format!("--ca-file {}", path.display()), roots.add(&bundle));
        }
    }
    roots
}

pub fn client(
    config: &Config,
    roots: &Roots,
    has_cluster: bool,
    budget: &Arc<Budget>,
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
    Some(Client::new(settings, hosts, transport, budget.clone()))
}
