use serde_json::{Value, json};

use super::*;
use crate::image::{
    LabelRun, Taint, TaintEffect,
    pod::{PodSpec, Toleration},
};

const ARCH: &str = "kubernetes.io/arch";

/// `labels` are `key=value`, and `key=value:taint` is a taint.
fn node(name: &str, platform: &str, labels: &str) -> (Arc<str>, Arc<Node>) {
    let mut own = BTreeMap::from([("kubernetes.io/hostname".to_owned(), name.to_owned())]);
    let mut taints = Vec::new();
    for (key, value) in labels.split_whitespace().filter_map(|label| label.split_once('=')) {
        match value.strip_suffix(":taint") {
            Some(value) => taints.push(Taint {
                key: key.into(),
                value: value.into(),
                effect: TaintEffect::NoSchedule,
            }),
            None => _ = own.insert(key.into(), value.into()),
        }
    }
    let node = Node {
        platform: platform.parse().unwrap(),
        runtime: if labels.contains("runtime=cri-o") { Some(Runtime::CriO1_34) } else { None },
        labels: LabelRun::all_of(&own),
        taints: taints.into(),
    };
    (name.into(), Arc::new(node))
}

fn stating(platforms: &str) -> StatedNodes {
    let platforms = platforms.split_whitespace().map(|name| name.parse().unwrap()).collect();
    StatedNodes { platforms, runtime: None }
}

fn cluster(stated: &str, nodes: Vec<(Arc<str>, Arc<Node>)>) -> Arc<Nodes> {
    let selector = BTreeMap::from([("pool".to_owned(), "z".to_owned())]);
    let toleration: Toleration = serde_json::from_value(json!({"key": "z", "value": "1"})).unwrap();
    let classes = [("mainframe".into(), Placement::of_class(&selector, &[toleration]))].into();
    Nodes::new(stating(stated), SeenNodes { nodes, classes })
}

fn mixed(stated: &str) -> Arc<Nodes> {
    let nodes = vec![
        node("a", "linux/amd64", "pool=x86 cores=4 ssd="),
        node("b", "linux/arm64", "pool=arm cores=64"),
        node("c", "linux/s390x", "pool=z z=1:taint"),
    ];
    cluster(stated, nodes)
}

fn query(nodes: &Nodes, spec: &Value) -> ConfigQuery {
    nodes.query_for(&serde_json::from_value::<PodSpec>(spec.clone()).unwrap().placement())
}

/// The platforms without `linux/`, and then `?` for a pool at zero.
fn assert_lands(nodes: &Nodes, cases: &[(Value, &str)]) {
    for (spec, expected) in cases {
        let query = query(nodes, spec);
        let mut names = Vec::from_iter(query.platforms.iter().map(Platform::to_string));
        if query.is_for_empty_pool {
            names.push("?".to_owned());
        }
        assert_eq!(names.join(" ").replace("linux/", ""), *expected, "{spec}");
    }
}

fn selector(label: &str, value: &str) -> Value {
    json!({"nodeSelector": {label: value}})
}

fn term(key: &str, operator: &str, values: &[&str]) -> Value {
    let list = if key == "metadata.name" { "matchFields" } else { "matchExpressions" };
    json!({list: [{"key": key, "operator": operator, "values": values}]})
}

fn any_of(terms: &[Value]) -> Value {
    let required =
        json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}});
    json!({"affinity": {"nodeAffinity": required}})
}

fn affinity(key: &str, operator: &str, values: &[&str]) -> Value {
    any_of(&[term(key, operator, values)])
}

#[test]
fn any_label_or_the_name_narrows_the_nodes() {
    let cases = [
        (json!({}), "amd64 arm64"),
        (selector("pool", "arm"), "arm64"),
        (selector("ssd", ""), "amd64"),
        (selector("beta.kubernetes.io/arch", "arm64"), "arm64"),
        (affinity("pool", "In", &["x86", "arm"]), "amd64 arm64"),
        (affinity("ssd", "NotIn", &[""]), "arm64"),
        (affinity("ssd", "Exists", &[]), "amd64"),
        (affinity("ssd", "DoesNotExist", &[]), "arm64"),
        (affinity("cores", "Gt", &["4"]), "arm64"),
        (affinity("cores", "Lt", &["10"]), "amd64"),
        (affinity("metadata.name", "In", &["b"]), "arm64"),
        (affinity("metadata.name", "NotIn", &["b"]), "amd64"),
        (
            any_of(&[json!({}), term("pool", "In", &["gone"]), term("pool", "In", &["arm"])]),
            "arm64",
        ),
        (json!({"nodeName": "c", "nodeSelector": {"pool": "relabelled"}}), "s390x"),
    ];
    assert_lands(&mixed(""), &cases);
}

#[test]
fn a_tainted_node_counts_only_for_pods_that_tolerate_it() {
    let tolerating = |toleration: Value| json!({"tolerations": [toleration]});
    let cases = [
        (tolerating(json!({"key": "z", "value": "1"})), "amd64 arm64 s390x"),
        (tolerating(json!({"key": "z", "operator": "", "value": "2"})), "amd64 arm64"),
        (tolerating(json!({"key": "z", "operator": "Exists", "effect": ""})), "amd64 arm64 s390x"),
        (tolerating(json!({"operator": "Exists", "effect": "NoExecute"})), "amd64 arm64"),
        (tolerating(json!({"operator": "Exists"})), "amd64 arm64 s390x"),
        (json!({"runtimeClassName": "mainframe"}), "s390x"),
        (json!({"runtimeClassName": "unknown"}), "amd64 arm64 s390x"),
        (selector("pool", "z"), "s390x"),
        (selector("pool", "gone"), "amd64 arm64 ?"),
        (json!({"nodeSelector": {"pool": "gone", "kubernetes.io/os": "linux"}}), "amd64 arm64 ?"),
        (selector(ARCH, "s390x"), "s390x ?"),
    ];
    assert_lands(&mixed(""), &cases);
}

#[test]
fn a_pod_that_no_node_suits_falls_back_to_what_it_names() {
    let amd64 = || vec![node("a", "linux/amd64", "pool=x86")];
    let cases = [
        (selector("pool", "graviton"), "amd64 arm64 ?"),
        (json!({"nodeName": "new"}), "amd64 arm64 ?"),
        (json!({"nodeSelector": {"pool": "gpu", ARCH: "amd64"}}), "amd64 ?"),
        (selector(ARCH, "s390x"), "s390x ?"),
        (json!({"os": {"name": "windows"}}), "windows/amd64 ?"),
        (affinity(ARCH, "In", &["s390x", "amd64"]), "amd64 s390x"),
        (affinity(ARCH, "NotIn", &["amd64", "arm64"]), "amd64 ?"),
    ];
    assert_lands(&cluster("", amd64()), &cases);

    let cases = [
        (selector("pool", "gpu"), "amd64 s390x ?"),
        (selector("pool", "x86"), "amd64"),
        (affinity("pool", "In", &["x86", "z"]), "amd64 s390x"),
        (selector("kubernetes.io/os", "linux"), "amd64 s390x"),
        (selector("kubernetes.io/hostname", "a"), "amd64"),
        (json!({"nodeName": "a"}), "amd64"),
    ];
    assert_lands(&cluster("linux/s390x", amd64()), &cases);
}

#[test]
fn nodes_speak_for_their_own_platforms_even_where_those_are_named() {
    let mut both = affinity(ARCH, "In", &["amd64", "arm64"]);
    both["nodeSelector"] = json!({"pool": "arm"});
    let mut empty_pool = term("pool", "In", &["gone"]);
    empty_pool["matchExpressions"]
        .as_array_mut()
        .unwrap()
        .push(json!({"key": ARCH, "operator": "In", "values": ["amd64"]}));
    let cases =
        [(both, "arm64"), (any_of(&[term("pool", "In", &["arm"]), empty_pool]), "amd64 arm64")];
    assert_lands(&mixed(""), &cases);
    assert_lands(&mixed("linux/amd64 linux/arm64"), &cases);
}

#[test]
fn without_nodes_only_the_platform_narrows() {
    let cases = [
        (selector("disk", "ssd"), "amd64 arm64"),
        (selector(ARCH, "arm64"), "arm64"),
        (json!({"os": {"name": "windows"}}), "windows/amd64 windows/arm64"),
        (
            selector("node.kubernetes.io/windows-build", "10.0.17763"),
            "windows(10.0.17763)/amd64 windows(10.0.17763)/arm64",
        ),
        (affinity(ARCH, "NotIn", &["amd64"]), "arm64"),
        (affinity(ARCH, "In", &["s390x", "amd64"]), "amd64 s390x"),
        (affinity(ARCH, "NotIn", &["amd64", "arm64"]), "amd64 arm64"),
    ];
    let unknown = cluster("", Vec::new());
    assert!(!unknown.are_known());
    assert_lands(&unknown, &cases);
    assert_lands(&cluster("linux/amd64 linux/arm64", Vec::new()), &cases);
}

#[test]
fn what_was_assumed_is_said() {
    for (spec, warning) in [
        (selector("pool", "arm"), None),
        (selector("pool", "z"), Some(UNTOLERATED)),
        (json!({"nodeName": "gone"}), Some(NO_NODE)),
        (json!({"runtimeClassName": "typo"}), Some(UNKNOWN_CLASS)),
    ] {
        let placement = serde_json::from_value::<PodSpec>(spec).unwrap().placement();
        assert_eq!(mixed("").narrowed(&placement).warning, warning);
    }
}

#[test]
fn a_huge_affinity_is_not_tried_on_each_node() {
    let terms = vec![term("pool", "In", &["arm"]); 65];
    assert_lands(&mixed(""), &[(any_of(&terms), "amd64 arm64 s390x")]);
}

#[test]
fn stated_platforms_stand_for_nodes_with_their_labels_and_set_the_order_if_they_name_all() {
    let nodes = vec![
        node("a", "windows(10.0.17763)/amd64", ""),
        node("b", "linux/arm", "pool=pi"),
        node("c", "linux/amd64", ""),
    ];
    let cases = [
        (json!({}), "amd64 arm/v6 windows(10.0.17763)/amd64"),
        (selector("pool", "pi"), "arm/v6"),
        (json!({"os": {"name": "windows"}}), "windows(10.0.17763)/amd64"),
    ];
    assert_lands(&cluster("linux/arm/v6", nodes.clone()), &cases);
    let stated_order = [(json!({}), "arm/v6 amd64 windows(10.0.17763)/amd64")];
    assert_lands(&cluster("linux/arm/v6 linux/amd64", nodes), &stated_order);
}

#[test]
fn each_platform_has_the_runtimes_of_the_nodes_that_match() {
    let nodes = vec![node("a", "linux/amd64", "runtime=cri-o"), node("b", "linux/amd64", "")];
    let nodes = cluster("", nodes);
    let runtimes =
        |spec: Value| Vec::from_iter(query(&nodes, &spec).node_types.iter().map(|one| one.runtime));
    let (containerd, cri_o) = (Runtime::default(), Runtime::CriO1_34);
    assert_eq!(runtimes(json!({})), [containerd, cri_o]);
    assert_eq!(runtimes(selector("runtime", "cri-o")), [cri_o]);
    assert_eq!(runtimes(selector(ARCH, "s390x")), [containerd, cri_o]);
    assert_eq!(runtimes(json!({"os": {"name": "windows"}})), [containerd]);
}

#[test]
fn a_controllers_pods_are_placed_as_its_template_is() {
    let mut pod = affinity("metadata.name", "In", &["a"]);
    pod["nodeName"] = "a".into();
    pod["tolerations"] = json!([{"key": "node.kubernetes.io/not-ready", "operator": "Exists"}]);
    let pod: PodSpec = serde_json::from_value(pod).unwrap();
    assert!(pod.placement_of_successor().demands_nothing());
}
