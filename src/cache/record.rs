//! What is remembered of a verdict.

use std::sync::Arc;

use super::shortcuts::Shortcuts;
use crate::{
    clock::Moment,
    registry::{Granted, Refusal},
};

/// One credential's proof of access to one subject.
#[derive(Clone, Debug)]
pub struct Grant {
    pub granted: Granted,
    pub proved: Moment,
    pub(super) shortcuts: Shortcuts,
}

impl Grant {
    pub(super) fn new(granted: Granted, proved: Moment) -> Self {
        Self { granted, proved, shortcuts: Shortcuts::default() }
    }
}

#[derive(Clone, Debug)]
pub enum Record {
    Grant(Grant),
    Refusal { refusal: Arc<Refusal>, at: Moment },
}

impl Record {
    pub fn new(outcome: Result<Granted, Refusal>, at: Moment) -> Self {
        match outcome {
            Ok(granted) => Self::Grant(Grant::new(granted, at)),
            Err(refusal) => Self::Refusal { refusal: Arc::new(refusal), at },
        }
    }

    pub fn at(&self) -> Moment {
        match self {
            Self::Grant(grant) => grant.proved,
            Self::Refusal { at, .. } => *at,
        }
    }

    pub fn weight(&self) -> usize {
        match self {
            Self::Grant(grant) => match &grant.granted {
                Granted::Digest(_) => 0,
                Granted::Tags(tags) => tags.weight(),
                Granted::Referrers(referrers) => {
                    referrers.iter().map(|referrer| referrer.manifest.weight()).sum()
                }
            },
            Self::Refusal { refusal, .. } => 64 + refusal.message.len(),
        }
    }
}
