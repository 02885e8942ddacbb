//! What a look-up wants to know once it holds a grant.
//!
//! A query is answered from the content at hand, without I/O. Where a piece is missing it says
//! which, and is asked again once that is fetched. So a hit, a miss and a stale answer share one logic.

use std::{cell::OnceCell, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{Request, Resolver};
use crate::{
    cache::{Address, Bundle, Cache, Grant, Piece},
    image::{Content, Descriptor, Digest, Failure, InvalidImage, Manifest, Reason, Tags},
    registry::Granted,
};

pub trait Query: Clone + Send + Sync + 'static {
    type Answer: Send + 'static;

    const READS_CONTENT: bool = false;

    fn answer(&self, reader: &Reader) -> Result<Self::Answer, Gap>;

    /// Whether it does without content that was out of reach.
    fn is_partial(_: &Self::Answer) -> bool {
        false
    }
}

pub enum Gap {
    Needs(Need),
    /// No other credential would see anything else.
    Failed(Failure),
}

#[derive(Clone)]
pub enum Need {
    Manifest(Digest),
    Config(Arc<Manifest>),
    Blob(Box<Descriptor>),
}

impl Need {
    pub fn address(&self) -> Address {
        match self {
            Self::Manifest(digest) => Address::Manifest(digest.clone()),
            Self::Config(manifest) => Address::Manifest(manifest.digest.clone()),
            Self::Blob(blob) => Address::Blob(blob.digest.clone()),
        }
    }

    pub fn is_met_by(&self, content: &Content) -> bool {
        !matches!(self, Self::Config(_)) || matches!(content, Content::Image(_))
    }

    /// One digest can be asked for in each of these roles, with a different result.
    pub fn kind(&self) -> &'static [u8] {
        match self {
            Self::Manifest(_) => b"manifest",
            Self::Config(_) => b"config",
            Self::Blob(_) => b"blob",
        }
    }

    /// The digest of what is fetched for it.
    pub fn object(&self) -> &Digest {
        match self {
            Self::Manifest(digest) => digest,
            Self::Config(manifest) => &manifest.config.digest,
            Self::Blob(blob) => &blob.digest,
        }
    }
}

impl From<Failure> for Gap {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

impl From<InvalidImage> for Gap {
    fn from(defect: InvalidImage) -> Self {
        Self::Failed(defect.into())
    }
}

/// Content that is at hand.
pub trait ContentSource {
    fn get(&self, need: Need) -> Result<Content, Gap>;

    /// Whether the registry lately lacked it, as one that copied only some platforms does.
    fn lacks(&self, need: &Need) -> bool;

    /// Whether neither the registry nor a cache can supply it now.
    fn is_out_of_reach(&self, _: &Need) -> bool {
        false
    }
}

/// The content that one grant reaches.
pub struct Reader<'a> {
    cache: &'a Cache,
    grant: &'a Grant,
    /// `None` reads straight from the cache. Otherwise only these are seen, so that nothing is
    /// evicted between one round and the next.
    gathered: Option<&'a [Piece]>,
    manifests: OnceCell<Option<Bundle>>,
    /// For how long before `asked_at` a 404 still counts.
    absence_ttl: Duration,
    asked_at: Option<Instant>,
    out_of_reach: &'a [Address],
}

impl<'a> Reader<'a> {
    pub(super) fn new(
        resolver: &'a Resolver,
        grant: &'a Grant,
        gathered: Option<&'a [Piece]>,
    ) -> Self {
        let cache = &resolver.cache;
        let absence_ttl = resolver.settings.negative_ttl.max(Duration::from_secs(1));
        let manifests = OnceCell::new();
        Self { cache, grant, gathered, manifests, absence_ttl, asked_at: None, out_of_reach: &[] }
    }

    /// No 404 expires while `request` is being answered, nor while the registry cannot be asked.
    pub(super) fn during(self, request: &Request, is_offline: bool) -> Self {
        let absence_ttl = if is_offline { Duration::MAX } else { self.absence_ttl };
        Self { absence_ttl, asked_at: Some(request.asked_at), ..self }
    }

    pub(super) fn without(self, out_of_reach: &'a [Address]) -> Self {
        Self { out_of_reach, ..self }
    }

    pub fn granted(&self) -> &Granted {
        self.grant.granted()
    }

    pub fn digest(&self) -> Result<&Digest, Gap> {
        self.grant.digest().ok_or_else(wrong_kind)
    }

    pub fn get(&self, need: Need) -> Result<Content, Gap> {
        let address = need.address();
        let content = match (self.gathered, &address) {
            (Some(pieces), _) => {
                pieces.iter().find(|one| one.address == address).map(|one| one.content.clone())
            }
            (None, Address::Blob(_)) => self.cache.content(self.grant, &address),
            (None, Address::Manifest(digest)) => {
                let manifests = self.manifests.get_or_init(|| self.cache.manifests(self.grant));
                manifests.as_ref().and_then(|bundle| bundle.get(digest)).cloned()
            }
        };
        content.filter(|content| need.is_met_by(content)).ok_or(Gap::Needs(need))
    }
}

impl ContentSource for Reader<'_> {
    fn get(&self, need: Need) -> Result<Content, Gap> {
        Reader::get(self, need)
    }

    fn lacks(&self, need: &Need) -> bool {
        self.cache.absence(self.grant, &need.address()).is_some_and(|absence| {
            absence.at().is_within(self.absence_ttl, self.asked_at.unwrap_or_else(Instant::now))
        })
    }

    fn is_out_of_reach(&self, need: &Need) -> bool {
        self.out_of_reach.contains(&need.address())
    }
}

/// A grant's key includes its subject, so this takes a corrupt shared tier with the right key.
pub(super) fn wrong_kind() -> Gap {
    Reason::RegistryUnavailable.because("the cached grant is of the wrong kind").into()
}

#[derive(Clone)]
pub struct DigestQuery;

impl Query for DigestQuery {
    type Answer = Digest;

    fn answer(&self, reader: &Reader) -> Result<Digest, Gap> {
        reader.digest().cloned()
    }
}

#[derive(Clone)]
pub struct TagsQuery;

impl Query for TagsQuery {
    type Answer = Tags;

    fn answer(&self, reader: &Reader) -> Result<Tags, Gap> {
        let Granted::Tags(tags) = reader.granted() else { return Err(wrong_kind()) };
        Ok(tags.clone())
    }
}
