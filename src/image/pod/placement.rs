//! The platforms that a pod may land on, by its `os`, selector and required affinity.

use std::{collections::BTreeMap, sync::Arc};

use super::lenient;
use crate::image::Platform;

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

    /// Those of `nodes` that it admits, and those that it names, since their pool may be scaled to
    /// zero. A pod that no node can match is the scheduler's to report, and gets all of `nodes`.
    pub fn platforms(&self, nodes: &Arc<[Platform]>) -> Arc<[Platform]> {
        let Some(rules) = &self.0 else { return nodes.clone() };
        let mut admitted: Vec<_> = nodes.iter().filter(|node| self.admits(node)).cloned().collect();
        let no_term = [Vec::new()];
        let terms = if rules.terms.is_empty() { &no_term[..] } else { &rules.terms };
        for term in terms.iter().take(MAX_NAMED) {
            for named in named_platforms(&rules.all, term, nodes) {
                let describes_named = |known: &Platform| {
                    known.has_same_labels(&named)
                        && (named.windows_build().is_none()
                            || known.windows_build() == named.windows_build())
                };
                if admitted.len() < nodes.len() + MAX_NAMED
                    && !admitted.iter().any(describes_named)
                    && self.admits(&named)
                {
                    admitted.push(named);
                }
            }
        }
        if admitted.is_empty() { nodes.clone() } else { admitted.into() }
    }
}

/// The platforms that one term spells out. What it leaves open is supposed to be as on `nodes`.
fn named_platforms(all: &[Rule], term: &[Rule], nodes: &[Platform]) -> Vec<Platform> {
    let values = |label| {
        let rules = all.iter().chain(term).filter(|rule| rule.is_in && rule.label == label);
        Vec::from_iter(rules.flat_map(|rule| &rule.values).map(String::as_str).take(MAX_NAMED))
    };
    let builds = values(Label::WindowsBuild);
    let architectures = values(Label::Architecture);
    let mut systems = values(Label::Os);
    if systems.is_empty() && builds.is_empty() && architectures.is_empty() {
        return Vec::new();
    }
    if systems.is_empty() {
        systems.push(if builds.is_empty() { "linux" } else { "windows" });
    }

    let mut named = Vec::new();
    for os in systems {
        let mut architectures = architectures.clone();
        if architectures.is_empty() {
            let has_os = nodes.iter().any(|node| node.os() == os);
            let alike = nodes.iter().filter(|node| !has_os || node.os() == os);
            architectures.extend(alike.map(Platform::architecture));
        }
        for platform in architectures.iter().filter_map(|cpu| Platform::new(os, cpu, "")) {
            if builds.is_empty() {
                named.push(platform);
            } else {
                named.extend(builds.iter().map(|build| platform.clone().with_os_version(build)));
            }
        }
    }
    named
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::image::pod::PodSpec;

    #[test]
    fn selectors_and_affinity_narrow_the_platforms() {
        let nodes = ["linux/amd64", "linux/arm64"].map(|node| node.parse().unwrap()).into();
        let narrow = |spec: Value| {
            let placement = serde_json::from_value::<PodSpec>(spec).unwrap().placement();
            Vec::from_iter(placement.platforms(&nodes).iter().map(Platform::to_string)).join(" ")
        };
        let selector = |label: &str, value: &str| json!({"nodeSelector": {label: value}});
        let affinity = |operator: &str, values: &[&str]| {
            let terms = json!([{"matchExpressions": [{"key": "kubernetes.io/arch", "operator": operator, "values": values}]}]);
            json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}})
        };
        for (spec, expected) in [
            (selector("disk", "ssd"), "linux/amd64 linux/arm64"),
            (selector("kubernetes.io/os", "linux"), "linux/amd64 linux/arm64"),
            (selector("kubernetes.io/arch", "arm64"), "linux/arm64"),
            (json!({"os": {"name": "windows"}}), "windows/amd64 windows/arm64"),
            (
                selector("node.kubernetes.io/windows-build", "10.0.17763"),
                "windows(10.0.17763)/amd64 windows(10.0.17763)/arm64",
            ),
            (affinity("NotIn", &["amd64"]), "linux/arm64"),
            (affinity("In", &["s390x"]), "linux/s390x"),
            (affinity("In", &["s390x", "amd64"]), "linux/amd64 linux/s390x"),
            (affinity("NotIn", &["amd64", "arm64"]), "linux/amd64 linux/arm64"),
        ] {
            assert_eq!(narrow(spec), expected);
        }
    }
}
