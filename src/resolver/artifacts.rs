//! An artifact, whole and as it is stored.

use bytes::Bytes;

use super::{
    Answered, Request, Resolver,
    query::{ContentReader, Query},
};
use crate::{
    credentials::Subject,
    image::{
        Content, ContentSource, Descriptor, Digest, Failure, ImageRef, Need, ReadError, Reason,
    },
    registry::{Error, limits},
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
