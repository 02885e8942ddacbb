//! Client certificates. Only the server judges them, so any X.509 version will do.

use std::sync::Arc;

use rustls::{
    SignatureScheme,
    client::ResolvesClientCert,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::{CertifiedKey, SigningKey},
};
use x509_cert::der::Encode;

use super::{decode, provider};

/// Client certificates, of which a handshake uses one that suits the server.
#[derive(Debug, Default)]
pub struct Identities(Vec<Arc<CertifiedKey>>);

impl Identities {
    /// A certificate that one of the keys belongs to begins a chain, and those after it continue it.
    pub fn from_pem(pem: &[u8]) -> Result<Self, String> {
        let load = |key| {
            provider().key_provider.load_private_key(key).map_err(|_| {
                "the client key is unsupported: it must be RSA of 2048 to 8192 bits, ECDSA or Ed25519"
            })
        };
        let keys = PrivateKeyDer::pem_slice_iter(pem).flatten().map(load);
        let keys: Vec<_> = keys.collect::<Result<_, _>>()?;
        let mut identities: Vec<CertifiedKey> = Vec::new();
        for certificate in CertificateDer::pem_slice_iter(pem).flatten() {
            match (
                keys.iter().find(|key| belongs(key.as_ref(), &certificate)),
                identities.last_mut(),
            ) {
                (Some(key), _) => {
                    identities.push(CertifiedKey::new(vec![certificate], key.clone()))
                }
                (None, Some(identity)) => identity.cert.push(certificate),
                (None, None) => break,
            }
        }
        if identities.len() < keys.len().max(1) {
            return Err("the client certificate does not match its key".to_owned());
        }
        Ok(Self(identities.into_iter().map(Arc::new).collect()))
    }
}

fn belongs(key: &dyn SigningKey, certificate: &[u8]) -> bool {
    let stated = decode(certificate)
        .and_then(|decoded| decoded.tbs_certificate().subject_public_key_info().to_der().ok());
    key.public_key().zip(stated).is_some_and(|(own, stated)| own[..] == stated[..])
}

impl ResolvesClientCert for Identities {
    /// As in Go, the first that the server says it can check.
    fn resolve(&self, issuers: &[&[u8]], schemes: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        let has_wanted_issuer = |certificate: &CertificateDer| {
            let issuer =
                decode(certificate).and_then(|it| it.tbs_certificate().issuer().to_der().ok());
            issuer.is_some_and(|issuer| issuers.contains(&&issuer[..]))
        };
        let mut usable = self.0.iter().filter(|one| one.key.choose_scheme(schemes).is_some());
        let first = usable.clone().next();
        usable.find(|one| one.cert.iter().any(has_wanted_issuer)).or(first).cloned()
    }

    fn has_certs(&self) -> bool {
        !self.0.is_empty()
    }
}
