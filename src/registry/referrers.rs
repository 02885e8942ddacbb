//! What one host has attached to an image: by the OCI 1.1 API, its tag fallback and cosign's tags.

use std::{collections::HashSet, ops::Deref, sync::Arc};

use futures::{StreamExt, future::join_all, stream};
use oci_client::manifest::{IMAGE_CONFIG_MEDIA_TYPE, IMAGE_DOCKER_CONFIG_MEDIA_TYPE};
use serde::{Deserialize, Serialize};

use super::{Error, Refusal, Session, call::Call, limits, link::Pager, pull::Fetched};
use crate::{
    image::{Descriptor, Digest, Discovery, Referrer, Selector, check_density},
    support::json::{JsonError, Object},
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

/// What has been found so far.
struct Search {
    found: Vec<Referrer>,
    seen: HashSet<Digest>,
    refusal: Option<Refusal>,
    reservation: Reservation,
}

impl Search {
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
        self.reservation.record(listed.iter().map(Descriptor::weight).sum());
        if self.reservation.bytes() > limits::REFERRERS_BYTES {
            let limit = bytesize::ByteSize(limits::REFERRERS_BYTES as u64);
            return Err(limits::exceeded("the list of referrers", limit));
        }
        let new = listed.into_iter().filter(|manifest| self.seen.insert(manifest.digest.clone()));
        self.found.extend(new.map(|manifest| Referrer { manifest, discovery }));
        Ok(())
    }
}

impl Session {
    pub(super) async fn referrers(&self, subject: &Digest) -> Result<Referrers, Error> {
        // Some registries answer 404 to a stranger, which below would pass for an unsigned image.
        let image = Selector::Digest(subject.clone());
        self.find(&image).await?;

        let seen = HashSet::from([subject.clone()]);
        let mut search =
            Search { found: Vec::new(), seen, refusal: None, reservation: self.account() };
        self.search_api(subject, &mut search).await?;
        self.search_fallback_tag(subject, &mut search).await?;
        self.settle_doubts(subject, &mut search).await?;
        self.search_cosign_tags(subject, &mut search).await?;
        // Access may have ended on the way, with the same effect.
        self.find(&image).await?;
        let found = search.found.into();
        Ok(match search.refusal {
            Some(refusal) => Referrers::Partial { found, refusal },
            None => Referrers::Whole(found),
        })
    }

    async fn search_api(&self, subject: &Digest, search: &mut Search) -> Result<(), Error> {
        let url = self.repository_url(&format!("referrers/{subject}"))?;
        let mut pager = Pager::new(&url);
        let first = match self.request(Call::get(url, limits::REFERRERS_PAGE)).await {
            Err(error) if matches!(error.status(), Some(400 | 405 | 406 | 501)) => None,
            result => search.visit(result)?,
        };
        let (Some(mut reply), mut is_first) = (first, true) else { return Ok(()) };
        loop {
            let is_json = reply.header("content-type").is_some_and(|kind| kind.contains("json"));
            match self.descriptors(&reply.body)? {
                Some(page) => search.add(page, Discovery::Api)?,
                // Some registries answer any unknown path with a web page.
                None if is_first && (!is_json || reply.is_web_page()) => return Ok(()),
                None => {
                    reply.unless_web_page()?;
                    return Err(pager.fault("sent a list of referrers that is not an index"));
                }
            }
            let Some(next) = pager.next(&reply)? else { return Ok(()) };
            drop(reply);
            (reply, is_first) =
                (self.request(Call::get(next, limits::REFERRERS_PAGE)).await?, false);
        }
    }

    /// Read beside the API too, since a registry that gains the API may not list what came before.
    async fn search_fallback_tag(
        &self,
        subject: &Digest,
        search: &mut Search,
    ) -> Result<(), Error> {
        let tag = format!("{}-{}", subject.algorithm(), &hex::encode(subject.hash())[..64]);
        let index = search.visit(self.get_manifest(&Selector::Tag(tag.into())).await)?;
        // Some registries take that tag for the digest itself, whose platforms are no referrers.
        let Some(index) = index.filter(|index| !subject.names(&index.body)) else { return Ok(()) };
        search.add(self.descriptors(&index.body)?.unwrap_or_default(), Discovery::FallbackTag)
    }

    async fn search_cosign_tags(&self, subject: &Digest, search: &mut Search) -> Result<(), Error> {
        // A longer digest would not fit in a tag.
        if !matches!(subject, Digest::Sha256(_)) {
            return Ok(());
        }
        let look = |suffix: &'static str| async move {
            let tag = format!("sha256-{}.{suffix}", hex::encode(subject.hash()));
            let found = self.find(&Selector::Tag(tag.into())).await?.descriptor();
            let artifact_type = format!("application/vnd.dev.cosign.artifact.{suffix}.v1+json");
            Ok(Descriptor { artifact_type, ..found })
        };
        for result in join_all(COSIGN_SUFFIXES.map(look)).await {
            let found = search.visit(result)?;
            search.add(found.into_iter().collect(), Discovery::CosignTag)?;
        }
        Ok(())
    }

    /// Where an entry has no type of its own, as an image has none, its manifest says what it is.
    async fn settle_doubts(&self, subject: &Digest, search: &mut Search) -> Result<(), Error> {
        let is_doubtful = |entry: &Descriptor| VAGUE_TYPES.contains(&&*entry.artifact_type);
        let listed = std::mem::take(&mut search.found);
        if listed.iter().filter(|one| is_doubtful(&one.manifest)).count()
            > limits::DOUBTFUL_REFERRERS
        {
            return Err(limits::exceeded(
                "the number of referrers without a type",
                limits::DOUBTFUL_REFERRERS,
            ));
        }
        let read = |listed: Referrer| async move {
            let own = Selector::Digest(listed.manifest.digest.clone());
            let type_in =
                |fetched: Fetched| type_of_referrer(&fetched.body, subject).ok().flatten();
            let kind = match is_doubtful(&listed.manifest) {
                true => self.get_manifest(&own).await.map(type_in),
                false => Ok(Some(listed.manifest.artifact_type.clone())),
            };
            (listed, kind)
        };
        let mut entries = stream::iter(listed).map(read).buffered(CONCURRENCY);
        while let Some((mut listed, kind)) = entries.next().await {
            // The registry keeps the API's list itself, while a tag's may be anything.
            let is_dangling =
                listed.discovery != Discovery::Api && kind.as_ref().is_err_and(is_absent);
            match search.visit(kind)? {
                Some(Some(kind)) => listed.manifest.artifact_type = kind,
                None if !is_dangling => {}
                Some(None) | None => {
                    search.seen.remove(&listed.manifest.digest);
                    continue;
                }
            }
            search.found.push(listed);
        }
        Ok(())
    }

    /// `None` if `body` is no index.
    fn descriptors(&self, body: &[u8]) -> Result<Option<Vec<Descriptor>>, Error> {
        check_density(body)?;
        let Some(index) = Object::parse(body).ok().filter(|index| index.has("manifests")) else {
            return Ok(None);
        };
        index.get("manifests").map(Some).map_err(|_| Error::Protocol {
            host: self.access.host().to_owned(),
            fault: "sent a list of referrers that cannot be read",
        })
    }
}

/// A web server's own 404 page will do, since the image itself has just been read.
fn is_absent(error: &Error) -> bool {
    error.is_missing() || error.status() == Some(404)
}

/// `None` if `manifest` refers to something other than `subject`, or is an image in its own right.
fn type_of_referrer(manifest: &[u8], subject: &Digest) -> Result<Option<String>, JsonError> {
    /// RFC 6838's limit on a media type.
    const MAX_TYPE: usize = 255;
    let manifest = Object::parse(manifest)?;
    let mut kind: String = manifest.get("artifactType")?;
    if kind.is_empty() {
        kind = manifest.get::<Object>("config")?.get("mediaType")?;
    }
    let refers = match manifest.get::<Object>("subject")?.optional::<Digest>("digest")? {
        Some(named) => named == *subject,
        None => !VAGUE_TYPES.contains(&&*kind),
    };
    Ok((refers && kind.len() <= MAX_TYPE).then_some(kind))
}
