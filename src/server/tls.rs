//! TLS for listeners, with certificates that rotate under a running daemon.

use std::{path::PathBuf, sync::Arc};

use parking_lot::RwLock;
use rustls::{
    RootCertStore, ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
};
use tokio_rustls::TlsAcceptor;

use crate::support::reload;

#[derive(Clone)]
pub struct Tls(Arc<RwLock<TlsAcceptor>>);

impl Tls {
    pub fn follow(
        certificate: PathBuf,
        key: PathBuf,
        client_ca: Option<PathBuf>,
    ) -> Result<Self, String> {
        match client_ca {
            Some(ca) => reload::follow(
                [certificate, key, ca],
                |[chain, key, ca]| acceptor(chain, key, Some(ca)),
                || None,
            ),
            None => reload::follow(
                [certificate, key],
                |[chain, key]| acceptor(chain, key, None),
                || None,
            ),
        }
        .map(Self)
    }

    pub fn acceptor(&self) -> TlsAcceptor {
        self.0.read().clone()
    }
}

fn acceptor(chain: &[u8], key: &[u8], client_ca: Option<&[u8]>) -> Result<TlsAcceptor, String> {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let verifier = match client_ca {
        Some(pem) => {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(
                certificates(pem).ok_or("the client CA file holds no PEM certificate")?,
            );
            // Health checks and token holders have no certificate; calls are checked one by one.
            WebPkiClientVerifier::builder_with_provider(Arc::new(roots), provider.clone())
                .allow_unauthenticated()
                .build()
                .map_err(|error| error.to_string())?
        }
        None => WebPkiClientVerifier::no_client_auth(),
    };
    let chain = certificates(chain).ok_or("the certificate file holds no PEM certificate")?;
    let key =
        PrivateKeyDer::from_pem_slice(key).map_err(|_| "the key file holds no PEM private key")?;
    let builder =
        ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let config = builder
        .map_err(|error| error.to_string())?
        .with_client_cert_verifier(verifier)
        .with_single_cert(chain, key);
    let mut config = config.map_err(|error| error.to_string())?;
    config.alpn_protocols = vec![b"h2".to_vec()];
    Ok(TlsAcceptor::from(Arc::new(config)))
}

fn certificates(pem: &[u8]) -> Option<Vec<CertificateDer<'static>>> {
    CertificateDer::pem_slice_iter(pem)
        .collect::<Result<Vec<_>, _>>()
        .ok()
        .filter(|found| !found.is_empty())
}
