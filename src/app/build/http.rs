//! From flags to the HTTP listeners.

use std::{path::PathBuf, sync::Arc};

use tokio::task::JoinSet;

use super::{Problems, callers};
use crate::{
    api::{Api, Authentication, CallerPolicy, Port, TokenFile, Trust},
    app::{Error, config::Config},
    cluster::Cluster,
    server::{
        Address, Listener, Tls,
        http::{self, Routes, ServeImages, Settings},
    },
    support::Lifecycle,
};

/// The HTTP listeners, and what they serve.
pub struct HttpListeners {
    /// For the admin listener.
    pub metrics_tokens: Option<TokenFile>,
    addresses: Vec<Address>,
    settings: Settings,
    tls: Option<Tls>,
    /// For TCP listeners, where gRPC's would trust everyone.
    authentication: Option<Arc<Authentication>>,
}

impl HttpListeners {
    pub(super) fn read(
        config: &Config,
        cluster: Option<&Arc<Cluster>>,
        problems: &mut Problems,
    ) -> Self {
        let flags = &config.http;
        let mut tokens = |flag, path: &Option<PathBuf>| {
            path.clone().and_then(|path| problems.note(flag, TokenFile::follow(path)))
        };
        let settings = Settings {
            admission: flags.admission(),
            admission_tokens: tokens("--admit-token-file", &flags.admit_token_file),
            push_tokens: tokens("--push-token-file", &flags.push_token_file),
            images: flags.serve_images.then_some(ServeImages { passwords: None }),
        };
        let metrics_tokens = tokens("--metrics-token-file", &config.callers.metrics_token_file);
        if flags.serve_images && cluster.is_none() {
            let why = "it serves images with pods' credentials, and there is no cluster";
            problems.0.push(format!("--serve-images: {why}"));
        }
        let files = [&flags.gatekeeper_ca_file, &flags.admit_token_file, &flags.push_token_file];
        let has_credential = callers::authenticates(config) || files.iter().any(|it| it.is_some());
        let exposed = flags.http_listen.iter().find(|address| address.is_beyond_loopback());
        if let Some(address) = exposed
            && !(has_credential && config.callers.tls_cert_file.is_some())
        {
            problems.0.push(format!(
                "--http-listen {address}: beyond loopback, any caller could use any namespace's pull \
                 secrets; set --tls-cert-file and one of --token-audience, --client-ca-file, \
                 --gatekeeper-ca-file, --admit-token-file or --push-token-file"
            ));
        }
        // A token that is set must be the only way to its path, on loopback too.
        let authenticates = exposed.is_some()
            || flags.gatekeeper_ca_file.is_some()
            || flags.admit_token_file.is_some();
        Self {
            metrics_tokens,
            addresses: flags.http_listen.clone(),
            settings,
            tls: tls(config, problems),
            authentication: (authenticates && !callers::authenticates(config))
                .then(|| callers::demanded(config, cluster)),
        }
    }

    /// Binds each listener, and serves it in `servers` until the drain.
    pub fn serve(
        self,
        api: &Arc<Api>,
        trust: &Trust,
        authentication: Option<&Arc<Authentication>>,
        lifecycle: &Lifecycle,
        servers: &mut JoinSet<()>,
    ) -> Result<(), Error> {
        let admission_tokens = self.settings.admission_tokens.map(|tokens| tokens.trusted(trust));
        let routes = Routes::new(api.clone(), Settings { admission_tokens, ..self.settings });
        let authentication = authentication.cloned().or(self.authentication);
        for address in &self.addresses {
            let (listener, address) =
                Listener::bind(address).map_err(|error| Error::Bind(address.to_string(), error))?;
            let routes = routes.clone();
            let authentication =
                authentication.clone().filter(|_| matches!(address, Address::Tcp(_)));
            let callers = CallerPolicy::new(trust, authentication);
            let port = callers.port(Port::Http);
            let handler = move |connection, draining| {
                http::serve(routes.clone(), callers.clone(), connection, draining)
            };
            servers.spawn(listener.serve(
                api.connections(),
                port,
                self.tls.clone(),
                handler,
                lifecycle.draining(),
            ));
            tracing::info!(server = "http", %address, "listening");
        }
        Ok(())
    }
}

fn tls(config: &Config, problems: &mut Problems) -> Option<Tls> {
    let (flags, gatekeeper_ca) = (&config.callers, config.http.gatekeeper_ca_file.clone());
    let own = flags.tls_cert_file.clone().zip(flags.tls_key_file.clone());
    let own = own.filter(|_| !config.http.http_listen.is_empty())?;
    let tls =
        Tls::follow(own.into(), flags.client_ca_file.clone(), gatekeeper_ca, &["h2", "http/1.1"]);
    problems.note("TLS for --http-listen", tls)
}
