//! What one host has attached to an image: by the OCI 1.1 API, its tag fallback and cosign's tags.

use std::{collections::HashSet, ops::Deref, sync::Arc};

use futures::{
    StreamExt,
    future::{join, join_all, try_join3},
    stream,
};
use http::StatusCode;
use oci_client::manifest::{IMAGE_CONFIG_MEDIA_TYPE, IMAGE_DOCKER_CONFIG_MEDIA_TYPE};
use serde::{Deserialize, Serialize};

use super::{
    Error, Refusal,
    call::RegistryRequest,
    limits,
    link::Pager,
    pull::{Fetched, Puller},
    request::Requester,
};
use crate::{
    image::{
        BUNDLE_PREDICATE_TYPE, CREATED, Descriptor, Digest, Discovery, Referrer, Selector,
        attachment_tag, check_density, is_bundle,
    },
    support::go_json::{self, Map, Present, Raw, Text, go_structs},
    sync::budget::Reservation,
};

const COSIGN_SUFFIXES: [&str; 3] = ["sig", "att", "sbom"];
/// A config's type, which clients have listed in place of the artifact's.
const VAGUE_TYPES: [&str; 4] = [
    "",
    "application/vnd.oci.empty.v1+json",
    IMAGE_CONFIG_MEDIA_TYPE,
    IMAGE_DOCKER_CONFIG_MEDIA_TYPE,
];
const CONCURRENCY: usize = 4;
/// RFC 6838's limit on a media type. It also bounds the annotations that are taken from a manifest.
const MAX_TYPE: usize = 255;

/// The referrers of one image, as far as one credential may see them.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(untagged)]
pub enum Referrers {
    Whole(Arc<[Referrer]>),
    /// With what the registry said of a place that it would not show.
    Partial {
        found: Arc<[Referrer]>,
        refusal: Refusal,
    },
}

impl Referrers {
    pub fn refusal(&self) -> Option<&Refusal> {
        if let Self::Partial { refusal, .. } = self { Some(refusal) } else { None }
    }

    pub fn weight(&self) -> usize {
        self.iter().map(|one| one.manifest.weight()).sum()
    }
}

impl Deref for Referrers {
    type Target = [Referrer];

    fn deref(&self) -> &[Referrer] {
        let (Self::Whole(found) | Self::Partial { found, .. }) = self;
        found
    }
}

/// One search for the referrers of one image, and what it has found so far.
pub struct ReferrerSearch<'a> {
    requester: &'a Requester,
    puller: Puller<'a>,
    subject: &'a Digest,
    found: Vec<Referrer>,
    seen: HashSet<Digest>,
    /// From the first place that would not show what it holds.
    refusal: Option<Refusal>,
    /// Counts every entry that has been listed.
    listed: Reservation,
}

go_structs! {
    pub struct ReferrersPage<'a> {
        "manifests" => manifests: Present<Raw<'a>>,
    }

    /// The members of a descriptor that a list of referrers keeps.
    pub struct ListedDescriptor<'a> {
        "mediaType" => media_type: Text<'a>,
        "digest" => digest: Text<'a>,
        "size" => size: i64,
        "artifactType" => artifact_type: Text<'a>,
        "annotations" => annotations: Map<'a, Text<'a>>,
    }

    /// The members of a manifest that say what it is, and what it refers to.
    pub struct ReferrerManifest<'a> {
        "artifactType" => artifact_type: Text<'a>,
        "config" => config: DescriptorName<'a>,
        "subject" => subject: DescriptorName<'a>,
        "annotations" => annotations: Map<'a, Text<'a>>,
    }

    pub struct DescriptorName<'a> {
        "mediaType" => media_type: Text<'a>,
        "digest" => digest: Option<Text<'a>>,
    }
}

impl<'a> ReferrerSearch<'a> {
    pub fn new(requester: &'a Requester, subject: &'a Digest) -> Self {
        Self {
            requester,
            puller: Puller::new(requester),
            subject,
            found: Vec::new(),
            seen: HashSet::from([subject.clone()]),
            refusal: None,
            listed: requester.exchange().account(),
        }
    }

    pub async fn run(mut self) -> Result<Referrers, Error> {
        // Some registries answer 404 to a stranger, which would pass for an unsigned image.
        let puller = self.puller;
        let image = Selector::Digest(self.subject.clone());
        self.search(async { puller.find(&image).await.map(drop) }).await?;
        // Access may have ended on the way, with the same effect.
        if self.found.is_empty() {
            puller.find(&image).await?;
        }
        Ok(self.finish())
    }

    /// In a repository that does not hold the image. Only what is found there proves access, so an
    /// empty list is a refusal, and the next credential has its turn.
    pub async fn run_detached(mut self) -> Result<Referrers, Error> {
        self.search(async { Ok(()) }).await?;
        if self.found.is_empty() {
            let none = || Refusal::saying(StatusCode::NOT_FOUND, "there are none".to_owned());
            return Err(Error::Refused(self.refusal.unwrap_or_else(none)));
        }
        Ok(self.finish())
    }

    /// Asks every place at once, beside `proof`, since a pod's admission may be waiting.
    async fn search(
        &mut self,
        proof: impl Future<Output = Result<(), Error>>,
    ) -> Result<(), Error> {
        let puller = self.puller;
        let subject = self.subject;
        let tagged = async { Ok(find_cosign_tags(puller, subject).await) };
        let listed = async {
            // Read beside the API too, since a registry that gains the API may not list what came before.
            let tag = Selector::Tag(attachment_tag(subject).into());
            let (from_api, index) = join(self.search_api(), puller.manifest(&tag)).await;
            from_api?;
            self.add_fallback_index(index)?;
            self.read_missing_types().await
        };
        let ((), (), tagged) = try_join3(proof, listed, tagged).await?;
        for result in tagged {
            let found = self.visit(result)?;
            self.add(found.into_iter().collect(), Discovery::CosignTag)?;
        }
        Ok(())
    }

    fn finish(self) -> Referrers {
        let found = self.found.into();
        match self.refusal {
            Some(refusal) => Referrers::Partial { found, refusal },
            None => Referrers::Whole(found),
        }
    }

    async fn search_api(&mut self) -> Result<(), Error> {
        let requester = self.requester;
        let url = requester.exchange().repository_url(&format!("referrers/{}", self.subject))?;
        let mut pager = Pager::new(&url);
        let first = match requester.send(RegistryRequest::get(url, limits::REFERRERS_PAGE)).await {
            Err(error) if matches!(error.status(), Some(400 | 405 | 406 | 501)) => None,
            result => self.visit(result)?,
        };
        let Some(mut reply) = first else { return Ok(()) };
        let mut is_first = true;
        loop {
            let is_json = reply.header("content-type").is_some_and(|kind| kind.contains("json"));
            match self.descriptors(&reply.body)? {
                Some(page) => self.add(page, Discovery::Api)?,
                // Some registries answer any unknown path with a web page.
                None if is_first && (!is_json || reply.is_web_page()) => return Ok(()),
                None => {
                    reply.unless_web_page()?;
                    return Err(pager.fault("sent a list of referrers that is not an index"));
                }
            }
            let Some(next) = pager.next(&reply)? else { return Ok(()) };
            drop(reply);
            reply = requester.send(RegistryRequest::get(next, limits::REFERRERS_PAGE)).await?;
            is_first = false;
        }
    }

    fn add_fallback_index(&mut self, result: Result<Fetched, Error>) -> Result<(), Error> {
        let subject = self.subject;
        let Some(index) = self.visit(result)? else { return Ok(()) };
        // Some registries take that tag for the digest itself, whose platforms are no referrers.
        if subject.names(&index.body) {
            return Ok(());
        }
        let listed = self.descriptors(&index.body)?.unwrap_or_default();
        self.add(listed, Discovery::FallbackTag)
    }

    /// Where an entry has no type of its own, as an image has none, its manifest says what it is.
    async fn read_missing_types(&mut self) -> Result<(), Error> {
        let puller = self.puller;
        let subject = self.subject;
        let listed = std::mem::take(&mut self.found);
        let untyped = listed.iter().filter(|one| must_be_read(one)).count();
        if untyped > limits::UNTYPED_REFERRERS {
            let what = "the number of referrers without a type";
            return Err(limits::exceeded(what, limits::UNTYPED_REFERRERS));
        }
        let read = |mut listed: Referrer| async move {
            let kind = if must_be_read(&listed) {
                let own = Selector::Digest(listed.manifest.digest.clone());
                puller.manifest(&own).await.map(|fetched| {
                    copy_annotations(&fetched.body, &mut listed.manifest);
                    type_of_referrer(&fetched.body, subject)
                })
            } else {
                Ok(Some(listed.manifest.artifact_type.clone()))
            };
            (listed, kind)
        };
        let mut entries = stream::iter(listed).map(read).buffered(CONCURRENCY);
        while let Some((mut listed, kind)) = entries.next().await {
            // The registry keeps the API's list itself, while a tag's may be anything.
            let is_dangling =
                listed.discovery != Discovery::Api && kind.as_ref().is_err_and(is_absent);
            match self.visit(kind)? {
                Some(Some(kind)) => listed.manifest.artifact_type = kind,
                None if !is_dangling => {}
                Some(None) | None => {
                    self.seen.remove(&listed.manifest.digest);
                    continue;
                }
            }
            self.found.push(listed);
        }
        Ok(())
    }

    /// A place that is absent holds nothing, and one that refuses is noted. An outage fails the list.
    fn visit<T>(&mut self, result: Result<T, Error>) -> Result<Option<T>, Error> {
        match result {
            Ok(value) => Ok(Some(value)),
            Err(error) if is_absent(&error) => Ok(None),
            Err(Error::Refused(refusal)) => {
                self.refusal.get_or_insert(refusal);
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    fn add(&mut self, listed: Vec<Descriptor>, discovery: Discovery) -> Result<(), Error> {
        self.listed.record(listed.iter().map(Descriptor::weight).sum());
        if self.listed.bytes() > limits::REFERRERS_BYTES {
            let limit = bytesize::ByteSize(limits::REFERRERS_BYTES as u64);
            return Err(limits::exceeded("the list of referrers", limit));
        }
        let new = listed.into_iter().filter(|manifest| self.seen.insert(manifest.digest.clone()));
        self.found.extend(new.map(|manifest| Referrer { manifest, discovery }));
        Ok(())
    }

    /// `None` if `body` is no index.
    fn descriptors(&self, body: &[u8]) -> Result<Option<Vec<Descriptor>>, Error> {
        check_density(body)?;
        let page: ReferrersPage = go_json::from_slice(body).unwrap_or_default();
        let Some(manifests) = page.manifests.0 else { return Ok(None) };
        let mut descriptors = Vec::new();
        let read = manifests.for_each(|listed: ListedDescriptor| {
            descriptors.push(listed.to_descriptor()?);
            Ok(())
        });
        read.map_err(|_| Error::Protocol {
            host: self.requester.exchange().access().host().to_owned(),
            fault: "sent a list of referrers that cannot be read",
        })?;
        Ok(Some(descriptors))
    }
}

impl ListedDescriptor<'_> {
    fn to_descriptor(&self) -> Result<Descriptor, go_json::Error> {
        let mut descriptor = Descriptor {
            media_type: self.media_type.to_string(),
            digest: self.digest.parse().map_err(|_| go_json::Error::Field("digest"))?,
            size: self.size.try_into().map_err(|_| go_json::Error::Field("size"))?,
            artifact_type: self.artifact_type.to_string(),
            annotations: Default::default(),
            platform: None,
        };
        for (name, value) in self.annotations.iter() {
            descriptor.annotations.0.insert(name.to_string(), value.to_string());
        }
        Ok(descriptor)
    }
}

async fn find_cosign_tags(puller: Puller<'_>, subject: &Digest) -> Vec<Result<Descriptor, Error>> {
    // A longer digest would not fit in a tag.
    if !matches!(subject, Digest::Sha256(_)) {
        return Vec::new();
    }
    let look = |suffix: &'static str| async move {
        let tag = format!("{}.{suffix}", attachment_tag(subject));
        let found = puller.find(&Selector::Tag(tag.into())).await?.descriptor();
        let artifact_type = format!("application/vnd.dev.cosign.artifact.{suffix}.v1+json");
        Ok(Descriptor { artifact_type, ..found })
    };
    join_all(COSIGN_SUFFIXES.map(look)).await
}

/// A signature that has been deleted stays in the fallback tag's list, so each there is read too.
fn must_be_read(listed: &Referrer) -> bool {
    let artifact_type = &listed.manifest.artifact_type;
    is_vague(artifact_type)
        || (listed.discovery == Discovery::FallbackTag && is_bundle(artifact_type))
}

/// Those that say what a bundle holds and when it was attached, which cosign leaves out of its list.
fn copy_annotations(manifest: &[u8], entry: &mut Descriptor) {
    let manifest: ReferrerManifest = go_json::from_slice(manifest).unwrap_or_default();
    for (name, value) in manifest.annotations.iter() {
        if (name == BUNDLE_PREDICATE_TYPE || name == CREATED) && value.len() <= MAX_TYPE {
            entry.annotations.0.insert(name.to_string(), value.to_string());
        }
    }
}

/// A web server's own 404 page will do, since the image itself has just been read.
fn is_absent(error: &Error) -> bool {
    error.is_missing() || error.status() == Some(404)
}

fn is_vague(artifact_type: &str) -> bool {
    VAGUE_TYPES.contains(&artifact_type)
}

/// `None` if `manifest` cannot be read, refers to something other than `subject`, or is an image in
/// its own right.
fn type_of_referrer(manifest: &[u8], subject: &Digest) -> Option<String> {
    let manifest: ReferrerManifest = go_json::from_slice(manifest).ok()?;
    let kind = if manifest.artifact_type.is_empty() {
        manifest.config.media_type
    } else {
        manifest.artifact_type
    };
    let refers = match manifest.subject.digest {
        Some(named) => named.parse::<Digest>().ok()? == *subject,
        None => !is_vague(&kind),
    };
    if refers && kind.len() <= MAX_TYPE { Some(kind.into_owned()) } else { None }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::registry::{
        RetryPolicy,
        for_tests::{Fixture, respond},
    };

    const SBOM: &str = "application/spdx+json";

    /// Searches a registry whose API lists one referrer, and which answers each tag with `status`.
    async fn search_with_tags_answering(status: u16) -> Result<Referrers, Error> {
        let entry = json!({"digest": Digest::sha256(b"sbom").to_string(), "artifactType": SBOM});
        let page = json!({ "manifests": [entry, entry] }).to_string();
        let fixture = Fixture::new(move |request| match request.url().path() {
            path if path.contains("/referrers/") => respond(200, &[], &page),
            path if path.contains("/manifests/sha256-") => respond(status, &[], ""),
            _ => respond(200, &[], "{}"),
        })
        .await;
        let requester = fixture.requester(RetryPolicy::Never);
        ReferrerSearch::new(&requester, &Digest::sha256(b"{}")).run().await
    }

    #[tokio::test(start_paused = true)]
    async fn a_refusal_makes_the_list_partial_and_an_outage_fails_it() {
        let whole = search_with_tags_answering(404).await.unwrap();
        assert_eq!((whole.len(), whole.refusal()), (1, None));
        let partial = search_with_tags_answering(403).await.unwrap();
        assert_eq!((partial.len(), partial.refusal().unwrap().status), (1, 403));
        assert!(search_with_tags_answering(500).await.unwrap_err().is_outage());
    }

    #[test]
    fn a_manifest_refers_by_its_subject_or_else_by_having_a_type() {
        let subject = Digest::sha256(b"image");
        let kind = |manifest: Value| type_of_referrer(manifest.to_string().as_bytes(), &subject);
        let about = |digest: &Digest| json!({"artifactType": SBOM, "subject": {"digest": digest.to_string()}});
        assert_eq!(kind(about(&subject)).as_deref(), Some(SBOM));
        assert_eq!(kind(about(&Digest::sha256(b"other"))), None);
        assert_eq!(kind(json!({"config": {"mediaType": SBOM}})).as_deref(), Some(SBOM));
        assert_eq!(kind(json!({"config": {"mediaType": IMAGE_CONFIG_MEDIA_TYPE}})), None);
    }
}
