//! A connection for certificates that client-go takes and kube does not: a server's own as the only
//! authority, and a client's of version 1, which `openssl x509 -req` long made by default.

use std::fs;

use base64::{Engine, prelude::BASE64_STANDARD};
use http_body_util::BodyExt;
use kube::{
    Client, Config,
    client::{Body, ConfigExt},
};
use rustls::{
    client::verify_server_name,
    pki_types::{CertificateDer, ServerName, pem::PemObject},
    server::ParsedCertificate,
};
use tower::{BoxError, ServiceBuilder};

use crate::support::{
    Secret, root_cause,
    tls::{self, Roots},
};

/// `None` where kube's own connection serves, or has something that this one lacks.
pub fn client(config: &Config) -> Option<Result<Client, String>> {
    let identity = identity(config);
    let is_needed = is_pinned(config) || identity.as_ref().is_some_and(is_version_1);
    let is_possible = config.auth_info.exec.is_none() && config.tls_server_name.is_none();
    (is_needed && is_possible).then(|| build(config, identity).map_err(|error| root_cause(&*error)))
}

fn is_pinned(config: &Config) -> bool {
    let host = config.cluster_url.host().unwrap_or_default().trim_matches(['[', ']']);
    let (Some(roots), Ok(host)) = (&config.root_cert, ServerName::try_from(host)) else {
        return false;
    };
    let names_the_server = |root: &Vec<u8>| {
        let root = CertificateDer::from(&root[..]);
        ParsedCertificate::try_from(&root)
            .is_ok_and(|root| verify_server_name(&root, &host).is_ok())
    };
    !roots.is_empty() && roots.iter().all(names_the_server)
}

fn is_version_1(identity: &Secret) -> bool {
    let certificate = CertificateDer::from_pem_slice(identity.expose());
    certificate.is_ok_and(|certificate| ParsedCertificate::try_from(&certificate).is_err())
}

/// The client's certificate and key, as PEM. kube reports whatever is wrong with them.
fn identity(config: &Config) -> Option<Secret> {
    let user = serde_json::to_value(&config.auth_info).ok()?;
    let read = |field: &str| match user[format!("{field}-data")].as_str() {
        Some(data) => BASE64_STANDARD.decode(data).ok(),
        None => fs::read(user[field].as_str()?).ok(),
    };
    Some(Secret::new([read("client-certificate")?, read("client-key")?].join(&b'\n')))
}

fn build(config: &Config, identity: Option<Secret>) -> Result<Client, BoxError> {
    let roots = config.root_cert.clone().map_or_else(Roots::system, Roots::from_der);
    let mut tls = tls::client_config(&roots, identity.as_ref().map(Secret::expose))?;
    if config.accept_invalid_certs {
        tls::skip_verification(&mut tls);
    }
    // As with kube's own connection. A port-forward is an upgrade, which HTTP/2 does not have.
    let without_alpn = tls.clone();
    let mut http = tls::http_client(tls)
        .tls_backend_preconfigured(without_alpn)
        .connect_timeout(config.connect_timeout.unwrap_or_default())
        .read_timeout(config.read_timeout.unwrap_or_default());
    if let Some(url) = &config.proxy_url {
        http = http
            .proxy(reqwest::Proxy::all(url.to_string()).map_err(|_| "the proxy's URL is invalid")?);
    }
    let http = http.build()?;
    let send = move |request: http::Request<Body>| {
        let http = http.clone();
        async move {
            let (head, body) = request.into_parts();
            let request = http::Request::from_parts(head, body.collect().await?.to_bytes());
            Ok::<_, BoxError>(http::Response::from(http.execute(request.try_into()?).await?))
        }
    };
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .service_fn(send);
    Ok(Client::new(service, &config.default_namespace))
}
