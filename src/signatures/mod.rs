//! Who must have signed an image, and whether one signature is theirs. Nothing here asks a registry.
//!
//! All cryptography is that of the Sigstore project's crates, offline, in `sigstore`.

#[cfg(not(feature = "signatures"))]
#[path = "unsupported.rs"]
mod sigstore;
#[cfg(feature = "signatures")]
mod sigstore;

#[cfg(feature = "signatures")]
mod older_form;
mod pattern;
mod policy;
mod policy_file;
mod rule;
#[cfg_attr(not(feature = "signatures"), allow(dead_code, reason = "only a verifier reads them"))]
mod signer;
mod verification;

pub use policy::TrustPolicy;
pub use policy_file::follow_policy;
pub use rule::{Evidence, TrustRule};
pub use signer::{Signed, Signer, SignerFields};
pub use verification::{Finding, Signature, Verification};
