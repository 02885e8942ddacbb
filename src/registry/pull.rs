//! Manifests and blobs, verified by digest.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderValue, Method, StatusCode, header};

use super::{
    Error, Session,
    call::{Call, RETRIES, Reply},
    limits::{self, BodyLimit},
};
use crate::{
    image::{Content, Descriptor, Digest, Image, MANIFEST_MEDIA_TYPES, Manifest, Selector},
    sync::budget::Reservation,
};

/// A manifest's bytes, and what they were found to be.
pub(super) struct Fetched {
    pub descriptor: Descriptor,
    pub body: Bytes,
    _reservation: Reservation,
}

impl Fetched {
    pub fn parse(self) -> Result<Content, Error> {
        Ok(Content::parse_served(self.descriptor.digest, self.body, &self.descriptor.media_type)?)
    }
}

/// What a HEAD said, or else what a GET brought.
pub(super) enum Found {
    Described(Descriptor),
    Fetched(Fetched),
}

impl Found {
    pub fn descriptor(self) -> Descriptor {
        match self {
            Self::Described(descriptor) | Self::Fetched(Fetched { descriptor, .. }) => descriptor,
        }
    }
}

impl Session {
    pub async fn manifest(&self, digest: &Digest) -> Result<Content, Error> {
        self.get_manifest(&Selector::Digest(digest.clone())).await?.parse()
    }

    pub async fn image(&self, manifest: &Manifest) -> Result<Content, Error> {
        let image = match &manifest.inline_config {
            Some(config) => {
                let mut reservation = self.account();
                reservation.grow(config.len() * limits::CONFIG.copies).await?;
                Image::parse(manifest, config)
            }
            None => {
                Image::parse(manifest, &self.get_blob(&manifest.config, limits::CONFIG).await?.body)
            }
        };
        Ok(Content::Image(Arc::new(image?)))
    }

    pub async fn artifact_blob(&self, layer: &Descriptor) -> Result<Content, Error> {
        // The caller's cap was checked against the stated size, so no more than that is read.
        let limit =
            BodyLimit { bytes: layer.size.clamp(1, limits::ARTIFACT.bytes), ..limits::ARTIFACT };
        match self.get_blob(layer, limit).await {
            Err(Error::TooLarge { what, .. }) if what == limit.what => {
                Err(Error::DigestMismatch(layer.digest.clone()))
            }
            result => result.map(|reply| Content::Blob(reply.body)),
        }
    }

    /// By HEAD where that will do, since registries meter only GETs. Only a GET can say that a
    /// manifest is missing, or why it is withheld.
    pub(super) async fn find(&self, selector: &Selector) -> Result<Found, Error> {
        let mut get = self.manifest_call(selector)?;
        let head = Call { method: Method::HEAD, retries: RETRIES - 1, ..get.clone() };
        let refusal = match self.request(head).await {
            Ok(reply) => match described(&reply, selector) {
                Some(descriptor) => return Ok(Found::Described(descriptor)),
                None => None,
            },
            Err(error) if error.is_missing() => None,
            Err(Error::Refused(refusal)) if refusal.status != StatusCode::UNAUTHORIZED => {
                Some(refusal)
            }
            Err(Error::Unexpected { .. } | Error::WebPage { .. }) => None,
            Err(error) if error.status() == Some(501) => None,
            // The last try is a GET, since it may be HEAD alone that the registry fails at.
            Err(Error::Server { .. } | Error::Unreachable { .. }) if !self.is_paused() => {
                get.retries = 0;
                None
            }
            Err(error) => return Err(error),
        };
        self.fetch_manifest(selector, get).await.map(Found::Fetched).map_err(
            |error| match refusal {
                // A page's first byte, which HEAD does not bring, may be all that gives it away.
                _ if matches!(error, Error::WebPage { .. }) => error,
                Some(refusal) if error.allows_stale() => Error::Refused(refusal),
                _ => error,
            },
        )
    }

    pub(super) async fn get_manifest(&self, selector: &Selector) -> Result<Fetched, Error> {
        self.fetch_manifest(selector, self.manifest_call(selector)?).await
    }

    /// A tag's digest is computed from the body, since registries get the header wrong.
    async fn fetch_manifest(&self, selector: &Selector, get: Call) -> Result<Fetched, Error> {
        let reply = self.request(get).await?.unless_web_page()?;
        let digest = match selector {
            Selector::Digest(digest) if digest.names(&reply.body) => digest.clone(),
            Selector::Digest(digest) => return Err(Error::DigestMismatch(digest.clone())),
            Selector::Tag(_) => named_digest(&reply)
                .filter(|named| named.names(&reply.body))
                .unwrap_or_else(|| Digest::sha256(&reply.body)),
        };
        let descriptor = descriptor(&reply, digest, reply.body.len() as u64);
        Ok(Fetched { descriptor, body: reply.body, _reservation: reply.reservation })
    }

    fn manifest_call(&self, selector: &Selector) -> Result<Call, Error> {
        let url = self.repository_url(&format!("manifests/{selector}"))?;
        let accept = HeaderValue::try_from(MANIFEST_MEDIA_TYPES.join(", ")).ok();
        Ok(Call { accept, ..Call::get(url, limits::MANIFEST) })
    }

    /// A descriptor's `urls` are never followed: the image's author chooses them.
    async fn get_blob(&self, blob: &Descriptor, limit: BodyLimit) -> Result<Reply, Error> {
        if blob.size > limit.bytes {
            return Err(limit.exceeded());
        }
        let url = self.repository_url(&format!("blobs/{}", blob.digest))?;
        let reply = self.request(Call::get(url, limit)).await?;
        if reply.body.len() as u64 != blob.size || !blob.digest.names(&reply.body) {
            reply.unless_web_page()?;
            return Err(Error::DigestMismatch(blob.digest.clone()));
        }
        Ok(reply)
    }
}

/// `None` where only a GET can tell.
fn described(reply: &Reply, selector: &Selector) -> Option<Descriptor> {
    let digest = named_digest(reply).filter(|_| !reply.is_web_page())?;
    let size = reply.header(header::CONTENT_LENGTH).and_then(|length| length.parse().ok());
    (!matches!(selector, Selector::Digest(asked) if *asked != digest))
        .then(|| descriptor(reply, digest, size.unwrap_or(0)))
}

fn named_digest(reply: &Reply) -> Option<Digest> {
    reply.header("docker-content-digest")?.parse().ok()
}

fn descriptor(reply: &Reply, digest: Digest, size: u64) -> Descriptor {
    let media_type = reply.header(header::CONTENT_TYPE).and_then(|kind| kind.split(';').next());
    Descriptor {
        media_type: media_type.unwrap_or_default().trim().to_owned(),
        digest,
        size,
        artifact_type: String::new(),
        annotations: Default::default(),
        platform: None,
    }
}
