//! Asking a registry whether one credential may have one thing.

use std::sync::Arc;

use super::{Client, Error, Progress, Refusal};
use crate::{
    credentials::{Access, Subject},
    model::{Content, Digest, Referrer, Selector, Tags},
    support::Moment,
};

/// What a registry gave for a subject.
#[derive(Clone, Debug, PartialEq, serde::Deserialize, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Granted {
    Digest(Digest),
    Tags(Tags),
    Referrers(Arc<[Referrer]>),
}

/// A registry's yes or no. It carries its access, so it cannot be filed under another's key.
/// An outage is an error, not a verdict.
pub struct Verdict {
    access: Access,
    at: Moment,
    outcome: Result<Granted, Refusal>,
    content: Option<Content>,
}

impl Verdict {
    pub fn access(&self) -> &Access {
        &self.access
    }

    /// When the question was put: the answer is no older than this.
    pub fn at(&self) -> Moment {
        self.at
    }

    pub fn outcome(&self) -> &Result<Granted, Refusal> {
        &self.outcome
    }

    /// The manifest, if it came with the answer.
    pub fn content(&self) -> Option<&Content> {
        self.content.as_ref()
    }

    /// A refusal met while fetching content withdraws the grant that led there.
    pub fn withdrawal(access: &Access, refusal: Refusal) -> Self {
        Self { access: access.clone(), at: Moment::now(), outcome: Err(refusal), content: None }
    }
}

/// How to ask about a manifest.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Approach {
    /// The digest is all that is needed, or the content is probably cached.
    Head,
    Get,
}

impl Client {
    pub async fn check(
        self: &Arc<Self>,
        access: &Access,
        approach: Approach,
        progress: Option<&Progress>,
    ) -> Result<Verdict, Error> {
        let at = Moment::now();
        let result = match access.subject() {
            Subject::Manifest(selector) => self.check_manifest(access, selector, approach).await,
            Subject::Tags => {
                self.tags(access, progress).await.map(|tags| (Granted::Tags(tags), None))
            }
            Subject::Referrers(digest) => {
                self.referrers(access, digest).await.map(|list| (Granted::Referrers(list), None))
            }
        };
        let (outcome, content) = match result {
            Ok((granted, content)) => (Ok(granted), content),
            Err(Error::Refused(refusal)) => (Err(refusal), None),
            Err(error) => return Err(error),
        };
        Ok(Verdict { access: access.clone(), at, outcome, content })
    }

    async fn check_manifest(
        self: &Arc<Self>,
        access: &Access,
        selector: &Selector,
        approach: Approach,
    ) -> Result<(Granted, Option<Content>), Error> {
        let mut refused = None;
        if approach == Approach::Head {
            match self.head_manifest(access, selector).await {
                Ok(Some(found)) => return Ok((Granted::Digest(found.digest), None)),
                // Only a GET brings the reason for a 403.
                Err(Error::Refused(refusal)) if refusal.status == http::StatusCode::FORBIDDEN => {
                    refused = Some(refusal)
                }
                Ok(None) => {}
                Err(error) => return Err(error),
            }
        }
        let fetched = self.get_manifest(access, selector).await.map_err(|error| match refused {
            Some(refusal) if error.is_outage() => Error::Refused(refusal),
            _ => error,
        })?;
        Ok((Granted::Digest(fetched.descriptor.digest.clone()), Some(fetched.parse()?)))
    }
}
