//! What is remembered of a verdict.

use std::{ops::Deref, sync::Arc};

use crate::{
    credentials::Access,
    image::Digest,
    registry::{Granted, Refusal, Verdict},
    support::Moment,
};

/// One credential's proof of access to one subject. It comes only from a verdict, or from an entry
/// that was stored under this access's own key.
#[derive(Clone, Debug)]
pub struct Grant {
    access: Access,
    granted: Granted,
    proved: Moment,
}

impl Grant {
    pub fn access(&self) -> &Access {
        &self.access
    }

    pub fn granted(&self) -> &Granted {
        &self.granted
    }

    /// `None` for a list.
    pub fn digest(&self) -> Option<&Digest> {
        if let Granted::Digest(digest) = &self.granted { Some(digest) } else { None }
    }

    pub fn proved(&self) -> Moment {
        self.proved
    }

    /// The same grant for a caller who joined its request, if that caller holds the same credential.
    pub fn shared_with(self, access: &Access) -> Option<Self> {
        (access.grant_key() == self.access.grant_key())
            .then(|| Self { access: access.clone(), ..self })
    }
}

/// A grant that is recent enough to be served as a hit, and that nothing has invalidated.
pub struct FreshGrant(pub(super) Grant);

/// A grant that may be served only while its registry is unavailable, and marked stale.
pub struct StaleGrant(pub(super) Grant);

impl Deref for FreshGrant {
    type Target = Grant;

    fn deref(&self) -> &Grant {
        &self.0
    }
}

impl Deref for StaleGrant {
    type Target = Grant;

    fn deref(&self) -> &Grant {
        &self.0
    }
}

/// The registry's last word to one access.
#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "short-lived, and a hit must not allocate")]
pub enum Record {
    Grant(Grant),
    Refusal { refusal: Arc<Refusal>, at: Moment },
}

impl Record {
    pub fn at(&self) -> Moment {
        match self {
            Self::Grant(grant) => grant.proved,
            Self::Refusal { at, .. } => *at,
        }
    }

    pub fn grant(self) -> Option<Grant> {
        if let Self::Grant(grant) = self { Some(grant) } else { None }
    }
}

/// That the hosts before one access were asked for a tag, and passed over.
#[derive(Clone, Debug)]
pub struct Fallback {
    pub at: Moment,
    /// What came of one that may answer a node all the same.
    pub unanswered: Option<Arc<str>>,
}

/// A record as it is stored: without its access, which holds the credential.
#[derive(Clone, Debug)]
pub(super) struct StoredRecord {
    pub outcome: Result<Granted, Arc<Refusal>>,
    pub at: Moment,
}

impl StoredRecord {
    pub fn of(verdict: &Verdict) -> Self {
        Self { outcome: verdict.outcome().clone().map_err(Arc::new), at: verdict.at() }
    }

    pub fn refusal(refusal: Refusal, at: Moment) -> Self {
        Self { outcome: Err(Arc::new(refusal)), at }
    }

    /// `access` is the one whose key this was found under.
    pub fn open(self, access: &Access) -> Record {
        match self.outcome {
            Ok(granted) => {
                Record::Grant(Grant { access: access.clone(), granted, proved: self.at })
            }
            Err(refusal) => Record::Refusal { refusal, at: self.at },
        }
    }

    pub fn weight(&self) -> usize {
        match &self.outcome {
            Ok(Granted::Digest(_)) => 0,
            Ok(Granted::Tags(tags)) => tags.weight(),
            Ok(Granted::Referrers(list)) => list.iter().map(|one| one.manifest.weight()).sum(),
            Err(refusal) => 64 + refusal.message.len(),
        }
    }
}
