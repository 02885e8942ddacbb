//! Signatures, SBOMs and attestations.

use std::{collections::HashSet, sync::Arc};

use bytes::Bytes;
use futures::future::join_all;

use super::{
    Answered, Request, Resolver,
    query::{ContentReader, Query, wrong_kind},
};
use crate::{
    credentials::Subject,
    image::{
        Content, ContentSource, Descriptor, Digest, Failure, ImageRef, Need, ReadError, Reason,
        Referrer, Selector,
    },
    registry::{Error, Granted, Referrers, limits},
};

/// Fits, with its manifest, within the 4 MiB that gRPC clients accept by default.
const DEFAULT_MAX_BYTES: u64 = 3 << 20;
const MAX_BLOBS: usize = 128;

/// An artifact's manifest, with the bytes of its layers.
pub struct Artifact {
    pub digest: Digest,
    pub artifact_type: String,
    pub raw_manifest: Bytes,
    pub blobs: Vec<(Descriptor, Bytes)>,
}

#[derive(Clone)]
struct ArtifactQuery {
    max_bytes: u64,
}

impl Query for ArtifactQuery {
    type Answer = Artifact;

    const READS_CONTENT: bool = true;

    fn answer(&self, reader: &ContentReader) -> Result<Artifact, ReadError> {
        let digest = reader.digest()?.clone();
        let raw_manifest = reader.get(Need::Manifest(digest.clone()))?.raw();
        let Ok(Content::Manifest(manifest)) = Content::parse(digest.clone(), raw_manifest.clone())
        else {
            return Ok(Artifact {
                digest,
                artifact_type: String::new(),
                raw_manifest,
                blobs: Vec::new(),
            });
        };
        if manifest.has_file_system() {
            return Err(Reason::InvalidRequest
                .because("this is a runnable image, and its layers are never read")
                .into());
        }
        let size =
            manifest.layers.iter().fold(0, |size: u64, layer| size.saturating_add(layer.size));
        if size > self.max_bytes {
            let message = format!(
                "the artifact's {size} bytes exceed the limit of {} (max_bytes)",
                self.max_bytes
            );
            return Err(Reason::TooLarge.because(message).into());
        }
        if manifest.layers.len() > MAX_BLOBS {
            return Err(Failure::from(&limits::exceeded(
                "the artifact's number of layers",
                MAX_BLOBS,
            ))
            .into());
        }
        let blob = |layer: &Descriptor| {
            let data = reader.get(Need::Blob(Box::new(layer.clone())))?.raw();
            // A cached blob was checked against the size that another manifest stated.
            if data.len() as u64 != layer.size {
                return Err(Failure::from(&Error::DigestMismatch(layer.digest.clone())).into());
            }
            Ok((layer.clone(), data))
        };
        let blobs = manifest.layers.iter().map(blob).collect::<Result<_, ReadError>>()?;
        Ok(Artifact { digest, artifact_type: manifest.artifact_type.clone(), raw_manifest, blobs })
    }
}

#[derive(Clone)]
struct ReferrersQuery;

impl Query for ReferrersQuery {
    type Answer = Referrers;

    fn answer(&self, reader: &ContentReader) -> Result<Referrers, ReadError> {
        let Granted::Referrers(referrers) = reader.granted() else { return Err(wrong_kind()) };
        Ok(referrers.clone())
    }
}

/// What all hosts hold, the origin's list being the last. A place that could not be read is a
/// warning, unless the image would then look unsigned. An empty `artifact_type` keeps every type.
fn merge(
    lists: Vec<Result<Answered<Referrers>, Failure>>,
    artifact_type: &str,
) -> Result<Answered<Arc<[Referrer]>>, Failure> {
    let hosts = lists.len();
    let (mut read, mut warnings, mut unread, mut doubt) = (Vec::new(), Vec::new(), None, None);
    for (at, list) in lists.into_iter().enumerate() {
        match list {
            Ok(list) => {
                if let Some(refusal) = list.value.refusal() {
                    let message = format!("some referrers could not be read: {refusal}");
                    let failure = Error::Refused(refusal.clone()).reason().because(&message);
                    warnings.push(message);
                    doubt = Some(failure);
                }
                read.push(list);
            }
            Err(failure) => {
                if failure.reason != Reason::ImageNotFound {
                    warnings.push(failure.message.clone());
                    doubt = (at + 1 == hosts).then(|| failure.clone()).or(doubt);
                }
                // Any doubt outranks a "no".
                unread = unread.filter(|it: &Failure| it.reason.is_transient()).or(Some(failure));
            }
        }
    }
    let mut seen = HashSet::new();
    let all = read.iter().flat_map(|list| list.value.iter());
    let wanted =
        all.filter(|one| artifact_type.is_empty() || one.manifest.artifact_type == artifact_type);
    let found: Arc<[_]> = wanted.filter(|one| seen.insert(&one.manifest.digest)).cloned().collect();
    let source = read.iter().find(|list| !list.value.is_empty()).or(read.last());
    let provenance = match (source, doubt.filter(|_| found.is_empty())) {
        (None, _) => return Err(unread.unwrap_or_else(Failure::stopping)),
        (Some(_), Some(failure)) => return Err(failure),
        (Some(source), None) => source.provenance.clone(),
    };
    let answered = Answered { value: found, provenance }.with_warnings(warnings);
    Ok(read.iter().map(|list| &list.provenance).fold(answered, Answered::resting_on))
}

/// The image's digest, and what refers to it.
pub async fn referrers(
    resolver: &Resolver,
    request: &Request,
    image: &ImageRef,
    artifact_type: &str,
) -> Result<Answered<(Digest, Arc<[Referrer]>)>, Failure> {
    let (digest, by_tag) = match image.selector() {
        Selector::Digest(digest) => (digest.clone(), None),
        Selector::Tag(_) => {
            let answered = resolver.registry_digest(request, image).await?;
            (answered.value, Some(answered.provenance))
        }
    };
    let qualified = by_tag.as_ref().and_then(|named| named.qualified.as_ref());
    let repository = qualified.unwrap_or(image.repository());
    let target = resolver.target(request, repository, Subject::Referrers(digest.clone()))?;
    let last = target.route.endpoints.len().saturating_sub(1);
    let hosts = target.route.endpoints.iter().enumerate();
    let hosts = hosts.filter(|(at, endpoint)| endpoint.capabilities.referrers || *at == last);
    let lists = hosts.map(|(_, endpoint)| {
        resolver.look_up_at(request, target.at_only(endpoint), &ReferrersQuery)
    });
    let mut answered = merge(join_all(lists).await, artifact_type)?;
    if by_tag.is_some() {
        answered.provenance.qualified = qualified.cloned();
    }
    Ok(by_tag.iter().fold(answered, Answered::resting_on).map(|referrers| (digest, referrers)))
}

/// Zero for `max_bytes` takes the default.
pub async fn artifact(
    resolver: &Resolver,
    request: &Request,
    reference: &ImageRef,
    max_bytes: u64,
) -> Result<Answered<Artifact>, Failure> {
    let max_bytes =
        if max_bytes == 0 { DEFAULT_MAX_BYTES } else { max_bytes.min(limits::ARTIFACT.bytes) };
    let subject = Subject::Manifest(reference.selector().clone());
    resolver.look_up(request, reference.repository(), subject, &ArtifactQuery { max_bytes }).await
}
