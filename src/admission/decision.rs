//! The outcome of admission, as it is gathered.

use super::patch::Operation;
use crate::{
    image::{CacheStatus, Caveat, Failure, Reason},
    metrics,
    resolver::Provenance,
    support::printable,
};

/// The API server cuts warnings short once they add up to 4,096 characters.
const MAX_WARNINGS: usize = 32;
pub const MAX_REFUSALS: usize = 8;

/// What `--admit` and `--admit-on-outage` ask for.
#[derive(Clone, Copy, Debug)]
pub struct Rules {
    pub pin: bool,
    pub platforms: bool,
    pub pullable: bool,
    /// Whether to refuse a pod with an image that could not be judged.
    pub deny_on_outage: bool,
}

/// Whether a pod is admitted, with which patch and which warnings.
pub struct Decision {
    /// Of no account if the pod is refused.
    pub patch: Vec<Operation>,
    pub warnings: Vec<String>,
    refusals: Vec<String>,
    rules: Rules,
    is_unchecked: bool,
}

impl Decision {
    pub fn new(rules: Rules) -> Self {
        let (patch, warnings, refusals) = Default::default();
        Self { patch, warnings, refusals, rules, is_unchecked: false }
    }

    /// The decision on a pod whose images could not be looked up at all.
    pub fn for_unread_pod(rules: Rules, failure: &Failure) -> Self {
        let mut decision = Self::new(rules);
        decision.judge("the pod", failure);
        metrics::http::admission(decision.outcome());
        decision
    }

    /// Why the pod is refused, if it is.
    pub fn refusal(&self) -> Option<String> {
        (!self.refusals.is_empty()).then(|| self.refusals.join("\n"))
    }

    pub fn outcome(&self) -> &'static str {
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

    /// Refuses the pod for `failure`, or admits it with a warning.
    pub(super) fn judge(&mut self, subject: &str, failure: &Failure) {
        if self.is_refused_for(failure.reason) {
            return self.refuse(subject, failure);
        }
        self.is_unchecked = true;
        self.warn(subject, &format!("admitted unchecked: {}: {failure}", failure.reason.as_str()));
    }

    /// Only a transient failure is an outage. A pod's author can bring about any other at will.
    fn is_refused_for(&self, reason: Reason) -> bool {
        use Reason::*;
        match reason {
            _ if reason.is_transient() => self.rules.deny_on_outage,
            TooLarge => true,
            // The daemon's own settings are in the way, so nothing is known of the image.
            NamespaceNotAllowed | RegistryNotAllowed | SecretUnreadable | NoCluster | TlsFailed => {
                self.rules.pullable || self.rules.deny_on_outage
            }
            // Without `pullable`, the node may hold the image, or credentials of its own.
            _ => self.rules.pullable,
        }
    }

    pub(super) fn warn_of<'a>(
        &mut self,
        subject: &str,
        caveats: impl IntoIterator<Item = &'a Caveat>,
    ) {
        for caveat in caveats {
            self.warn(subject, &format!("{}: {}", caveat.reason.as_str(), caveat.message));
        }
    }

    /// Tells the pod's author how the answer came about, where that matters.
    pub(super) fn pass_on(&mut self, subject: &str, provenance: &Provenance) {
        self.warn_of(subject, provenance.caveat.as_ref());
        if provenance.status == CacheStatus::Stale {
            self.warn(subject, "the registry is unavailable, so its last answer was used");
        }
        provenance.warnings.iter().for_each(|warning| self.warn(subject, warning));
    }
}
