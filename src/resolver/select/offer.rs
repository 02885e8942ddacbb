//! The platforms that a reference offers, learnt from as little content as will tell.

use std::sync::Arc;

use crate::{
    credentials::Subject,
    image::{
        ConfigQuery, Content, ContentSource, Digest, Failure, Image, ImageRef, Need, Platform,
        ReadError,
    },
    resolver::{
        Request, Resolver,
        query::{ContentReader, Query},
        tags::listed,
    },
};

/// What an index lists, or what a lone image is built for.
pub(super) struct Offer {
    /// Empty for an image that names no platform, which any node takes.
    pub platforms: Vec<Platform>,
    /// The digests in its index.
    pub entries: Vec<Digest>,
}

impl Offer {
    pub async fn read(
        resolver: &Resolver,
        request: &Request,
        image: &ImageRef,
    ) -> Result<Self, Failure> {
        let subject = Subject::Manifest(image.selector().clone());
        let query = OfferQuery(resolver.nodes().query_for_any());
        Ok(resolver.look_up(request, image.repository(), subject, &query).await?.value)
    }

    /// An older architecture's image does not count, since not every runtime pulls it.
    pub fn serves(&self, node: &Platform) -> bool {
        let suits = |image: &Platform| node.distance(image).is_some() && !node.falls_back_to(image);
        self.platforms.is_empty() || self.platforms.iter().any(suits)
    }
}

/// Reads no config behind an index that names the platform of each entry.
#[derive(Clone)]
struct OfferQuery(ConfigQuery);

impl Query for OfferQuery {
    type Answer = Offer;

    const READS_CONTENT: bool = true;

    fn answer(&self, reader: &ContentReader) -> Result<Offer, ReadError> {
        let digest = reader.digest()?;
        let mut entries = Vec::new();
        let mut stated: Option<Vec<Platform>> = None;
        if let Content::Index(index) = reader.get(Need::Manifest(digest.clone()))? {
            entries.extend(listed(&index).cloned());
            stated = index.entries.iter().map(|entry| entry.platform.clone()).collect();
        }
        let platforms = match stated {
            Some(platforms) if !platforms.is_empty() => platforms,
            _ => self.0.select(digest, reader)?.platforms,
        };
        Ok(Offer { platforms, entries })
    }
}

/// Cosign and BuildKit give their attachments an image's config, so the layers decide.
pub(super) fn is_runnable(image: &Arc<Image>) -> bool {
    let manifest = Content::Image(image.clone()).manifest();
    manifest.is_none_or(|manifest| manifest.layers.is_empty() || manifest.has_file_system())
}
