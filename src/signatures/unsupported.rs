//! Takes the place of `sigstore` in a build without the feature `signatures`.

use super::signer::{Signed, SignedBy, Signer};

/// No value of it can be made, so nothing verifies.
pub enum SignatureChecker {}

impl SignatureChecker {
    pub fn new(_: &[Signer], _: Option<&str>) -> Result<Self, String> {
        Err("this imgmeta was built without the Cargo feature `signatures`".to_owned())
    }

    pub fn check(&self, _: &Signed) -> Result<SignedBy, String> {
        match *self {}
    }
}
