//! Nodes and RuntimeClasses as they come off the wire. A Node's `status.images` names every
//! tenant's images, and is never read.

use std::{collections::BTreeMap, sync::Arc};

use kube::api::ObjectMeta;
use serde::Deserialize;

use super::{Kind, index::Item, object::Watched};
use crate::image::{
    LabelRun, Node, Platform, Runtime, Taint, TaintEffect,
    pod::{Placement, Toleration, lenient},
};

/// The fields of a Node that say what it is and which pods it takes.
#[derive(Deserialize)]
#[serde(from = "NodeJson")]
pub struct NodeObject {
    metadata: ObjectMeta,
    taints: Vec<TaintJson>,
    info: NodeInfo,
}

/// What a RuntimeClass says of scheduling.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct RuntimeClass {
    metadata: ObjectMeta,
    scheduling: Option<ClassScheduling>,
}

lenient! {
    struct NodeJson {
        metadata: NodeMetadata,
        spec: NodeSpec,
        status: NodeStatus,
    }

    struct NodeMetadata {
        name: String,
        resource_version: String,
        labels: BTreeMap<String, String>,
    }

    struct NodeSpec {
        taints: Vec<TaintJson>,
    }

    struct TaintJson {
        key: String,
        value: String,
        effect: TaintEffect,
    }

    struct NodeStatus {
        node_info: NodeInfo,
    }

    struct NodeInfo {
        operating_system: String,
        architecture: String,
        container_runtime_version: String,
    }

    struct ClassScheduling {
        node_selector: BTreeMap<String, String>,
        tolerations: Vec<Toleration>,
    }
}

impl From<NodeJson> for NodeObject {
    fn from(NodeJson { metadata, spec, status }: NodeJson) -> Self {
        let metadata = ObjectMeta {
            name: Some(metadata.name),
            resource_version: Some(metadata.resource_version),
            labels: Some(metadata.labels),
            ..ObjectMeta::default()
        };
        Self { metadata, taints: spec.taints, info: status.node_info }
    }
}

impl NodeObject {
    /// `None` if it states no platform.
    fn node(&self) -> Option<Node> {
        let labels = self.metadata.labels.as_ref()?;
        let label = |key: &str| labels.get(key).filter(|value| !value.is_empty());
        // The scheduler goes by the labels. A virtual kubelet may set only its status.
        let os = label("kubernetes.io/os").unwrap_or(&self.info.operating_system);
        let architecture = label("kubernetes.io/arch").unwrap_or(&self.info.architecture);
        let build = label("node.kubernetes.io/windows-build").map_or("", String::as_str);
        let taints = self.taints.iter().filter(|taint| Taint::is_lasting(&taint.key, taint.effect));
        let taints = taints.map(|TaintJson { key, value, effect }| Taint {
            key: key.as_str().into(),
            value: value.as_str().into(),
            effect: *effect,
        });
        Some(Node {
            platform: Platform::new(os, architecture, "")?.with_os_version(build),
            runtime: Runtime::of_node(&self.info.container_runtime_version),
            labels: LabelRun::all_of(labels),
            taints: taints.collect(),
        })
    }
}

impl Watched for NodeObject {
    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn project(&self, _: Kind, _: &[String]) -> Item {
        Item::Node(self.node().map(Arc::new))
    }
}

impl Watched for RuntimeClass {
    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn project(&self, _: Kind, _: &[String]) -> Item {
        let added =
            |own: &ClassScheduling| Placement::of_class(&own.node_selector, &own.tolerations);
        Item::RuntimeClass(self.scheduling.as_ref().map(added).unwrap_or_default())
    }
}
