//! Who asks, how old an answer they accept, and what they are told about it.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::waits::{Party, Waits};
use crate::{
    cache::{Cache, FreshGrant, Grant, Record, StaleGrant},
    credentials::{Access, Authorized, Origin, Principal, Scope},
    image::{CacheStatus, Caveat, ImageRef, Repository},
    registry::{Progress, RetryPolicy},
    support::Moment,
};

/// How long revalidating a tag may hold up a call that has a stale answer to fall back on.
pub(super) const REVALIDATION_TIMEOUT: Duration = Duration::from_secs(2);

/// One caller's scope, and its bounds on age and time.
#[derive(Clone, Debug)]
pub struct Request {
    pub(super) scope: Authorized<Scope>,
    pub asked_at: Instant,
    pub(super) max_age: Duration,
    pub(super) max_stale: Duration,
    /// How long a refusal is remembered.
    pub(super) negative_ttl: Duration,
    /// Whether a stale answer may do without a platform that was never read.
    pub(super) takes_partial: bool,
    pub(super) takes_static: bool,
    /// When to settle for a stale answer, if there is one, ahead of the deadline.
    pub(super) stale_after: Option<Instant>,
    /// When to settle for a stale answer or an error. The fetch goes on regardless.
    pub deadline: Option<Instant>,
    pub progress: Option<Progress>,
    /// Filled in as the look-up goes, for whoever paces itself by it.
    pub effort: Option<Arc<Mutex<Effort>>>,
}

/// What a look-up has cost at registries, and whom it has waited for.
#[derive(Clone, Copy, Debug, Default)]
pub struct Effort {
    pub exchanges: u32,
    pub took: Duration,
    /// Whether any candidate was asked to slow down, even if the look-up was answered.
    pub was_throttled: bool,
    pub waits: Waits,
}

impl Request {
    /// A caller may only tighten the daemon's bounds.
    pub fn with_max_age(mut self, max_age: Duration) -> Self {
        self.max_age = self.max_age.min(max_age);
        self.takes_static &= !max_age.is_zero();
        self
    }

    /// Asks the registry again, but only where that costs no answer: a static entry still stands,
    /// and whatever would have been a hit is the fallback for a registry that is slow or down.
    pub fn revalidating(&self) -> Self {
        Self {
            max_age: Duration::ZERO,
            max_stale: self.max_stale.max(self.max_age),
            stale_after: Some(self.asked_at + REVALIDATION_TIMEOUT),
            ..self.clone()
        }
    }

    /// For a check that only adds to an answer, and so must not hold it up for long.
    pub(super) fn briefly(&self) -> Self {
        let soon = Instant::now() + REVALIDATION_TIMEOUT;
        Self { deadline: Some(self.deadline.map_or(soon, |own| own.min(soon))), ..self.clone() }
    }

    pub fn with_max_stale(mut self, max_stale: Duration) -> Self {
        self.max_stale = self.max_stale.min(max_stale);
        self
    }

    /// For content by digest, once a grant for the tag has named it.
    pub(super) fn of_any_age(&self) -> Self {
        let takes_partial = self.takes_partial && !self.max_stale.is_zero();
        Self { max_age: Duration::MAX, max_stale: Duration::MAX, takes_partial, ..self.clone() }
    }

    /// The warmer has its own way of coming back later.
    pub(super) fn retry_policy(&self) -> RetryPolicy {
        if self.is_warming() {
            RetryPolicy::Never
        } else {
            self.deadline.map_or(RetryPolicy::Briefly, RetryPolicy::Until)
        }
    }

    pub(super) fn note(&self, change: impl FnOnce(&mut Effort)) {
        if let Some(effort) = &self.effort {
            change(&mut effort.lock());
        }
    }

    /// Counts the time that `work` takes against `party`, and not against the registry.
    pub(super) async fn wait_for<T>(&self, party: Party, work: impl Future<Output = T>) -> T {
        let mut before = Party::default();
        self.note(|effort| before = effort.waits.switch_to(party));
        let outcome = work.await;
        self.note(|effort| _ = effort.waits.switch_to(before));
        outcome
    }

    pub(super) fn is_fresh(&self, at: Moment) -> bool {
        at.is_within(self.max_age, self.asked_at)
    }

    /// Whether `record` is recent enough to stand for the registry's answer.
    pub(super) fn accepts(&self, record: &Record) -> bool {
        self.is_fresh(record.at())
            && (matches!(record, Record::Grant(_))
                || record.at().is_within(self.negative_ttl, self.asked_at))
    }

    pub(super) fn fresh_grant(&self, cache: &Cache, access: &Access) -> Option<FreshGrant> {
        cache.fresh_grant(access, self.max_age, self.asked_at)
    }

    pub fn namespace(&self) -> Option<&str> {
        self.scope.scope().namespace()
    }

    pub(super) fn is_warming(&self) -> bool {
        self.scope.principal() == Principal::Warmer
    }
}

/// An answer, and how it came about.
#[derive(Clone, Debug)]
pub struct Answered<T> {
    pub value: T,
    pub provenance: Provenance,
}

/// Which credential and host gave an answer, and when.
#[derive(Clone, Debug)]
pub struct Provenance {
    pub status: CacheStatus,
    /// `None` for a static entry.
    pub proved: Option<Moment>,
    pub origin: Arc<Origin>,
    pub mirror: Option<String>,
    pub warnings: Vec<String>,
    /// Set if a node may have got its answer from a host that gave the daemon none.
    pub caveat: Option<Caveat>,
    /// The full name that a short one stood for, unless that was Docker Hub's.
    pub qualified: Option<Repository>,
    /// Whether adding the digest to the name could leave a node unable to pull it.
    pub keeps_tag: bool,
}

impl Provenance {
    /// An answer that rests on an earlier one is only as good as the worse of the two.
    pub(super) fn rest_on(&mut self, earlier: &Self) {
        let cost = |status| {
            [CacheStatus::Revalidated, CacheStatus::Miss, CacheStatus::Stale]
                .iter()
                .position(|s| *s == status)
        };
        self.status = std::cmp::max_by_key(self.status, earlier.status, |status| cost(*status));
        self.proved =
            self.proved.into_iter().chain(earlier.proved).min_by_key(|proved| proved.instant);
        for warning in &earlier.warnings {
            if !self.warnings.contains(warning) {
                self.warnings.push(warning.clone());
            }
        }
        self.caveat = self.caveat.take().or_else(|| earlier.caveat.clone());
    }

    /// What a pod should name in place of `image`, to run what was answered.
    pub fn pinned_reference(&self, image: &ImageRef, digest: &str) -> String {
        match (&self.qualified, image.tag()) {
            (_, Some(tag)) if self.keeps_tag => {
                let repository = image.repository();
                format!("{}:{tag}", repository.short_name().unwrap_or(repository.as_str()))
            }
            (Some(qualified), _) => image.in_repository(qualified).pinned(digest),
            (None, _) => image.pinned(digest),
        }
    }
}

impl<T> Answered<T> {
    pub(super) fn hit(value: T, grant: &FreshGrant) -> Self {
        Self::new(value, grant, CacheStatus::Hit)
    }

    pub(super) fn stale(value: T, grant: &StaleGrant) -> Self {
        Self::new(value, grant, CacheStatus::Stale)
    }

    pub(super) fn new(value: T, grant: &Grant, status: CacheStatus) -> Self {
        let origin = grant.access().credential().origin.clone();
        let (proved, mirror) = (Some(grant.proved()), grant.access().mirror().map(str::to_owned));
        Self {
            value,
            provenance: Provenance {
                status,
                proved,
                origin,
                mirror,
                warnings: Vec::new(),
                caveat: None,
                qualified: grant.access().endpoint().qualified.clone(),
                keeps_tag: false,
            },
        }
    }

    pub fn map<U>(self, map: impl FnOnce(T) -> U) -> Answered<U> {
        Answered { value: map(self.value), provenance: self.provenance }
    }

    pub(super) fn with_warnings(mut self, mut warnings: Vec<String>) -> Self {
        warnings.append(&mut self.provenance.warnings);
        self.provenance.warnings = warnings;
        self
    }

    pub(super) fn with_caveat(mut self, caveat: Option<Caveat>) -> Self {
        self.provenance.caveat = caveat;
        self
    }

    /// Adds what is in doubt about the route. A pin would rest on the same guess.
    pub(super) fn despite(mut self, doubt: Option<Caveat>) -> Self {
        if doubt.is_some() {
            self.provenance.keeps_tag = true;
            self.provenance.caveat = doubt;
        }
        self
    }

    /// Content by digest, under the grant that named the digest: that is its proof and its age.
    pub(super) fn vouched_for_by(mut self, tag: Provenance, is_partial: fn(&T) -> bool) -> Self {
        if self.provenance.status == CacheStatus::Stale && !is_partial(&self.value) {
            self.provenance.status = CacheStatus::Hit;
        }
        let mut answered = self.resting_on(&tag);
        (answered.provenance.proved, answered.provenance.origin) = (tag.proved, tag.origin);
        answered
    }

    pub(super) fn resting_on(mut self, earlier: &Provenance) -> Self {
        self.provenance.rest_on(earlier);
        self
    }
}
