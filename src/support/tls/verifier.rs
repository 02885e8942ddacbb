//! Server certificates. webpki judges them, but for two things that Go allows and it does not: a
//! certificate that is itself among the roots, and `CA:TRUE`, OpenSSL's default, on a server's own.

use std::sync::Arc;

use rustls::{
    CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature},
    pki_types::{
        AlgorithmIdentifier, CertificateDer, InvalidSignature, ServerName,
        SignatureVerificationAlgorithm, UnixTime,
    },
    server::ParsedCertificate,
};
use x509_cert::{
    der::oid::db::rfc5280::{ANY_EXTENDED_KEY_USAGE, ID_CE_BASIC_CONSTRAINTS, ID_KP_SERVER_AUTH},
    ext::pkix::ExtendedKeyUsage,
};

use super::{decode, provider};

/// Checks a server's certificate, and accepts the forms that Go accepts.
#[derive(Debug)]
pub struct Verifier {
    anchors: RootCertStore,
    roots: Vec<Arc<CertificateDer<'static>>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    pub fn new(anchors: RootCertStore, roots: Vec<Arc<CertificateDer<'static>>>) -> Self {
        Self { anchors, roots, algorithms: provider().signature_verification_algorithms }
    }

    /// webpki has no switch for `CA:TRUE`. It is given a copy with that one byte cleared, and checks
    /// the issuer's signature against the original, so every other rule of a chain stays its own.
    fn check_chain(
        &self,
        original: &[u8],
        intermediates: &[CertificateDer],
        now: UnixTime,
    ) -> Result<(), Error> {
        let mut copy = original.to_vec();
        if let Some(flag) = ca_flag(original) {
            copy[flag] = 0;
        }
        let as_signed =
            self.algorithms.all.iter().map(|&inner| AsSigned { inner, copy: &copy, original });
        let as_signed: Vec<_> = as_signed.collect();
        let algorithms: Vec<_> = as_signed.iter().map(|one| one as _).collect();
        let der = CertificateDer::from(&copy[..]);
        let parsed = ParsedCertificate::try_from(&der)?;
        verify_server_cert_signed_by_trust_anchor(
            &parsed,
            &self.anchors,
            intermediates,
            now,
            &algorithms,
        )
    }
}

/// Where the certificate says `CA:TRUE`, if it does.
fn ca_flag(der: &[u8]) -> Option<usize> {
    const TRUE: [u8; 3] = [0x01, 0x01, 0xff];
    let decoded = decode(der)?;
    let mut extensions = decoded.tbs_certificate().extensions()?.iter();
    let extension = extensions.find(|extension| extension.extn_id == ID_CE_BASIC_CONSTRAINTS)?;
    // A sequence's tag and length, then the flag.
    extension.extn_value.as_bytes().get(2..5).filter(|flag| **flag == TRUE)?;
    let whole = x509_cert::der::Encode::to_der(extension).ok()?;
    let mut places = der.windows(whole.len()).enumerate().filter(|(_, bytes)| *bytes == whole);
    let (start, _) = places.next().filter(|_| places.next().is_none())?;
    Some(start + whole.len() - extension.extn_value.as_bytes().len() + 4)
}

#[derive(Debug)]
struct AsSigned<'a> {
    inner: &'a dyn SignatureVerificationAlgorithm,
    copy: &'a [u8],
    original: &'a [u8],
}

impl SignatureVerificationAlgorithm for AsSigned<'_> {
    fn verify_signature(
        &self,
        key: &[u8],
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), InvalidSignature> {
        // The signed part follows the certificate's own tag and length.
        let start =
            (2..=6).find(|&at| self.copy.get(at..).is_some_and(|rest| rest.starts_with(message)));
        let message = start.map_or(message, |at| &self.original[at..at + message.len()]);
        self.inner.verify_signature(key, message, signature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        self.inner.public_key_alg_id()
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        self.inner.signature_alg_id()
    }
}

/// What is left to check of a certificate that is trusted as it stands.
fn check_dates_and_usage(der: &[u8], now: UnixTime) -> Result<(), CertificateError> {
    let decoded = decode(der).ok_or(CertificateError::BadEncoding)?;
    let (fields, now) = (decoded.tbs_certificate(), now.as_secs());
    if now < fields.validity().not_before.to_unix_duration().as_secs() {
        return Err(CertificateError::NotValidYet);
    }
    if now > fields.validity().not_after.to_unix_duration().as_secs() {
        return Err(CertificateError::Expired);
    }
    let serves = |usage| [ID_KP_SERVER_AUTH, ANY_EXTENDED_KEY_USAGE].contains(usage);
    match fields.get_extension::<ExtendedKeyUsage>() {
        Ok(Some((_, usages))) if !usages.0.iter().any(serves) => {
            Err(CertificateError::InvalidPurpose)
        }
        Ok(_) => Ok(()),
        Err(_) => Err(CertificateError::BadEncoding),
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _stapled: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match self.roots.iter().any(|root| root[..] == certificate[..]) {
            true => check_dates_and_usage(certificate, now)?,
            false => self.check_chain(certificate, intermediates, now)?,
        }
        verify_server_name(&ParsedCertificate::try_from(certificate)?, name)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// For `skip_verify`. A signature by a key that nobody vouches for proves nothing, so it is not read.
#[derive(Debug)]
pub struct Credulous;

impl ServerCertVerifier for Credulous {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        provider().signature_verification_algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use rcgen::{
        BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose,
        GeneralSubtree, IsCa, KeyPair, NameConstraints, date_time_ymd,
    };

    use crate::support::tls::{Fault, Roots, diagnose, verifier};

    type Issued = CertifiedIssuer<'static, KeyPair>;

    /// Every certificate here says `CA:TRUE`.
    fn issue(name: &str, by: Option<&Issued>, edit: impl FnOnce(&mut CertificateParams)) -> Issued {
        let mut params = CertificateParams::new([name.to_owned()]).unwrap();
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        edit(&mut params);
        match by {
            Some(issuer) => {
                Issued::signed_by(params, KeyPair::generate().unwrap(), issuer).unwrap()
            }
            None => Issued::self_signed(params, KeyPair::generate().unwrap()).unwrap(),
        }
    }

    fn fault(root: &Issued, chain: &[&Issued]) -> Option<Fault> {
        let chain: Vec<_> = chain.iter().map(|one| one.der().clone()).collect();
        let (name, now) = ("r.test".try_into().unwrap(), super::UnixTime::now());
        let verifier = verifier(&Roots::from_der([root.der().clone()]));
        let error = verifier.verify_server_cert(&chain[0], &chain[1..], &name, &[], now).err()?;
        Some(diagnose(&error).unwrap().0)
    }

    #[test]
    fn a_server_that_says_ca_true_is_trusted_by_its_own_certificate_or_a_chain() {
        let root = issue("root.test", None, |_| {});
        let middle = issue("middle.test", Some(&root), |_| {});
        let (own, signed) = (issue("r.test", None, |_| {}), issue("r.test", Some(&middle), |_| {}));
        assert_eq!(fault(&own, &[&own]), None);
        assert_eq!(fault(&signed, &[&signed]), None);
        assert_eq!(fault(&root, &[&signed, &middle]), None);
        assert_eq!(fault(&root, &[&signed]), Some(Fault::Untrusted));
        assert_eq!(fault(&root, &[&own]), Some(Fault::Untrusted));
    }

    #[test]
    fn its_name_dates_and_usage_are_still_checked() {
        type Edit = fn(&mut CertificateParams);
        let root = issue("root.test", None, |_| {});
        let for_clients: Edit =
            |it| it.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        let cases: [(&str, Edit, Fault); 4] = [
            ("other.test", |_| {}, Fault::Invalid),
            ("r.test", |it| it.not_after = date_time_ymd(2001, 1, 1), Fault::Invalid),
            ("r.test", |it| it.not_before = date_time_ymd(2999, 1, 1), Fault::Invalid),
            ("r.test", for_clients, Fault::Unsupported),
        ];
        for (name, edit, expected) in cases {
            let (own, signed) = (issue(name, None, edit), issue(name, Some(&root), edit));
            assert_eq!([fault(&own, &[&own]), fault(&root, &[&signed])], [Some(expected); 2]);
        }
    }

    #[test]
    fn so_are_its_issuers_signature_and_name_constraints() {
        let (root, impostor) = (issue("root.test", None, |_| {}), issue("root.test", None, |_| {}));
        assert!(fault(&root, &[&issue("r.test", Some(&impostor), |_| {})]).is_some());

        let limited = issue("root.test", None, |it| {
            let permitted_subtrees = vec![GeneralSubtree::DnsName("corp.test".into())];
            it.name_constraints =
                Some(NameConstraints { permitted_subtrees, excluded_subtrees: vec![] });
        });
        assert!(fault(&limited, &[&issue("r.test", Some(&limited), |_| {})]).is_some());
    }
}
