//! Manifests and blobs, verified by digest.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderValue, Method, header};

use super::{
    Client, Error,
    exchange::{Call, Reply},
    limits::{self, BodyLimit},
};
use crate::{
    credentials::Access,
    model::{Content, Descriptor, Digest, Image, MANIFEST_MEDIA_TYPES, Manifest, Selector},
};

/// A manifest's bytes, and what they were found to be.
pub(super) struct Fetched {
    pub descriptor: Descriptor,
    pub body: Bytes,
}

impl Fetched {
    pub fn parse(self) -> Result<Content, Error> {
        Ok(Content::parse(self.descriptor.digest, self.body)?)
    }
}

impl Client {
    pub async fn manifest(
        self: &Arc<Self>,
        access: &Access,
        digest: &Digest,
    ) -> Result<Content, Error> {
        self.get_manifest(access, &Selector::Digest(digest.clone())).await?.parse()
    }

    pub async fn image(
        self: &Arc<Self>,
        access: &Access,
        manifest: &Manifest,
    ) -> Result<Content, Error> {
        let config = self.get_blob(access, &manifest.config, limits::CONFIG).await?;
        Ok(Content::Image(Arc::new(Image::parse(manifest, &config)?)))
    }

    pub async fn artifact_blob(
        self: &Arc<Self>,
        access: &Access,
        layer: &Descriptor,
    ) -> Result<Content, Error> {
        // The caller's cap was checked against the stated size, so no more than that is read.
        let limit =
            BodyLimit { bytes: layer.size.clamp(1, limits::ARTIFACT.bytes), ..limits::ARTIFACT };
        match self.get_blob(access, layer, limit).await {
            Err(Error::TooLarge { what, .. }) if what == limit.what => {
                Err(Error::DigestMismatch(layer.digest.clone()))
            }
            result => result.map(Content::Blob),
        }
    }

    /// What `selector` names, by HEAD where that will do, since registries meter only GETs.
    pub(super) async fn describe(
        self: &Arc<Self>,
        access: &Access,
        selector: &Selector,
    ) -> Result<Descriptor, Error> {
        match self.head_manifest(access, selector).await? {
            Some(descriptor) => Ok(descriptor),
            None => Ok(self.get_manifest(access, selector).await?.descriptor),
        }
    }

    /// `None` where only a GET can tell.
    pub(super) async fn head_manifest(
        self: &Arc<Self>,
        access: &Access,
        selector: &Selector,
    ) -> Result<Option<Descriptor>, Error> {
        let call = Call { method: Method::HEAD, ..self.manifest_call(access, selector)? };
        let reply = match self.request(access, call).await {
            Err(Error::Unexpected { .. }) => return Ok(None),
            Err(Error::Server { answer, .. })
                if answer.status == http::StatusCode::NOT_IMPLEMENTED =>
            {
                return Ok(None);
            }
            result => result?,
        };
        let size = reply
            .header(header::CONTENT_LENGTH)
            .and_then(|length| length.parse().ok())
            .unwrap_or(0);
        let digest = reply.header("docker-content-digest").and_then(|digest| digest.parse().ok());
        let digest =
            digest.filter(|named| !matches!(selector, Selector::Digest(asked) if asked != named));
        Ok(digest.map(|digest| descriptor(&reply, digest, size)))
    }

    /// A tag's digest is computed from the body, since registries get the header wrong.
    pub(super) async fn get_manifest(
        self: &Arc<Self>,
        access: &Access,
        selector: &Selector,
    ) -> Result<Fetched, Error> {
        let reply = self.request(access, self.manifest_call(access, selector)?).await?;
        let digest = match selector {
            Selector::Digest(digest) if digest.names(&reply.body) => digest.clone(),
            Selector::Digest(digest) => return Err(Error::DigestMismatch(digest.clone())),
            Selector::Tag(_) => {
                let named = reply
                    .header("docker-content-digest")
                    .and_then(|digest| digest.parse::<Digest>().ok());
                named
                    .filter(|named| named.names(&reply.body))
                    .unwrap_or_else(|| Digest::sha256(&reply.body))
            }
        };
        Ok(Fetched {
            descriptor: descriptor(&reply, digest, reply.body.len() as u64),
            body: reply.body,
        })
    }

    fn manifest_call(&self, access: &Access, selector: &Selector) -> Result<Call, Error> {
        let url = self.repository_url(access, &format!("manifests/{selector}"))?;
        let accept = HeaderValue::try_from(MANIFEST_MEDIA_TYPES.join(", ")).ok();
        Ok(Call { accept, ..Call::get(url, limits::MANIFEST) })
    }

    /// A descriptor's `urls` are never followed: the image's author chooses them.
    async fn get_blob(
        self: &Arc<Self>,
        access: &Access,
        blob: &Descriptor,
        limit: BodyLimit,
    ) -> Result<Bytes, Error> {
        if blob.size > limit.bytes {
            return Err(limit.exceeded());
        }
        let url = self.repository_url(access, &format!("blobs/{}", blob.digest))?;
        let body = self.request(access, Call::get(url, limit)).await?.body;
        if body.len() as u64 != blob.size || !blob.digest.names(&body) {
            return Err(Error::DigestMismatch(blob.digest.clone()));
        }
        Ok(body)
    }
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
