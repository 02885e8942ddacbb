//! What is attached to an image, by the OCI 1.1 API, its tag fallback and cosign's tags.

use std::{collections::HashSet, sync::Arc};

use super::{Client, Error, exchange::Call, limits, link::Pager};
use crate::{
    credentials::Access,
    model::{Descriptor, Digest, Discovery, Referrer, Selector, check_density},
    support::json::Object,
};

const COSIGN_SUFFIXES: [&str; 3] = ["sig", "att", "sbom"];

impl Client {
    /// Only a 404 reads as "none". Any other failure fails the whole list.
    pub(super) async fn referrers(
        self: &Arc<Self>,
        access: &Access,
        subject: &Digest,
    ) -> Result<Arc<[Referrer]>, Error> {
        // Some registries answer 404 to a stranger, which below would pass for an unsigned image.
        self.describe(access, &Selector::Digest(subject.clone())).await?;

        let hex = hex::encode(subject.hash());
        let (listed, discovery) = match self.referrers_by_api(access, subject).await? {
            Some(listed) => (listed, Discovery::Api),
            None => {
                let tag = format!("{}-{}", subject.algorithm(), &hex[..64]);
                let index =
                    unless_missing(self.get_manifest(access, &Selector::Tag(tag.into())).await)?;
                let listed =
                    index.map(|fetched| self.descriptors(access, &fetched.body)).transpose()?;
                (listed.flatten().unwrap_or_default(), Discovery::FallbackTag)
            }
        };
        let mut referrers: Vec<_> =
            listed.into_iter().map(|manifest| Referrer { manifest, discovery }).collect();
        // A longer digest would not fit in a tag.
        for suffix in COSIGN_SUFFIXES.iter().filter(|_| matches!(subject, Digest::Sha256(_))) {
            let tag = Selector::Tag(format!("sha256-{hex}.{suffix}").into());
            if let Some(found) = unless_missing(self.describe(access, &tag).await)? {
                let artifact_type = format!("application/vnd.dev.cosign.artifact.{suffix}.v1+json");
                referrers.push(Referrer {
                    manifest: Descriptor { artifact_type, ..found },
                    discovery: Discovery::CosignTag,
                });
            }
        }
        let mut seen = HashSet::new();
        referrers.retain(|referrer| seen.insert(referrer.manifest.digest.clone()));
        Ok(referrers.into())
    }

    /// `None` where the registry has no such API.
    async fn referrers_by_api(
        self: &Arc<Self>,
        access: &Access,
        subject: &Digest,
    ) -> Result<Option<Vec<Descriptor>>, Error> {
        let mut url = self.repository_url(access, &format!("referrers/{subject}"))?;
        let mut pager = Pager::new(&url);
        let (mut listed, mut weight, mut is_first) = (Vec::new(), 0, true);
        loop {
            let reply = match self.request(access, Call::get(url, limits::REFERRERS_PAGE)).await {
                Err(Error::Unexpected { answer, .. })
                    if is_first && matches!(answer.status.as_u16(), 400 | 405 | 406) =>
                {
                    return Ok(None);
                }
                Err(error) if is_first && error.is_missing() => return Ok(None),
                result => result?,
            };
            let page = match self.descriptors(access, &reply.body)? {
                Some(page) => page,
                // Some registries answer any unknown path with a web page.
                None if is_first
                    && reply.header("content-type").is_none_or(|kind| !kind.contains("json")) =>
                {
                    return Ok(None);
                }
                None => return Err(pager.fault("sent a list of referrers that is not an index")),
            };
            weight += page.iter().map(Descriptor::weight).sum::<usize>();
            if weight > limits::REFERRERS_BYTES {
                return Err(limits::exceeded(
                    "the list of referrers",
                    bytesize::ByteSize(limits::REFERRERS_BYTES as u64),
                ));
            }
            listed.extend(page);
            let Some(next) = pager.next(&reply)? else { return Ok(Some(listed)) };
            (url, is_first) = (next, false);
        }
    }

    /// `None` if `body` is no index.
    fn descriptors(&self, access: &Access, body: &[u8]) -> Result<Option<Vec<Descriptor>>, Error> {
        check_density(body)?;
        let Some(index) = Object::parse(body).ok().filter(|index| index.has("manifests")) else {
            return Ok(None);
        };
        index.get("manifests").map(Some).map_err(|_| Error::Protocol {
            host: access.host().to_owned(),
            fault: "sent a list of referrers that cannot be read",
        })
    }
}

fn unless_missing<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(error) if error.is_missing() => Ok(None),
        result => result.map(Some),
    }
}
