//! What a reference names, as far as the search for its attachments needs to know.

use std::sync::Arc;

use crate::{
    image::{
        Content, ContentSource, Digest, DocumentKind, Failure, ImageRef, Index, Need, Platform,
        ReadError, Reason, Referrer, Repository,
    },
    resolver::{
        Answered, Request, Resolver,
        pulls::Depth,
        query::{ContentReader, Query},
        routes::{ImageQuery, Routes},
    },
    signatures::Verification,
};

/// Each costs a search of its own.
const MAX_ENTRIES: usize = 64;

/// An image's index, or its lone manifest.
pub struct TopManifest {
    /// The full name that a short one stood for.
    pub repository: Repository,
    pub digest: Digest,
    pub index: Option<Arc<Index>>,
}

#[derive(Clone)]
struct TopQuery;

impl Query for TopQuery {
    type Answer = (Digest, Option<Arc<Index>>);

    const READS_CONTENT: bool = true;

    fn answer(&self, reader: &ContentReader) -> Result<Self::Answer, ReadError> {
        let digest = reader.digest()?.clone();
        match reader.get(Need::Manifest(digest.clone()))? {
            Content::Index(index) => Ok((digest, Some(index))),
            _ => Ok((digest, None)),
        }
    }
}

impl ImageQuery for TopQuery {
    fn digest((digest, _): &Self::Answer) -> Option<&Digest> {
        Some(digest)
    }
}

impl TopManifest {
    /// Asks the registry even for an image that has a static entry.
    pub async fn read(
        resolver: &Resolver,
        request: &Request,
        image: &ImageRef,
    ) -> Result<Answered<Self>, Failure> {
        let routes =
            Routes::new(resolver, request, image, resolver.nodes().runtimes().iter().copied());
        let Answered { value: (digest, index), provenance } =
            routes.look_up(&TopQuery, Depth::Registry).await?;
        let repository = provenance.qualified.as_ref().unwrap_or(image.repository()).clone();
        Ok(Answered { value: Self { repository, digest, index }, provenance })
    }

    /// What is safe to run after `verification`. If that was for one `platform` of an index that is
    /// not signed, it is that platform's manifest, since the index leads to others too.
    pub fn verified_digest<'a>(
        &'a self,
        verification: &'a Verification,
        platform: Option<&Platform>,
    ) -> &'a Digest {
        let (Verification::Verified(signatures), Some(node)) = (verification, platform) else {
            return &self.digest;
        };
        let entries = signatures.iter().map(|one| &one.subject).filter(|it| **it != self.digest);
        let distance = |entry: &Digest| self.platform_of(entry).and_then(|it| node.distance(&it));
        entries.min_by_key(|entry| distance(entry).unwrap_or(u32::MAX)).unwrap_or(&self.digest)
    }

    /// Each entry of the index that some node could run, once. None for a lone manifest.
    pub(super) fn entries(&self) -> Result<Vec<(Digest, Option<&Platform>)>, Failure> {
        let mut entries: Vec<(Digest, _)> = Vec::new();
        for entry in self.index.iter().flat_map(|index| &index.entries) {
            if let Ok(digest) = &entry.digest
                && entries.iter().all(|(other, _)| other != digest)
            {
                entries.push((digest.clone(), entry.platform.as_ref()));
            }
        }
        if entries.len() > MAX_ENTRIES {
            let cause = format!("the index exceeds the limit of {MAX_ENTRIES} platforms to search");
            return Err(Reason::TooLarge.because(cause));
        }
        Ok(entries)
    }

    /// Whether every runtime reads it as an index of just those entries. Only then can their
    /// signatures stand for its own.
    pub(super) fn is_sound_index(&self) -> bool {
        self.index.as_ref().is_some_and(|index| {
            let header = &index.header;
            header.defect.is_none()
                && !header.is_ambiguous
                && header.served_as == Some(DocumentKind::Index)
                && index.entries.iter().all(|entry| entry.digest.is_ok())
        })
    }

    pub(super) fn platform_of(&self, subject: &Digest) -> Option<Platform> {
        let mut entries = self.index.as_ref()?.entries.iter();
        entries.find(|entry| entry.digest.as_ref().is_ok_and(|it| it == subject))?.platform.clone()
    }

    /// BuildKit's entries, each with the platform's manifest that it describes.
    pub(super) fn attestations(&self) -> Vec<(Digest, Referrer)> {
        let mut all = self.index.as_ref().map(|index| index.attestations()).unwrap_or_default();
        all.retain(|(subject, _)| self.platform_of(subject).is_some());
        all
    }
}
