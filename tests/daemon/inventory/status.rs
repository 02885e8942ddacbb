//! Ready means that a new pod would pull and run.

use tonic::Code;

use super::*;

#[tokio::test]
async fn an_image_that_no_node_can_run_is_not_ready() {
    let Some(scene) = Scene::new().await else { return };
    let (registry, team) = (&scene.registry, &scene.team);
    let s390x = || Image::new("/app").platform("linux/s390x").build();
    let manifests = [
        ("no-config", Manifest::image("/app")),
        ("no-child", Manifest::index([Manifest::image("/app")])),
        ("no-storage", Manifest::image("/app")),
        ("s390x", s390x()),
        ("s390x-index", Manifest::index([s390x()])),
        ("half", Manifest::multi_platform("/app")),
    ];
    let arm64 = manifests[5].1.children[1].digest();
    registry.replace(move |request| {
        let status = match (&*request.repository, request.kind) {
            ("no-config", Kind::Blob) => 404,
            ("no-child", Kind::Manifest) if request.reference != "v1" => 404,
            ("half", Kind::Manifest) if request.reference == arm64 => 404,
            ("no-storage", Kind::Blob) => 503,
            _ => return None,
        };
        http::StatusCode::from_u16(status).ok()
    });
    let images =
        manifests.map(|(name, one)| registry.push_for(&["alice"], &format!("{name}:v1"), &one));
    scene.login(team, "pull", "alice").await;
    scene.deploy_all(team, "web", &images).await;
    let daemon = scene.daemon(&["--platforms", "linux/amd64,linux/arm64"]).await;

    let bindings = scene.settled(&daemon, team, 6).await;
    let reasons = Vec::from_iter(bindings[..5].iter().map(|one| {
        assert_eq!(one.status(), BindingStatus::Failing, "{one:?}");
        &*one.failure.as_ref().unwrap().reason
    }));
    let (missing, unsuited) = ("IMAGE_NOT_FOUND", "PLATFORM_NOT_FOUND");
    assert_eq!(reasons, [missing, missing, "REGISTRY_UNAVAILABLE", unsuited, unsuited]);
    let half = eventually("the half that exists", async || {
        daemon.bindings(team).await.unwrap().pop().filter(|one| !one.digest.is_empty())
    });
    assert!(half.await.warnings().contains("linux/arm64"));
    assert_eq!(gauge(&daemon, "failing").await, 5);
}

#[tokio::test]
async fn a_selector_decides_what_is_warmed_and_whether_it_would_run() {
    let Some(scene) = Scene::new().await else { return };
    let team = &scene.team;
    let image = |platform, user: &str| {
        Image::new("/app")
            .platform(platform)
            .set("User", user.into())
            .created("2024-01-02T00:00:00Z")
    };
    let index =
        Manifest::index([image("linux/amd64", "1").build(), image("linux/s390x", "2").build()]);
    let reference = scene.registry.push_for(&["alice"], "app:v1", &index);
    scene.login(team, "pull", "alice").await;
    let spec = |architecture| {
        let mut spec = pod_spec(&[&reference], &["pull"]);
        spec["nodeSelector"] = json!({"kubernetes.io/arch": architecture});
        spec
    };
    for name in ["arm64", "s390x"] {
        scene.cluster.apply(&objects::workload("Deployment", team, name, spec(name))).await;
    }
    let daemon = scene.daemon(&[]).await;

    let [arm64, s390x] = &scene.settled(&daemon, team, 2).await[..] else { unreachable!() };
    assert_eq!(arm64.failure.as_ref().unwrap().reason, "PLATFORM_NOT_FOUND");
    assert_eq!((s390x.status(), &*s390x.user), (BindingStatus::Ready, "2"));
    assert_eq!(s390x.platforms, ["linux/amd64", "linux/s390x"]);
    assert_eq!(s390x.created.unwrap().to_string(), "2024-01-02T00:00:00Z");
    let admitted = daemon.resolve_pod(team, &json!({"spec": spec("s390x")})).await.unwrap();
    assert_eq!(admitted[0].cache(), CacheStatus::Hit);

    let by_status =
        |status: BindingStatus| BindingFilter { status: status.into(), ..<_>::default() };
    assert_eq!(matching(&daemon, team, by_status(BindingStatus::Failing)).await, ["arm64"]);
    assert_eq!(matching(&daemon, team, by_status(BindingStatus::Ready)).await, ["s390x"]);
}

#[tokio::test]
async fn a_deleted_tag_shows_as_soon_as_a_caller_or_a_kubelet_meets_it() {
    let Some(scene) = Scene::new().await else { return };
    let (team, other) = (&scene.team, &scene.other);
    let (asked, pulled) = (scene.push("alice", "asked:v1"), scene.push("alice", "pulled:v1"));
    for namespace in [team, other] {
        scene.login(namespace, "pull", "alice").await;
    }
    scene.deploy(team, "web", &[&asked], &["pull"]).await;
    let web = scene.deploy(other, "web", &[&pulled], &["pull"]).await;
    let daemon = scene.daemon(&["--ttl", "1h"]).await;
    until("warming", async || gauge(&daemon, "ready").await == 2).await;
    for repository in ["asked", "pulled"] {
        scene.registry.delete_tag(repository, "v1");
    }

    daemon.fresh_config(&asked, &pod(team, &["pull"])).await.unwrap_err();
    assert_eq!(gauge(&daemon, "ready").await, 1);
    assert_ne!(daemon.bindings(team).await.unwrap()[0].status(), BindingStatus::Ready);
    let waiting = json!({"imageID": "", "state": {"waiting": {"reason": "ErrImagePull"}}});
    scene.run_pod(&web, "stuck", waiting).await;
    for namespace in [team, other] {
        let binding = first_binding(&daemon, namespace, |one| one.failure.is_some()).await;
        assert_eq!(binding.failure.unwrap().reason, "IMAGE_NOT_FOUND");
    }
}

#[tokio::test]
async fn image_volumes_are_bound_and_warmed() {
    let Some(scene) = Scene::new().await else { return };
    let (team, app) = (&scene.team, scene.push("alice", "app:v1"));
    let model = Manifest::artifact("application/vnd.example.model", "weights");
    let data = scene.registry.push_for(&["alice"], "data:v1", &model);
    scene.login(team, "pull", "alice").await;
    let mut spec = pod_spec(&[&app], &["pull"]);
    // A volume may have a container's name.
    spec["volumes"] = json!([{"name": "c0", "image": {"reference": data}}]);
    scene.cluster.apply(&objects::workload("Deployment", team, "web", spec.clone())).await;
    let daemon = scene.daemon(&[]).await;

    let [container, volume] = &scene.settled(&daemon, team, 2).await[..] else { unreachable!() };
    assert_eq!((container.volume, volume.volume, &*volume.container), (false, true, "c0"));
    assert_eq!((volume.status(), &volume.digest), (BindingStatus::Ready, &model.digest()));
    assert_eq!(matching(&daemon, team, BindingFilter::default()).await, ["web", "web"]);
    scene.registry.take_requests();
    daemon.resolve_pod(team, &json!({"spec": spec})).await.unwrap();
    assert_eq!(scene.registry.requests().len(), 0);
}

#[tokio::test]
async fn bindings_are_filtered_by_repository_or_tag() {
    let Some(scene) = Scene::new().await else { return };
    let (team, digest) = (&scene.team, sha256("pinned"));
    let pinned = format!("nginx:1@{digest}");
    let images =
        [("a", "nginx:1"), ("b", "docker.io/library/nginx:2"), ("c", "nginx-x"), ("d", &pinned)];
    for (name, image) in images {
        scene.deploy(team, name, &[image], &[]).await;
    }
    let daemon = scene.daemon(&["--no-warm"]).await;
    let by_image = |image: &str| BindingFilter { image: image.into(), ..<_>::default() };
    until("the lists", async || daemon.bindings(team).await.is_ok_and(|all| all.len() == 4)).await;
    assert_eq!(matching(&daemon, team, by_image("nginx")).await, ["a", "b", "d"]);
    assert_eq!(matching(&daemon, team, by_image("library/nginx:1")).await, ["a", "d"]);
    assert_eq!(matching(&daemon, team, by_image(&format!("nginx@{digest}"))).await, ["d"]);

    let bad_digest = BindingFilter { digest: "6c3c".into(), ..<_>::default() };
    for (filter, reason) in
        [(by_image("NGINX"), "INVALID_REFERENCE"), (bad_digest, "INVALID_REQUEST")]
    {
        let request = ListBindingsRequest { filter: Some(filter), ..<_>::default() };
        daemon.client().list_bindings(request).await.fails_with(Code::InvalidArgument, reason);
    }
}

#[tokio::test]
async fn a_workload_that_could_pull_but_not_start_is_not_ready() {
    let Some(scene) = Scene::new().await else { return };
    let team = &scene.team;
    let push = |name, image: Image| scene.registry.push_for(&["alice"], name, &image.build());
    let amd64 = push("amd64:v1", Image::new("/app").platform("linux/amd64"));
    let arm64 = push("arm64:v1", Image::new("/app").platform("linux/arm64"));
    let bare =
        push("bare:v1", Image::new("/app").set("Entrypoint", json!([])).set("Cmd", json!([])));
    scene.login(team, "pull", "alice").await;
    scene.deploy(team, "a-mixed", &[&amd64, &arm64], &["pull"]).await;
    scene.deploy(team, "b-alone", &[&arm64], &["pull"]).await;
    scene.deploy(team, "c-bare", &[&bare], &["pull"]).await;
    let daemon = scene.daemon(&["--platforms", "linux/amd64,linux/arm64"]).await;

    let bindings = scene.settled(&daemon, team, 4).await;
    let reasons = bindings.iter().map(|one| one.failure.as_ref().map_or("", |it| &*it.reason));
    let unsuited = "PLATFORM_NOT_FOUND";
    assert_eq!(Vec::from_iter(reasons), [unsuited, unsuited, "", "INVALID_REQUEST"]);
}
