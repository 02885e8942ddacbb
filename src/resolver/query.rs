//! What a look-up wants to know once it holds a grant, and the content that the grant reaches.

use std::{
    cell::{Cell, OnceCell},
    sync::Arc,
    time::Duration,
};

use super::Request;
use crate::{
    cache::{Bundle, Cache, ContentAddress, ContentItem, FreshGrant, Grant},
    image::{
        ConfigQuery, Content, ContentSource, Digest, ImageView, Need, ReadError, Reason, Tags,
    },
    registry::Granted,
};

/// The least time for which a 404 for one platform's manifest is believed.
const MIN_ABSENCE_TTL: Duration = Duration::from_secs(1);

/// A question that is answered from a grant and the content at hand, without I/O.
pub trait Query: Clone + Send + Sync + 'static {
    type Answer: Send + Sync + 'static;

    const READS_CONTENT: bool = false;

    fn answer(&self, reader: &ContentReader) -> Result<Self::Answer, ReadError>;

    /// The answer for a hit, from what memory holds.
    fn recall(
        &self,
        cache: &Cache,
        request: &Request,
        grant: &FreshGrant,
    ) -> Result<Self::Answer, ReadError> {
        self.answer(&ContentReader::of_cache(cache, request, grant))
    }

    /// Whether it does without content that was out of reach.
    fn is_partial(_: &Self::Answer) -> bool {
        false
    }
}

/// The content that one grant reaches.
pub struct ContentReader<'a> {
    cache: &'a Cache,
    request: &'a Request,
    grant: &'a Grant,
    /// `None` reads straight from the cache. Otherwise only these are seen, so that nothing is
    /// evicted between one fetch and the next.
    gathered: Option<&'a [ContentItem]>,
    manifests: OnceCell<Option<Bundle>>,
    /// For how long before the request a 404 still counts.
    absence_ttl: Duration,
    /// Set once an answer rests on such a 404, and so on more than the digest.
    has_met_absence: Cell<bool>,
    out_of_reach: &'a [ContentAddress],
}

impl<'a> ContentReader<'a> {
    pub(super) fn of_cache(cache: &'a Cache, request: &'a Request, grant: &'a Grant) -> Self {
        Self {
            cache,
            request,
            grant,
            gathered: None,
            manifests: OnceCell::new(),
            absence_ttl: request.negative_ttl.max(MIN_ABSENCE_TTL),
            has_met_absence: Cell::new(false),
            out_of_reach: &[],
        }
    }

    pub(super) fn seeing_only(self, gathered: &'a [ContentItem]) -> Self {
        Self { gathered: Some(gathered), ..self }
    }

    /// No 404 expires while the registry cannot be asked.
    pub(super) fn offline(self, out_of_reach: &'a [ContentAddress]) -> Self {
        Self { absence_ttl: Duration::MAX, out_of_reach, ..self }
    }

    /// For an index whose entries are about to be asked for by their own digests.
    pub(super) fn keep_entries_by_digest(&self) {
        self.cache.keep_entries_by_digest(self.grant);
    }

    pub fn granted(&self) -> &Granted {
        self.grant.granted()
    }

    pub fn digest(&self) -> Result<&Digest, ReadError> {
        self.grant.digest().ok_or_else(wrong_kind)
    }
}

impl ContentSource for ContentReader<'_> {
    fn get(&self, need: Need) -> Result<Content, ReadError> {
        let address = ContentAddress::of(&need);
        let content = match (self.gathered, &address) {
            (Some(items), _) => {
                items.iter().find(|one| one.address == address).map(|one| one.content.clone())
            }
            (None, ContentAddress::Blob(_)) => self.cache.content(self.grant, &address),
            (None, ContentAddress::Manifest(digest)) => {
                let manifests = self.manifests.get_or_init(|| self.cache.manifests(self.grant));
                manifests.as_ref().and_then(|bundle| bundle.get(digest)).cloned()
            }
        };
        content.filter(|content| need.is_met_by(content)).ok_or(ReadError::Missing(need))
    }

    fn lacks(&self, need: &Need) -> bool {
        self.has_met_absence.set(true);
        let absence = self.cache.absence(self.grant, &ContentAddress::of(need));
        absence
            .is_some_and(|absence| absence.at().is_within(self.absence_ttl, self.request.asked_at))
    }

    fn is_out_of_reach(&self, need: &Need) -> bool {
        self.out_of_reach.contains(&ContentAddress::of(need))
    }
}

/// A grant's key includes its subject, so this takes a corrupt shared tier with the right key.
pub(super) fn wrong_kind() -> ReadError {
    Reason::RegistryUnavailable.because("the cached grant is of the wrong kind").into()
}

impl Query for ConfigQuery {
    type Answer = Arc<ImageView>;

    const READS_CONTENT: bool = true;

    fn answer(&self, reader: &ContentReader) -> Result<Arc<ImageView>, ReadError> {
        Ok(Arc::new(ImageView::new(self.select(reader.digest()?, reader)?)))
    }

    fn recall(
        &self,
        cache: &Cache,
        request: &Request,
        grant: &FreshGrant,
    ) -> Result<Arc<ImageView>, ReadError> {
        let reader = || ContentReader::of_cache(cache, request, grant);
        // Warming reads every image in turn, and must notice when its content has been evicted.
        if request.is_warming() {
            return self.answer(&reader());
        }
        if let Some(view) = cache.views().get(grant, self) {
            return Ok(view);
        }
        let reader = reader();
        let view = self.answer(&reader)?;
        if !reader.has_met_absence.get() {
            cache.views().keep(grant, self, &view);
        }
        Ok(view)
    }

    fn is_partial(view: &Arc<ImageView>) -> bool {
        view.is_partial
    }
}

/// Asks for the digest that a reference names.
#[derive(Clone)]
pub struct DigestQuery;

impl Query for DigestQuery {
    type Answer = Digest;

    fn answer(&self, reader: &ContentReader) -> Result<Digest, ReadError> {
        reader.digest().cloned()
    }
}

/// Asks for a repository's tags.
#[derive(Clone)]
pub struct TagsQuery;

impl Query for TagsQuery {
    type Answer = Tags;

    fn answer(&self, reader: &ContentReader) -> Result<Tags, ReadError> {
        let Granted::Tags(tags) = reader.granted() else { return Err(wrong_kind()) };
        Ok(tags.clone())
    }
}
