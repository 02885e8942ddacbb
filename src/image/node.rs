//! What is kept of a Node: its platform and runtime, and what a pod can select it by.

use std::sync::Arc;

use super::{Platform, Runtime};

/// Taints that a Node has only while it starts, stops or ails. The next pod may find them gone.
const TRANSIENT_TAINTS: [&str; 16] = [
    "DeletionCandidateOfClusterAutoscaler",
    "ToBeDeletedByClusterAutoscaler",
    "karpenter.sh/disrupted",
    "karpenter.sh/unregistered",
    "node.cilium.io/agent-not-ready",
    "node.cloudprovider.kubernetes.io/shutdown",
    "node.cloudprovider.kubernetes.io/uninitialized",
    "node.cluster.x-k8s.io/uninitialized",
    "node.kubernetes.io/disk-pressure",
    "node.kubernetes.io/memory-pressure",
    "node.kubernetes.io/network-unavailable",
    "node.kubernetes.io/not-ready",
    "node.kubernetes.io/out-of-service",
    "node.kubernetes.io/pid-pressure",
    "node.kubernetes.io/unreachable",
    "node.kubernetes.io/unschedulable",
];

/// All that decides which image a node takes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct NodeType {
    pub platform: Platform,
    pub runtime: Runtime,
}

/// One of the cluster's Nodes, without its name.
#[derive(Debug, PartialEq)]
pub struct Node {
    pub platform: Platform,
    /// `None` if it names none that the daemon has rules for.
    pub runtime: Option<Runtime>,
    /// In order of key. Nodes share most of theirs.
    pub labels: Box<[Arc<NodeLabel>]>,
    /// Those that keep pods off it for good.
    pub taints: Box<[Taint]>,
}

/// One label of a Node.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct NodeLabel {
    pub key: Box<str>,
    pub value: Box<str>,
}

/// Keeps off a Node the pods that do not tolerate it.
#[derive(Debug, PartialEq)]
pub struct Taint {
    pub key: Box<str>,
    pub value: Box<str>,
    pub effect: TaintEffect,
}

/// What a taint does, or which taints a toleration is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Deserialize)]
pub enum TaintEffect {
    /// A toleration is then for every effect.
    #[default]
    #[serde(rename = "")]
    Unstated,
    NoSchedule,
    NoExecute,
    /// `PreferNoSchedule`, which rules nothing out.
    #[serde(other)]
    Advisory,
}

impl Node {
    pub fn label(&self, key: &str) -> Option<&str> {
        let position = self.labels.binary_search_by(|label| (*label.key).cmp(key)).ok()?;
        Some(&self.labels[position].value)
    }
}

impl Taint {
    /// Whether a taint with this key and effect says anything about where future pods may land.
    pub fn is_lasting(key: &str, effect: TaintEffect) -> bool {
        effect != TaintEffect::Advisory && !TRANSIENT_TAINTS.contains(&key)
    }
}
