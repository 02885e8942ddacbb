//! `ResolvePod`: one call for every container of an admitted pod.

use serde_json::{Value, json};
use tonic::Code;

use crate::{
    scene::Scene,
    support::{api::*, cluster::objects::pod_spec, *},
};

async fn resolve(scene: &Scene, daemon: &Daemon, spec: Value) -> Vec<ResolvedContainer> {
    daemon.resolve_pod(&scene.team, &json!({"spec": spec})).await.unwrap()
}

fn publish(scene: &Scene, name: &str, manifest: &Manifest) -> String {
    scene.registry.make_public(name.split(':').next().unwrap());
    scene.registry.push(name, manifest)
}

#[tokio::test]
async fn containers_are_resolved_together_and_fail_alone() {
    let Some(scene) = Scene::new().await else { return };
    let [app, init, debug] =
        ["app:v1", "init:v1", "debug:v1"].map(|name| scene.push("alice", name));
    let foreign = scene.push("bob", "foreign:v1");
    scene.login(&scene.team, "pull", "alice").await;
    scene.cluster.service_account(&scene.team, "web", &["pull"]).await;
    let daemon = scene.daemon(&["--registry-timeout", "1m"]).await;
    let pod = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"generateName": "web-", "creationTimestamp": null},
        "spec": {
            "serviceAccountName": "web",
            "fieldOfAFutureRelease": {"a": [1]},
            "ephemeralContainers": [{"name": "debug", "image": debug}],
            "containers": [
                {"name": "foreign", "image": foreign},
                {"name": "app", "image": app, "anotherNewField": true},
                {"name": "typo", "image": scene.registry.reference("App")},
            ],
            "initContainers": [{"name": "init", "image": init}],
        },
    });

    // None is answered until all three have been asked for.
    let gate = scene.registry.hold(|request| request.is_pull() && request.reference == "v1");
    let (containers, ()) = tokio::join!(daemon.resolve_pod(&scene.team, &pod), async {
        gate.reached_by(3).await;
        gate.open();
    });
    let containers = containers.unwrap();
    let outcome = |c: &ResolvedContainer| match &c.failure {
        Some(failure) => format!("{}: {}", c.name, failure.reason),
        None => format!("{}: {}", c.name, c.command.join(" ")),
    };
    let expected = [
        "init: /init:v1",
        "foreign: CREDENTIALS_REJECTED",
        "app: /app:v1",
        "typo: INVALID_REFERENCE",
        "debug: /debug:v1",
    ];
    assert_eq!(containers.iter().map(outcome).collect::<Vec<_>>(), expected);
    let digest = Manifest::multi_platform("/app:v1").digest();
    assert_eq!(containers[2].pinned_reference, format!("{app}@{digest}"));
    assert_eq!(containers[2].config.as_ref().unwrap().entrypoint, ["/app:v1"]);
    assert_eq!(containers[2].credential().secret, format!("{}/pull", scene.team));
}

#[tokio::test]
async fn the_command_follows_kubernetes_and_only_the_images_dollars_are_doubled() {
    let Some(scene) = Scene::new().await else { return };
    let image = |name, entrypoint: Value| {
        let image = Image::new("").set("Entrypoint", entrypoint).set("Cmd", json!(["$(CMD)"]));
        publish(&scene, name, &image.build())
    };
    let (app, blank) = (image("app:v1", json!(["sh", "$$"])), image("blank:v1", json!([""])));
    let daemon = scene.daemon(&[]).await;

    for (image, mut container, expected) in [
        (&app, json!({}), &["sh", "$$$$", "$$(CMD)"][..]),
        (&app, json!({"command": [], "args": []}), &["sh", "$$$$", "$$(CMD)"]),
        (&app, json!({"args": ["$(ARG)"]}), &["sh", "$$$$", "$(ARG)"]),
        (&app, json!({"command": ["$(OWN)"]}), &["$(OWN)"]),
        (&app, json!({"command": ["$(OWN)"], "args": ["$$"]}), &["$(OWN)", "$$"]),
        (&blank, json!({}), &["$$(CMD)"]),
    ] {
        (container["name"], container["image"]) = ("c".into(), image.as_str().into());
        let resolved = resolve(&scene, &daemon, json!({"containers": [container]})).await;
        assert_eq!(resolved[0].command, expected, "{container}");
    }

    let silent =
        publish(&scene, "silent:v1", &Image::new("").set("Entrypoint", Value::Null).build());
    let resolved = resolve(&scene, &daemon, pod_spec(&[&silent], &[])).await;
    assert!(resolved[0].command.is_empty() && resolved[0].failure.is_some(), "{resolved:?}");
}

#[tokio::test]
async fn pull_policy_always_asks_the_registry_again() {
    let Some(scene) = Scene::new().await else { return };
    let daemon = scene.daemon(&[]).await;
    for (name, policy, expected) in [
        ("a:v1", json!("IfNotPresent"), "/old"),
        ("b:v1", json!("Always"), "/new"),
        ("c:v1", Value::Null, "/old"),
        // Kubernetes' default for this tag is Always.
        ("d:latest", Value::Null, "/new"),
    ] {
        let mut spec = pod_spec(&[&publish(&scene, name, &Manifest::image("/old"))], &[]);
        spec["containers"][0]["imagePullPolicy"] = policy;
        resolve(&scene, &daemon, spec.clone()).await;
        scene.registry.push(name, &Manifest::image("/new"));
        assert_eq!(resolve(&scene, &daemon, spec).await[0].command, [expected], "{name}");
    }
}

#[tokio::test]
async fn node_constraints_pick_the_platform_and_otherwise_platforms_are_compared() {
    let Some(scene) = Scene::new().await else { return };
    let platforms = ["linux/amd64", "linux/arm64", "linux/s390x", "windows/amd64"];
    let index = Manifest::index(platforms.map(|p| Image::new(p).platform(p).build()));
    let differing = publish(&scene, "differing:v1", &index);
    let alike = publish(&scene, "alike:v1", &Manifest::multi_platform("/app"));
    let daemon = scene.daemon(&[]).await;
    let selector = |label: &str, value: &str| ("nodeSelector", json!({label: value}));
    let affinity = |operator: &str, values: &[&str]| {
        let rule = json!({"key": "kubernetes.io/arch", "operator": operator, "values": values});
        let terms = json!({"nodeSelectorTerms": [{"matchExpressions": [rule]}]});
        let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": terms});
        ("affinity", json!({"nodeAffinity": required}))
    };

    for (image, (field, constraint), command, agree) in [
        (&alike, selector("zone", "a"), "/app", true),
        (&differing, selector("zone", "a"), "linux/amd64", false),
        (&differing, selector("kubernetes.io/arch", "arm64"), "linux/arm64", true),
        (&differing, selector("kubernetes.io/arch", "s390x"), "linux/s390x", true),
        (&differing, selector("kubernetes.io/os", "windows"), "windows/amd64", true),
        (&differing, affinity("In", &["arm64"]), "linux/arm64", true),
        (&differing, affinity("NotIn", &["amd64"]), "linux/arm64", true),
        (&differing, affinity("In", &["arm64", "amd64"]), "linux/amd64", false),
    ] {
        let mut spec = pod_spec(&[image], &[]);
        spec[field] = constraint;
        let resolved = resolve(&scene, &daemon, spec.clone()).await.remove(0);
        assert_eq!(
            (&*resolved.command.join(" "), resolved.platforms_agree),
            (command, agree),
            "{spec}"
        );
    }

    let mut spec = pod_spec(&[&alike], &[]);
    spec["nodeSelector"] = selector("kubernetes.io/arch", "s390x").1;
    let failure = resolve(&scene, &daemon, spec).await.remove(0).failure;
    assert_eq!(failure.unwrap().reason, "PLATFORM_NOT_FOUND");
}

#[tokio::test]
async fn a_pod_of_another_namespace_and_what_is_no_pod_are_invalid() {
    let Some(scene) = Scene::new().await else { return };
    let image = scene.push("alice", "app:v1");
    scene.login(&scene.other, "pull", "alice").await;
    let daemon = scene.daemon(&[]).await;

    let pod =
        json!({"metadata": {"namespace": scene.other}, "spec": pod_spec(&[&image], &["pull"])});
    daemon
        .resolve_pod(&scene.team, &pod)
        .await
        .fails_with(Code::InvalidArgument, "INVALID_REQUEST");
    assert_eq!(scene.registry.count(|request| request.is_from("alice")), 0);

    for not_a_pod in [json!("text"), json!({"spec": {"containers": 3}}), json!({"kind": "Service"})]
    {
        let answer = daemon.resolve_pod(&scene.team, &not_a_pod).await;
        answer.fails_with(Code::InvalidArgument, "INVALID_REQUEST");
    }
}

#[tokio::test]
async fn a_container_that_misses_the_deadline_fails_alone() {
    let Some(scene) = Scene::new().await else { return };
    let [quick, slow] =
        ["quick:v1", "slow:v1"].map(|n| publish(&scene, n, &Manifest::image("/app")));
    let daemon = scene.daemon(&["--registry-timeout", "5m"]).await;
    resolve(&scene, &daemon, pod_spec(&[&quick], &[])).await;
    let _gate = scene.registry.hold(|request| request.repository == "slow");

    let pod_json = json!({"spec": pod_spec(&[&quick, &slow], &[])}).to_string().into();
    let mut request = tonic::Request::new(ResolvePodRequest {
        namespace: scene.team.clone(),
        pod_json,
        ..Default::default()
    });
    request.set_timeout(std::time::Duration::from_secs(4));
    let containers = daemon.client().resolve_pod(request).await.unwrap().into_inner().containers;
    assert_eq!(containers[0].command, ["/app"]);
    assert_eq!(containers[1].failure.as_ref().unwrap().reason, "REGISTRY_UNAVAILABLE");
}
