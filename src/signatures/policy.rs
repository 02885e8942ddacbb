//! The operator's rules: which images need whose signatures.

use std::{fmt, sync::Arc};

use super::{
    TrustRule, Verification,
    pattern::{self, CanonicalName, ImagePattern},
};
use crate::image::{Failure, Reason, Repository};

/// The content of `--trust-policy`. An image must meet every rule that matches it.
pub struct TrustPolicy {
    pub(super) rules: Vec<PolicyRule>,
    /// Whether an image that no rule matches is exempt, and not refused.
    pub(super) allows_unmatched: bool,
    /// `None` is that of Sigstore's public instance.
    pub trusted_root: Option<Arc<str>>,
}

/// Which images a rule is for, and what it demands of them.
pub(super) struct PolicyRule {
    pub images: Vec<ImagePattern>,
    pub except: Vec<ImagePattern>,
    /// Empty is everywhere.
    pub namespaces: Vec<String>,
    /// `None` allows unsigned images.
    pub demand: Option<Arc<TrustRule>>,
}

impl TrustPolicy {
    /// What is demanded of an image in `repository`. None is an exemption.
    pub fn rules_for(
        &self,
        repository: &Repository,
        namespace: Option<&str>,
    ) -> Result<Vec<Arc<TrustRule>>, Failure> {
        let name = CanonicalName::of(repository);
        let mut rules = self.rules.iter().filter(|rule| rule.matches(&name, namespace)).peekable();
        if rules.peek().is_none() && !self.allows_unmatched {
            let place = namespace.map(|name| format!(" in namespace {name}")).unwrap_or_default();
            let message = format!("no rule of the trust policy matches {repository}{place}");
            return Err(Reason::NoTrustRule.because(message));
        }
        Ok(rules.filter_map(|rule| rule.demand.clone()).collect())
    }

    pub fn has_rule_for(&self, repository: &Repository, namespace: Option<&str>) -> bool {
        let name = CanonicalName::of(repository);
        self.rules.iter().any(|rule| rule.matches(&name, namespace))
    }

    /// For an image that could not be read because of `failure`. Its name may settle the matter.
    pub fn verify_unread(
        &self,
        repository: &Repository,
        namespace: Option<&str>,
        failure: &Failure,
    ) -> Verification {
        match self.rules_for(repository, namespace) {
            Ok(rules) if rules.is_empty() => Verification::Exempt,
            Ok(_) => Verification::Failed(failure.clone()),
            Err(unmatched) => Verification::Failed(unmatched),
        }
    }
}

impl PolicyRule {
    fn matches(&self, name: &CanonicalName, namespace: Option<&str>) -> bool {
        let is_in = |namespace| self.namespaces.iter().any(|it| pattern::matches(it, namespace));
        (self.namespaces.is_empty() || namespace.is_some_and(is_in))
            && self.images.iter().any(|pattern| pattern.matches(name))
            && !self.except.iter().any(|pattern| pattern.matches(name))
    }
}

impl fmt::Debug for TrustPolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TrustPolicy").field("rules", &self.rules.len()).finish_non_exhaustive()
    }
}
