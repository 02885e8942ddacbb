//! Updates of a pod. A second `kubectl apply` of its manifest undoes what admission did to it, and
//! would move it to the tag's new image or be forbidden, so that is given back.

use super::{Change, ObjectKind, affinity, change::Scheduling, patch::Operation};
use crate::image::{
    Failure,
    pod::{PULL_FAILURES, Pod, PodImage, Role, lenient},
};

lenient! {
    struct WithStatus {
        status: Status,
    }

    struct Status {
        init_container_statuses: Vec<ContainerStatus>,
        container_statuses: Vec<ContainerStatus>,
    }

    struct ContainerStatus {
        name: String,
        state: State,
    }

    struct State {
        waiting: Waiting,
    }

    struct Waiting {
        reason: String,
    }
}

/// A pod as it was before an update.
pub struct OldPod {
    pod: Pod,
    /// The containers whose image the kubelet cannot pull.
    stuck: Vec<String>,
}

impl OldPod {
    pub fn parse(json: &[u8]) -> Result<Self, Failure> {
        let pod = Pod::parse(json)?;
        let WithStatus { status } = serde_json::from_slice(json).unwrap_or_default();
        let statuses = status.init_container_statuses.into_iter().chain(status.container_statuses);
        let stuck = statuses.filter(|one| PULL_FAILURES.contains(&&*one.state.waiting.reason));
        Ok(Self { pod, stuck: stuck.map(|one| one.name).collect() })
    }

    /// What the same container or volume named.
    pub fn image_of(&self, image: &PodImage) -> Option<&str> {
        let mut images = self.pod.spec.images();
        images.find(|old| old.role == image.role && old.name == image.name).map(|old| old.image)
    }

    /// The pinned reference that the update takes the digest off. A container that is stuck on its
    /// digest has none, so that setting its tag again mends it.
    pub fn lost_pin(&self, image: &PodImage) -> Option<&str> {
        let before = self.image_of(image)?;
        let (tag, _) = before.split_once('@')?;
        let is_stuck = image.role != Role::Volume && self.stuck.iter().any(|it| it == image.name);
        if tag == image.image && !is_stuck { Some(before) } else { None }
    }
}

/// Gives back the node affinity that an update has replaced with the one it was narrowed from.
pub fn lost_affinity(change: &Change) -> Result<Option<Operation>, Failure> {
    let (Some(old), ObjectKind::Pod) = (change.old, change.kind) else { return Ok(None) };
    let old = Scheduling::of(old)?;
    let new = Scheduling::of(change.object)?;
    Ok(affinity::restore(&old.affinity, &new.affinity))
}
