//! Tag lists, and what a tag names.

use super::{
    Answered, Request, Resolver,
    query::{ContentReader, Query, TagsQuery},
};
use crate::{
    credentials::Subject,
    image::{
        Content, ContentSource, Digest, Failure, ImageRef, Index, Need, ReadError, Repository, Tags,
    },
};

/// The tag that a policy picked, and its digest.
#[derive(Clone, Debug, PartialEq)]
pub struct Selected {
    pub image: ImageRef,
    pub digest: Digest,
}

/// Asks for a reference's digest, and for those that its index lists. A lone manifest lists none.
#[derive(Clone)]
struct IndexEntries;

impl Query for IndexEntries {
    type Answer = (Digest, Vec<Digest>);

    const READS_CONTENT: bool = true;

    fn answer(&self, reader: &ContentReader) -> Result<Self::Answer, ReadError> {
        let digest = reader.digest()?.clone();
        match reader.get(Need::Manifest(digest.clone()))? {
            Content::Index(index) => Ok((digest, listed(&index).cloned().collect())),
            _ => Ok((digest, Vec::new())),
        }
    }
}

pub async fn list_tags(
    resolver: &Resolver,
    request: &Request,
    repository: &Repository,
) -> Result<Answered<Tags>, Failure> {
    resolver.look_up(request, repository, Subject::Tags, &TagsQuery).await
}

/// The digest of `image`, if it is one of the images in the index that was `chosen`. That index
/// costs a pull, so it is read only if `image` is a lone manifest.
pub async fn digest_within(
    resolver: &Resolver,
    request: &Request,
    image: &ImageRef,
    chosen: &Selected,
) -> Result<Option<Digest>, Failure> {
    let read = async |image: &ImageRef| {
        let subject = Subject::Manifest(image.selector().clone());
        let answered = resolver.look_up(request, image.repository(), subject, &IndexEntries).await;
        answered.map(|answered| answered.value)
    };
    let own = match read(image).await {
        Ok((own, entries)) if entries.is_empty() && own != chosen.digest => own,
        Err(failure) if failure.reason.is_transient() => return Err(failure),
        // A tag that is gone may still have a successor.
        Ok(_) | Err(_) => return Ok(None),
    };
    let (_, entries) = read(&chosen.image).await?;
    Ok(entries.into_iter().find(|entry| *entry == own))
}

pub(super) async fn pin(
    resolver: &Resolver,
    request: &Request,
    image: ImageRef,
) -> Result<Answered<Selected>, Failure> {
    Ok(resolver.registry_digest(request, &image).await?.map(|digest| Selected { image, digest }))
}

pub(super) fn listed(index: &Index) -> impl Iterator<Item = &Digest> {
    index.entries.iter().filter_map(|entry| entry.digest.as_ref().ok())
}
