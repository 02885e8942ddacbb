//! What came of verifying an image.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{
    image::{Digest, Failure},
    proto::{self, VerificationStatus},
    support::Moment,
};

/// Whether an image meets what is demanded of it.
#[derive(Clone, Debug, PartialEq)]
pub enum Verification {
    /// With the signatures that met each demand.
    Verified(Vec<Arc<Signature>>),
    /// The trust policy demands nothing of it.
    Exempt,
    /// It does not verify or, unless the reason [says so](crate::image::Reason::is_unverified),
    /// that could not be told.
    Failed(Failure),
}

/// A valid signature. Part of the stored format.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Signature {
    /// A certificate's identity, or the SHA-256 of a public key.
    pub signer: String,
    /// Empty for a key.
    pub issuer: String,
    /// The digest that it names.
    pub subject: Digest,
    /// Empty for one of cosign's older signatures.
    pub predicate_type: String,
    /// `repository@digest` of the manifest that holds it.
    pub reference: String,
}

/// What one list of attachments holds for one demand.
#[derive(Clone, Debug)]
pub enum Finding {
    /// It holds for as long as the list and the demand stay the same.
    Signed(Arc<Signature>),
    /// It is worked out again as it ages, since a missing manifest or a slow clock may be the cause.
    NotSigned { why: Arc<str>, at: Moment },
}

impl Verification {
    pub fn failure(&self) -> Option<&Failure> {
        if let Self::Failed(failure) = self { Some(failure) } else { None }
    }

    pub fn status(&self) -> VerificationStatus {
        match self {
            Self::Verified(_) => VerificationStatus::Verified,
            Self::Exempt => VerificationStatus::Exempt,
            Self::Failed(failure) if failure.reason.is_unverified() => {
                VerificationStatus::Unverified
            }
            Self::Failed(_) => VerificationStatus::Unknown,
        }
    }
}

impl Finding {
    pub fn weight(&self) -> usize {
        match self {
            Self::Signed(one) => {
                let texts = [&one.signer, &one.issuer, &one.predicate_type, &one.reference];
                size_of::<Signature>() + texts.iter().map(|text| text.len()).sum::<usize>()
            }
            Self::NotSigned { why, .. } => why.len(),
        }
    }
}

impl From<&Signature> for proto::Signature {
    fn from(signature: &Signature) -> Self {
        Self {
            signer: signature.signer.clone(),
            issuer: signature.issuer.clone(),
            subject: signature.subject.to_string(),
            predicate_type: signature.predicate_type.clone(),
            reference: signature.reference.clone(),
        }
    }
}

impl From<&Verification> for proto::Verification {
    fn from(verification: &Verification) -> Self {
        let signatures = match verification {
            Verification::Verified(all) => all.iter().map(|one| one.as_ref().into()).collect(),
            Verification::Exempt | Verification::Failed(_) => Vec::new(),
        };
        Self {
            status: verification.status().into(),
            signatures,
            failure: verification.failure().cloned().map(Into::into),
        }
    }
}
