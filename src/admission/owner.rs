//! Whose pod it is. Anyone can write an owner into a pod, so the claim counts only together with
//! the user that the API server names.

use super::GroupKind;
use crate::{
    image::pod::{RevisionKey, lenient},
    support::excerpt,
};

const CONTROLLER_MANAGER: &str = "system:kube-controller-manager";
/// The controller manager's users under `--use-service-account-credentials`.
const SYSTEM_ACCOUNTS: &str = "system:serviceaccount:kube-system:";
const ACCOUNTS: &str = "system:serviceaccount:";

lenient! {
    /// An object's kind and metadata.
    pub struct ObjectHead {
        kind: String,
        metadata: Metadata,
    }

    struct Metadata {
        name: String,
        generate_name: String,
        labels: Labels,
        annotations: OwnerAnnotations,
        owner_references: Vec<Owner>,
    }

    /// An owner reference.
    pub struct Owner {
        api_version: String,
        kind: String,
        name: String,
        uid: String,
        controller: bool,
    }
}

#[derive(Clone, Default, serde::Deserialize)]
struct Labels {
    #[serde(rename = "pod-template-hash")]
    template_hash: Option<String>,
    #[serde(rename = "controller-revision-hash")]
    revision: Option<String>,
}

#[derive(Clone, Default, serde::Deserialize)]
struct OwnerAnnotations {
    #[serde(rename = "kubernetes.io/config.mirror")]
    mirror: Option<String>,
}

impl ObjectHead {
    pub fn controller(&self) -> Option<&Owner> {
        self.metadata.owner_references.iter().find(|owner| owner.controller)
    }

    /// The revision that the pod claims to be of.
    pub fn revision(&self) -> Option<RevisionKey> {
        let controller = self.controller()?;
        let label = self.metadata.labels.revision.as_deref().unwrap_or_default();
        Some(RevisionKey::new(&controller.api_version, &controller.uid, label))
    }

    /// Tenants can copy the annotation, but not the user.
    pub fn is_mirror_pod(&self, user: &str) -> bool {
        user.starts_with("system:node:") && self.metadata.annotations.mirror.is_some()
    }

    /// Whether `user` is the controller that the pod names, as far as a user's name can show it.
    pub fn is_from_controller(&self, user: &str) -> bool {
        match self.controller() {
            Some(owner) if owner.is_built_in() => {
                user == CONTROLLER_MANAGER || user.starts_with(SYSTEM_ACCOUNTS)
            }
            // An operator may be installed in any namespace.
            Some(_) => user.starts_with(ACCOUNTS),
            None => false,
        }
    }

    /// `Kind/name` of what the author wrote, for logs.
    pub fn workload(&self) -> String {
        let Metadata { name, generate_name, labels, .. } = &self.metadata;
        let (kind, name) = match self.controller() {
            Some(owner) => match owner.deployment(labels) {
                Some(deployment) => ("Deployment", deployment),
                None => (&*owner.kind, &*owner.name),
            },
            None if name.is_empty() => (&*self.kind, &**generate_name),
            None => (&*self.kind, &**name),
        };
        excerpt(&format!("{kind}/{name}"))
    }
}

impl Owner {
    pub fn is(&self, wanted: &GroupKind) -> bool {
        self.group() == wanted.group && self.kind.eq_ignore_ascii_case(&wanted.kind)
    }

    fn group(&self) -> &str {
        self.api_version.split_once('/').map_or("", |(group, _)| group)
    }

    /// A custom resource's group must have a dot.
    fn is_built_in(&self) -> bool {
        !self.group().contains('.')
    }

    /// A Deployment names each ReplicaSet after itself and the hash of the template.
    fn deployment(&self, labels: &Labels) -> Option<&str> {
        if self.kind != "ReplicaSet" {
            return None;
        }
        self.name.strip_suffix(labels.template_hash.as_deref()?)?.strip_suffix('-')
    }
}
