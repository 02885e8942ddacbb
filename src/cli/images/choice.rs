//! Which bindings `imgmeta images` lists, and which it could not check.

use crate::{
    cli::{args::WorkloadArgs, bindings, render},
    image::{CaveatReason, Reason},
    proto::{Binding, BindingStatus},
};

/// What the daemon's filter cannot say: one workload, or any of several states.
pub struct BindingChoice {
    pub workload: Option<WorkloadArgs>,
    pub drifted: bool,
    pub failing: bool,
    pub outdated: bool,
}

/// What a `BindingChoice` makes of one binding.
pub enum Judgement {
    Listed,
    Passed,
    /// It may belong in the list. The text says why that is unknown.
    Unchecked(String),
}

impl BindingChoice {
    pub fn covers(&self, binding: &Binding) -> bool {
        self.workload.as_ref().is_none_or(|workload| workload.owns(binding))
    }

    pub fn judge(&self, binding: &Binding, may_use_node_login: bool) -> Judgement {
        let is_failing = binding.failure.is_some()
            && !reason(binding).is_some_and(says_nothing_of_nodes)
            && !may_use_node_login;
        let is_listed = !(self.drifted || self.failing || self.outdated)
            || (self.drifted && binding.drifted)
            || (self.failing && is_failing)
            || (self.outdated && binding.newer.is_some());
        if is_listed {
            Judgement::Listed
        } else if may_use_node_login {
            let cause =
                "it has no pull secret for the image, and its nodes may have a login of their own";
            Judgement::Unchecked(cause.to_owned())
        } else {
            self.doubt(binding).map_or(Judgement::Passed, Judgement::Unchecked)
        }
    }

    fn doubt(&self, binding: &Binding) -> Option<String> {
        let may_drift = self.drifted && !binding.running.is_empty();
        if self.outdated
            && let Some(failure) = &binding.policy_failure
        {
            return Some(render::describe(failure));
        }
        if (self.failing || may_drift)
            && let Some(failure) = &binding.failure
        {
            return Some(render::describe(failure));
        }
        match binding.status() {
            BindingStatus::Stale if self.failing || self.outdated || may_drift => {
                Some("the registry is unavailable, and only an old answer is at hand".to_owned())
            }
            BindingStatus::Ready if may_drift && binding.digest.is_empty() => {
                Some("its static entry states no digest".to_owned())
            }
            BindingStatus::Ready if self.failing => {
                let mut caveats =
                    binding.provenance.iter().flat_map(|provenance| &provenance.caveats);
                let unread =
                    caveats.find(|one| one.reason == CaveatReason::PlatformUnread.as_str());
                unread.map(|caveat| caveat.message.clone())
            }
            _ => None,
        }
    }
}

pub fn reason(binding: &Binding) -> Option<Reason> {
    Reason::named(&binding.failure.as_ref()?.reason)
}

/// Whether a failure comes from the reader's own rights, limits, trust or network.
fn says_nothing_of_nodes(reason: Reason) -> bool {
    use Reason::{NamespaceNotAllowed, RegistryNotAllowed, SecretUnreadable, TlsFailed, TooLarge};
    reason.is_transient()
        || matches!(
            reason,
            NamespaceNotAllowed | RegistryNotAllowed | SecretUnreadable | TlsFailed | TooLarge
        )
}

pub fn could_not_be_checked(binding: &Binding, cause: &str) -> String {
    let namespace = bindings::namespace(binding);
    let workload = bindings::workload(binding);
    let container = bindings::container(binding);
    format!("{namespace}/{workload}, {container}, could not be checked: {cause}")
}
