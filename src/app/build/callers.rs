//! From flags to TLS and caller authentication.

use std::sync::Arc;

use super::{Problems, cluster::read_settings};
use crate::{
    api::Authentication,
    app::config::Config,
    cluster::{Cluster, Reviewer},
    server::Tls,
};

/// `None` if the gRPC listeners trust their callers.
pub fn authentication(
    config: &Config,
    cluster: Option<&Arc<Cluster>>,
) -> Option<Arc<Authentication>> {
    authenticates(config).then(|| demanded(config, cluster))
}

pub fn demanded(config: &Config, cluster: Option<&Arc<Cluster>>) -> Arc<Authentication> {
    let callers = &config.callers;
    let settings = read_settings(config, callers.auth_ttl);
    let reviewer = cluster.map(|cluster| {
        Reviewer::new(cluster, settings)
            .with_plugin_logins(callers.kubectl_audience.clone(), settings)
    });
    Authentication::new(reviewer, callers.token_audience.clone())
}

pub fn authenticates(config: &Config) -> bool {
    !config.callers.token_audience.is_empty() || config.callers.client_ca_file.is_some()
}

pub fn tls(config: &Config, has_cluster: bool, problems: &mut Problems) -> Option<Tls> {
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
    if !flags.token_audience.is_empty() && !has_cluster {
        problems.0.push(
            "--token-audience: tokens are reviewed by the API server, and there is no cluster"
                .to_owned(),
        );
    }
    let own = flags.tls_cert_file.clone().zip(flags.tls_key_file.clone())?;
    problems.note(
        "--tls-cert-file, --tls-key-file or --client-ca-file",
        Tls::follow(own.into(), flags.client_ca_file.clone(), None, &["h2"]),
    )
}
