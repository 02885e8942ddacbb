//! Manifests and blobs, verified by digest.

use std::sync::Arc;

use http::{HeaderValue, Method, StatusCode, header};

use super::{
    Error,
    body::Body,
    call::{RETRIES, RegistryRequest, Reply},
    limits::{self, BodyLimit},
    request::Requester,
};
use crate::image::{Content, Descriptor, Digest, Image, MANIFEST_MEDIA_TYPES, Manifest, Selector};

/// Reads the manifests and blobs of one repository.
#[derive(Clone, Copy)]
pub struct Puller<'a> {
    requester: &'a Requester,
}

/// A manifest's bytes, and what they were found to be.
pub struct Fetched {
    pub descriptor: Descriptor,
    pub body: Body,
}

impl Fetched {
    pub fn parse(self) -> Result<Content, Error> {
        let Descriptor { digest, media_type, .. } = self.descriptor;
        Ok(self.body.parse(|bytes| Content::parse_served(digest, bytes, &media_type))?)
    }
}

/// What a HEAD said, or else what a GET brought.
pub enum Found {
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

impl<'a> Puller<'a> {
    pub fn new(requester: &'a Requester) -> Self {
        Self { requester }
    }

    pub async fn manifest(self, selector: &Selector) -> Result<Fetched, Error> {
        self.fetch_manifest(selector, self.manifest_call(selector)?).await
    }

    /// By HEAD where that will do, since registries meter only GETs. Only a GET can say that a
    /// manifest is missing, or why it is withheld.
    pub async fn find(self, selector: &Selector) -> Result<Found, Error> {
        let mut get = self.manifest_call(selector)?;
        let head = RegistryRequest { method: Method::HEAD, retries: RETRIES - 1, ..get.clone() };
        let mut head_refusal = None;
        match self.requester.send(head).await {
            Ok(reply) => {
                if let Some(descriptor) = described(&reply, selector) {
                    return Ok(Found::Described(descriptor));
                }
            }
            Err(error) if error.is_missing() => {}
            Err(Error::Refused(refusal)) if refusal.status != StatusCode::UNAUTHORIZED => {
                head_refusal = Some(refusal);
            }
            Err(Error::Unexpected { .. } | Error::WebPage { .. }) => {}
            Err(error) if error.status() == Some(501) => {}
            // The last try is a GET, since it may be HEAD alone that the registry fails at.
            Err(Error::Server { .. } | Error::Unreachable { .. })
                if !self.requester.exchange().is_paused() =>
            {
                get.retries = 0;
            }
            Err(error) => return Err(error),
        }
        match (self.fetch_manifest(selector, get).await, head_refusal) {
            (Ok(fetched), _) => Ok(Found::Fetched(fetched)),
            // A page's first byte, which HEAD does not bring, may be all that gives it away.
            (Err(error @ Error::WebPage { .. }), _) => Err(error),
            (Err(error), Some(refusal)) if error.allows_stale() => Err(Error::Refused(refusal)),
            (Err(error), _) => Err(error),
        }
    }

    /// Fails unless the registry would serve the layer. A proxy may refuse HEAD for one that it
    /// has yet to fetch, so only a GET says no. Its body is dropped.
    pub async fn find_layer(self, digest: &Digest) -> Result<(), Error> {
        let url = self.requester.exchange().repository_url(&format!("blobs/{digest}"))?;
        let get = RegistryRequest::get(url, limits::IGNORED);
        match self.requester.send(RegistryRequest { method: Method::HEAD, ..get.clone() }).await {
            Err(Error::Refused(refusal)) if refusal.status != StatusCode::UNAUTHORIZED => {}
            Err(Error::Unexpected { .. }) => {}
            result => return result.map(drop),
        }
        self.requester.send(get).await.map(drop)
    }

    /// The config that `manifest` names, or holds inline.
    pub async fn image(self, manifest: &Manifest) -> Result<Content, Error> {
        let config = match &manifest.inline_config {
            Some(inline) => {
                let mut body = self.requester.exchange().empty_body(limits::CONFIG);
                body.append(inline).await?;
                body
            }
            None => self.blob(&manifest.config, limits::CONFIG).await?,
        };
        let image = config.parse(|bytes| Image::parse(manifest, &bytes))?;
        Ok(Content::Image(Arc::new(image)))
    }

    pub async fn artifact_blob(self, layer: &Descriptor) -> Result<Content, Error> {
        // The caller's cap was checked against the stated size, so no more than that is read.
        let most = if layer.size > limits::ARTIFACT.bytes {
            limits::ATTACHED_LAYER
        } else {
            limits::ARTIFACT
        };
        let limit = BodyLimit { bytes: layer.size.clamp(1, most.bytes), ..most };
        match self.blob(layer, limit).await {
            Err(Error::TooLarge { what, .. }) if what == limit.what => {
                Err(Error::DigestMismatch(layer.digest.clone()))
            }
            result => Ok(result?.parse(Content::Blob)),
        }
    }

    /// A tag's digest is computed from the body, since registries get the header wrong.
    async fn fetch_manifest(
        self,
        selector: &Selector,
        get: RegistryRequest,
    ) -> Result<Fetched, Error> {
        let reply = self.requester.send(get).await?.unless_web_page()?;
        let digest = match selector {
            Selector::Digest(digest) if digest.names(&reply.body) => digest.clone(),
            Selector::Digest(digest) => return Err(Error::DigestMismatch(digest.clone())),
            Selector::Tag(_) => named_digest(&reply)
                .filter(|named| named.names(&reply.body))
                .unwrap_or_else(|| Digest::sha256(&reply.body)),
        };
        let descriptor = descriptor(&reply, digest, reply.body.len() as u64);
        Ok(Fetched { descriptor, body: reply.body })
    }

    fn manifest_call(self, selector: &Selector) -> Result<RegistryRequest, Error> {
        let url = self.requester.exchange().repository_url(&format!("manifests/{selector}"))?;
        let accept = HeaderValue::try_from(MANIFEST_MEDIA_TYPES.join(", ")).ok();
        Ok(RegistryRequest { accept, ..RegistryRequest::get(url, limits::MANIFEST) })
    }

    /// A descriptor's `urls` are never followed: the image's author chooses them.
    async fn blob(self, blob: &Descriptor, limit: BodyLimit) -> Result<Body, Error> {
        if blob.size > limit.bytes {
            return Err(limit.exceeded());
        }
        let url = self.requester.exchange().repository_url(&format!("blobs/{}", blob.digest))?;
        let reply = self.requester.send(RegistryRequest::get(url, limit)).await?;
        if reply.body.len() as u64 != blob.size || !blob.digest.names(&reply.body) {
            reply.unless_web_page()?;
            return Err(Error::DigestMismatch(blob.digest.clone()));
        }
        Ok(reply.body)
    }
}

/// What the reply to a HEAD says of a manifest. `None` where only a GET can tell.
fn described(reply: &Reply, selector: &Selector) -> Option<Descriptor> {
    let digest = named_digest(reply)?;
    let is_another = matches!(selector, Selector::Digest(asked) if *asked != digest);
    if is_another || reply.is_web_page() {
        return None;
    }
    let size = reply.header(header::CONTENT_LENGTH).and_then(|length| length.parse().ok());
    Some(descriptor(reply, digest, size.unwrap_or(0)))
}

pub(super) fn named_digest(reply: &Reply) -> Option<Digest> {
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::registry::{
        RetryPolicy,
        for_tests::{Fixture, respond},
    };

    /// A registry that serves `{}`, and states the digest of something else.
    async fn misstating() -> (Requester, Digest) {
        let stated = Digest::sha256(b"other");
        let header = stated.to_string();
        let answer =
            move |_: &reqwest::Request| respond(200, &[("docker-content-digest", &header)], "{}");
        (Fixture::new(answer).await.requester(RetryPolicy::Never), stated)
    }

    #[tokio::test]
    async fn a_manifest_is_named_by_its_bytes_and_not_by_the_header() {
        let (requester, stated) = misstating().await;
        let puller = Puller::new(&requester);
        let by_tag = puller.manifest(&Selector::Tag("v1".into())).await.unwrap();
        assert_eq!(by_tag.descriptor.digest, Digest::sha256(b"{}"));
        let by_digest = puller.manifest(&Selector::Digest(stated)).await;
        assert!(matches!(by_digest, Err(Error::DigestMismatch(_))));
    }

    #[tokio::test(start_paused = true)]
    async fn a_refused_head_is_the_answer_when_the_get_meets_an_outage() {
        let fixture = Fixture::new(|request| match *request.method() {
            Method::HEAD => respond(403, &[], ""),
            _ => respond(500, &[], ""),
        })
        .await;
        let requester = fixture.requester(RetryPolicy::Never);
        let result = Puller::new(&requester).find(&Selector::Tag("v1".into())).await;
        assert!(matches!(result, Err(Error::Refused(refusal)) if refusal.status == 403));
    }
}
