//! The little of a pod spec that bears on images. Unknown fields are ignored.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::Platform;
use crate::support::json::nullable;

const OS_LABELS: [&str; 2] = ["kubernetes.io/os", "beta.kubernetes.io/os"];
const ARCH_LABELS: [&str; 2] = ["kubernetes.io/arch", "beta.kubernetes.io/arch"];

/// Declares a struct whose every field may be absent or null.
macro_rules! lenient {
    ($($(#[$meta:meta])* $vis:vis struct $name:ident { $($field_vis:vis $field:ident: $type:ty,)* })*) => {$(
        $(#[$meta])*
        #[derive(Clone, Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        $vis struct $name { $(#[serde(deserialize_with = "nullable")] $field_vis $field: $type,)* }
    )*};
}
pub(crate) use lenient;

lenient! {
    pub struct Pod {
        pub kind: String,
        pub metadata: Metadata,
        pub spec: PodSpec,
    }

    pub struct Metadata {
        pub name: String,
        pub namespace: String,
    }

    pub struct PodSpec {
        init_containers: Vec<Container>,
        containers: Vec<Container>,
        ephemeral_containers: Vec<Container>,
        image_pull_secrets: Vec<Named>,
        service_account_name: String,
        service_account: String,
        node_selector: BTreeMap<String, String>,
        affinity: Affinity,
        os: Named,
    }

    pub struct Container {
        pub name: String,
        pub image: String,
        pub image_pull_policy: String,
        command: Vec<String>,
        args: Vec<String>,
    }

    pub struct Named {
        pub name: String,
    }

    struct Affinity {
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

impl PodSpec {
    /// Init, regular, then ephemeral.
    pub fn containers(&self) -> impl Iterator<Item = &Container> {
        self.init_containers.iter().chain(&self.containers).chain(&self.ephemeral_containers)
    }

    pub fn pull_secrets(&self) -> Vec<String> {
        self.image_pull_secrets.iter().map(|secret| secret.name.clone()).collect()
    }

    /// Empty means `default`. `serviceAccount` is the field's old name, which the API still takes.
    pub fn service_account(&self) -> &str {
        if self.service_account_name.is_empty() {
            &self.service_account
        } else {
            &self.service_account_name
        }
    }

    /// The platforms this pod may land on, if it restricts them at all: those of `nodes` that it
    /// admits, or else those that it names.
    pub fn platforms(&self, nodes: &[Platform]) -> Option<Vec<Platform>> {
        let admitted: Vec<_> = nodes.iter().filter(|node| self.admits(node)).cloned().collect();
        if admitted.len() == nodes.len() {
            return None;
        }
        if !admitted.is_empty() {
            return Some(admitted);
        }
        let systems = self
            .named(OS_LABELS)
            .chain([self.os.name.as_str()])
            .chain(nodes.iter().map(Platform::os));
        let mut named = Vec::new();
        for os in systems.filter(|os| !os.is_empty()).take(MAX_NAMED) {
            for architecture in self
                .named(ARCH_LABELS)
                .take(MAX_NAMED)
                .chain(nodes.iter().map(Platform::architecture))
            {
                let platform = Platform::new(os, architecture, "")
                    .filter(|platform| !named.contains(platform));
                named.extend(platform.filter(|platform| self.admits(platform)));
            }
        }
        Some(named)
    }

    fn terms(&self) -> &[Term] {
        &self
            .affinity
            .node_affinity
            .required_during_scheduling_ignored_during_execution
            .node_selector_terms
    }

    /// Labels other than the OS and architecture are taken to match.
    fn admits(&self, node: &Platform) -> bool {
        let label = |key: &str| match key {
            _ if OS_LABELS.contains(&key) => Some(node.os()),
            _ if ARCH_LABELS.contains(&key) => Some(node.architecture()),
            _ => None,
        };
        let holds = |requirement: &Requirement| {
            let Some(value) = label(&requirement.key) else { return true };
            let is_listed = requirement.values.iter().any(|listed| listed == value);
            match requirement.operator.as_str() {
                "In" => is_listed,
                "NotIn" => !is_listed,
                _ => true,
            }
        };
        (self.os.name.is_empty() || self.os.name == node.os())
            && self
                .node_selector
                .iter()
                .all(|(key, wanted)| label(key).is_none_or(|value| value == wanted))
            && (self.terms().is_empty()
                || self.terms().iter().any(|term| term.match_expressions.iter().all(holds)))
    }

    fn named(&self, labels: [&'static str; 2]) -> impl Iterator<Item = &str> {
        let requirements = self.terms().iter().flat_map(|term| &term.match_expressions);
        let required =
            requirements.filter(move |r| r.operator == "In" && labels.contains(&r.key.as_str()));
        let selected = labels.into_iter().filter_map(|label| self.node_selector.get(label));
        selected.chain(required.flat_map(|requirement| &requirement.values)).map(String::as_str)
    }
}

/// Bounds the work that an affinity with thousands of values can cause.
const MAX_NAMED: usize = 8;

impl Container {
    /// What it will run, fit to be written into `command`. The kubelet expands `$(VAR)` there but
    /// never in an image's own words, so their `$` is doubled.
    pub fn effective_command(&self, entrypoint: &[String], cmd: &[String]) -> Vec<String> {
        let escaped =
            |words: &[String]| words.iter().map(|word| word.replace('$', "$$")).collect::<Vec<_>>();
        let entrypoint = if entrypoint == [""] { &[] } else { entrypoint };
        match (self.command.is_empty(), self.args.is_empty()) {
            (true, true) => [escaped(entrypoint), escaped(cmd)].concat(),
            (true, false) => [escaped(entrypoint), self.args.clone()].concat(),
            (false, _) => [&self.command[..], &self.args].concat(),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn commands_combine_by_kubernetes_rules() {
        let run = |container: Value, entrypoint: &str| {
            let container: Container = serde_json::from_value(container).unwrap();
            container.effective_command(&[entrypoint.to_owned()], &["$(CMD)".to_owned()])
        };
        assert_eq!(run(json!({"command": null}), "/$e"), ["/$$e", "$$(CMD)"]);
        assert_eq!(run(json!({"args": ["$(A)"]}), "/e"), ["/e", "$(A)"]);
        assert_eq!(run(json!({"command": ["$(C)"], "args": []}), "/e"), ["$(C)"]);
        assert_eq!(run(json!({"command": ["c"], "args": ["a"]}), "/e"), ["c", "a"]);
        assert_eq!(run(json!({}), ""), ["$$(CMD)"]);
    }

    #[test]
    fn selectors_and_affinity_narrow_the_platforms() {
        let nodes = ["linux/amd64".parse().unwrap(), "linux/arm64".parse().unwrap()];
        let narrow = |spec: Value| {
            let platforms = serde_json::from_value::<PodSpec>(spec).unwrap().platforms(&nodes)?;
            Some(platforms.iter().map(Platform::as_str).collect::<Vec<_>>().join(" "))
        };
        let affinity = |operator: &str, value: &str| {
            let terms = json!([{"matchExpressions": [{"key": "kubernetes.io/arch", "operator": operator, "values": [value]}]}]);
            json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}})
        };
        assert_eq!(
            narrow(json!({"nodeSelector": {"kubernetes.io/os": "linux", "disk": "ssd"}})),
            None
        );
        assert_eq!(
            narrow(json!({"nodeSelector": {"kubernetes.io/arch": "arm64"}})).unwrap(),
            "linux/arm64"
        );
        assert_eq!(
            narrow(json!({"os": {"name": "windows"}})).unwrap(),
            "windows/amd64 windows/arm64"
        );
        assert_eq!(narrow(affinity("NotIn", "amd64")).unwrap(), "linux/arm64");
        assert_eq!(narrow(affinity("In", "s390x")).unwrap(), "linux/s390x");
    }
}
