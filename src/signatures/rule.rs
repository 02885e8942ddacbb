//! What an image must have attached, and by whom it must be signed.

use std::sync::{Arc, OnceLock};

use super::{
    signer::{Signed, SignedBy, Signer, SignerKind},
    sigstore::SignatureChecker,
};
use crate::{
    image::{Failure, Reason, Repository},
    support::Key,
};

/// One thing that a signer must have signed.
#[derive(Clone, Debug, PartialEq)]
pub enum Evidence {
    /// As for cosign, that is a `.sig` or any Sigstore bundle about the image.
    Signature,
    /// A statement with this predicate type.
    Attestation(String),
}

/// The demand of one rule of the trust policy, or of one request.
pub struct TrustRule {
    /// Empty for a request's.
    pub name: String,
    /// Each is needed.
    pub evidence: Vec<Evidence>,
    /// Where the signatures are kept, unless that is beside the image.
    pub repository: Option<Repository>,
    /// Changes whenever what the signers would accept may.
    pub fingerprint: Key,
    signers: Vec<Signer>,
    trusted_root: Option<Arc<str>>,
    /// Made on first use, so that a hit parses no key.
    checker: OnceLock<Result<SignatureChecker, String>>,
}

impl TrustRule {
    /// Demands a signature by any one of `signers`.
    pub fn new(signers: Vec<Signer>, trusted_root: Option<Arc<str>>) -> Self {
        let fingerprint = Key::of(&[
            // Another release may have another root, or a stricter verifier.
            env!("CARGO_PKG_VERSION").as_bytes(),
            &serde_json::to_vec(&signers).unwrap_or_default(),
            trusted_root.as_deref().unwrap_or_default().as_bytes(),
        ]);
        Self {
            name: String::new(),
            evidence: vec![Evidence::Signature],
            repository: None,
            fingerprint,
            signers,
            trusted_root,
            checker: OnceLock::new(),
        }
    }

    /// Fails if a key, a regular expression or the trusted root cannot be used.
    pub fn validate(&self) -> Result<(), Failure> {
        self.checker().map(drop).map_err(|cause| Reason::InvalidRequest.because(cause))
    }

    /// Whether checking a statement builds a tree of it. A key alone needs only its bytes.
    pub fn parses_statements(&self) -> bool {
        let is_key_alone = |it: &Signer| it.ignores_tlog && matches!(it.kind, SignerKind::Key(_));
        !self.signers.iter().all(is_key_alone)
    }

    /// The error says why `signed` is none of the signers'.
    pub fn check(&self, signed: &Signed) -> Result<SignedBy, String> {
        self.checker()?.check(signed)
    }

    fn checker(&self) -> Result<&SignatureChecker, String> {
        let make = || SignatureChecker::new(&self.signers, self.trusted_root.as_deref());
        self.checker.get_or_init(make).as_ref().map_err(String::clone)
    }
}
