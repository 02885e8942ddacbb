//! Lets the handshake finish whoever issued the client's certificate.
//!
//! Quay and client-go offer theirs whatever CAs the server lists, and then prove themselves by a
//! token. So the handshake shows only that the peer holds the key, and the chain is verified after.

use std::sync::Arc;

use rustls::{
    DigitallySignedStruct, DistinguishedName, Error, SignatureScheme,
    client::danger::HandshakeSignatureValid,
    pki_types::{CertificateDer, UnixTime},
    server::{
        ParsedCertificate,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
};

/// Asks for a certificate as the inner verifier does, and accepts any issuer.
#[derive(Debug)]
pub struct AnyIssuer(pub Arc<dyn ClientCertVerifier>);

impl ClientCertVerifier for AnyIssuer {
    fn offer_client_auth(&self) -> bool {
        self.0.offer_client_auth()
    }

    /// Health checks and token holders have no certificate; calls are checked one by one.
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.0.root_hint_subjects()
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        if can_never_verify(certificate) {
            return Ok(HandshakeSignatureValid::assertion());
        }
        self.0.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        if can_never_verify(certificate) {
            return Ok(HandshakeSignatureValid::assertion());
        }
        self.0.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_verify_schemes()
    }
}

/// Verifying a chain begins with this same parse, so such a certificate, an X.509 v1 one for
/// example, names nobody.
fn can_never_verify(certificate: &CertificateDer) -> bool {
    ParsedCertificate::try_from(certificate).is_err()
}
