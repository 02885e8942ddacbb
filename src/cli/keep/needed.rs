//! The references that a cluster needs, read straight from the API server.
//!
//! The daemon's inventory would not do: it keeps no superseded revision, and may lag.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    cli::{Error, images::WorkloadLister},
    image::{
        ImageRef, Repository, Selector,
        pod::{PodSpec, PullPolicy, lenient},
    },
    proto::{PodIdentity, WorkloadRef},
};

/// Each comes after those that may own it.
const CONTROLLERS: [&str; 8] = [
    "Deployment",
    "StatefulSet",
    "DaemonSet",
    "CronJob",
    "ReplicationController",
    "ReplicaSet",
    "ControllerRevision",
    "Job",
];

/// Why a cluster needs an image.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Purpose {
    Running,
    Template,
    Rollback,
}

/// Who needs one reference.
#[derive(Default)]
pub struct Dependents {
    pub purposes: BTreeSet<Purpose>,
    /// As `NAMESPACE/KIND/NAME`, each by its highest owner.
    pub workloads: BTreeSet<String>,
    /// In order of purpose, since an old revision's pull secret may be gone.
    pub identities: BTreeSet<(Purpose, PullIdentity)>,
    /// The other names that nodes report for a digest. A node that knows several gives any of them.
    pub other_names: BTreeSet<String>,
}

/// A namespace, a ServiceAccount and pull secrets.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct PullIdentity(String, String, Vec<String>);

/// Every reference of the selected workloads.
#[derive(Default)]
pub struct NeededImages {
    /// By the reference as it is written.
    pub references: BTreeMap<String, Dependents>,
    /// What nodes have made of a name with no registry. Only containerd always takes Docker Hub.
    pub short_names: HashSet<(Repository, Repository)>,
    /// The highest owner of each controller that is selected.
    owners: HashMap<WorkloadRef, String>,
    /// `None` selects all.
    labelled: Option<HashSet<WorkloadRef>>,
}

#[derive(Deserialize)]
struct ListedWorkload<S> {
    metadata: WorkloadMetadata,
    #[serde(default)]
    spec: S,
    #[serde(default)]
    status: WorkloadStatus,
    /// A ControllerRevision's, whose shape is up to its owner.
    #[serde(default)]
    data: Value,
}

lenient! {
    struct WorkloadMetadata {
        namespace: String,
        name: String,
        owner_references: Vec<OwnerName>,
    }

    struct OwnerName {
        kind: String,
        name: String,
    }

    struct TemplateHolder {
        replicas: Option<i64>,
        template: TemplateOfPod,
        job_template: TemplateOfJob,
    }

    struct TemplateOfPod {
        spec: PodSpec,
    }

    struct TemplateOfJob {
        spec: Option<Box<TemplateHolder>>,
    }

    struct WorkloadStatus {
        phase: String,
        conditions: Vec<WorkloadCondition>,
        init_container_statuses: Vec<ReportedImage>,
        container_statuses: Vec<ReportedImage>,
        ephemeral_container_statuses: Vec<ReportedImage>,
    }

    struct WorkloadCondition {
        r#type: String,
        status: String,
    }
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct ReportedImage {
    name: String,
    #[serde(rename = "imageID")]
    image_id: String,
}

impl NeededImages {
    /// With a selector, only the workloads that match and all that they own.
    pub async fn list(lister: &WorkloadLister, selector: Option<&str>) -> Result<Self, Error> {
        let mut needed = Self::default();
        if let Some(selector) = selector {
            needed.labelled = Some(lister.labelled(selector).await?);
        }
        for kind in CONTROLLERS {
            lister.for_each(kind, |object| needed.add_controller(kind, object)).await?;
        }
        lister.for_each("Pod", |pod| needed.add_pod(&pod)).await?;
        Ok(needed)
    }

    fn add_controller(&mut self, kind: &str, object: ListedWorkload<TemplateHolder>) {
        let ListedWorkload { metadata, spec, status, data } = object;
        let Some(owner) = self.highest_owner(kind, &metadata) else { return };
        self.owners.insert(metadata.reference(kind, &metadata.name), owner.clone());
        let is_superseded = spec.replicas == Some(0) && !metadata.owner_references.is_empty();
        let (purpose, pod) = match kind {
            "Job" if status.has_ended() => return,
            "ControllerRevision" => {
                let pod = data.pointer("/spec/template/spec").map(PodSpec::deserialize);
                (Purpose::Rollback, pod.and_then(Result::ok).unwrap_or_default())
            }
            "ReplicaSet" | "ReplicationController" if is_superseded => {
                (Purpose::Rollback, spec.template.spec)
            }
            _ => (
                Purpose::Template,
                spec.job_template.spec.map_or(spec.template, |job| job.template).spec,
            ),
        };
        for named in pod.images().filter(|named| named.policy != PullPolicy::Never) {
            self.add(named.image, purpose, &owner, &metadata.namespace, &pod);
        }
    }

    fn add_pod(&mut self, pod: &ListedWorkload<PodSpec>) {
        let ListedWorkload { metadata, spec, status, .. } = pod;
        let Some(owner) = self.highest_owner("Pod", metadata) else { return };
        if matches!(status.phase.as_str(), "Succeeded" | "Failed") {
            return;
        }
        for named in spec.images().filter(|named| named.policy != PullPolicy::Never) {
            // A restarted container may pull its tag again, and a volume reports no digest.
            self.add(named.image, Purpose::Template, &owner, &metadata.namespace, spec);
            let reported =
                if named.container.is_some() { status.reported(named.name) } else { None };
            let (Some(reported), Ok(written)) = (reported, named.image.parse::<ImageRef>()) else {
                continue;
            };
            let (own, other) = (written.repository(), reported.repository());
            let name = own.short_name().unwrap_or(own.as_str());
            let running = format!("{name}@{}", reported.selector());
            let dependents =
                self.add(&running, Purpose::Running, &owner, &metadata.namespace, spec);
            if own != other {
                dependents.other_names.insert(reported.to_string());
                if own.short_name().is_some() {
                    self.short_names.insert((own.clone(), other.clone()));
                }
            }
        }
    }

    fn add(
        &mut self,
        reference: &str,
        purpose: Purpose,
        owner: &str,
        namespace: &str,
        pod: &PodSpec,
    ) -> &mut Dependents {
        let dependents = self.references.entry(reference.to_owned()).or_default();
        let account = pod.service_account().to_owned();
        dependents.purposes.insert(purpose);
        dependents.workloads.insert(owner.to_owned());
        dependents
            .identities
            .insert((purpose, PullIdentity(namespace.into(), account, pod.pull_secrets())));
        dependents
    }

    /// `None` if neither the object nor an owner is selected.
    fn highest_owner(&self, kind: &str, metadata: &WorkloadMetadata) -> Option<String> {
        let mut owners = metadata.owner_references.iter();
        let owner = owners.find_map(|it| self.owners.get(&metadata.reference(&it.kind, &it.name)));
        let is_selected =
            |all: &HashSet<_>| all.contains(&metadata.reference(kind, &metadata.name));
        match owner {
            Some(owner) => Some(owner.clone()),
            None if self.labelled.as_ref().is_none_or(is_selected) => {
                Some(format!("{}/{kind}/{}", metadata.namespace, metadata.name))
            }
            None => None,
        }
    }
}

impl WorkloadMetadata {
    /// For an object of the same namespace.
    fn reference(&self, kind: &str, name: &str) -> WorkloadRef {
        WorkloadRef { namespace: self.namespace.clone(), kind: kind.into(), name: name.into() }
    }
}

impl WorkloadStatus {
    fn has_ended(&self) -> bool {
        let is_end = |one: &WorkloadCondition| {
            matches!(one.r#type.as_str(), "Complete" | "Failed") && one.status == "True"
        };
        self.conditions.iter().any(is_end)
    }

    /// `None` until the container has started, and for an image that came from no registry.
    fn reported(&self, container: &str) -> Option<ImageRef> {
        let statuses = self.init_container_statuses.iter().chain(&self.container_statuses);
        let mut statuses = statuses.chain(&self.ephemeral_container_statuses);
        let id = &statuses.find(|status| status.name == container)?.image_id;
        let image: ImageRef = id.trim_start_matches("docker-pullable://").parse().ok()?;
        if matches!(image.selector(), Selector::Digest(_)) { Some(image) } else { None }
    }
}

impl From<&PullIdentity> for PodIdentity {
    fn from(identity: &PullIdentity) -> Self {
        let PullIdentity(namespace, service_account, pull_secrets) = identity.clone();
        Self { namespace, service_account, pull_secrets }
    }
}

impl Purpose {
    pub fn name(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Template => "template",
            Self::Rollback => "rollback",
        }
    }
}
