//! Which platforms a pod may land on: the Nodes', `--platforms` and those that the pod names.

use futures::{StreamExt, stream};
use serde_json::{Value, json};

use super::{caveats, on, pod_of, request, resolve};
use crate::{
    scene::Scene,
    support::{
        api::*,
        cluster::{objects, rbac},
        *,
    },
};

/// An index that runs as root on s390x alone, and as a different user on each other platform.
fn root_on_s390x() -> Manifest {
    let users = [("linux/amd64", "1001"), ("linux/arm64", "1002"), ("linux/s390x", "0")];
    Manifest::index(users.map(|(platform, user)| on(platform).set("User", user.into()).build()))
}

fn node(name: &str, os: &str, architecture: &str) -> Value {
    let mut node = objects::object("Node", "", name);
    node["metadata"]["labels"] =
        json!({"kubernetes.io/os": os, "kubernetes.io/arch": architecture});
    node
}

/// A scene whose daemon may watch the Nodes, and whose repository `app` is public.
async fn watching_nodes(cluster: Cluster) -> Scene {
    let scene = Scene::on(cluster).await;
    scene.cluster.grant(&scene.account.user(), "", &rbac::WATCH_NODES).await;
    scene.registry.make_public("app");
    scene
}

/// An index with an image for `platform` alone.
fn push_only(scene: &Scene, platform: &str) -> String {
    let name = format!("app:{}", platform.replace('/', "-"));
    scene.registry.push(&name, &Manifest::index([on(platform).build()]))
}

async fn resolve_in(scene: &Scene, daemon: &Daemon, pod: &Value) -> ResolvePodResponse {
    resolve(daemon, ResolvePodRequest { namespace: scene.team.clone(), ..request(pod) }).await
}

fn requiring(mut pod: Value, architectures: &[&str]) -> Value {
    let rule = json!({"key": "kubernetes.io/arch", "operator": "In", "values": architectures});
    pod["spec"]["affinity"] = json!({"nodeAffinity": {
        "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [{"matchExpressions": [rule]}]},
    }});
    pod
}

#[tokio::test]
async fn answers_bindings_and_the_command_line_follow_the_clusters_nodes() {
    let Some(cluster) = Cluster::start().await else { return };
    cluster.apply(&node("first", "linux", "arm64")).await;
    let scene = watching_nodes(cluster).await;
    let (registry, team) = (&scene.registry, scene.team.as_str());
    let all = registry.push("app:all", &root_on_s390x());
    let amd64_only = push_only(&scene, "linux/amd64");
    scene.deploy(team, "web", &[&amd64_only], &[]).await;
    let daemon = scene.daemon(&[]).await;
    let ask = async |daemon: &Daemon, pod: Value| resolve_in(&scene, daemon, &pod).await;

    // The very first answer is for the cluster's own platform.
    let answer = daemon.config(&all, &anonymous()).await.unwrap();
    assert!(caveats(&answer.provenance).is_empty(), "{answer:?}");
    assert_eq!(answer.config.unwrap().user, "1002");
    let failure = ask(&daemon, pod_of(&[&amd64_only])).await.containers.remove(0).failure;
    assert_eq!(failure.unwrap().reason, "PLATFORM_NOT_FOUND");
    let binding = scene.settled(&daemon, team, 1).await.remove(0);
    assert_eq!(binding.failure.unwrap().reason, "PLATFORM_NOT_FOUND");

    assert_eq!(daemon.logged("cannot warm an image").await["workload"], "Deployment/web");

    let flags = ["--kubeconfig", &scene.account.kubeconfig, "--plain-http", &registry.host];
    let cli = Cli::new(&["get", &all, "-n", team]).args(&flags).json().await;
    assert_eq!(cli["config"]["user"], "1002");

    // What the pod names and what the flag states both count beside the Nodes.
    let named = ask(&daemon, requiring(pod_of(&[&all]), &["arm64", "s390x"])).await;
    assert_eq!(named.platforms, ["linux/arm64", "linux/s390x"]);
    assert_eq!(caveats(&named.containers[0].provenance), ["PLATFORMS_DIFFER"]);
    let with_pool = scene.daemon(&["--platforms", "linux/s390x"]).await;
    assert_eq!(ask(&with_pool, pod_of(&[&all])).await.platforms, ["linux/arm64", "linux/s390x"]);

    scene.cluster.apply(&node("second", "linux", "amd64")).await;
    until("the binding to be ready", async || {
        daemon.bindings(team).await.unwrap()[0].status() == BindingStatus::Ready
    })
    .await;
    assert_eq!(ask(&daemon, pod_of(&[&all])).await.platforms, ["linux/amd64", "linux/arm64"]);
    scene.cluster.delete("Node", "", "first").await;
    until("the platform to go", async || {
        ask(&daemon, pod_of(&[&all])).await.platforms == ["linux/amd64"]
    })
    .await;
}

#[tokio::test]
async fn pools_taints_names_and_runtime_classes_narrow_the_nodes() {
    let Some(cluster) = Cluster::start().await else { return };
    for (name, architecture) in [("x86", "amd64"), ("arm", "arm64"), ("z", "s390x")] {
        let mut node = node(name, "linux", architecture);
        node["metadata"]["labels"]["pool"] = name.into();
        if name == "z" {
            node["spec"] = json!({"taints": [{"key": "z", "effect": "NoSchedule"}]});
        }
        cluster.apply(&node).await;
    }
    let scheduling =
        json!({"nodeSelector": {"pool": "z"}, "tolerations": [{"key": "z", "operator": "Exists"}]});
    let class =
        json!({"metadata": {"name": "mainframe"}, "handler": "runc", "scheduling": scheduling});
    cluster.post("/apis/node.k8s.io/v1/runtimeclasses", &class).await;
    let scene = watching_nodes(cluster).await;
    let (registry, team) = (&scene.registry, scene.team.as_str());
    let all = registry.push("app:all", &root_on_s390x());
    let amd64_only = push_only(&scene, "linux/amd64");
    let mut spec = objects::pod_spec(&[&amd64_only], &[]);
    spec["nodeSelector"] = json!({"pool": "arm"});
    scene.cluster.apply(&objects::workload("Deployment", team, "web", spec)).await;
    let daemon = scene.daemon(&[]).await;
    let ask = async |image: &str, field: &str, value: Value| {
        let mut pod = pod_of(&[image]);
        pod["spec"][field] = value;
        resolve_in(&scene, &daemon, &pod).await
    };

    for (field, value, platforms, uid) in [
        ("nodeSelector", json!({}), "linux/amd64 linux/arm64", None),
        ("nodeSelector", json!({"pool": "arm"}), "linux/arm64", Some(1002)),
        ("nodeName", json!("z"), "linux/s390x", Some(0)),
        ("runtimeClassName", json!("mainframe"), "linux/s390x", Some(0)),
        ("tolerations", json!([{"key": "z"}]), "linux/amd64 linux/arm64 linux/s390x", None),
    ] {
        let answer = ask(&all, field, value).await;
        assert_eq!(
            (&*answer.platforms.join(" "), answer.containers[0].uid),
            (platforms, uid),
            "{field}"
        );
    }

    let mixed = ask(&amd64_only, "nodeSelector", json!({})).await.containers.remove(0);
    let warnings = mixed.provenance.unwrap().warnings;
    assert_eq!(warnings, ["the pod may land on linux/arm64, for which the image has nothing"]);

    // A pool at zero may be of a platform that the cluster has never had.
    let riscv_only = push_only(&scene, "linux/riscv64");
    let at_zero = ask(&riscv_only, "nodeSelector", json!({"pool": "new"})).await;
    assert_eq!(at_zero.platforms, ["linux/riscv64"]);
    assert!(caveats(&at_zero.containers[0].provenance).is_empty(), "{at_zero:?}");

    let binding = scene.settled(&daemon, team, 1).await.remove(0);
    assert_eq!(binding.failure.unwrap().reason, "PLATFORM_NOT_FOUND");
    let mut relabelled = node("x86", "linux", "amd64");
    relabelled["metadata"]["labels"]["pool"] = "arm".into();
    scene.cluster.apply(&relabelled).await;
    until("the binding to be ready", async || {
        daemon.metric("imgmeta_bindings", &[("state", "ready")]).await == 1.
    })
    .await;

    // A Deployment's pods can keep to the amd64 Node, and a DaemonSet's cannot.
    let agent = objects::pod_spec(&[&amd64_only], &[]);
    scene.cluster.apply(&objects::workload("DaemonSet", team, "agent", agent)).await;
    let bindings = scene.settled(&daemon, team, 2).await;
    assert!(bindings[0].failure.as_ref().unwrap().message.contains("linux/arm64"), "{bindings:?}");
    assert_eq!(bindings[1].status(), BindingStatus::Ready);
}

#[tokio::test]
async fn a_pool_at_zero_is_judged_by_the_usual_platforms_and_the_rest_leave_no_caveat() {
    let Some(cluster) = Cluster::start().await else { return };
    cluster.apply(&node("system", "linux", "amd64")).await;
    let scene = watching_nodes(cluster).await;
    let platforms = ["linux/amd64", "linux/arm64", "linux/s390x"];
    let index = Manifest::index(platforms.map(|platform| on(platform).build()));
    let user_on_amd64 = on("linux/amd64").set("User", "1000".into()).build();
    let root_on_arm64 = Manifest::index([user_on_amd64, on("linux/arm64").build()]);
    let mut pod = pod_of(&[
        &scene.registry.push("app:1", &index),
        &scene.registry.push("app:2", &root_on_arm64),
    ]);
    pod["spec"]["nodeSelector"] = json!({"pool": "graviton"});
    pod["spec"]["containers"][1]["securityContext"] = json!({"runAsNonRoot": true});

    let answer = resolve_in(&scene, &scene.daemon(&[]).await, &pod).await;
    assert_eq!(answer.platforms, platforms[..2]);
    // Nothing is refused for a platform that is only a guess.
    assert_eq!(answer.containers[1].failure, None);
    assert_eq!(caveats(&answer.containers[1].provenance), ["PLATFORMS_DIFFER"]);
    assert!(caveats(&answer.containers[0].provenance).is_empty(), "{answer:?}");
}

#[tokio::test]
async fn with_neither_nodes_nor_the_flag_an_unread_platform_has_a_caveat_and_fails_nothing() {
    let registry = Registry::start(Auth::Anonymous);
    let all = registry.push("app:all", &root_on_s390x());
    let s390x_only = registry.push("app:s390x", &Manifest::index([on("linux/s390x").build()]));
    let daemon = Daemon::start(&[]).await;

    let answer = daemon.config(&all, &anonymous()).await.unwrap();
    assert_eq!(caveats(&answer.provenance), ["PLATFORM_UNREAD"]);
    let plain = GetImageConfigRequest::new(&all, &anonymous());
    for certain in [
        GetImageConfigRequest { platform: "linux/amd64".into(), ..plain.clone() },
        GetImageConfigRequest { all_platforms: true, ..plain },
    ] {
        assert!(caveats(&daemon.get(certain).await.unwrap().provenance).is_empty());
    }

    let pod = resolve(&daemon, request(&pod_of(&[&all]))).await;
    assert_eq!(pod.platforms, ["linux/amd64", "linux/arm64", "linux/s390x"]);
    let unread = &pod.containers[0].provenance.as_ref().unwrap().caveats[0];
    assert!(unread.reason == "PLATFORM_UNREAD" && unread.message.contains("s390x"), "{unread:?}");
    let confined = resolve(&daemon, request(&requiring(pod_of(&[&all]), &["amd64"]))).await;
    assert!(caveats(&confined.containers[0].provenance).is_empty());
    let both = resolve(&daemon, request(&pod_of(&[&all, &s390x_only]))).await;
    assert_eq!((&both.containers[1].failure, both.platforms), (&None, vec!["linux/s390x".into()]));

    let stated = Daemon::start(&["--platforms", "linux/amd64"]).await;
    assert!(caveats(&stated.config(&all, &anonymous()).await.unwrap().provenance).is_empty());
}

#[tokio::test]
#[ignore = "creating 5,000 Nodes takes minutes"]
async fn watching_5000_nodes_costs_under_8_mib() {
    let Some(cluster) = Cluster::start().await else { return };
    // A kubelet reports up to 50 images, which are most of a real Node's size.
    let image = |n| json!({"names": [format!("r.example/app-{n}@{}", sha256("")), format!("r.example/app-{n}:1.0.0")], "sizeBytes": 1});
    let status = json!({"images": Vec::from_iter((0..50).map(image))});
    let create = async |n: usize| {
        let mut node =
            node(&format!("node-{n}"), "linux", if n == 4999 { "s390x" } else { "arm64" });
        // As on a cloud with Node Feature Discovery: two labels of its own, and fifty in common.
        let labels = &mut node["metadata"]["labels"];
        labels["kubernetes.io/hostname"] = format!("ip-10-0-{n}.eu-west-1.compute.internal").into();
        labels["cloud.example/instance-id"] = format!("i-{n:017x}").into();
        for feature in 0..50 {
            labels[format!("feature.node.kubernetes.io/cpu-cpuid.F{feature}")] = "true".into();
        }
        node["status"] = status.clone();
        cluster.post("/api/v1/nodes", &node).await;
    };
    stream::iter(0..5000).for_each_concurrent(8, create).await;
    let account =
        cluster.account(&[], &[&rbac::WATCH_NODES[..], &[rbac::READ_SECRETS]].concat()).await;
    let registry = Registry::start(Auth::Anonymous);
    let pod = pod_of(&[&registry.push("app:1", &root_on_s390x())]);

    let peak_kib = async |flag: &str| {
        let flags = ["--no-watch", "--plain-http", &registry.host, flag];
        let daemon = account.daemon().args(&flags).start().await;
        until("the platforms", async || {
            resolve(&daemon, request(&pod)).await.platforms == ["linux/arm64", "linux/s390x"]
                || flag == "--no-nodes"
        })
        .await;
        let status = std::fs::read_to_string(format!("/proc/{}/status", daemon.process.id()));
        let peak =
            status.unwrap().lines().find_map(|line| Some(line.strip_prefix("VmHWM:")?.to_owned()));
        peak.unwrap().trim_end_matches("kB").trim().parse::<u64>().unwrap()
    };
    let without = peak_kib("--no-nodes").await;
    let with = peak_kib("--no-warm").await;
    println!("peak resident memory: {with} KiB with the watch, {without} KiB without");
    assert!(with < without + (8 << 10));
}
