//! From flags to the registry client.

use std::{env, sync::Arc};

use super::Problems;
use crate::{
    app::config::Config,
    registry::{self, Client, Hosts, HttpTransport, Roots, hosts_dir},
    sync::budget::Budget,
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
    let allowed = config.registries.allow_registry.clone();
    let mut hosts = Hosts::new(reach.mirror_credentials, reach.plain_http.clone(), allowed);
    if env::var_os("KUBERNETES_SERVICE_HOST").is_some() {
        hosts = hosts.in_pod(&reach.allow_address);
    }
    if let Some(path) = &reach.registries_conf {
        problems.note("--registries-conf", hosts.follow_registries_conf(path));
    }
    if let Some(dir) = &reach.hosts_dir {
        problems.note("--hosts-dir", hosts_dir::follow(dir, roots, &hosts))?;
    }
    let is_guarded = has_cluster || config.registries.guard_addresses;
    let transport =
        HttpTransport::new(roots, &hosts, is_guarded.then(|| reach.allow_address.clone()));
    let settings = registry::Settings {
        timeout: reach.registry_timeout,
        max_token_age: config.cache.ttl,
        loopback_http: !is_guarded,
    };
    Some(Client::new(settings, hosts, transport, budget.clone()))
}
