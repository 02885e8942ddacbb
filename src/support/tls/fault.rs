//! Why a handshake failed, in terms that an operator can act on.

use std::{error::Error, io};

use rustls::{AlertDescription, CertificateError};

use crate::support::root_cause;

/// Why a TLS handshake failed, in terms that an operator can act on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Untrusted,
    /// For another name, or outside its dates.
    Invalid,
    Unsupported,
    NotTls,
    /// A server's alert does not say whether the ciphers or a missing certificate displeased it.
    NothingInCommon,
    Handshake,
}

impl Fault {
    /// What holds for any connection, whichever flags configure it.
    pub fn advice(self) -> &'static str {
        match self {
            Self::Untrusted => "no trusted CA signed its certificate",
            Self::Invalid => {
                "its certificate must be within its dates and list the host among its alternative names"
            }
            Self::Unsupported => {
                "unsupported in a server's chain are RSA keys under 2048 bits, SHA-1, X.509 version 1 \
                 and key usages that leave out serverAuth"
            }
            Self::NotTls => "it does not speak TLS",
            Self::NothingInCommon => {
                "there may be no cipher in common: TLS 1.3, or 1.2 with ECDHE and AES-GCM or ChaCha20, \
                 is needed, and CBC ciphers are unsupported"
            }
            Self::Handshake => "it broke off the handshake",
        }
    }
}

/// `error` and all beneath it, including what an I/O error wraps, which its `source` skips.
pub fn causes<'a>(
    error: &'a (dyn Error + 'static),
) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&cause| {
        match cause.downcast_ref::<io::Error>().and_then(io::Error::get_ref) {
            Some(wrapped) => Some(wrapped),
            None => cause.source(),
        }
    })
}

/// The TLS fault among the causes of `error`, and the library's words for it.
pub fn diagnose(error: &(dyn Error + 'static)) -> Option<(Fault, String)> {
    let error = causes(error).find_map(|cause| cause.downcast_ref::<rustls::Error>())?;
    let fault = match error {
        rustls::Error::InvalidCertificate(problem) => match problem {
            CertificateError::UnknownIssuer => Fault::Untrusted,
            CertificateError::Expired
            | CertificateError::ExpiredContext { .. }
            | CertificateError::NotValidYet
            | CertificateError::NotValidYetContext { .. }
            | CertificateError::NotValidForName
            | CertificateError::NotValidForNameContext { .. } => Fault::Invalid,
            _ => Fault::Unsupported,
        },
        rustls::Error::InvalidMessage(_) => Fault::NotTls,
        rustls::Error::PeerIncompatible(_)
        | rustls::Error::AlertReceived(
            AlertDescription::HandshakeFailure
            | AlertDescription::InsufficientSecurity
            | AlertDescription::ProtocolVersion,
        ) => Fault::NothingInCommon,
        _ => Fault::Handshake,
    };
    Some((fault, root_cause(error)))
}

/// `None` unless `error` comes of TLS.
pub fn explain(error: &(dyn Error + 'static)) -> Option<String> {
    diagnose(error).map(|(fault, cause)| format!("{cause}; {}", fault.advice()))
}
