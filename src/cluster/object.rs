//! Objects as they come off the wire, with only the fields that matter ever allocated.

use std::{collections::HashMap, sync::Arc};

use base64::{Engine, prelude::BASE64_STANDARD};
use k8s_openapi::{
    api::core::v1::ServiceAccount,
    apimachinery::pkg::apis::meta::v1::{OwnerReference, Time},
};
use kube::api::ObjectMeta;
use serde::{Deserialize, Deserializer, de::DeserializeOwned};

use super::{
    Kind,
    annotations::{self, Annotations},
    index::Item,
    workload::{Report, Slot, Template, Workload},
};
use crate::{
    credentials::{Keyrings, PULL_SECRET_TYPES, PodScope, StoredAccount, StoredSecret},
    image::pod::{Placement, PodSpec, Role, lenient},
    support::{Secret, json::nullable},
};

/// Why a container waits when the kubelet has tried to pull its image, and failed.
const PULL_FAILURES: [&str; 2] = ["ErrImagePull", "ImagePullBackOff"];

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

lenient! {
    struct SlimMetadata {
        name: String,
        namespace: String,
        resource_version: String,
        creation_timestamp: Option<Time>,
        annotations: Annotations,
        owner_references: Vec<OwnerReference>,
    }

    struct Status {
        phase: String,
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
        if PULL_FAILURES.contains(&&*self.state.waiting.reason) {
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
        resource_version: Some(slim.resource_version),
        creation_timestamp: slim.creation_timestamp,
        annotations: Some(slim.annotations.0),
        owner_references: Some(slim.owner_references),
        ..ObjectMeta::default()
    })
}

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

    /// What the index keeps of it.
    fn project(&self, kind: Kind, keyrings: &Keyrings) -> Item;

    /// Its namespace and name.
    fn names(&self) -> (&str, &str) {
        let ObjectMeta { namespace, name, .. } = self.meta();
        (namespace.as_deref().unwrap_or_default(), name.as_deref().unwrap_or_default())
    }
}

impl Watched for ServiceAccount {
    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn project(&self, _: Kind, keyrings: &Keyrings) -> Item {
        let annotation_keys = keyrings.sources().annotation_keys();
        Item::ServiceAccount(Box::new(stored_account(self, &annotation_keys)))
    }
}

/// What is kept of a ServiceAccount, with only the annotations that are named.
pub fn stored_account(account: &ServiceAccount, annotation_keys: &[String]) -> StoredAccount {
    let mut annotations = account.metadata.annotations.clone().unwrap_or_default();
    annotations.retain(|key, _| annotation_keys.contains(key));
    let pull_secrets = account.image_pull_secrets.iter().flatten();
    StoredAccount {
        uid: account.metadata.uid.clone().unwrap_or_default(),
        pull_secrets: pull_secrets.map(|secret| secret.name.clone()).collect(),
        annotations,
    }
}

impl<S: Spec> Watched for Object<S> {
    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn project(&self, kind: Kind, _: &Keyrings) -> Item {
        match kind {
            Kind::Secret => Item::Secret(Box::new(self.secret())),
            _ => Item::Workload(Arc::new(self.workload(kind))),
        }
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

    fn workload(&self, kind: Kind) -> Workload {
        let (pod, in_templates) = self.spec.pod();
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
        let is_active = self.is_active(kind);
        let slots = pod.images().filter(|one| is_active && !one.image.is_empty()).map(|one| Slot {
            image: one.image.into(),
            is_volume: one.role == Role::Volume,
            name: one.name.into(),
            user: one.user,
            overrides: one.container.map(|container| container.overrides()),
            policy: annotations::policy(annotated.iter().copied(), one.name),
        });
        let mut slots: Box<[_]> = slots.collect();
        slots.sort_unstable();
        let names: Vec<_> = pod.images().map(|one| one.name).collect();
        let stray_annotation = annotations::stray(annotated.iter().copied(), &names);
        let (namespace, account) = (self.names().0.to_owned(), pod.service_account().to_owned());
        let mut scope = PodScope::new(namespace, account, pod.pull_secrets());
        // An owned pod stands for the next one that its owner will create.
        if kind == Kind::Pod && !self.is_owned() {
            scope = scope.for_existing_pod();
        }
        let scope = Arc::new(scope);
        Workload {
            reports: self.status.reports(&slots),
            template: Arc::new(Template {
                scope,
                placement: self.placement(kind, pod),
                slots,
                stray_annotation,
            }),
            owner,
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
