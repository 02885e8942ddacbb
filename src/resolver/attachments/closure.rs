//! Every manifest that a registry must hold for an image to stay whole, with all that vouches for it.

use std::collections::HashSet;

use futures::{StreamExt, TryStreamExt, stream};

use super::{CONCURRENCY, listing::list, top::TopManifest};
use crate::{
    credentials::Subject,
    image::{
        Digest, Discovery, DocumentKind, Failure, ImageRef, Index, Reason, Repository,
        attachment_tag,
    },
    proto::ManifestRelation as Relation,
    resolver::{Answered, Request, Resolver},
};

/// Each costs a search of its own.
const MAX_MANIFESTS: usize = 2048;

/// The manifests of one image, each once, with its own first.
pub struct ManifestClosure {
    /// The full name that a short one stood for.
    pub repository: Repository,
    pub manifests: Vec<(Digest, Relation)>,
}

/// A manifest that has been found, and whose own entries and referrers are still to be sought.
struct FoundManifest {
    digest: Digest,
    relation: Relation,
    may_be_index: bool,
}

/// Follows entries and referrers to any depth. Fails unless every place could be read.
pub async fn manifest_closure(
    resolver: &Resolver,
    request: &Request,
    image: &ImageRef,
) -> Result<Answered<ManifestClosure>, Failure> {
    let Answered { value: top, provenance } = TopManifest::read(resolver, request, image).await?;
    let image = image.in_repository(&top.repository);
    let mut level = entries(top.index.as_deref(), Relation::Entry)?;
    level.insert(
        0,
        FoundManifest { digest: top.digest, relation: Relation::Image, may_be_index: false },
    );
    let mut seen = HashSet::new();
    let mut manifests = Vec::new();
    while !level.is_empty() {
        level.retain(|found| seen.insert(found.digest.clone()));
        if seen.len() > MAX_MANIFESTS {
            let cause = format!("the image exceeds the limit of {MAX_MANIFESTS} related manifests");
            return Err(Reason::TooLarge.because(cause));
        }
        manifests.extend(level.iter().map(|found| (found.digest.clone(), found.relation)));
        let searches = Vec::from_iter(level.iter().map(|it| search(resolver, request, &image, it)));
        level = stream::iter(searches).buffered(CONCURRENCY).try_concat().await?;
    }
    Ok(Answered { value: ManifestClosure { repository: top.repository, manifests }, provenance })
}

/// What one manifest lists, and what refers to it.
async fn search(
    resolver: &Resolver,
    request: &Request,
    image: &ImageRef,
    found: &FoundManifest,
) -> Result<Vec<FoundManifest>, Failure> {
    let mut next = Vec::new();
    if found.may_be_index {
        match TopManifest::read(resolver, request, &image.at_digest(&found.digest)).await {
            Ok(nested) => next = entries(nested.value.index.as_deref(), found.relation)?,
            // A copy of some platforms lacks the others.
            Err(failure) if failure.reason == Reason::ImageNotFound => {}
            Err(failure) => return Err(failure),
        }
    }
    let subject = Subject::Referrers(found.digest.clone());
    let referrers = list(resolver, request, image.repository(), subject).await?.value;
    referrers.require_whole()?;
    next.extend(referrers.iter().map(|referrer| FoundManifest {
        digest: referrer.manifest.digest.clone(),
        relation: Relation::Attached,
        may_be_index: may_be_index(&referrer.manifest.media_type),
    }));
    // Without a referrers API, the list is itself a manifest.
    if referrers.iter().any(|referrer| referrer.discovery == Discovery::FallbackTag) {
        let tag = ImageRef::tagged(image.repository().clone(), &attachment_tag(&found.digest));
        let digest = resolver.registry_digest(request, &tag).await?.value;
        next.push(FoundManifest { digest, relation: Relation::Attached, may_be_index: false });
    }
    Ok(next)
}

fn entries(index: Option<&Index>, relation: Relation) -> Result<Vec<FoundManifest>, Failure> {
    let listed = index.map(Index::descriptors).transpose()?.unwrap_or_default();
    let found = |(digest, media_type): (Digest, String)| FoundManifest {
        digest,
        relation,
        may_be_index: may_be_index(&media_type),
    };
    Ok(listed.into_iter().map(found).collect())
}

fn may_be_index(media_type: &str) -> bool {
    DocumentKind::of(media_type) != Some(DocumentKind::Manifest)
}
