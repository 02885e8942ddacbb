//! TLS for the connections that the daemon makes. It accepts the certificates that Go's clients do.

mod fault;
mod identity;
mod verifier;

use std::sync::Arc;

pub use fault::{Fault, causes, diagnose, explain};
use identity::Identities;
use rustls::{
    ClientConfig,
    client::danger::ServerCertVerifier,
    crypto::{CryptoProvider, aws_lc_rs},
    pki_types::{CertificateDer, pem::PemObject},
};
use verifier::Verifier;

use super::{proxy::Proxies, without_bom};

/// Certificates to trust: authorities, or servers' own.
#[derive(Clone, Debug, Default)]
pub struct Roots(Vec<Arc<CertificateDer<'static>>>);

impl Roots {
    /// A system without roots is no error: every server may have a private CA.
    pub fn system() -> Self {
        Self::from_der(rustls_native_certs::load_native_certs().certs)
    }

    pub fn from_der(certificates: impl IntoIterator<Item: Into<CertificateDer<'static>>>) -> Self {
        Self(certificates.into_iter().map(|der| Arc::new(der.into())).collect())
    }

    pub fn from_pem(bundle: &[u8]) -> Result<Self, &'static str> {
        let roots = Self::from_der(CertificateDer::pem_slice_iter(without_bom(bundle)).flatten());
        if roots.anchors().is_empty() {
            Err("the CA file holds no PEM certificate")
        } else {
            Ok(roots)
        }
    }

    pub fn add(&mut self, bundle: &[u8]) -> Result<(), &'static str> {
        self.0.extend(Self::from_pem(bundle)?.0);
        Ok(())
    }

    /// An HTTP client that trusts these roots and obeys the proxy variables.
    pub fn client(&self) -> reqwest::ClientBuilder {
        let proxy = |url: &url::Url| Proxies::from_env().for_url(url).ok()?.cloned();
        http_client(build(verifier(self), Identities::default()))
            .proxy(reqwest::Proxy::custom(proxy))
    }

    fn anchors(&self) -> rustls::RootCertStore {
        let mut anchors = rustls::RootCertStore::empty();
        anchors.add_parsable_certificates(self.0.iter().map(|der| der[..].into()));
        anchors
    }
}

fn verifier(roots: &Roots) -> Arc<dyn ServerCertVerifier> {
    Arc::new(Verifier::new(roots.anchors(), roots.0.clone()))
}

/// `identity` is PEM: one or more client certificates, each with its chain and key.
pub fn client_config(roots: &Roots, identity: Option<&[u8]>) -> Result<ClientConfig, String> {
    Ok(build(verifier(roots), identity.map(Identities::from_pem).transpose()?.unwrap_or_default()))
}

/// Makes `config` accept any server.
pub fn skip_verification(config: &mut ClientConfig) {
    config.dangerous().set_certificate_verifier(Arc::new(verifier::Credulous));
}

/// Uses no proxy and follows no redirect. It reads the headers that Go's client reads.
pub fn http_client(tls: ClientConfig) -> reqwest::ClientBuilder {
    client_speaking(&["h2", "http/1.1"], tls)
}

/// The same without HTTP/2.
pub fn http1_client(tls: ClientConfig) -> reqwest::ClientBuilder {
    client_speaking(&["http/1.1"], tls)
}

fn client_speaking(protocols: &[&str], mut tls: ClientConfig) -> reqwest::ClientBuilder {
    // One dead HTTP/2 connection would otherwise hold every later request to its host.
    const KEEP_ALIVE: std::time::Duration = std::time::Duration::from_secs(5);
    // Go limits only the headers' size. This one is about what hyper allows in HTTP/1.
    const MAX_HEADER_BYTES: u32 = 400 << 10;
    const MAX_HEADERS: usize = 1024;
    tls.alpn_protocols = protocols.iter().map(|name| name.as_bytes().to_vec()).collect();
    reqwest::Client::builder()
        .user_agent(concat!("imgmeta/", env!("CARGO_PKG_VERSION")))
        // Reqwest would restore Authorization on a second hop within the other origin.
        .redirect(reqwest::redirect::Policy::none())
        .no_proxy()
        // Reqwest's own TLS settings take neither a verifier nor a version 1 client certificate.
        .tls_backend_preconfigured(tls)
        .http1_allow_obsolete_multiline_headers_in_responses(true)
        // Go passes over a name with a space in it, so `Content-Length : 5` gives no length.
        .http1_ignore_invalid_headers_in_responses(true)
        .http1_max_headers(MAX_HEADERS)
        .http2_max_header_list_size(MAX_HEADER_BYTES)
        .http2_keep_alive_interval(KEEP_ALIVE)
        .http2_keep_alive_timeout(KEEP_ALIVE)
}

#[expect(clippy::expect_used, reason = "both are fixed when the program is built")]
fn build(verifier: Arc<dyn ServerCertVerifier>, identities: Identities) -> ClientConfig {
    ClientConfig::builder_with_provider(Arc::new(provider()))
        .with_safe_default_protocol_versions()
        .expect("the provider supports the default versions")
        .dangerous()
        .with_custom_certificate_verifier(verifier)
        .with_client_cert_resolver(Arc::new(identities))
}

fn provider() -> CryptoProvider {
    aws_lc_rs::default_provider()
}

fn decode(der: &[u8]) -> Option<x509_cert::Certificate> {
    x509_cert::der::Decode::from_der(der).ok()
}
