//! Narrowing a pod's node affinity to the platforms that its images share.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::patch::Operation;
use crate::image::Platform;

const OS: &str = "kubernetes.io/os";
const ARCH: &str = "kubernetes.io/arch";
/// Every term is compared with every other.
const MAX_RESTORED_TERMS: usize = 128;
const PATH: [&str; 4] = [
    "affinity",
    "nodeAffinity",
    "requiredDuringSchedulingIgnoredDuringExecution",
    "nodeSelectorTerms",
];

type Names<'a> = BTreeSet<&'a str>;

/// `None` if the pod is confined to `platforms` already.
pub fn narrow(
    affinity: &Value,
    node_selector: &Value,
    platforms: &[Platform],
) -> Option<Operation> {
    let (depth, present) = terms_of(affinity);
    let groups = groups(platforms);
    let narrowed = |term: &Value| narrow_term(term, node_selector, &groups);
    let terms = match present {
        Value::Null => Some(narrowed(&json!({}))).filter(|terms| *terms != [json!({})])?,
        // Terms are alternatives, so each is narrowed: a new one would widen the choice.
        Value::Array(terms) => {
            let each =
                |term| if is_empty(term) { vec![Value::clone(term)] } else { narrowed(term) };
            Some(terms.iter().flat_map(each).collect()).filter(|new: &Vec<_>| new != terms)?
        }
        // The API server refuses it, with a better message.
        _ => return None,
    };
    Some(set_terms(depth, terms))
}

/// Puts `old`'s terms back, if they are `new`'s as [`narrow`] would leave them.
pub fn restore(old: &Value, new: &Value) -> Option<Operation> {
    let narrowed = terms_of(old).1.as_array()?;
    let (depth, present) = terms_of(new);
    let unconstrained = [json!({})];
    let own = if present.is_null() { &unconstrained } else { present.as_array()?.as_slice() };
    let is_narrowing = narrowed != own
        && own.len().max(narrowed.len()) <= MAX_RESTORED_TERMS
        && narrowed.iter().all(|one| own.iter().any(|term| is_narrowed_from(one, term)))
        && own.iter().all(|term| narrowed.iter().any(|one| is_narrowed_from(one, term)));
    if is_narrowing { Some(set_terms(depth, narrowed.clone())) } else { None }
}

/// Whether `narrowed` is `term` with only platforms added.
fn is_narrowed_from(narrowed: &Value, term: &Value) -> bool {
    let is_platform =
        |added: &Value| (added["key"] == OS || added["key"] == ARCH) && added["operator"] == "In";
    let added = items(&narrowed["matchExpressions"]).strip_prefix(items(&term["matchExpressions"]));
    items(&narrowed["matchFields"]) == items(&term["matchFields"])
        && added.is_some_and(|added| added.iter().all(is_platform))
}

/// The required terms, or else the first missing level, with its position in `PATH`.
fn terms_of(affinity: &Value) -> (usize, &Value) {
    let (mut depth, mut present) = (0, affinity);
    while !present.is_null() && depth + 1 < PATH.len() {
        depth += 1;
        present = &present[PATH[depth]];
    }
    (depth, present)
}

/// Makes the levels from `depth` down.
fn set_terms(depth: usize, terms: Vec<Value>) -> Operation {
    let value =
        PATH[depth + 1..].iter().rev().fold(terms.into(), |inner: Value, key| json!({*key: inner}));
    Operation::add(format!("/spec/{}", PATH[..=depth].join("/")), value)
}

/// Sets of architectures, each with the systems that have just those.
fn groups(platforms: &[Platform]) -> BTreeMap<Names<'_>, Names<'_>> {
    let mut by_system = BTreeMap::<_, Names>::new();
    for platform in platforms {
        by_system.entry(platform.os()).or_default().insert(platform.architecture());
    }
    let mut groups = BTreeMap::<_, Names>::new();
    for (system, architectures) in by_system {
        groups.entry(architectures).or_default().insert(system);
    }
    groups
}

/// Such a term matches no node, and would begin to if it were added to.
fn is_empty(term: &Value) -> bool {
    ["matchExpressions", "matchFields"].iter().all(|list| items(&term[list]).is_empty())
}

fn narrow_term(term: &Value, node_selector: &Value, groups: &BTreeMap<Names, Names>) -> Vec<Value> {
    let implies = |label, names: &Names| {
        required(term, node_selector, label).is_some_and(|held| held.is_subset(names))
    };
    // A term that is for one system needs no copy for the others.
    let own = groups.iter().find(|(_, systems)| implies(OS, systems));
    let with = |(architectures, systems): (&Names, &Names)| {
        let mut expressions = items(&term["matchExpressions"]).to_vec();
        let before = expressions.len();
        for (label, names) in [(OS, systems), (ARCH, architectures)] {
            if !implies(label, names) {
                expressions.push(json!({"key": label, "operator": "In", "values": names}));
            }
        }
        let mut term = term.clone();
        if let Some(fields) = term.as_object_mut().filter(|_| expressions.len() > before) {
            fields.insert("matchExpressions".into(), expressions.into());
        }
        term
    };
    match own {
        Some(own) => vec![with(own)],
        None => groups.iter().map(with).collect(),
    }
}

/// The values that `label` can have, if the term or the selector lists any.
fn required<'a>(term: &'a Value, node_selector: &'a Value, label: &str) -> Option<Names<'a>> {
    let lists = items(&term["matchExpressions"])
        .iter()
        .filter(|expression| expression["key"] == label && expression["operator"] == "In")
        .map(|expression| items(&expression["values"]).iter().filter_map(Value::as_str).collect());
    let selected = node_selector[label].as_str().map(|value| Names::from([value]));
    lists.chain(selected).reduce(|held, listed| &held & &listed)
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn platforms(names: &str) -> Vec<Platform> {
        names.split(' ').map(|name| name.parse().unwrap()).collect()
    }

    fn within(label: &str, values: &[&str]) -> Value {
        json!({"key": label, "operator": "In", "values": values})
    }

    fn requiring(terms: Value) -> Value {
        json!({"affinity": {"nodeAffinity": {PATH[2]: {"nodeSelectorTerms": terms}}}})
    }

    /// The spec after the patch, which a second pass must leave alone.
    fn narrowed(spec: Value, names: &str) -> Value {
        let narrow = |pod: &Value| {
            narrow(&pod["spec"]["affinity"], &pod["spec"]["nodeSelector"], &platforms(names))
        };
        let mut pod = json!({"spec": spec});
        let patch = json!(Vec::from_iter(narrow(&pod)));
        json_patch::patch(&mut pod, &serde_json::from_value::<json_patch::Patch>(patch).unwrap())
            .unwrap();
        assert!(narrow(&pod).is_none(), "not idempotent: {pod}");
        pod["spec"].take()
    }

    #[test]
    fn missing_levels_are_made_and_their_siblings_kept() {
        let term = json!({"matchExpressions": [within(OS, &["linux"]), within(ARCH, &["amd64"])]});
        let expected = requiring(json!([term]));
        for spec in
            [json!({}), json!({"affinity": null}), json!({"affinity": {"nodeAffinity": {}}})]
        {
            assert_eq!(narrowed(spec, "linux/amd64"), expected);
        }
        let spec = narrowed(json!({"affinity": {"podAffinity": {"x": 1}}}), "linux/amd64");
        assert_eq!(spec["affinity"]["podAffinity"], json!({"x": 1}));
        assert_eq!(spec["affinity"]["nodeAffinity"], expected["affinity"]["nodeAffinity"]);
    }

    #[test]
    fn every_term_is_narrowed_but_an_empty_one() {
        let (zone, node) = (within("zone", &["a"]), within("metadata.name", &["n"]));
        let (linux, arm) = (within(OS, &["linux"]), within(ARCH, &["arm64"]));
        let own = json!({"matchExpressions": [linux, arm]});
        let terms = json!([{"matchExpressions": [zone]}, {}, {"matchFields": [node]}, own]);
        let both = within(ARCH, &["amd64", "arm64"]);
        let expected = json!([
            {"matchExpressions": [zone, linux, both]},
            {},
            {"matchFields": [node], "matchExpressions": [linux, both]},
            own,
        ]);
        assert_eq!(narrowed(requiring(terms), "linux/arm64 linux/amd64"), requiring(expected));
    }

    #[test]
    fn only_a_narrowing_is_restored() {
        let zone = |name| json!({"matchExpressions": [within("zone", &[name])]});
        let own = requiring(json!([zone("a"), zone("b")]));
        let live = narrowed(own.clone(), "linux/amd64 linux/arm64 windows/amd64");
        let is_restored = |new: &Value| restore(&live["affinity"], &new["affinity"]).is_some();
        assert!(is_restored(&own));
        let fewer = requiring(json!([zone("a")]));
        let more = requiring(json!([zone("a"), zone("b"), zone("c")]));
        for other in [&live, &fewer, &more, &json!({})] {
            assert!(!is_restored(other), "{other}");
        }
        let live = narrowed(json!({}), "linux/amd64");
        assert!(restore(&live["affinity"], &Value::Null).is_some());
    }

    #[test]
    fn a_selector_that_suffices_gets_no_affinity() {
        let spec = json!({"nodeSelector": {OS: "linux", ARCH: "amd64"}});
        assert_eq!(narrowed(spec.clone(), "linux/amd64 linux/arm64"), spec);
    }

    #[test]
    fn each_system_keeps_its_own_architectures() {
        let expected = json!([
            {"matchExpressions": [within(OS, &["windows"]), within(ARCH, &["amd64"])]},
            {"matchExpressions": [within(OS, &["linux"]), within(ARCH, &["amd64", "arm64"])]},
        ]);
        let spec = narrowed(json!({}), "linux/amd64 linux/arm64 windows/amd64");
        assert_eq!(spec, requiring(expected));
    }
}
