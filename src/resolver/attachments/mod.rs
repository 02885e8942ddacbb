//! Everything that is attached to an image, wherever it hangs: on the index or a platform's manifest;
//! by the referrers API, its fallback tag, cosign's tags or BuildKit's entries in the index.

mod closure;
mod document;
mod listing;
mod reader;
mod top;
mod verify;

use std::collections::HashSet;

pub use closure::manifest_closure;
pub use document::{AttachedDocument, DocumentQuery, attached_document};
use futures::{StreamExt, TryStreamExt, stream};
use listing::list;
pub use listing::referrers;
use reader::AttachmentReader;
pub use top::TopManifest;
pub use verify::{VerifyOptions, verify, verify_by_policy};

use super::{Answered, Request, Resolver};
use crate::{
    credentials::Subject,
    image::{
        AttachmentKind, Digest, Failure, ImageRef, Listed, Platform, Reason, Referrer, Repository,
    },
};

/// How many lists or manifests of one image are read at once.
const CONCURRENCY: usize = 4;

/// What is attached to one image.
pub struct Attachments {
    /// Where they are: the full name that a short one stood for.
    pub repository: Repository,
    pub digest: Digest,
    pub all: Vec<Attachment>,
}

/// One manifest that is attached to an image, or to one of its platforms.
pub struct Attachment {
    pub referrer: Referrer,
    /// The digest that it hangs on.
    pub subject: Digest,
    /// That of `subject`, if that is an entry of the index.
    pub platform: Option<Platform>,
    /// What it holds. Empty for a form that imgmeta does not know.
    pub kinds: Vec<AttachmentKind>,
}

/// Whose referrers to ask the registry for. BuildKit's entries need no asking, and are always found.
#[derive(Clone, Copy, PartialEq)]
pub enum Platforms {
    /// Only those of the digest that the reference names.
    None,
    All,
}

/// An empty `artifact_type` keeps every type.
pub async fn attachments(
    resolver: &Resolver,
    request: &Request,
    image: &ImageRef,
    platforms: Platforms,
    artifact_type: &str,
) -> Result<Answered<Attachments>, Failure> {
    let Answered { value: top, provenance: named } =
        TopManifest::read(resolver, request, image).await?;
    let mut subjects = vec![top.digest.clone()];
    if platforms == Platforms::All {
        subjects.extend(top.entries()?.into_iter().map(|(digest, _)| digest));
    }
    let results = subjects.iter().map(|subject| {
        list(resolver, request, &top.repository, Subject::Referrers(subject.clone()))
    });
    let results: Vec<_> =
        stream::iter(Vec::from_iter(results)).buffered(CONCURRENCY).collect().await;

    let mut lists = Vec::new();
    let mut found = Vec::new();
    for (subject, result) in subjects.iter().zip(results) {
        let list = match result {
            // A registry may hold only some of an index's platforms.
            Err(failure) if failure.reason == Reason::ImageNotFound && *subject != top.digest => {
                continue;
            }
            result => result?,
        };
        found.extend(list.value.iter().map(|referrer| (subject.clone(), referrer.clone())));
        lists.push(list);
    }
    found.extend(top.attestations());
    let mut seen = HashSet::new();
    found.retain(|(subject, one)| {
        (artifact_type.is_empty() || one.manifest.artifact_type == artifact_type)
            && seen.insert((subject.clone(), one.manifest.digest.clone()))
    });
    if found.is_empty() {
        lists.iter().try_for_each(|list| list.value.require_whole())?;
    }

    let reader = AttachmentReader::new(resolver, request, &top.repository);
    let described = found.into_iter().map(|(subject, one)| describe(&reader, &top, subject, one));
    let all = stream::iter(Vec::from_iter(described)).buffered(CONCURRENCY).try_collect().await?;
    let value = Attachments { repository: top.repository.clone(), digest: top.digest.clone(), all };
    let mut sources = lists.iter().map(|list| &list.provenance).chain([&named]);
    let mut provenance = sources.next().unwrap_or(&named).clone();
    reader.count_misses_in(&mut provenance);
    Ok(sources.fold(Answered { value, provenance }, Answered::resting_on))
}

async fn describe(
    reader: &AttachmentReader<'_>,
    top: &TopManifest,
    subject: Digest,
    referrer: Referrer,
) -> Result<Attachment, Failure> {
    let mut kinds = match referrer.listed_as() {
        Listed::Known(kind) => vec![kind],
        Listed::Other => Vec::new(),
        Listed::Statements => match reader.layers(&subject, &referrer).await {
            Err(failure) if failure.reason == Reason::NotAnImage => Vec::new(),
            layers => layers?.iter().map(|layer| layer.kind()).collect(),
        },
    };
    kinds.sort_unstable();
    kinds.dedup();
    Ok(Attachment { platform: top.platform_of(&subject), referrer, subject, kinds })
}
