//! The outcome of admission, as it is gathered.

use super::patch::Operation;
use crate::{
    model::{
        Failure,
        proto::{CacheStatus, Provenance},
    },
    support::printable,
};

/// The API server cuts warnings short once they add up to 4,096 characters.
const MAX_WARNINGS: usize = 32;
const MAX_REFUSALS: usize = 8;

pub struct Decision {
    /// Of no account if the pod is refused.
    pub patch: Vec<Operation>,
    pub warnings: Vec<String>,
    refusals: Vec<String>,
    deny_on_outage: bool,
    is_unchecked: bool,
}

impl Decision {
    pub(super) fn new(deny_on_outage: bool) -> Self {
        let (patch, warnings, refusals) = Default::default();
        Self { patch, warnings, refusals, deny_on_outage, is_unchecked: false }
    }

    /// Why the pod is refused, if it is.
    pub fn refusal(&self) -> Option<String> {
        (!self.refusals.is_empty()).then(|| self.refusals.join("\n"))
    }

    pub(super) fn outcome(&self) -> &'static str {
        match self {
            _ if !self.refusals.is_empty() => "denied",
            _ if self.is_unchecked => "unchecked",
            _ if !self.patch.is_empty() => "patched",
            _ => "unchanged",
        }
    }

    pub(super) fn warn(&mut self, subject: &str, text: &str) {
        let warning = format!("imgmeta: {subject}: {}", printable(text));
        if self.warnings.len() < MAX_WARNINGS && !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }

    pub(super) fn refuse(&mut self, subject: &str, failure: &Failure) {
        if self.refusals.len() < MAX_REFUSALS {
            let (reason, message) = (failure.reason.as_str(), printable(&failure.message));
            self.refusals.push(format!("{subject}: {reason}: {message}"));
        }
    }

    pub(super) fn let_pass(&mut self, subject: &str, failure: &Failure) {
        self.is_unchecked = true;
        self.warn(subject, &format!("admitted unchecked: {}: {failure}", failure.reason.as_str()));
    }

    /// For a failure that says nothing of what a node would meet.
    pub(super) fn cannot_judge(&mut self, subject: &str, failure: &Failure) {
        if self.deny_on_outage {
            self.refuse(subject, failure);
        } else {
            self.let_pass(subject, failure);
        }
    }

    pub(super) fn pass_on(
        &mut self,
        subject: &str,
        provenance: Option<&Provenance>,
        is_pinned: bool,
    ) {
        let Some(provenance) = provenance else { return };
        for caveat in &provenance.caveats {
            if !(is_pinned && caveat.reason == "NODE_MAY_HOLD_OLDER") {
                self.warn(subject, &format!("{}: {}", caveat.reason, caveat.message));
            }
        }
        if provenance.cache() == CacheStatus::Stale {
            self.warn(subject, "the registry is unavailable, so its last answer was used");
        }
        provenance.warnings.iter().for_each(|warning| self.warn(subject, warning));
    }
}
