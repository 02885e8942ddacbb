//! A registry's answer to whether one credential may have one thing.

use super::{Referrers, Refusal, exchange::Exchange};
use crate::{
    credentials::Access,
    image::{Content, Digest, Tags},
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

/// A registry's yes or no. It carries its access, so it cannot be stored under another's key.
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
    /// Only the registry client can make a verdict that grants anything.
    pub(super) fn new(
        exchange: &Exchange,
        at: Moment,
        outcome: Result<Granted, Refusal>,
        content: Option<Content>,
    ) -> Self {
        let mut reservation = exchange.account();
        reservation.record(match &outcome {
            Ok(Granted::Tags(tags)) => tags.weight(),
            Ok(Granted::Referrers(list)) => list.weight(),
            _ => content.as_ref().map_or(0, Content::weight),
        });
        let access = exchange.access().clone();
        Self { access, at, outcome, content, _reservation: Some(reservation) }
    }

    /// A refusal met while fetching content withdraws the grant that led there.
    pub fn withdrawal(access: &Access, refusal: Refusal) -> Self {
        Self {
            access: access.clone(),
            at: Moment::now(),
            outcome: Err(refusal),
            content: None,
            _reservation: None,
        }
    }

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
}
