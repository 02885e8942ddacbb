//! A binding says what a new pod would meet, whatever admission and the node make of its template.

use super::*;

impl Scene {
    /// A Deployment in `team` with its ReplicaSet, which is returned.
    async fn roll_out(&self, name: &str, revision: u32, spec: &Value) -> Value {
        let deployment = objects::workload("Deployment", &self.team, name, spec.clone());
        let deployment = self.cluster.apply(&deployment).await;
        let name = format!("{name}-{revision}");
        let set = objects::workload("ReplicaSet", &self.team, &name, spec.clone());
        self.cluster.apply(&owned_by(&deployment, set)).await
    }
}

/// `owner`, as if its template were what admission makes of it.
fn admitted(owner: &Value, field: &str, value: Value) -> Value {
    let mut owner = owner.clone();
    owner["spec"]["template"]["spec"]["containers"][0][field] = value;
    owner
}

async fn check(daemon: &Daemon, namespace: &str, flag: &str) -> Output {
    daemon.cli(&["images", "-n", namespace, flag, "--check", "-o", "name"]).run().await
}

const PLATFORMS: [&str; 2] = ["--platforms", "linux/amd64,linux/arm64"];

#[tokio::test]
async fn pinned_pods_give_the_same_rows_and_series_as_plain_ones() {
    let Some(scene) = Scene::new().await else { return };
    let (team, index) = (&scene.team, Manifest::multi_platform("/app"));
    let (image, digest) = (scene.registry.push_for(&["alice"], "app:v1", &index), index.digest());
    scene.login(team, "pull", "alice").await;
    let set = scene.roll_out("web", 1, &pod_spec(&[&image], &["pull"])).await;
    // Some webhooks drop the tag.
    let untagged = scene.registry.reference("app");
    for (n, name) in [&image, &image, &untagged].into_iter().enumerate() {
        let pinned = admitted(&set, "image", format!("{name}@{digest}").into());
        scene.run_pod(&pinned, &format!("web-{n}"), running(&digest)).await;
    }
    let daemon = scene.daemon(&["--workload-metrics"]).await;

    let web = scene.settled(&daemon, team, 1).await.remove(0);
    assert_eq!(
        (&web.image, web.running),
        (&image, vec![RunningImage { digest, count: 3, drifted: false }])
    );
    assert_eq!(gauge(&daemon, "ready").await, 1);
    let ready =
        async || daemon.metric("imgmeta_workload_image_status", &[("status", "ready")]).await;
    until("one series", async || ready().await == 1.).await;
    assert_eq!(daemon.metric("imgmeta_workload_image_status", &[]).await, 1.);
}

#[tokio::test]
async fn where_admission_replaces_an_image_the_pods_image_counts() {
    let Some(scene) = Scene::new().await else { return };
    let (team, proxy) = (&scene.team, Manifest::image("/proxy"));
    let image = scene.registry.push_for(&["alice"], "proxy:1", &proxy);
    scene.login(team, "pull", "alice").await;
    let set = scene.roll_out("gateway", 1, &pod_spec(&[&format!("{image}-auto")], &["pull"])).await;
    let injected = admitted(&set, "image", image.clone().into());
    scene.run_pod(&injected, "gateway-a", running(&proxy.digest())).await;
    let daemon = scene.daemon(&PLATFORMS).await;

    let gateway = scene.settled(&daemon, team, 1).await.remove(0);
    assert_eq!((gateway.status(), &gateway.image), (BindingStatus::Ready, &image));
    assert_eq!((&*gateway.workload.unwrap().kind, gateway.running.len()), ("Deployment", 1));
    assert_eq!(check(&daemon, team, "--failing").await.code, Some(0));

    // A new template that cannot be pulled is listed while the last revision's pod runs on.
    scene.roll_out("gateway", 2, &pod_spec(&[&format!("{image}-typo")], &["pull"])).await;
    scene.settled(&daemon, team, 2).await;
    let failing = check(&daemon, team, "--failing").await;
    assert_eq!((failing.code, &*failing.stdout), (Some(6), "deployment.apps/gateway\n"));
}

#[tokio::test]
async fn a_stateful_sets_old_pod_does_not_vouch_for_its_new_template() {
    let Some(scene) = Scene::new().await else { return };
    let (team, old) = (&scene.team, scene.push("alice", "db:1"));
    scene.login(team, "pull", "alice").await;
    let spec = pod_spec(&[&format!("{old}-typo")], &["pull"]);
    let set = scene.cluster.apply(&objects::workload("StatefulSet", team, "db", spec)).await;
    let mut status = objects::object("StatefulSet", team, "db");
    status["status"] = json!({"replicas": 1, "observedGeneration": 1, "updateRevision": "new"});
    scene.cluster.apply_to(&status, "/status").await;
    let pod = |revision: &str| {
        let mut pod = objects::workload("Pod", team, "db-0", pod_spec(&[&old], &["pull"]));
        pod["metadata"]["labels"] = json!({"controller-revision-hash": revision});
        owned_by(&set, pod)
    };
    scene.cluster.apply(&pod("old")).await;
    let daemon = scene.daemon(&PLATFORMS).await;
    scene.settled(&daemon, team, 2).await;
    assert_eq!(check(&daemon, team, "--failing").await.stdout, "statefulset.apps/db\n");

    scene.cluster.apply(&pod("new")).await;
    assert_eq!(scene.settled(&daemon, team, 1).await[0].image, old);
}

#[tokio::test]
async fn for_an_image_that_is_never_pulled_only_the_kubelets_word_counts() {
    let Some(scene) = Scene::new().await else { return };
    let (team, other_image) = (&scene.team, scene.push("alice", "app:other"));
    scene.login(team, "pull", "alice").await;
    let never = |image: &str| {
        let mut spec = pod_spec(&[image], &["pull"]);
        spec["containers"][0]["imagePullPolicy"] = "Never".into();
        spec
    };
    for (name, image) in
        [("absent", &scene.registry.reference("app:absent")), ("other", &other_image)]
    {
        let set = scene.roll_out(name, 1, &never(image)).await;
        scene.run_pod(&set, name, running(&sha256("preloaded"))).await;
    }
    let daemon = scene.daemon(&PLATFORMS).await;
    for flag in ["--failing", "--drifted"] {
        let output = check(&daemon, team, flag).await;
        assert_eq!((output.code, &*output.stderr), (Some(0), ""), "{output:?}");
    }
    assert_eq!(gauge(&daemon, "failing").await, 0);

    // The registry has this one, and the node does not.
    let set = scene.roll_out("a-stuck", 1, &never(&other_image)).await;
    until("its binding", async || daemon.bindings(team).await.unwrap().len() == 3).await;
    assert_eq!(check(&daemon, team, "--failing").await.code, Some(5));
    let waiting = json!({"imageID": "", "state": {"waiting": {"reason": "ErrImageNeverPull"}}});
    scene.run_pod(&set, "stuck", waiting).await;
    let stuck = first_binding(&daemon, team, |one| one.failure.is_some()).await;
    assert!(stuck.failure.unwrap().message.contains("Never"));
}

#[tokio::test]
async fn the_user_is_the_containers_on_every_platform_that_it_may_land_on() {
    let Some(scene) = Scene::new().await else { return };
    let team = &scene.team;
    scene.login(team, "pull", "alice").await;
    let cases = [
        ("a-unset", ["", ""], json!({}), "0", Some(true)),
        (
            "b-forced-root",
            ["1000", "1000"],
            json!({"securityContext": {"runAsUser": 0}}),
            "0",
            Some(true),
        ),
        (
            "c-overridden",
            ["root", "root"],
            json!({"securityContext": {"runAsUser": 7}}),
            "7",
            Some(false),
        ),
        ("d-mixed", ["1000:0", "0"], json!({}), "0,1000", Some(true)),
        (
            "e-kept-off",
            ["1000", "0"],
            json!({"nodeSelector": {"kubernetes.io/arch": "amd64"}}),
            "1000",
            Some(false),
        ),
        ("f-named", ["app", "app"], json!({}), "app", None),
        ("g-named-root", ["root:root", "root"], json!({}), "root", Some(true)),
        ("h-admitted", ["", ""], json!({}), "1000660000", Some(false)),
    ];
    for (name, users, more, ..) in &cases {
        let images = ["linux/amd64", "linux/arm64"].into_iter().zip(users);
        let images = images.map(|(platform, user)| {
            Image::new("/app").platform(platform).set("User", (*user).into()).build()
        });
        let index = Manifest::index(Vec::from_iter(images));
        let image = scene.registry.push_for(&["alice"], &format!("{name}:v1"), &index);
        let mut spec = pod_spec(&[&image], &["pull"]);
        spec.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        let set = scene.roll_out(name, 1, &spec).await;
        if *name == "h-admitted" {
            let set = admitted(&set, "securityContext", json!({"runAsUser": 1_000_660_000}));
            scene.run_pod(&set, name, running(&index.digest())).await;
        }
    }
    let daemon = scene.daemon(&PLATFORMS).await;

    let bindings = scene.settled(&daemon, team, cases.len()).await;
    for (binding, (name, _, _, user, root)) in bindings.iter().zip(cases) {
        assert_eq!((&*binding.user, binding.root), (user, root), "{name}");
    }
}

#[tokio::test]
async fn an_operators_bundle_is_ready_on_any_platform() {
    let Some(scene) = Scene::new().await else { return };
    let team = &scene.team;
    let labels = json!({"operators.operatorframework.io.bundle.mediatype.v1": "registry+v1"});
    let push = |name, manifest: &Manifest| scene.registry.push_for(&["alice"], name, manifest);
    let bundle = push("bundle:v1", &Image::new("/none").set("Labels", labels).build());
    let (program, tool) = (push("app:v1", &Manifest::image("/app")), scene.push("alice", "opm:v1"));
    scene.login(team, "pull", "alice").await;
    for (kind, name, image) in [("Job", "bundle", &bundle), ("Job", "program", &program)] {
        let mut spec = pod_spec(&[image, &tool], &["pull"]);
        spec["containers"][0]["command"] = json!(["/util/cpb", "/bundle"]);
        spec["nodeSelector"] = json!({"kubernetes.io/arch": "arm64"});
        scene.cluster.apply(&objects::workload(kind, team, name, spec)).await;
    }
    let daemon = scene.daemon(&PLATFORMS).await;

    scene.settled(&daemon, team, 4).await;
    assert_eq!(check(&daemon, team, "--failing").await.stdout, "job.batch/program\n");
    assert_eq!(gauge(&daemon, "failing").await, 1);
    let missing = check(&daemon, team, "--missing-platform=linux/arm64").await;
    assert_eq!(missing.stdout, "job.batch/program\n");
}
