//! One thing to ask of one endpoint with one credential, and the keys that follow from that.

use std::{
    borrow::Cow,
    sync::{Arc, OnceLock},
};

use super::{
    Credential, Material, ProviderError,
    acting::{ActingProvider, IssuedLogins},
};
use crate::{
    image::{Digest, Endpoint, Repository, Selector},
    support::Key,
    sync::budget::Tenant,
};

/// What is asked of a repository. Each subject needs a grant of its own.
#[derive(Clone, Debug, PartialEq)]
pub enum Subject {
    Manifest(Selector),
    Tags,
    Referrers(Digest),
    /// The referrers of an image that another repository holds.
    Detached(Digest),
    /// Only whether the registry has it.
    Layer(Digest),
}

impl Subject {
    fn parts(&self) -> [&[u8]; 2] {
        match self {
            Self::Manifest(Selector::Tag(tag)) => [b"tag", tag.as_bytes()],
            Self::Manifest(Selector::Digest(digest)) => [b"digest", digest.hash()],
            Self::Tags => [b"tags", b""],
            Self::Referrers(digest) => [b"referrers", digest.hash()],
            Self::Detached(digest) => [b"detached", digest.hash()],
            Self::Layer(digest) => [b"layer", digest.hash()],
        }
    }
}

/// Only a keyring makes one, and the registry client and the cache take nothing else.
#[derive(Clone, Debug)]
pub struct Access {
    endpoint: Arc<Endpoint>,
    repository: Repository,
    subject: Subject,
    credential: Arc<Credential>,
    is_last_resort: bool,
    tenant: Tenant,
    /// For a issued credential, a lease that may not be cached.
    single_use: Option<Arc<OnceLock<Arc<IssuedLogins>>>>,
    /// The endpoint and repository.
    place: Key,
    grant_key: Key,
}

impl Access {
    pub(super) fn new(
        endpoint: &Arc<Endpoint>,
        repository: &Repository,
        subject: &Subject,
        credential: Arc<Credential>,
        is_last_resort: bool,
        tenant: Tenant,
    ) -> Self {
        let mut place = Key::of(&[
            repository.as_str().as_bytes(),
            endpoint.authority.as_deref().unwrap_or_default().as_bytes(),
            endpoint.api_root.as_deref().unwrap_or("/v2").as_bytes(),
            // What the operator's header or certificate opened is not open without it.
            &[u8::from(endpoint.carries_credentials())],
        ]);
        if let Some(path) = &endpoint.path {
            place = Key::of(&[&place.0, path.as_bytes()]);
        }
        let [kind, name] = subject.parts();
        let grant_key = Key::of(&[b"grant", &place.0, kind, name, &credential.fingerprint().0.0]);
        let (endpoint, repository, subject) =
            (endpoint.clone(), repository.clone(), subject.clone());
        let single_use = matches!(credential.material(), Material::Issued(_)).then(Arc::default);
        Self {
            endpoint,
            repository,
            subject,
            credential,
            is_last_resort,
            tenant,
            single_use,
            place,
            grant_key,
        }
    }

    pub fn endpoint(&self) -> &Arc<Endpoint> {
        &self.endpoint
    }

    pub fn repository(&self) -> &Repository {
        &self.repository
    }

    pub fn subject(&self) -> &Subject {
        &self.subject
    }

    pub fn credential(&self) -> &Credential {
        &self.credential
    }

    /// A lease that may not be cached still serves a whole look-up, as on a node it serves a whole pull.
    pub async fn lease(
        &self,
        acting: &Arc<ActingProvider>,
    ) -> Result<Arc<IssuedLogins>, ProviderError> {
        if let Some(lease) = self.single_use.as_deref().and_then(OnceLock::get) {
            return Ok(lease.clone());
        }
        let lease = acting.lease(&self.lookup_name()).await?;
        if let Some(single_use) = self.single_use.as_ref().filter(|_| lease.is_single_use()) {
            _ = single_use.set(lease.clone());
        }
        Ok(lease)
    }

    /// An anonymous attempt that is due only if no provider before it gave a login.
    pub fn is_last_resort(&self) -> bool {
        self.is_last_resort
    }

    pub fn tenant(&self) -> Tenant {
        self.tenant
    }

    pub fn host(&self) -> &str {
        self.endpoint.host(self.repository.registry())
    }

    pub fn mirror(&self) -> Option<&str> {
        self.endpoint.mirror(self.repository.registry())
    }

    /// The `host/path` that is asked for, if the endpoint has the image under another name.
    pub fn renamed(&self) -> Option<String> {
        if self.endpoint.path.is_none() && self.endpoint.qualified.is_none() {
            return None;
        }
        Some(self.endpoint.own_name(&self.repository).into_owned())
    }

    pub fn lookup_name(&self) -> Cow<'_, str> {
        self.endpoint.login_name(&self.repository)
    }

    /// Whether both are for one repository at one endpoint.
    pub fn shares_place(&self, other: &Self) -> bool {
        self.place == other.place
    }

    pub fn place_key(&self) -> Key {
        self.place
    }

    pub fn grant_key(&self) -> Key {
        self.grant_key
    }

    /// Under which concurrent callers share one request. `object` tells one fetch from another.
    pub fn flight_key(&self, object: &[u8]) -> Key {
        let [kind, name] = self.subject.parts();
        Key::of(&[b"flight", &self.place.0, kind, name, object, &self.credential.fingerprint().0.0])
    }

    pub fn token_key(&self) -> Key {
        Key::of(&[b"token", &self.place.0, &self.credential.fingerprint().0.0])
    }

    /// Registries meter each credential across all repositories.
    pub fn quota_key(&self) -> Key {
        Key::of(&[
            b"quota",
            self.host().to_ascii_lowercase().as_bytes(),
            &self.credential.fingerprint().0.0,
        ])
    }

    /// For a limit that is known to hold only for this repository.
    pub fn repository_quota_key(&self) -> Key {
        Key::of(&[b"repository quota", &self.place.0, &self.credential.fingerprint().0.0])
    }

    /// Shared by every credential at this endpoint and repository.
    pub fn content_key(&self, digest: &Digest, is_blob: bool) -> Key {
        Key::of(&[if is_blob { b"blob" } else { b"manifest" }, &self.place.0, digest.hash()])
    }

    /// Where the digest last seen by any credential is noted. It only decides between HEAD and GET.
    pub fn hint_key(&self) -> Key {
        let [kind, name] = self.subject.parts();
        Key::of(&[b"hint", &self.place.0, kind, name])
    }
}
