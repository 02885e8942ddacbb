//! Each container's user, and `runAsNonRoot`.

use serde_json::{Value, json};

use super::{caveats, on, pod_of, request, resolve};
use crate::{
    scene::Scene,
    support::{api::*, cluster::objects, *},
};

fn running_as(user: &str) -> Manifest {
    on("linux/amd64").set("User", user.into()).build()
}

#[tokio::test]
async fn run_as_non_root_fails_what_the_kubelet_would_not_start() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), Daemon::start(&[]).await);
    let non_root = json!({"runAsNonRoot": true});
    let root_on_arm64 = Manifest::index([running_as("1000"), on("linux/arm64").build()]);
    let cases = [
        (running_as(""), &non_root, Value::Null, Some("runs as root")),
        (running_as("0:1000"), &non_root, Value::Null, Some("runs as root")),
        (running_as("app"), &Value::Null, non_root.clone(), Some("is a name")),
        (running_as("1000"), &non_root, json!({"runAsUser": 0}), Some("runAsUser is 0")),
        (root_on_arm64, &non_root, Value::Null, Some("linux/arm64 image runs as root")),
        (running_as("1000:root"), &non_root, Value::Null, None),
        (running_as("app"), &non_root, json!({"runAsUser": 7}), None),
        (running_as("0"), &non_root, json!({"runAsNonRoot": false}), None),
    ];
    for (n, (image, of_pod, of_container, cause)) in cases.into_iter().enumerate() {
        let mut pod = pod_of(&[&registry.push(&format!("app:{n}"), &image)]);
        pod["spec"]["securityContext"] = of_pod.clone();
        pod["spec"]["containers"][0]["securityContext"] = of_container;
        let failure = resolve(&daemon, request(&pod)).await.containers.remove(0).failure;
        assert_eq!(failure.is_some(), cause.is_some(), "{pod}: {failure:?}");
        if let Some((failure, cause)) = failure.zip(cause) {
            assert!(
                failure.reason == "RUNS_AS_ROOT" && failure.message.contains(cause),
                "{failure:?}"
            );
        }
    }
}

#[tokio::test]
async fn a_container_has_its_uid_unless_only_passwd_knows_it_or_its_platforms_differ() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), Daemon::start(&[]).await);
    let beside_arm64 = |user: &str| {
        Manifest::index([running_as("1000:1"), on("linux/arm64").set("User", user.into()).build()])
    };
    let cases = [
        (running_as(""), None, (Some(0), false), 0),
        (running_as("root"), None, (None, true), 0),
        (running_as("app"), Some(7), (Some(7), false), 0),
        (beside_arm64("1000:2"), None, (Some(1000), false), 0),
        (beside_arm64("0"), None, (None, false), 1),
    ];
    for (n, (image, run_as_user, expected, caveat_count)) in cases.into_iter().enumerate() {
        let mut pod = pod_of(&[&registry.push(&format!("app:{n}"), &image)]);
        pod["spec"]["securityContext"] = json!({"runAsUser": run_as_user});
        let container = resolve(&daemon, request(&pod)).await.containers.remove(0);
        assert_eq!((container.uid, container.uid_in_passwd), expected, "{pod}");
        assert_eq!(caveats(&container.provenance).len(), caveat_count, "{pod}");
    }
}

#[tokio::test]
async fn a_binding_fails_if_its_containers_own_settings_start_no_process() {
    let Some(scene) = Scene::new().await else { return };
    scene.registry.make_public("app");
    let mut spec = objects::pod_spec(&[&scene.registry.push("app:1", &running_as("1"))], &[]);
    spec["containers"][0]["workingDir"] = "srv".into();
    scene.cluster.apply(&objects::workload("Deployment", &scene.team, "web", spec)).await;
    let binding = scene.settled(&scene.daemon(&[]).await, &scene.team, 1).await.remove(0);
    assert!(binding.failure.unwrap().message.contains("workingDir"));
}

#[tokio::test]
async fn a_binding_fails_under_run_as_non_root_unless_admission_gives_its_pods_a_user() {
    let Some(scene) = Scene::new().await else { return };
    scene.registry.make_public("app");
    let mut spec = objects::pod_spec(&[&scene.registry.push("app:1", &running_as("app"))], &[]);
    spec["securityContext"] = json!({"runAsNonRoot": true});
    let set = objects::workload("StatefulSet", &scene.team, "db", spec.clone());
    let set = scene.cluster.apply(&set).await;
    let daemon = scene.daemon(&[]).await;
    let binding = scene.settled(&daemon, &scene.team, 1).await.remove(0);
    assert_eq!(binding.status(), BindingStatus::Failing);
    assert_eq!(binding.failure.unwrap().reason, "RUNS_AS_ROOT");

    spec["securityContext"]["runAsUser"] = 1_000_680_000.into();
    let pod = objects::workload("Pod", &scene.team, "db-0", spec);
    scene.cluster.apply(&objects::owned_by(&set, pod)).await;
    until("the binding to be ready", async || {
        daemon.bindings(&scene.team).await.unwrap()[0].status() == BindingStatus::Ready
    })
    .await;
}

#[tokio::test]
async fn an_image_does_not_escape_the_rules_for_linux_by_claiming_to_be_for_windows() {
    let registry = Registry::start(Auth::Anonymous);
    let daemon = Daemon::start(&["--platforms", "linux/amd64,windows/amd64"]).await;
    let image = on("windows/amd64").set("User", "0".into()).build();
    let mut pod = pod_of(&[&registry.push("app:1", &image)]);
    let anywhere = resolve(&daemon, request(&pod)).await;
    assert_eq!(caveats(&anywhere.containers[0].provenance), ["AMBIGUOUS_IMAGE"]);
    assert_eq!(anywhere.containers[0].uid, None);
    pod["spec"]["os"] = json!({"name": "linux"});
    assert_eq!(resolve(&daemon, request(&pod)).await.containers[0].uid, Some(0));
    pod["spec"]["os"] = json!({"name": "windows"});
    assert!(caveats(&resolve(&daemon, request(&pod)).await.containers[0].provenance).is_empty());
}

#[tokio::test]
async fn on_windows_run_as_non_root_fails_only_the_administrator() {
    const ADMIN: &str = "ContainerAdministrator";
    let registry = Registry::start(Auth::Anonymous);
    let daemon = Daemon::start(&["--platforms", "windows/amd64"]).await;
    let named = |name: &str| json!({"windowsOptions": {"runAsUserName": name}});
    for (image_user, of_pod, of_container, cause) in [
        ("ContainerUser", json!({}), json!({}), None),
        ("", json!({}), json!({}), None),
        (ADMIN, json!({}), json!({}), Some("the image's user is")),
        (ADMIN, json!({"runAsUser": 1000}), json!({}), Some("the image's user is")),
        (ADMIN, named("ContainerUser"), json!({}), None),
        ("ContainerUser", named("containeradministrator"), json!({}), Some("runAsUserName is")),
        ("ContainerUser", named(ADMIN), named("ContainerUser"), None),
        (ADMIN, named(ADMIN), json!({"runAsNonRoot": false}), None),
    ] {
        let image = on("windows/amd64").set("User", image_user.into()).build();
        let mut pod = pod_of(&[&registry.push("app:1", &image)]);
        pod["spec"]["securityContext"] = of_pod;
        pod["spec"]["securityContext"]["runAsNonRoot"] = true.into();
        pod["spec"]["containers"][0]["securityContext"] = of_container;
        match (resolve(&daemon, request(&pod)).await.containers.remove(0).failure, cause) {
            (None, None) => {}
            (Some(failure), Some(cause)) if failure.reason == "RUNS_AS_ROOT" => {
                assert!(failure.message.contains(cause), "{failure:?}");
            }
            other => panic!("{other:?} for {pod}"),
        }
    }
}
