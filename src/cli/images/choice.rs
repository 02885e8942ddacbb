//! The questions that `imgmeta images` asks of a binding, and when it cannot answer them.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use crate::{
    cli::{bindings, render},
    image::{CaveatReason, Reason},
    proto::{Binding, BindingStatus, VerificationStatus, WorkloadRef},
};

const DRIFTED: &str =
    "its pods run another image than its reference names now; roll them to settle it";
const ONLY_STALE: &str = "the registry is unavailable, and only an old answer is at hand";

/// Something about a binding that calls for action.
#[derive(Clone, Copy, PartialEq)]
pub enum Criterion {
    Failing,
    Drifted,
    Outdated,
    Root,
    Unsigned,
    OlderThan(Duration),
    MissingPlatform,
    NoSbom,
}

/// Whether a binding belongs in a list.
pub enum Judgement {
    Listed,
    Passed,
    /// It may. The text says why that is unknown.
    Unchecked(String),
}

/// What had to be asked beside the bindings.
#[derive(Default)]
pub struct Evidence {
    /// Workloads with an image that was refused for want of any login at all, though their pods run.
    pub node_logins: HashSet<(Option<WorkloadRef>, String)>,
    /// By digest and repository, since each repository has its own. Or why that is unknown.
    pub attachments: HashMap<String, Result<Attached, String>>,
}

/// What hangs on an image, or on any of its platforms.
#[derive(Clone, Copy)]
pub struct Attached {
    pub has_sbom: bool,
    pub has_signature: bool,
}

impl Evidence {
    /// Or why that is unknown.
    pub fn attached(&self, binding: &Binding) -> Result<Attached, String> {
        let found = bindings::by_digest(binding).and_then(|image| self.attachments.get(&image));
        found.cloned().unwrap_or_else(|| {
            let cause = binding.failure.as_ref().map(render::describe);
            let cause = cause.or_else(|| bindings::why_unread(binding));
            Err(cause.unwrap_or_else(|| "its digest is unknown".to_owned()))
        })
    }
}

impl Judgement {
    /// Listed if any of them is.
    pub fn any(judgements: impl IntoIterator<Item = Self>) -> Self {
        judgements.into_iter().fold(Self::Passed, |so_far, next| match (so_far, next) {
            (Self::Listed, _) | (_, Self::Listed) => Self::Listed,
            (Self::Passed, other) | (other, _) => other,
        })
    }

    /// Listed if both are.
    pub fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Passed, _) | (_, Self::Passed) => Self::Passed,
            (Self::Listed, other) | (other, _) => other,
        }
    }

    /// That the reference's image passes says nothing of another that its pods still run.
    pub fn unless_drifted(self, binding: &Binding) -> Self {
        match self {
            Self::Passed if binding.drifted => Self::Unchecked(DRIFTED.to_owned()),
            other => other,
        }
    }

    fn of(is_listed: bool, doubt: Option<String>) -> Self {
        if is_listed { Self::Listed } else { doubt.map_or(Self::Passed, Self::Unchecked) }
    }
}

impl Criterion {
    pub fn judge(self, binding: &Binding, evidence: &Evidence) -> Judgement {
        let judgement = self.judge_reference(binding, evidence);
        match self {
            Self::Root | Self::OlderThan(_) | Self::NoSbom => judgement.unless_drifted(binding),
            _ => judgement,
        }
    }

    /// By what the reference names now.
    fn judge_reference(self, binding: &Binding, evidence: &Evidence) -> Judgement {
        let unread = || bindings::why_unread(binding).or_else(|| staleness(binding));
        match self {
            Self::Failing => failing(binding, evidence),
            Self::Drifted => Judgement::of(binding.drifted, why_drift_is_unknown(binding)),
            Self::Outdated => {
                let doubt = binding.policy_failure.as_ref().map(render::describe);
                Judgement::of(binding.newer.is_some(), doubt.or_else(|| staleness(binding)))
            }
            Self::Root => match binding.root {
                Some(is_root) => Judgement::of(is_root, staleness(binding)),
                None => {
                    Judgement::Unchecked(unread().unwrap_or_else(|| why_user_is_unknown(binding)))
                }
            },
            Self::Unsigned => match &binding.verification {
                Some(verification) => Judgement::of(
                    verification.status() == VerificationStatus::Unverified,
                    verification
                        .failure
                        .as_ref()
                        .map(render::describe)
                        .or_else(|| unverified_pods(binding, verification.status()))
                        .or_else(|| staleness(binding)),
                ),
                None => Judgement::Unchecked("it has not been verified yet".to_owned()),
            },
            Self::OlderThan(limit) => match bindings::age(binding) {
                Some(age) => Judgement::of(age > limit, staleness(binding)),
                None => {
                    let undated =
                        || "it states no true build time, as in a reproducible build".into();
                    Judgement::Unchecked(unread().unwrap_or_else(undated))
                }
            },
            Self::MissingPlatform => Judgement::of(!binding.missing_platforms.is_empty(), unread()),
            Self::NoSbom => match evidence.attached(binding) {
                Ok(attached) => Judgement::of(!attached.has_sbom, staleness(binding)),
                Err(cause) => Judgement::Unchecked(cause),
            },
        }
    }

    /// Whether its answer rests on which platforms the nodes have.
    pub fn needs_nodes(self) -> bool {
        matches!(self, Self::Failing | Self::Root)
    }
}

fn failing(binding: &Binding, evidence: &Evidence) -> Judgement {
    let cause = match &binding.failure {
        Some(_)
            if evidence
                .node_logins
                .contains(&(binding.workload.clone(), binding.image.clone())) =>
        {
            Some(
                "it has no pull secret for the image, and its nodes may have a login of their own"
                    .into(),
            )
        }
        Some(failure) if reason(binding).is_some_and(says_nothing_of_nodes) => {
            Some(render::describe(failure))
        }
        Some(_) => return Judgement::Listed,
        None if binding.never_pulled
            && binding.provenance.is_none()
            && binding.running.is_empty() =>
        {
            Some("it is never pulled, and no pod shows that the nodes have it".to_owned())
        }
        None => staleness(binding).or_else(|| unread_platform(binding)),
    };
    Judgement::of(false, cause)
}

/// A verdict is about what the reference names now.
fn unverified_pods(binding: &Binding, status: VerificationStatus) -> Option<String> {
    (binding.drifted && status == VerificationStatus::Verified)
        .then(|| "its pods run another digest than the one that verifies; see --drifted".to_owned())
}

fn why_drift_is_unknown(binding: &Binding) -> Option<String> {
    match &binding.failure {
        _ if binding.running.is_empty() || binding.never_pulled => None,
        Some(failure) => Some(render::describe(failure)),
        None if binding.status() == BindingStatus::Ready && binding.digest.is_empty() => {
            Some("its static entry states no digest".to_owned())
        }
        None => staleness(binding),
    }
}

fn why_user_is_unknown(binding: &Binding) -> String {
    unread_platform(binding).unwrap_or_else(|| {
        if binding.platform.starts_with("windows") {
            return "Windows has no root, and its administrators are named in a layer".to_owned();
        }
        let user = &binding.user;
        format!("only its /etc/passwd knows whether \"{user}\" is root; set runAsUser to settle it")
    })
}

fn staleness(binding: &Binding) -> Option<String> {
    if binding.status() == BindingStatus::Stale { Some(ONLY_STALE.to_owned()) } else { None }
}

fn unread_platform(binding: &Binding) -> Option<String> {
    let mut caveats = binding.provenance.iter().flat_map(|provenance| &provenance.caveats);
    let unread = caveats.find(|one| one.reason == CaveatReason::PlatformUnread.as_str());
    unread.map(|caveat| caveat.message.clone())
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
