//! The little of a pod that bears on images. The rest is skipped unread.

mod container;
mod launch;
mod lenient;
mod overrides;
mod parse;
mod placement;
mod program;
mod requirement;
mod revision;
mod toleration;
mod user;

use std::collections::BTreeMap;

pub use container::Container;
pub use launch::Launch;
pub(crate) use lenient::lenient;
pub use overrides::Overrides;
use placement::{Affinity, PlacementFields};
pub use placement::{Alternative, MAX_NAMED_PLATFORMS, Placement};
pub use program::{may_run_anywhere, runs_anywhere};
pub use revision::{EarlierImage, EarlierPods, PULL_FAILURES, REVISION_LABEL, RevisionKey};
pub use toleration::Toleration;
use user::SecurityContext;
pub use user::{RunsAs, UserRule};

use super::{Caveat, CaveatReason, Failure, Reason};

lenient! {
    pub struct Pod {
        pub kind: String,
        pub metadata: Metadata,
        pub spec: PodSpec,
    }

    pub struct Metadata {
        pub namespace: String,
        resource_version: String,
    }

    pub struct PodSpec {
        init_containers: Vec<Container>,
        containers: Vec<Container>,
        ephemeral_containers: Vec<Container>,
        volumes: Vec<Volume>,
        image_pull_secrets: Vec<Named>,
        service_account_name: String,
        service_account: String,
        security_context: SecurityContext,
        node_selector: BTreeMap<String, String>,
        affinity: Affinity,
        tolerations: Vec<Toleration>,
        node_name: String,
        runtime_class_name: String,
        os: Named,
    }

    pub struct Named {
        pub name: String,
    }

    struct Volume {
        name: String,
        image: Option<VolumeSource>,
    }

    struct VolumeSource {
        reference: String,
        pull_policy: String,
    }
}

/// One image that a pod names.
#[derive(Clone, Copy)]
pub struct PodImage<'a> {
    pub role: Role,
    /// In its own list of the spec.
    pub position: usize,
    pub name: &'a str,
    pub image: &'a str,
    pub policy: PullPolicy,
    pub user: UserRule,
    /// The container's `runAsUser`, or else the pod's.
    pub run_as_user: Option<u32>,
    /// `None` for a volume.
    pub container: Option<&'a Container>,
    pod_context: &'a SecurityContext,
}

impl PodImage<'_> {
    /// `None` for a volume.
    pub fn overrides(&self) -> Option<Overrides> {
        Some(self.container?.overrides(self.pod_context))
    }

    /// What a node's own store may change, whether or not the registry has the image.
    pub fn pull_caveat(&self, is_static: bool) -> Option<Caveat> {
        self.policy.caveat(self.image, is_static)
    }

    /// The same for an image that failed. A node that holds it may run it all the same.
    pub fn caveat_of_failure(&self, failure: &Failure) -> Option<Caveat> {
        use Reason::{InvalidReference, InvalidRequest, NotAnImage, PlatformNotFound, RunsAsRoot};
        match failure.reason {
            InvalidReference => None,
            // Any copy of a digest has the same faults.
            InvalidRequest | NotAnImage | PlatformNotFound | RunsAsRoot => self.pull_caveat(false),
            _ if self.policy == PullPolicy::IfNotPresent && self.image.contains('@') => {
                Some(CaveatReason::NodeMayHoldOlder.because(
                    "a node that has this digest runs its own copy, without asking the registry",
                ))
            }
            _ => self.pull_caveat(false),
        }
    }
}

/// Which list of a pod's spec names an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Init,
    Regular,
    Ephemeral,
    Volume,
}

/// A container's `imagePullPolicy`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PullPolicy {
    Always,
    IfNotPresent,
    Never,
}

impl PullPolicy {
    /// What a node's own store may change about `image` under this policy.
    pub fn caveat(self, image: &str, is_static: bool) -> Option<Caveat> {
        match self {
            Self::Never => Some(CaveatReason::NeverPulled.because(
                "the pull policy is Never: a node runs the copy that it has, and pinning may stop the pod",
            )),
            Self::IfNotPresent if !is_static && !image.contains('@') => {
                Some(CaveatReason::NodeMayHoldOlder.because(
                    "a node that has this tag runs its own copy, unless the digest is pinned",
                ))
            }
            _ => None,
        }
    }

    /// With the API server's default, for a manifest that has not been through it.
    fn of(stated: &str, image: &str) -> Self {
        let is_latest = || {
            let (name, digest) = image.split_once('@').unwrap_or((image, ""));
            let tag = name.rsplit('/').next().and_then(|last| last.split_once(':'));
            tag.map_or(digest.is_empty(), |(_, tag)| tag == "latest")
        };
        match stated {
            "Always" => Self::Always,
            "Never" => Self::Never,
            "" if is_latest() => Self::Always,
            _ => Self::IfNotPresent,
        }
    }
}

impl Pod {
    /// Whether this is a Pod that the API server has stored, and not a manifest or a template.
    pub fn exists(&self) -> bool {
        self.kind == "Pod" && !self.metadata.resource_version.is_empty()
    }
}

impl PodSpec {
    /// Init, regular, then ephemeral.
    pub fn containers(&self) -> impl Iterator<Item = &Container> {
        self.init_containers.iter().chain(&self.containers).chain(&self.ephemeral_containers)
    }

    /// Those of `containers`, then image volumes.
    pub fn images(&self) -> impl Iterator<Item = PodImage<'_>> {
        self.images_of(Role::Init, &self.init_containers)
            .chain(self.images_of(Role::Regular, &self.containers))
            .chain(self.images_of(Role::Ephemeral, &self.ephemeral_containers))
            .chain(
                self.volumes
                    .iter()
                    .enumerate()
                    .filter_map(|(at, one)| self.image_of_volume(at, one)),
            )
    }

    fn image_of_volume<'a>(&'a self, position: usize, volume: &'a Volume) -> Option<PodImage<'a>> {
        let VolumeSource { reference: image, pull_policy } = volume.image.as_ref()?;
        Some(PodImage {
            role: Role::Volume,
            position,
            name: &volume.name,
            image,
            policy: PullPolicy::of(pull_policy, image),
            user: UserRule::default(),
            run_as_user: None,
            container: None,
            pod_context: &self.security_context,
        })
    }

    fn images_of<'a>(
        &'a self,
        role: Role,
        containers: &'a [Container],
    ) -> impl Iterator<Item = PodImage<'a>> {
        containers.iter().enumerate().map(move |(position, container)| PodImage {
            role,
            position,
            name: &container.name,
            image: &container.image,
            policy: PullPolicy::of(&container.image_pull_policy, &container.image),
            user: container.user_rule(&self.security_context),
            run_as_user: container.run_as_user(&self.security_context),
            container: Some(container),
            pod_context: &self.security_context,
        })
    }

    /// Gives another reference to one of [`Self::images`].
    pub fn set_image(&mut self, role: Role, position: usize, image: &str) {
        let containers = match role {
            Role::Init => &mut self.init_containers,
            Role::Regular => &mut self.containers,
            Role::Ephemeral => &mut self.ephemeral_containers,
            Role::Volume => {
                if let Some(Volume { image: Some(source), .. }) = self.volumes.get_mut(position) {
                    source.reference = image.to_owned();
                }
                return;
            }
        };
        if let Some(container) = containers.get_mut(position) {
            container.image = image.to_owned();
        }
    }

    pub fn pull_secrets(&self) -> Vec<String> {
        self.image_pull_secrets.iter().map(|secret| secret.name.clone()).collect()
    }

    /// Empty means `default`. `serviceAccount` is the field's old name, which the API still takes.
    pub fn service_account(&self) -> &str {
        if self.service_account_name.is_empty() {
            &self.service_account
        } else {
            &self.service_account_name
        }
    }

    pub fn placement(&self) -> Placement {
        Placement::new(&self.placement_fields())
    }

    /// That of the pod which its owner would make in its place.
    pub fn placement_of_successor(&self) -> Placement {
        Placement::new(&PlacementFields { node_name: "", ..self.placement_fields() })
            .without_node_names()
    }

    fn placement_fields(&self) -> PlacementFields<'_> {
        PlacementFields {
            os: &self.os.name,
            node_name: &self.node_name,
            runtime_class: &self.runtime_class_name,
            selector: Some(&self.node_selector),
            affinity: Some(&self.affinity),
            tolerations: &self.tolerations,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_latest_is_always_pulled_by_default() {
        for image in ["app", "r:5000/app", "app:latest", "app:latest@sha256:00"] {
            assert_eq!(PullPolicy::of("", image), PullPolicy::Always, "{image}");
        }
        for image in ["app:1", "r:5000/app:1", "app@sha256:00"] {
            assert_eq!(PullPolicy::of("", image), PullPolicy::IfNotPresent, "{image}");
        }
    }
}
