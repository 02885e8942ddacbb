//! What is kept of a Node: its platform and runtime, and what a pod can select it by.

use std::{collections::BTreeMap, sync::Arc};

use super::{Platform, Runtime};

/// A label is sought in its run one by one.
const MAX_RUN: usize = 8;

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
    pub labels: Box<[Arc<LabelRun>]>,
    /// Those that keep pods off it for good.
    pub taints: Box<[Taint]>,
}

/// A few of a Node's labels that are next in order and under one domain, as lines of `key=value`.
/// Neither part of a label can hold a line break or `=`.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct LabelRun(Box<str>);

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
        let starts_by_key = |run: &Arc<LabelRun>| run.iter().next().is_some_and(|it| it.0 <= key);
        let run = self.labels[..self.labels.partition_point(starts_by_key)].last()?;
        run.iter().find(|(own, _)| *own == key).map(|(_, value)| value)
    }
}

impl LabelRun {
    /// Cut by domain, so that a label of a Node's own, such as its host name, spoils few others' sharing.
    pub fn all_of(labels: &BTreeMap<String, String>) -> Box<[Arc<Self>]> {
        fn domain(line: &str) -> Option<&str> {
            line.split_once('/').map(|(domain, _)| domain)
        }
        let lines = Vec::from_iter(labels.iter().map(|(key, value)| format!("{key}={value}")));
        let by_domain = lines.chunk_by(|one, other| domain(one) == domain(other));
        let runs = by_domain.flat_map(|lines| lines.chunks(MAX_RUN));
        runs.map(|lines| Arc::new(Self(lines.join("\n").into()))).collect()
    }

    /// The bytes of memory that it holds, with its place in an interner.
    pub fn weight(&self) -> usize {
        self.0.len() + 96
    }

    fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.lines().filter_map(|line| line.split_once('='))
    }
}

impl Taint {
    /// Whether a taint with this key and effect says anything about where future pods may land.
    pub fn is_lasting(key: &str, effect: TaintEffect) -> bool {
        effect != TaintEffect::Advisory && !TRANSIENT_TAINTS.contains(&key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_label_is_found_in_its_run_and_no_other_is() {
        let features = (0..20).map(|number| format!("b.test/f{number}"));
        let keys = features.chain(["a", "b.test", "c.test/x", "z"].map(String::from));
        let labels: BTreeMap<_, _> = keys.zip(0..).map(|(key, n)| (key, "v".repeat(n))).collect();
        let node = Node {
            platform: "linux/amd64".parse().unwrap(),
            runtime: None,
            labels: LabelRun::all_of(&labels),
            taints: Box::default(),
        };
        for (key, value) in &labels {
            assert_eq!(node.label(key), Some(value.as_str()));
        }
        for absent in ["", "b.test/f", "b.test/f20", "zz"] {
            assert_eq!(node.label(absent), None);
        }
    }
}
