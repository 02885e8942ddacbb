//! One binding with all that is known of it.

use std::sync::Arc;

use super::{
    description::{ContainerUser, Description},
    runnable::Runnable,
};
use crate::{
    cluster::Binding,
    image::{CacheStatus, Digest, Failure, Platform, Reason, Selector},
    proto::BindingStatus,
    resolver::{Answered, Selected, parse_image},
    signatures::Verification,
    support::excerpt,
    warming::PolicyChoice,
};

/// A binding, and what its own credentials can read just now.
pub struct BindingState<'a> {
    pub binding: &'a Binding,
    pub image: Status<Answered<Runnable>>,
    /// Set while its credentials can read the image, even one that the pod could not run.
    pub description: Option<Description>,
    /// What its tag policy prefers, if it has one.
    pub choice: Option<Status<Arc<PolicyChoice>>>,
    /// What the trust policy makes of it, if there is one. It is never `Failing`.
    pub verification: Option<Status<Verification>>,
}

/// How far the reading of an image, or the applying of a policy, has come.
pub enum Status<T> {
    Pending,
    Read(T),
    Failing(Arc<Failure>),
}

impl BindingState<'_> {
    pub fn read(&self) -> Option<&Runnable> {
        if let Status::Read(read) = &self.image { Some(&read.value) } else { None }
    }

    pub fn digest(&self) -> Option<&Digest> {
        self.read()?.digest.as_ref()
    }

    pub fn status(&self) -> BindingStatus {
        if matches!(self.verification, Some(Status::Pending)) {
            return BindingStatus::Pending;
        }
        match (&self.image, &self.choice) {
            (_, Some(Status::Pending)) => BindingStatus::Pending,
            (Status::Pending, _) if self.is_left_to_node() => BindingStatus::Ready,
            (Status::Pending, _) => BindingStatus::Pending,
            (Status::Failing(_), _) => BindingStatus::Failing,
            (Status::Read(read), _) if read.provenance.status == CacheStatus::Stale => {
                BindingStatus::Stale
            }
            (Status::Read(_), _) => BindingStatus::Ready,
        }
    }

    /// Whether only its node knows the image, which is never pulled, and has raised no complaint.
    pub fn is_left_to_node(&self) -> bool {
        self.binding.slot().is_never_pulled && matches!(self.image, Status::Pending)
    }

    pub fn user(&self) -> ContainerUser {
        match &self.description {
            Some(description) => description.user.clone(),
            None => ContainerUser::of_pod(self.binding).unwrap_or_default(),
        }
    }

    /// Whether a node of this platform could get the pod, and not run the image.
    pub fn lacks(&self, node: &Platform) -> bool {
        self.binding.placement().admits(node)
            && self.description.as_ref().is_some_and(|image| !image.runs_on(node))
    }

    pub fn verification(&self) -> Option<&Verification> {
        if let Some(Status::Read(verification)) = &self.verification {
            Some(verification)
        } else {
            None
        }
    }

    /// Whether the reference names `digest` now, or an index that holds it.
    pub fn names(&self, digest: &Digest) -> bool {
        self.read().is_some_and(|read| read.is_known_as(digest))
    }

    /// False while it is unknown what the reference names.
    pub fn is_drift(&self, running: &Digest) -> bool {
        self.digest().is_some() && !self.names(running)
    }

    pub fn has_drifted(&self) -> bool {
        self.binding.running.iter().any(|(digest, _)| self.is_drift(digest))
    }

    /// The policy's choice, unless the reference names it already, or one of the two is an index that lists the other.
    pub fn newer(&self) -> Option<&Selected> {
        let Some(Status::Read(choice)) = &self.choice else { return None };
        let PolicyChoice { selected, own_entry } = &**choice;
        let is_chosen =
            |digest: &Digest| *digest == selected.digest || own_entry.as_ref() == Some(digest);
        let written = parse_image(&self.binding.slot().image).ok()?;
        let is_current = match written.selector() {
            Selector::Digest(pinned) => is_chosen(pinned),
            Selector::Tag(_) => {
                written.tag() == selected.image.tag() || self.digest().is_some_and(is_chosen)
            }
        };
        // A tag such as `1.0.0-arm64` may name one image of the very index that is in use.
        if is_current || self.names(&selected.digest) { None } else { Some(selected) }
    }

    /// Why its policy, or another annotation of its workload, could not be applied.
    pub fn policy_failure(&self) -> Option<Failure> {
        if let Some(Status::Failing(failure)) = &self.choice {
            return Some(Failure::clone(failure));
        }
        let key = excerpt(self.binding.stray_annotation()?);
        Some(Reason::InvalidRequest.because(format!(
            "the annotation {key} is misspelt, names no container of this workload, or has no imgmeta/policy beside it"
        )))
    }
}
