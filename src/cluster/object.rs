//! Objects as they come off the wire, with only the fields that matter ever allocated.

use std::{collections::HashMap, sync::Arc};

use base64::{Engine, prelude::BASE64_STANDARD};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{OwnerReference, Time};
use kube::api::ObjectMeta;
use serde::{Deserialize, Deserializer, de::DeserializeOwned};

use super::{
    Kind,
    annotations::{self, Annotations},
    index::Item,
    untracked::{MAX_CONTAINERS, MAX_TEMPLATE_WEIGHT, Untracked},
    workload::{CurrentPods, Report, Slot, Template, Workload, scope_weight},
};
use crate::{
    credentials::{PULL_SECRET_TYPES, PodScope, StoredSecret},
    image::pod::{
        PULL_FAILURES, Placement, PodSpec, PullPolicy, REVISION_LABEL, RevisionKey, Role, lenient,
    },
    support::{Secret, json::nullable},
};

/// Why a container waits whose node lacks an image that it may not pull.
const NOT_ON_NODE: &str = "ErrImageNeverPull";

/// `S` is the shape of `spec`. The fields after `status` are a Secret's.
#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Object<S> {
    #[serde(deserialize_with = "slim_metadata")]
    metadata: ObjectMeta,
    spec: S,
    #[serde(deserialize_with = "nullable")]
    status: Status,
    #[serde(rename = "type")]
    type_name: String,
    #[serde(deserialize_with = "nullable")]
    data: SecretData,
}

#[derive(Clone, Default, Deserialize)]
struct SecretData {
    #[serde(rename = ".dockerconfigjson")]
    config_json: Option<Secret>,
    #[serde(rename = ".dockercfg")]
    dockercfg: Option<Secret>,
}

/// The one label that is kept.
#[derive(Clone, Default, Deserialize)]
struct SlimLabels {
    #[serde(rename = "controller-revision-hash")]
    revision: Option<String>,
}

lenient! {
    struct SlimMetadata {
        name: String,
        namespace: String,
        uid: String,
        resource_version: String,
        generation: i64,
        creation_timestamp: Option<Time>,
        labels: SlimLabels,
        annotations: Annotations,
        owner_references: Vec<OwnerReference>,
    }

    struct Status {
        phase: String,
        observed_generation: i64,
        current_revision: String,
        update_revision: String,
        current_number_scheduled: i64,
        updated_number_scheduled: i64,
        conditions: Vec<Condition>,
        init_container_statuses: Vec<ContainerStatus>,
        container_statuses: Vec<ContainerStatus>,
        ephemeral_container_statuses: Vec<ContainerStatus>,
    }

    struct Condition {
        r#type: String,
        status: String,
    }

    struct ContainerState {
        waiting: Waiting,
    }

    struct Waiting {
        reason: String,
    }

    pub struct ControllerSpec {
        replicas: Option<i64>,
        template: PodTemplate,
        job_template: JobTemplate,
    }

    struct PodTemplate {
        metadata: TemplateMetadata,
        spec: PodSpec,
    }

    struct TemplateMetadata {
        annotations: Annotations,
    }

    struct JobTemplate {
        metadata: TemplateMetadata,
        spec: Option<Box<ControllerSpec>>,
    }
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct ContainerStatus {
    name: String,
    #[serde(rename = "imageID", deserialize_with = "nullable")]
    image_id: String,
    #[serde(deserialize_with = "nullable")]
    state: ContainerState,
}

impl ContainerStatus {
    /// Only the digest is taken. The name before it may be one that another namespace pulled it by.
    fn report(&self) -> Report {
        let reason = self.state.waiting.reason.as_str();
        if PULL_FAILURES.contains(&reason) || reason == NOT_ON_NODE {
            return Report::CannotPull;
        }
        // `NAME@DIGEST`, or a config's digest: bare, after a scheme, or without its algorithm.
        let id = self.image_id.rsplit(['@', '/']).next().unwrap_or_default();
        id.parse().or_else(|_| format!("sha256:{id}").parse()).map_or(Report::Nothing, Report::Runs)
    }
}

fn slim_metadata<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ObjectMeta, D::Error> {
    let slim = SlimMetadata::deserialize(deserializer)?;
    Ok(ObjectMeta {
        name: Some(slim.name),
        namespace: Some(slim.namespace),
        uid: Some(slim.uid),
        labels: slim.labels.revision.map(|hash| [(REVISION_LABEL.to_owned(), hash)].into()),
        resource_version: Some(slim.resource_version),
        generation: Some(slim.generation),
        creation_timestamp: slim.creation_timestamp,
        annotations: Some(slim.annotations.0),
        owner_references: Some(slim.owner_references),
        ..ObjectMeta::default()
    })
}

/// The part of a workload's spec that leads to its pod.
pub trait Spec: Clone + Default + DeserializeOwned + Send + Sync + 'static {
    /// With the annotations of the templates that it is in, from the outermost.
    fn pod(&self) -> (&PodSpec, Vec<&Annotations>);

    fn is_scaled_to_zero(&self) -> bool {
        false
    }
}

impl Spec for PodSpec {
    fn pod(&self) -> (&PodSpec, Vec<&Annotations>) {
        (self, Vec::new())
    }
}

impl Spec for ControllerSpec {
    fn pod(&self) -> (&PodSpec, Vec<&Annotations>) {
        let Some(job) = &self.job_template.spec else {
            return (&self.template.spec, vec![&self.template.metadata.annotations]);
        };
        let (pod, mut annotations) = job.pod();
        annotations.insert(0, &self.job_template.metadata.annotations);
        (pod, annotations)
    }

    fn is_scaled_to_zero(&self) -> bool {
        self.replicas == Some(0)
    }
}

/// What a watch delivers.
pub trait Watched: DeserializeOwned + Send + Sync + 'static {
    fn meta(&self) -> &ObjectMeta;

    /// What the index keeps of it. Of a ServiceAccount's annotations, that is `annotation_keys`.
    fn project(&self, kind: Kind, annotation_keys: &[String]) -> Item;

    /// A finished pod with its containers, which the index does not keep.
    fn finished_pod(&self, _: Kind) -> Option<Workload> {
        None
    }
}

/// An object's namespace and name.
pub fn names(metadata: &ObjectMeta) -> (&str, &str) {
    let ObjectMeta { namespace, name, .. } = metadata;
    (namespace.as_deref().unwrap_or_default(), name.as_deref().unwrap_or_default())
}

impl<S: Spec> Watched for Object<S> {
    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn project(&self, kind: Kind, _: &[String]) -> Item {
        match kind {
            Kind::Secret => Item::Secret(Box::new(self.secret())),
            _ => {
                let workload = self.workload(kind, self.is_active(kind));
                workload.map(Arc::new).map_or_else(Item::Untracked, Item::Workload)
            }
        }
    }

    fn finished_pod(&self, kind: Kind) -> Option<Workload> {
        if kind != Kind::Pod || self.is_active(kind) {
            return None;
        }
        self.workload(kind, true).ok()
    }
}

impl<S: Spec> Object<S> {
    pub fn secret(&self) -> StoredSecret {
        let by_type = PULL_SECRET_TYPES.iter().zip([&self.data.config_json, &self.data.dockercfg]);
        let encoded = by_type
            .filter(|((name, ..), _)| *name == self.type_name)
            .find_map(|(_, data)| data.as_ref());
        let data = encoded
            .and_then(|encoded| BASE64_STANDARD.decode(encoded.expose()).ok())
            .unwrap_or_default();
        StoredSecret { type_name: self.type_name.clone(), data: Secret::new(data) }
    }

    /// It has slots only if it `is_active`.
    fn workload(&self, kind: Kind, is_active: bool) -> Result<Workload, Untracked> {
        let (pod, in_templates) = self.spec.pod();
        if is_active && pod.images().count() > MAX_CONTAINERS {
            return Err(Untracked::TooManyContainers);
        }
        let owner = self.metadata.owner_references.iter().flatten().find_map(|owner| {
            let owner_kind = Kind::of_owner(owner).filter(|owner| kind.folds_into(*owner))?;
            Some((owner_kind, owner.name.as_str().into()))
        });
        // What an owned object has is a copy, which was not meant for a container injected since.
        let mut annotated = Vec::new();
        if owner.is_none() {
            annotated.extend(&self.metadata.annotations);
            annotated.extend(in_templates.into_iter().map(|own| &own.0));
        }
        let slots = pod.images().filter(|one| is_active && !one.image.is_empty()).map(|one| Slot {
            image: one.image.into(),
            is_volume: one.role == Role::Volume,
            name: one.name.into(),
            user: one.user,
            run_as_user: one.run_as_user,
            is_never_pulled: one.policy == PullPolicy::Never,
            overrides: one.overrides(),
            policy: annotations::policy(annotated.iter().copied(), one.name),
        });
        let mut slots = collect_within_limit(slots)?;
        slots.sort_unstable();
        let containers = Vec::from_iter(pod.images().map(|one| one.name).take(MAX_CONTAINERS));
        let stray_annotation = annotations::stray(annotated.iter().copied(), &containers);
        let namespace = names(&self.metadata).0.to_owned();
        let account = pod.service_account().to_owned();
        let mut scope = PodScope::new(namespace, account, pod.pull_secrets());
        // An owned pod stands for the next one that its owner will create.
        if kind == Kind::Pod && !self.is_owned() {
            scope = scope.for_existing_pod();
        }
        let scope = Arc::new(scope);
        let placement = self.placement(kind, pod);
        let template = Template { scope, placement, slots, stray_annotation };
        if template.weight() + scope_weight(&template.scope) > MAX_TEMPLATE_WEIGHT {
            return Err(Untracked::TooHeavy);
        }
        let reports = self.status.reports(&template.slots);
        Ok(Workload {
            reports,
            template: Arc::new(template),
            owner,
            revision: self.revision(kind),
            current_pods: self.current_pods(kind),
        })
    }

    fn current_pods(&self, kind: Kind) -> CurrentPods {
        let status = &self.status;
        let generation = self.metadata.generation.unwrap_or_default();
        let is_observed = generation > 0 && status.observed_generation == generation;
        let are_all = match kind {
            // A Job's images cannot change, and an owner makes a new ReplicaSet for new ones.
            Kind::Job => true,
            Kind::ReplicaSet => self.is_owned() || generation <= 1,
            Kind::Pod => generation <= 1,
            Kind::DaemonSet => {
                is_observed && status.updated_number_scheduled == status.current_number_scheduled
            }
            Kind::StatefulSet if is_observed => {
                let uid = self.metadata.uid.as_deref().unwrap_or_default();
                return CurrentPods::Of(RevisionKey::new("apps/v1", uid, &status.update_revision));
            }
            _ => false,
        };
        if are_all { CurrentPods::All } else { CurrentPods::Unknown }
    }

    fn revision(&self, kind: Kind) -> Option<RevisionKey> {
        let ObjectMeta { uid, labels, owner_references, .. } = &self.metadata;
        match kind {
            Kind::Pod => {
                let mut owners = owner_references.iter().flatten();
                let controller = owners.find(|owner| owner.controller == Some(true))?;
                let label = labels.as_ref().and_then(|labels| labels.get(REVISION_LABEL));
                let label = label.map_or("", String::as_str);
                Some(RevisionKey::new(&controller.api_version, &controller.uid, label))
            }
            Kind::StatefulSet if !self.status.current_revision.is_empty() => {
                Some(RevisionKey::new("apps/v1", uid.as_ref()?, &self.status.current_revision))
            }
            _ => None,
        }
    }

    /// An owned pod stands for the next one, which may land on another Node. A static pod is
    /// owned by the only Node that it can run on.
    fn placement(&self, kind: Kind, pod: &PodSpec) -> Placement {
        let mut owners = self.metadata.owner_references.iter().flatten();
        if kind == Kind::Pod && owners.any(|owner| owner.kind != Kind::Node.name()) {
            return pod.placement_of_successor();
        }
        pod.placement()
    }

    fn is_owned(&self) -> bool {
        self.metadata.owner_references.iter().flatten().next().is_some()
    }

    fn is_active(&self, kind: Kind) -> bool {
        let has_ended = |condition: &Condition| {
            matches!(&*condition.r#type, "Complete" | "Failed") && condition.status == "True"
        };
        match kind {
            Kind::Pod => !matches!(&*self.status.phase, "Succeeded" | "Failed"),
            Kind::Job => !self.status.conditions.iter().any(has_ended),
            Kind::ReplicaSet => !(self.is_owned() && self.spec.is_scaled_to_zero()),
            _ => true,
        }
    }
}

/// Stops early, since each of a thousand slots may copy one long annotation.
fn collect_within_limit(slots: impl Iterator<Item = Slot>) -> Result<Box<[Slot]>, Untracked> {
    let mut weight = 0;
    let checked = slots.map(|slot| {
        weight += slot.weight();
        if weight > MAX_TEMPLATE_WEIGHT { Err(Untracked::TooHeavy) } else { Ok(slot) }
    });
    checked.collect()
}

impl Status {
    fn reports(&self, slots: &[Slot]) -> Box<[Report]> {
        let statuses = self.init_container_statuses.iter().chain(&self.container_statuses);
        let statuses = statuses.chain(&self.ephemeral_container_statuses);
        let by_name: HashMap<_, _> = statuses.map(|status| (&*status.name, status)).collect();
        let report = |slot: &Slot| {
            let status = by_name.get(&*slot.name).filter(|_| !slot.is_volume);
            status.map(|status| status.report()).unwrap_or_default()
        };
        if by_name.is_empty() { Box::default() } else { slots.iter().map(report).collect() }
    }
}
