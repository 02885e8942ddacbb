//! TLS for listeners, with certificates that rotate under a running daemon.

mod offered;

use std::{io, path::PathBuf, sync::Arc};

use parking_lot::RwLock;
use rustls::{
    RootCertStore, ServerConfig,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, UnixTime, pem::PemObject},
    server::{WebPkiClientVerifier, danger::ClientCertVerifier},
};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, server::TlsStream};

use self::offered::AnyIssuer;
use crate::{
    api::Proof,
    support::{reload, without_bom},
};

/// Whoever holds a certificate from Gatekeeper's CA, whatever name it bears.
const GATEKEEPER_USER: &str = "imgmeta:gatekeeper";
/// One record. It is what a peer that reads nothing keeps in rustls, whose default is four times as much.
const SEND_BUFFER: usize = 16 << 10;

/// The listeners' TLS settings, which follow their files.
#[derive(Clone)]
pub struct Tls(Arc<RwLock<Settings>>);

#[derive(Clone)]
struct Settings {
    acceptor: TlsAcceptor,
    users: Option<Verifier>,
    /// Kept apart, since this CA must not be able to name users or groups.
    gatekeeper: Option<Verifier>,
}

type Verifier = Arc<dyn ClientCertVerifier>;

impl Tls {
    /// `protocols` are offered by ALPN.
    pub fn follow(
        [certificate, key]: [PathBuf; 2],
        client_ca: Option<PathBuf>,
        gatekeeper_ca: Option<PathBuf>,
        protocols: &'static [&str],
    ) -> Result<Self, String> {
        let build = move |own: [&[u8]; 2], clients: Option<&[u8]>, gatekeeper: Option<&[u8]>| {
            Settings::new(own, clients, gatekeeper, protocols)
        };
        match (client_ca, gatekeeper_ca) {
            (None, None) => {
                reload::follow([certificate, key], move |own| build(own, None, None), || None)
            }
            (Some(ca), None) => reload::follow(
                [certificate, key, ca],
                move |[chain, key, ca]| build([chain, key], Some(ca), None),
                || None,
            ),
            (None, Some(ca)) => reload::follow(
                [certificate, key, ca],
                move |[chain, key, ca]| build([chain, key], None, Some(ca)),
                || None,
            ),
            (Some(ca), Some(other)) => reload::follow(
                [certificate, key, ca, other],
                move |[chain, key, ca, other]| build([chain, key], Some(ca), Some(other)),
                || None,
            ),
        }
        .map(Self)
    }

    /// The secured stream, and what its peer proved.
    pub(super) async fn accept(&self, io: TcpStream) -> io::Result<(TlsStream<TcpStream>, Proof)> {
        let settings = self.0.read().clone();
        let mut io = settings.acceptor.accept(io).await?;
        io.get_mut().1.set_buffer_limit(Some(SEND_BUFFER));
        let proof = io.get_ref().1.peer_certificates().and_then(|chain| settings.proof(chain));
        Ok((io, proof.unwrap_or(Proof::None)))
    }
}

impl Settings {
    fn new(
        [chain, key]: [&[u8]; 2],
        client_ca: Option<&[u8]>,
        gatekeeper_ca: Option<&[u8]>,
        protocols: &[&str],
    ) -> Result<Self, String> {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let authorities: Vec<_> = client_ca.into_iter().chain(gatekeeper_ca).collect();
        let chain = certificates(chain).ok_or("the certificate file holds no PEM certificate")?;
        let key = PrivateKeyDer::from_pem_slice(without_bom(key))
            .map_err(|_| "the key file holds no PEM private key")?;
        let builder = ServerConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions();
        let config = builder
            .map_err(|error| error.to_string())?
            .with_client_cert_verifier(Arc::new(AnyIssuer(verifier(&authorities, &provider)?)))
            .with_single_cert(chain, key);
        let mut config = config.map_err(|error| error.to_string())?;
        config.alpn_protocols = protocols.iter().map(|name| name.as_bytes().to_vec()).collect();
        let alone = |ca| verifier(&[ca], &provider);
        Ok(Self {
            acceptor: TlsAcceptor::from(Arc::new(config)),
            users: client_ca.map(alone).transpose()?,
            gatekeeper: gatekeeper_ca.map(alone).transpose()?,
        })
    }

    /// The handshake has shown only that the peer holds the key of the first in `chain`.
    fn proof(&self, chain: &[CertificateDer]) -> Option<Proof> {
        let (own, issuers) = chain.split_first()?;
        let signed = |by: &Option<Verifier>| {
            by.as_ref()
                .is_some_and(|by| by.verify_client_cert(own, issuers, UnixTime::now()).is_ok())
        };
        if signed(&self.gatekeeper) {
            return Proof::from_certificate_of(GATEKEEPER_USER, own);
        }
        if signed(&self.users) {
            return Proof::from_certificate(own);
        }
        tracing::debug!("ignoring a client certificate that has expired or is from another CA");
        None
    }
}

fn verifier(authorities: &[&[u8]], provider: &Arc<CryptoProvider>) -> Result<Verifier, String> {
    if authorities.is_empty() {
        return Ok(WebPkiClientVerifier::no_client_auth());
    }
    let mut roots = RootCertStore::empty();
    for pem in authorities {
        roots.add_parsable_certificates(
            certificates(pem).ok_or("the client CA file holds no PEM certificate")?,
        );
    }
    WebPkiClientVerifier::builder_with_provider(Arc::new(roots), provider.clone())
        .build()
        .map_err(|error| error.to_string())
}

fn certificates(pem: &[u8]) -> Option<Vec<CertificateDer<'static>>> {
    CertificateDer::pem_slice_iter(without_bom(pem))
        .collect::<Result<Vec<_>, _>>()
        .ok()
        .filter(|found| !found.is_empty())
}
