//! Whose signature is wanted, and what is put before a verifier.

use bytes::Bytes;

use crate::image::{Descriptor, Digest, Envelope};

pub(super) const PEM_START: &str = "-----BEGIN";

/// A key, or an identity that Fulcio has certified.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Signer {
    pub(super) kind: SignerKind,
    pub(super) ignores_tlog: bool,
    pub(super) ignores_sct: bool,
}

#[derive(Clone, Debug, serde::Serialize)]
pub(super) enum SignerKind {
    /// In PEM.
    Key(String),
    Keyless {
        identity: Expected,
        issuer: Expected,
    },
}

/// What a certificate must say.
#[derive(Clone, Debug, serde::Serialize)]
pub(super) enum Expected {
    Exactly(String),
    /// A Go regular expression, which may match anywhere.
    Matching(String),
}

/// A signer as a request or a file gives it. Empty is unset.
#[derive(Default)]
pub struct SignerFields {
    pub key: String,
    pub identity: String,
    pub identity_regexp: String,
    pub issuer: String,
    pub issuer_regexp: String,
    pub ignores_tlog: bool,
    pub ignores_sct: bool,
}

impl TryFrom<SignerFields> for Signer {
    type Error = String;

    fn try_from(fields: SignerFields) -> Result<Self, String> {
        let identity = Expected::of("identity", fields.identity, fields.identity_regexp)?;
        let issuer = Expected::of("issuer", fields.issuer, fields.issuer_regexp)?;
        let kind = match (fields.key.is_empty(), identity, issuer) {
            (false, None, None) => SignerKind::Key(fields.key),
            (true, Some(identity), Some(issuer)) => SignerKind::Keyless { identity, issuer },
            _ => return Err("a signer is either a key, or both an identity and an issuer".into()),
        };
        Ok(Self { kind, ignores_tlog: fields.ignores_tlog, ignores_sct: fields.ignores_sct })
    }
}

impl Signer {
    pub(super) fn one_for_each_key(&self) -> Vec<Self> {
        let blocks = match &self.kind {
            SignerKind::Key(pem) if pem.contains(PEM_START) => pem.split(PEM_START).skip(1),
            _ => return vec![self.clone()],
        };
        let with_key = |block: &str| Self {
            kind: SignerKind::Key(format!("{PEM_START}{block}")),
            ..self.clone()
        };
        blocks.map(with_key).collect()
    }
}

impl Expected {
    fn of(what: &str, exact: String, regexp: String) -> Result<Option<Self>, String> {
        match (exact.is_empty(), regexp.is_empty()) {
            (true, true) => Ok(None),
            (false, true) => Ok(Some(Self::Exactly(exact))),
            (true, false) => Ok(Some(Self::Matching(regexp))),
            (false, false) => Err(format!("give the {what} or its regular expression, not both")),
        }
    }
}

/// Bytes that claim to be signed. Whoever makes one has checked that they name the image.
pub enum Signed<'a> {
    /// One of cosign's older signatures. The layer's annotations hold all but the payload.
    Payload { payload: &'a Bytes, layer: &'a Descriptor },
    /// A statement about `subject`. Unless it came in a bundle, the annotations hold its certificate.
    Statement { envelope: &'a Envelope, layer: &'a Descriptor, subject: &'a Digest },
}

/// Who made a valid signature.
pub struct SignedBy {
    /// A certificate's identity, or the SHA-256 of a public key.
    pub signer: String,
    /// Empty for a key.
    pub issuer: String,
}
