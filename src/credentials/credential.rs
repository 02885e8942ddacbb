//! A credential: its fingerprint, where it came from, and how to get its logins.

use std::{fmt, sync::Arc};

use aws_lc_rs::hmac;

use super::{Login, minter::Minter};
use crate::support::{Key, Secret, excerpt};

/// Stands for a credential in cache keys. Keyed, so that it cannot be used to guess a password.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Fingerprint(pub Key);

#[derive(Clone)]
pub struct Fingerprinter(Arc<hmac::Key>);

impl Fingerprinter {
    /// Replicas that share a cache need the same `key`.
    pub fn new(key: &Secret) -> Self {
        let purpose = Key::of(&[b"fingerprint", key.expose()]);
        Self(Arc::new(hmac::Key::new(hmac::HMAC_SHA256, &purpose.0)))
    }

    fn of(&self, parts: [&[u8]; 3]) -> Fingerprint {
        let mut fingerprint = [0; 32];
        fingerprint.copy_from_slice(hmac::sign(&self.0, &Key::of(&parts).0).as_ref());
        Fingerprint(Key(fingerprint))
    }
}

/// Where a credential came from. Safe to show.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Origin {
    pub kind: String,
    /// `namespace/name`, for a Secret.
    pub secret: String,
    /// The Docker config key.
    pub key: String,
}

impl Origin {
    pub fn of_kind(kind: &str) -> Self {
        Self { kind: kind.to_owned(), ..Self::default() }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.kind)?;
        if !self.secret.is_empty() {
            write!(f, " {}", self.secret)?;
        }
        if !self.key.is_empty() {
            write!(f, " (key {})", excerpt(&self.key))?;
        }
        Ok(())
    }
}

pub struct Credential {
    pub origin: Arc<Origin>,
    fingerprint: Fingerprint,
    material: Material,
}

pub enum Material {
    Held(Login),
    Minted(Arc<Minter>),
}

impl Credential {
    pub(super) fn held(login: Login, origin: Origin, fingerprinter: &Fingerprinter) -> Arc<Self> {
        let fingerprint = fingerprinter.of(login.parts());
        Arc::new(Self { origin: Arc::new(origin), fingerprint, material: Material::Held(login) })
    }

    /// Fingerprinted by the identity behind its tokens, so that their rotation keeps the cache.
    pub(super) fn minted(minter: Minter, fingerprinter: &Fingerprinter) -> Arc<Self> {
        let provider = minter.provider();
        Arc::new(Self {
            origin: Arc::new(Origin::of_kind(provider.name())),
            fingerprint: fingerprinter.of([
                b"provider",
                provider.name().as_bytes(),
                provider.identity(),
            ]),
            material: Material::Minted(Arc::new(minter)),
        })
    }

    pub fn fingerprint(&self) -> Fingerprint {
        self.fingerprint
    }

    pub fn material(&self) -> &Material {
        &self.material
    }
}

impl fmt::Debug for Credential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Credential({})", self.origin)
    }
}
