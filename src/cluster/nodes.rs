//! A Node as it comes off the wire. Only its platform is kept.

use std::sync::Arc;

use kube::api::ObjectMeta;
use serde::{Deserialize, Deserializer};

use super::{Kind, index::Item, object::Watched};
use crate::{
    credentials::Keyrings,
    image::{Platform, pod::lenient},
    support::json::nullable,
};

/// A Node's name and platform.
pub struct Node {
    metadata: ObjectMeta,
    platform: Option<Platform>,
}

lenient! {
    struct NodeJson {
        metadata: Metadata,
        status: Status,
    }

    struct Metadata {
        name: String,
        resource_version: String,
        labels: Labels,
    }

    struct Status {
        node_info: NodeInfo,
    }

    struct NodeInfo {
        operating_system: String,
        architecture: String,
    }
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Labels {
    #[serde(rename = "kubernetes.io/os", deserialize_with = "nullable")]
    os: String,
    #[serde(rename = "kubernetes.io/arch", deserialize_with = "nullable")]
    architecture: String,
    #[serde(rename = "node.kubernetes.io/windows-build", deserialize_with = "nullable")]
    windows_build: String,
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let NodeJson { metadata, status } = NodeJson::deserialize(deserializer)?;
        let Metadata { name, resource_version, labels } = metadata;
        // The scheduler goes by the labels. A virtual kubelet may set only its status.
        let os = if labels.os.is_empty() { status.node_info.operating_system } else { labels.os };
        let architecture = if labels.architecture.is_empty() {
            status.node_info.architecture
        } else {
            labels.architecture
        };
        let platform = Platform::new(&os, &architecture, "");
        Ok(Self {
            platform: platform.map(|platform| platform.with_os_version(&labels.windows_build)),
            metadata: ObjectMeta {
                name: Some(name),
                resource_version: Some(resource_version),
                ..ObjectMeta::default()
            },
        })
    }
}

impl Watched for Node {
    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn project(&self, _: Kind, _: &Keyrings) -> Item {
        Item::Node(self.platform.clone().map(Arc::new))
    }
}
