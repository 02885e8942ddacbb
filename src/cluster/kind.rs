//! The kinds of object that are read.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{ApiResource, GroupVersionKind};

/// In alphabetical order, which is the order of `ListBindings`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    CronJob,
    DaemonSet,
    Deployment,
    Job,
    Node,
    Pod,
    ReplicaSet,
    RuntimeClass,
    Secret,
    ServiceAccount,
    StatefulSet,
}

impl Kind {
    pub const WORKLOADS: [Self; 7] = [
        Self::CronJob,
        Self::DaemonSet,
        Self::Deployment,
        Self::Job,
        Self::Pod,
        Self::ReplicaSet,
        Self::StatefulSet,
    ];

    /// In any case, singular or plural, as kubectl takes it.
    pub fn of_workload(name: &str) -> Option<Self> {
        let singular = name.strip_suffix('s').unwrap_or(name);
        Self::WORKLOADS.into_iter().find(|kind| kind.name().eq_ignore_ascii_case(singular))
    }

    /// The built-in workload of this group and kind. A custom resource may borrow the kind's name.
    pub(super) fn of_owner(owner: &OwnerReference) -> Option<Self> {
        let group = owner.api_version.split_once('/').map_or("", |(group, _)| group);
        Self::WORKLOADS.into_iter().find(|kind| kind.name() == owner.kind && kind.group() == group)
    }

    /// Always upwards, so that owner references cannot form a ring.
    pub(super) fn folds_into(self, owner: Self) -> bool {
        match self {
            Self::Pod => owner != Self::Pod,
            Self::ReplicaSet => owner == Self::Deployment,
            Self::Job => owner == Self::CronJob,
            _ => false,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::CronJob => "CronJob",
            Self::DaemonSet => "DaemonSet",
            Self::Deployment => "Deployment",
            Self::Job => "Job",
            Self::Node => "Node",
            Self::Pod => "Pod",
            Self::ReplicaSet => "ReplicaSet",
            Self::RuntimeClass => "RuntimeClass",
            Self::Secret => "Secret",
            Self::ServiceAccount => "ServiceAccount",
            Self::StatefulSet => "StatefulSet",
        }
    }

    pub(super) fn resource(self) -> ApiResource {
        ApiResource::from_gvk(&GroupVersionKind::gvk(self.group(), "v1", self.name()))
    }

    fn group(self) -> &'static str {
        match self {
            Self::Node | Self::Pod | Self::Secret | Self::ServiceAccount => "",
            Self::CronJob | Self::Job => "batch",
            Self::RuntimeClass => "node.k8s.io",
            Self::DaemonSet | Self::Deployment | Self::ReplicaSet | Self::StatefulSet => "apps",
        }
    }
}
