//! What the resolver may ask of a registry.

use std::sync::Arc;

use super::{
    Error, Granted, Progress, RetryPolicy, Verdict,
    blob_stream::{self, BlobStream},
    pull::{Found, Puller},
    referrers::ReferrerSearch,
    request::Requester,
    tags::TagLister,
};
use crate::{
    credentials::{Access, Subject},
    image::{ByteRange, Content, Descriptor, Digest, Manifest, Selector},
    support::Moment,
};

/// Requests made with one credential, for one subject at one endpoint.
#[derive(Clone)]
pub struct Session {
    requester: Arc<Requester>,
}

/// How to ask about a manifest.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Approach {
    /// The digest is all that is needed, or the content is probably cached.
    Head,
    Get,
}

impl Session {
    pub(super) fn new(requester: Requester) -> Self {
        Self { requester: Arc::new(requester) }
    }

    pub fn access(&self) -> &Access {
        self.requester.exchange().access()
    }

    pub fn retry_policy(&self) -> RetryPolicy {
        self.requester.retry_policy()
    }

    /// Fails where a request would, without waiting in any queue.
    pub async fn ready(&self) -> Result<(), Error> {
        self.requester.ready().await
    }

    /// Gives a host that hung a little longer to show that it is back.
    pub async fn await_return(&self) {
        self.requester.await_return().await;
    }

    /// Whether the registry has asked this credential for a pause that is not over.
    pub fn is_paused(&self) -> bool {
        self.requester.exchange().is_paused()
    }

    /// Asks the registry whether this credential may have the subject.
    pub async fn check(
        &self,
        approach: Approach,
        progress: Option<&Progress>,
    ) -> Result<Verdict, Error> {
        let at = Moment::now();
        let (outcome, content) = match self.read_subject(approach, progress).await {
            Ok((granted, content)) => (Ok(granted), content),
            Err(Error::Refused(refusal)) => (Err(refusal), None),
            Err(error) => return Err(error),
        };
        Ok(Verdict::new(self.requester.exchange(), at, outcome, content))
    }

    pub async fn manifest(&self, digest: &Digest) -> Result<Content, Error> {
        self.puller().manifest(&Selector::Digest(digest.clone())).await?.parse()
    }

    /// The config that `manifest` names.
    pub async fn image(&self, manifest: &Manifest) -> Result<Content, Error> {
        self.puller().image(manifest).await
    }

    pub async fn artifact_blob(&self, layer: &Descriptor) -> Result<Content, Error> {
        self.puller().artifact_blob(layer).await
    }

    pub async fn blob(
        &self,
        digest: &Digest,
        range: Option<ByteRange>,
    ) -> Result<BlobStream, Error> {
        BlobStream::open(&self.requester, digest, range).await
    }

    pub async fn blob_size(&self, digest: &Digest) -> Result<Option<u64>, Error> {
        blob_stream::stated_size(&self.requester, digest).await
    }

    /// Also gives the manifest, if it came with the answer.
    async fn read_subject(
        &self,
        approach: Approach,
        progress: Option<&Progress>,
    ) -> Result<(Granted, Option<Content>), Error> {
        match self.access().subject() {
            Subject::Manifest(selector) => {
                let found = match approach {
                    Approach::Head => self.puller().find(selector).await?,
                    Approach::Get => Found::Fetched(self.puller().manifest(selector).await?),
                };
                match found {
                    Found::Described(descriptor) => Ok((Granted::Digest(descriptor.digest), None)),
                    Found::Fetched(fetched) => {
                        let granted = Granted::Digest(fetched.descriptor.digest.clone());
                        Ok((granted, Some(fetched.parse()?)))
                    }
                }
            }
            Subject::Layer(digest) => {
                self.puller().find_layer(digest).await?;
                Ok((Granted::Digest(digest.clone()), None))
            }
            Subject::Tags => {
                let tags = TagLister::new(&self.requester, progress).list().await?;
                Ok((Granted::Tags(tags), None))
            }
            Subject::Detached(digest) => {
                let referrers = ReferrerSearch::new(&self.requester, digest).run_detached().await?;
                Ok((Granted::Referrers(referrers), None))
            }
            Subject::Referrers(digest) => {
                let referrers = ReferrerSearch::new(&self.requester, digest).run().await?;
                Ok((Granted::Referrers(referrers), None))
            }
        }
    }

    fn puller(&self) -> Puller<'_> {
        Puller::new(&self.requester)
    }
}
