//! The platforms that a pod may land on, by its `os`, selector and required affinity.

use std::{collections::BTreeMap, sync::Arc};

use super::lenient;
use crate::model::Platform;

/// Bounds the work that an affinity with thousands of values can cause.
const MAX_NAMED: usize = 8;

lenient! {
    pub(super) struct Affinity {
        node_affinity: NodeAffinity,
    }

    struct NodeAffinity {
        required_during_scheduling_ignored_during_execution: NodeSelector,
    }

    struct NodeSelector {
        node_selector_terms: Vec<Term>,
    }

    struct Term {
        match_expressions: Vec<Requirement>,
    }

    struct Requirement {
        key: String,
        operator: String,
        values: Vec<String>,
    }
}

/// What a pod demands of a node's platform, if anything. Other labels are taken to match.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Placement(Option<Arc<Rules>>);

#[derive(Debug, PartialEq, Eq, Hash)]
struct Rules {
    all: Vec<Rule>,
    /// If there are any, all rules of one of them must hold too.
    terms: Vec<Vec<Rule>>,
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Rule {
    label: Label,
    is_in: bool,
    values: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Label {
    Os,
    Architecture,
    WindowsBuild,
}

impl Label {
    fn named(key: &str) -> Option<Self> {
        match key {
            "kubernetes.io/os" | "beta.kubernetes.io/os" => Some(Self::Os),
            "kubernetes.io/arch" | "beta.kubernetes.io/arch" => Some(Self::Architecture),
            "node.kubernetes.io/windows-build" => Some(Self::WindowsBuild),
            _ => None,
        }
    }
}

impl Rule {
    fn equals(label: Label, value: &str) -> Self {
        Self { label, is_in: true, values: vec![value.to_owned()] }
    }

    fn of(requirement: &Requirement) -> Option<Self> {
        let label = Label::named(&requirement.key)?;
        let is_in = match requirement.operator.as_str() {
            "In" => true,
            "NotIn" => false,
            _ => return None,
        };
        Some(Self { label, is_in, values: requirement.values.clone() })
    }

    fn holds(&self, node: &Platform) -> bool {
        let lists = |value: &str| self.values.iter().any(|listed| listed == value);
        self.is_in
            == match self.label {
                Label::Os => lists(node.os()),
                Label::Architecture => lists(node.architecture()),
                Label::WindowsBuild => node.windows_build().is_some_and(|build| lists(&build)),
            }
    }
}

impl Placement {
    pub(super) fn new(os: &str, selector: &BTreeMap<String, String>, affinity: &Affinity) -> Self {
        let selected = selector
            .iter()
            .filter_map(|(key, value)| Some(Rule::equals(Label::named(key)?, value)));
        let all: Vec<_> =
            selected.chain((!os.is_empty()).then(|| Rule::equals(Label::Os, os))).collect();
        let required = &affinity.node_affinity.required_during_scheduling_ignored_during_execution;
        let rules = |term: &Term| term.match_expressions.iter().filter_map(Rule::of).collect();
        let mut terms: Vec<Vec<_>> = required.node_selector_terms.iter().map(rules).collect();
        if terms.iter().any(Vec::is_empty) {
            terms.clear();
        }
        Self((!all.is_empty() || !terms.is_empty()).then(|| Arc::new(Rules { all, terms })))
    }

    pub fn admits(&self, node: &Platform) -> bool {
        let hold = |rules: &Vec<Rule>| rules.iter().all(|rule| rule.holds(node));
        self.0.as_ref().is_none_or(|rules| {
            hold(&rules.all) && (rules.terms.is_empty() || rules.terms.iter().any(hold))
        })
    }

    /// If it demands anything: those of `nodes` that it admits, or else those that it names.
    pub fn platforms(&self, nodes: &Arc<[Platform]>) -> Option<Arc<[Platform]>> {
        self.0.as_ref()?;
        if nodes.iter().all(|node| self.admits(node)) {
            return Some(nodes.clone());
        }
        let mut admitted = Vec::new();
        for node in nodes.iter() {
            self.admit(node.clone(), &mut admitted);
        }
        if admitted.is_empty() {
            for os in self.named(Label::Os, nodes.iter().map(Platform::os).chain(["windows"])) {
                let own = nodes.iter().map(Platform::architecture);
                for architecture in self.named(Label::Architecture, own) {
                    if let Some(node) = Platform::new(os, architecture, "") {
                        self.admit(node, &mut admitted);
                    }
                }
                // Windows is never supposed unless nothing else would do.
                if !admitted.is_empty() {
                    break;
                }
            }
        }
        Some(admitted.into())
    }

    /// Adds `node`, or the same at each build of Windows that is named.
    fn admit(&self, node: Platform, admitted: &mut Vec<Platform>) {
        let mut builds = self.named(Label::WindowsBuild, []);
        builds.retain(|_| node.windows_build().is_none());
        let at_builds = builds.into_iter().map(|build| node.clone().with_os_version(build));
        for node in at_builds.chain([node.clone()]) {
            if self.admits(&node) && !admitted.contains(&node) {
                admitted.push(node);
            }
        }
    }

    /// The first few values that the rules name, followed by `others`.
    fn named<'a>(
        &'a self,
        label: Label,
        others: impl IntoIterator<Item = &'a str>,
    ) -> Vec<&'a str> {
        let rules = self.0.iter().flat_map(|rules| rules.terms.iter().chain([&rules.all]).rev());
        let rules = rules.flatten().filter(|rule| rule.is_in && rule.label == label);
        let values = rules.flat_map(|rule| &rule.values).map(String::as_str);
        values.take(MAX_NAMED).chain(others).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::model::pod::PodSpec;

    #[test]
    fn selectors_and_affinity_narrow_the_platforms() {
        let nodes = ["linux/amd64", "linux/arm64"].map(|node| node.parse().unwrap()).into();
        let narrow = |spec: Value| {
            let placement = serde_json::from_value::<PodSpec>(spec).unwrap().placement();
            let platforms = placement.platforms(&nodes)?;
            Some(platforms.iter().map(Platform::to_string).collect::<Vec<_>>().join(" "))
        };
        let selector = |label: &str, value: &str| json!({"nodeSelector": {label: value}});
        let affinity = |operator: &str, value: &str| {
            let terms = json!([{"matchExpressions": [{"key": "kubernetes.io/arch", "operator": operator, "values": [value]}]}]);
            json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}})
        };
        assert_eq!(narrow(selector("disk", "ssd")), None);
        for (spec, expected) in [
            (selector("kubernetes.io/os", "linux"), "linux/amd64 linux/arm64"),
            (selector("kubernetes.io/arch", "arm64"), "linux/arm64"),
            (json!({"os": {"name": "windows"}}), "windows/amd64 windows/arm64"),
            (
                selector("node.kubernetes.io/windows-build", "10.0.17763"),
                "windows(10.0.17763)/amd64 windows(10.0.17763)/arm64",
            ),
            (affinity("NotIn", "amd64"), "linux/arm64"),
            (affinity("In", "s390x"), "linux/s390x"),
        ] {
            assert_eq!(narrow(spec).unwrap(), expected);
        }
    }
}
