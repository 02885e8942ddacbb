//! Objects as they come off the wire, with only the fields that matter ever allocated.

use std::{borrow::Cow, fmt, sync::Arc};

use base64::{Engine, prelude::BASE64_STANDARD};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{
    Resource,
    api::{ApiResource, ObjectMeta},
    core::DynamicResourceScope,
};
use serde::{Deserialize, Deserializer, de::DeserializeOwned};

use super::{
    Kind,
    index::{Item, Template, Workload},
};
use crate::{
    credentials::{PULL_SECRET_TYPES, PodScope, StoredSecret},
    model::pod::{Named, PodSpec, lenient},
    support::{Secret, json::nullable},
};

/// `S` is the shape of `spec`. The fields after `status` are a ServiceAccount's and a Secret's.
#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Object<S> {
    #[serde(deserialize_with = "slim_metadata")]
    metadata: ObjectMeta,
    spec: S,
    #[serde(deserialize_with = "nullable")]
    status: Status,
    #[serde(deserialize_with = "nullable")]
    image_pull_secrets: Vec<Named>,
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
        owner_references: Vec<OwnerReference>,
    }

    struct Status {
        phase: String,
        conditions: Vec<Condition>,
    }

    struct Condition {
        r#type: String,
        status: String,
    }

    pub struct ControllerSpec {
        replicas: Option<i64>,
        template: PodTemplate,
        job_template: JobTemplate,
    }

    struct PodTemplate {
        spec: PodSpec,
    }

    struct JobTemplate {
        spec: Option<Box<ControllerSpec>>,
    }
}

fn slim_metadata<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ObjectMeta, D::Error> {
    let slim = SlimMetadata::deserialize(deserializer)?;
    Ok(ObjectMeta {
        name: Some(slim.name),
        namespace: Some(slim.namespace),
        resource_version: Some(slim.resource_version),
        owner_references: Some(slim.owner_references),
        ..ObjectMeta::default()
    })
}

pub trait Spec: Clone + Default + DeserializeOwned + Send + Sync + 'static {
    fn pod(&self) -> &PodSpec;

    fn is_scaled_to_zero(&self) -> bool {
        false
    }
}

impl Spec for PodSpec {
    fn pod(&self) -> &PodSpec {
        self
    }
}

impl Spec for ControllerSpec {
    fn pod(&self) -> &PodSpec {
        self.job_template.spec.as_ref().map_or(&self.template.spec, |job| job.pod())
    }

    fn is_scaled_to_zero(&self) -> bool {
        self.replicas == Some(0)
    }
}

impl<S: Spec> Object<S> {
    pub fn namespace(&self) -> &str {
        self.metadata.namespace.as_deref().unwrap_or_default()
    }

    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    pub fn project(&self, kind: Kind) -> Item {
        match kind {
            Kind::Secret => Item::Secret(Box::new(self.secret())),
            Kind::ServiceAccount => Item::ServiceAccount(self.pull_secrets()),
            _ => Item::Workload(self.workload(kind)),
        }
    }

    pub fn pull_secrets(&self) -> Vec<String> {
        self.image_pull_secrets.iter().map(|secret| secret.name.clone()).collect()
    }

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
        let pod = self.spec.pod();
        let scope = PodScope::new(
            self.namespace().to_owned(),
            pod.service_account().to_owned(),
            pod.pull_secrets(),
        );
        let containers = pod
            .containers()
            .map(|container| (container.name.as_str().into(), container.image.as_str().into()));
        let mut owners = self.metadata.owner_references.iter().flatten();
        let is_owned = owners.clone().next().is_some();
        let has_ended = |condition: &Condition| {
            matches!(&*condition.r#type, "Complete" | "Failed") && condition.status == "True"
        };
        Workload {
            template: Arc::new(Template {
                scope: Arc::new(scope),
                containers: containers.collect(),
            }),
            owner: owners.find_map(|owner| {
                let owner_kind =
                    Kind::of_workload(&owner.kind).filter(|owner| kind.folds_into(*owner))?;
                Some((owner_kind, owner.name.as_str().into()))
            }),
            is_active: match kind {
                Kind::Pod => !matches!(&*self.status.phase, "Succeeded" | "Failed"),
                Kind::Job => !self.status.conditions.iter().any(has_ended),
                Kind::ReplicaSet => !(is_owned && self.spec.is_scaled_to_zero()),
                _ => true,
            },
        }
    }
}

impl<S> fmt::Debug for Object<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Object({:?}, {:?})", self.metadata.namespace, self.metadata.name)
    }
}

impl<S> Resource for Object<S> {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(resource: &ApiResource) -> Cow<'_, str> {
        resource.kind.as_str().into()
    }

    fn group(resource: &ApiResource) -> Cow<'_, str> {
        resource.group.as_str().into()
    }

    fn version(resource: &ApiResource) -> Cow<'_, str> {
        resource.version.as_str().into()
    }

    fn plural(resource: &ApiResource) -> Cow<'_, str> {
        resource.plural.as_str().into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
