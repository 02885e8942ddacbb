//! A credential: its fingerprint, where it came from, and how to get its logins.

use std::{fmt, sync::Arc};

use aws_lc_rs::hmac;

use super::{Account, Login, ProviderIdentity, acting::ActingProvider};
use crate::support::{Key, Secret, excerpt};

/// Stands for a credential in cache keys. Keyed, so that it cannot be used to guess a password.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Fingerprint(pub Key);

/// Makes fingerprints under the daemon's key, so that none can be used to guess a password.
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
    /// `namespace/name`, where a provider acts as a ServiceAccount.
    pub service_account: String,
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
        if !self.service_account.is_empty() {
            write!(f, " as ServiceAccount {}", self.service_account)?;
        }
        if !self.key.is_empty() {
            write!(f, " (key {})", excerpt(&self.key))?;
        }
        Ok(())
    }
}

/// One way to log in to a registry, with where it came from and its fingerprint.
pub struct Credential {
    pub origin: Arc<Origin>,
    fingerprint: Fingerprint,
    is_ambient: bool,
    material: Material,
}

/// A login at hand, or the provider that issues one when it is needed.
pub enum Material {
    Held(Login),
    Issued(Arc<ActingProvider>),
}

impl Credential {
    pub(super) fn held(login: Login, origin: Origin, fingerprinter: &Fingerprinter) -> Arc<Self> {
        let fingerprint = fingerprinter.of(login.parts());
        let material = Material::Held(login);
        Arc::new(Self { origin: Arc::new(origin), fingerprint, is_ambient: false, material })
    }

    /// Fingerprinted by the identity behind its tokens, so that their rotation keeps the cache.
    pub(super) fn issued(acting: ActingProvider, fingerprinter: &Fingerprinter) -> Arc<Self> {
        let provider = acting.provider();
        let (mut origin, name) = (Origin::of_kind(provider.name()), provider.name().as_bytes());
        let identity = match (acting.account(), provider.for_accounts()) {
            (Some(_), Some(acting)) => acting.terms().identity.clone(),
            _ => provider.identity(),
        };
        let is_ambient = matches!(identity, ProviderIdentity::Ambient(_));
        let fingerprint = match acting.account() {
            None => fingerprinter.of([b"provider", name, identity.as_bytes()]),
            Some(account) => {
                origin.service_account = format!("{}/{}", account.namespace, account.name);
                let identity = Key::of(&[identity.as_bytes(), &account.key().0]);
                fingerprinter.of([b"account", name, &identity.0])
            }
        };
        let material = Material::Issued(Arc::new(acting));
        Arc::new(Self { origin: Arc::new(origin), fingerprint, is_ambient, material })
    }

    /// Whether its fingerprint may stand for another identity in another daemon.
    pub fn is_ambient(&self) -> bool {
        self.is_ambient
    }

    pub fn fingerprint(&self) -> Fingerprint {
        self.fingerprint
    }

    pub(super) fn account(&self) -> Option<&Account> {
        match &self.material {
            Material::Held(_) => None,
            Material::Issued(acting) => acting.account(),
        }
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
