//! What a look-up wants to know once it holds a grant.
//!
//! A question is answered from a shelf of content, without I/O. Where a piece is missing it says
//! which, and is asked again once that is fetched. So a hit, a miss and a stale answer share one logic.

use std::{sync::Arc, time::Duration};

use crate::{
    cache::{Address, Cache, Grant, Piece},
    credentials::Access,
    failure::{Failure, Reason},
    image::{Content, Descriptor, Digest, Manifest, Referrer, Tags},
    registry::Granted,
};

pub trait Question: Clone + Send + Sync + 'static {
    type Answer: Send + 'static;

    const READS_CONTENT: bool = false;

    fn answer(&self, shelf: &Shelf) -> Result<Self::Answer, Gap>;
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

/// The content that one grant reaches.
pub struct Shelf<'a> {
    pub(super) cache: &'a Cache,
    pub(super) access: &'a Access,
    pub(super) grant: &'a Grant,
    /// `None` reads straight from the cache. Otherwise only these are seen, so that nothing is
    /// evicted between one round and the next.
    pub(super) gathered: Option<&'a [Piece]>,
    pub(super) ttl: Duration,
}

impl Shelf<'_> {
    pub fn digest(&self) -> Result<&Digest, Gap> {
        let Granted::Digest(digest) = &self.grant.granted else { return Err(wrong_kind()) };
        Ok(digest)
    }

    pub fn get(&self, need: Need) -> Result<Content, Gap> {
        let address = need.address();
        let content = match self.gathered {
            Some(pieces) => pieces
                .iter()
                .find(|piece| piece.address == address)
                .map(|piece| piece.content.clone()),
            None => self.cache.content(self.access, self.grant, &address),
        };
        content.filter(|content| need.is_met_by(content)).ok_or(Gap::Needs(need))
    }

    /// Whether the registry lately lacked this manifest, as one that copied only some platforms does.
    pub fn lacks(&self, digest: &Digest) -> bool {
        let absence = self.cache.absence(self.access, &Address::Manifest(digest.clone()));
        absence.is_some_and(|absence| {
            absence.at().instant.elapsed() < self.ttl.max(Duration::from_secs(1))
        })
    }
}

/// A grant's key includes its subject, so this takes a corrupt shared tier with the right key.
fn wrong_kind() -> Gap {
    Reason::RegistryUnavailable.because("the cached grant is of the wrong kind").into()
}

#[derive(Clone)]
pub struct WhichDigest;

impl Question for WhichDigest {
    type Answer = Digest;

    fn answer(&self, shelf: &Shelf) -> Result<Digest, Gap> {
        shelf.digest().cloned()
    }
}

#[derive(Clone)]
pub struct WhichTags;

impl Question for WhichTags {
    type Answer = Tags;

    fn answer(&self, shelf: &Shelf) -> Result<Tags, Gap> {
        let Granted::Tags(tags) = &shelf.grant.granted else { return Err(wrong_kind()) };
        Ok(tags.clone())
    }
}

#[derive(Clone)]
pub struct WhichReferrers;

impl Question for WhichReferrers {
    type Answer = Arc<[Referrer]>;

    fn answer(&self, shelf: &Shelf) -> Result<Self::Answer, Gap> {
        let Granted::Referrers(referrers) = &shelf.grant.granted else { return Err(wrong_kind()) };
        Ok(referrers.clone())
    }
}
