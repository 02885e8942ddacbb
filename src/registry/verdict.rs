//! Asking a registry whether one credential may have one thing.

use super::{Error, Progress, Referrers, Refusal, Session, pull::Found};
use crate::{
    credentials::{Access, Subject},
    image::{Content, Digest, Selector, Tags},
    support::Moment,
    sync::budget::Reservation,
};

/// What a registry gave for a subject.
#[derive(Clone, Debug, PartialEq, serde::Deserialize, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Granted {
    Digest(Digest),
    Tags(Tags),
    Referrers(Referrers),
}

/// A registry's yes or no. It carries its access, so it cannot be filed under another's key.
/// An outage is an error, not a verdict.
pub struct Verdict {
    access: Access,
    at: Moment,
    outcome: Result<Granted, Refusal>,
    content: Option<Content>,
    /// Counts what it holds, until the cache does.
    _reservation: Option<Reservation>,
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
        let (access, at) = (access.clone(), Moment::now());
        Self { access, at, outcome: Err(refusal), content: None, _reservation: None }
    }
}

/// How to ask about a manifest.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Approach {
    /// The digest is all that is needed, or the content is probably cached.
    Head,
    Get,
}

impl Session {
    pub async fn check(
        &self,
        approach: Approach,
        progress: Option<&Progress>,
    ) -> Result<Verdict, Error> {
        let at = Moment::now();
        let result = match self.access.subject() {
            Subject::Manifest(selector) => self.check_manifest(selector, approach).await,
            Subject::Tags => self.tags(progress).await.map(|tags| (Granted::Tags(tags), None)),
            Subject::Referrers(digest) => {
                self.referrers(digest).await.map(|list| (Granted::Referrers(list), None))
            }
        };
        let (outcome, content) = match result {
            Ok((granted, content)) => (Ok(granted), content),
            Err(Error::Refused(refusal)) => (Err(refusal), None),
            Err(error) => return Err(error),
        };
        let mut reservation = self.account();
        reservation.record(match &outcome {
            Ok(Granted::Tags(tags)) => tags.weight(),
            Ok(Granted::Referrers(list)) => list.weight(),
            _ => content.as_ref().map_or(0, Content::weight),
        });
        Ok(Verdict {
            access: self.access.clone(),
            at,
            outcome,
            content,
            _reservation: Some(reservation),
        })
    }

    async fn check_manifest(
        &self,
        selector: &Selector,
        approach: Approach,
    ) -> Result<(Granted, Option<Content>), Error> {
        let found = match approach {
            Approach::Head => self.find(selector).await?,
            Approach::Get => Found::Fetched(self.get_manifest(selector).await?),
        };
        Ok(match found {
            Found::Described(descriptor) => (Granted::Digest(descriptor.digest), None),
            Found::Fetched(fetched) => {
                (Granted::Digest(fetched.descriptor.digest.clone()), Some(fetched.parse()?))
            }
        })
    }
}
