//! The pull path: authentication schemes, manifest formats, platforms and verification.

use axum::response::Redirect;
use serde_json::{Value, json};
use tonic::Code;

use crate::support::{api::*, *};

/// An index whose image for each platform has that platform as its entrypoint.
fn index_of(platforms: &[&str]) -> Manifest {
    Manifest::index(platforms.iter().map(|p| Image::new(p).platform(p).build()).collect::<Vec<_>>())
}

fn for_platform(image: &str, platform: &str) -> GetImageConfigRequest {
    let request = GetImageConfigRequest::new(image, &anonymous());
    GetImageConfigRequest { platform: platform.into(), ..request }
}

#[tokio::test]
async fn each_authentication_scheme_serves_public_and_private_images_without_a_layer() {
    let daemon = Daemon::start(&[]).await;
    for auth in [Auth::Anonymous, Auth::Basic, Auth::Bearer] {
        let (registry, manifest) = (Registry::start(auth), Manifest::image("/app"));
        let private = registry.push_for(&["alice"], "team/app:v1", &manifest);
        let public = registry.push("public:v1", &manifest);
        registry.make_public("public");

        for (image, identity) in [(private, registry.login("alice")), (public, anonymous())] {
            assert_eq!(daemon.config(&image, &identity).await.unwrap().entrypoint(), "/app");
        }
        let config = sha256(manifest.config());
        assert_eq!(registry.count(|r| r.kind == Kind::Blob && r.reference != config), 0);
    }
}

#[tokio::test]
async fn every_field_of_a_config_is_returned() {
    let registry = Registry::start(Auth::Anonymous);
    let mut manifest = Image::new("/app")
        .set("Cmd", json!(["--port", "80"]))
        .set("Env", json!(["B=2", "A=1"]))
        .set("User", json!("1000:1000"))
        .set("WorkingDir", json!("/srv"))
        .set("Labels", json!({"team": "payments"}))
        .set("ExposedPorts", json!({"80/tcp": {}}))
        .set("Volumes", json!({"/data": {}}))
        .set("StopSignal", json!("SIGQUIT"))
        .created("2001-09-09T03:46:40.5+02:00")
        .build();
    manifest.body["annotations"] = json!({"revision": "abc"});
    let image = registry.push("app:v1", &manifest);
    let daemon = Daemon::start(&[]).await;

    let expected = ImageConfig {
        platform: "linux/amd64".into(),
        manifest_digest: manifest.digest(),
        config_digest: sha256(manifest.config()),
        entrypoint: vec!["/app".into()],
        cmd: vec!["--port".into(), "80".into()],
        env: vec!["B=2".into(), "A=1".into()],
        user: "1000:1000".into(),
        working_dir: "/srv".into(),
        labels: [("team".into(), "payments".into())].into(),
        exposed_ports: vec!["80/tcp".into()],
        volumes: vec!["/data".into()],
        stop_signal: "SIGQUIT".into(),
        created: Some(prost_types::Timestamp { seconds: 1_000_000_000, nanos: 500_000_000 }),
        annotations: [("revision".into(), "abc".into())].into(),
        layers: vec![Descriptor {
            media_type: "application/vnd.oci.image.layer.v1.tar+gzip".into(),
            digest: sha256(&manifest.blobs[1]),
            size: manifest.blobs[1].len() as i64,
            annotations: Default::default(),
        }],
        raw_manifest: vec![],
        raw_config: vec![],
        ..Default::default()
    };
    let answer = daemon.config(&image, &anonymous()).await.unwrap();
    assert_eq!(answer.config.as_ref(), Some(&expected));
    assert_eq!(answer.pinned_reference, format!("{image}@{}", manifest.digest()));
    assert_eq!(answer.credential().kind, "anonymous");

    let raw = GetImageConfigRequest { include_raw: true, ..for_platform(&image, "") };
    let (raw_manifest, raw_config) = (manifest.bytes(), manifest.config().to_vec());
    let expected = ImageConfig { raw_manifest, raw_config, ..expected };
    assert_eq!(daemon.get(raw).await.unwrap().config, Some(expected));
}

#[tokio::test]
async fn oci_and_docker_manifests_and_nested_indexes_are_read() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), Daemon::start(&[]).await);
    let (oci, docker) = (Manifest::image("/oci"), Image::new("/docker").docker().build());
    let other = Image::new("/other").platform("linux/s390x").build();
    for (tag, top, leaf) in [
        ("docker", docker.clone(), &docker),
        ("docker-list", Manifest::index([docker.clone()]), &docker),
        ("oci-index", Manifest::index([other.clone(), oci.clone()]), &oci),
        ("nested", Manifest::index([Manifest::index([other, oci.clone()])]), &oci),
    ] {
        let image = registry.push(&format!("{tag}:v1"), &top);
        let answer = daemon.config(&image, &anonymous()).await.unwrap();
        assert_eq!(answer.digest, top.digest(), "{tag}");
        assert_eq!(answer.config.unwrap().manifest_digest, leaf.digest(), "{tag}");
        let request = registry.take_requests().into_iter().find(Request::is_pull).unwrap();
        assert!(request.header("accept").unwrap().contains(&top.media_type), "{tag}");
    }
}

#[tokio::test]
async fn platforms_are_chosen_as_containerd_chooses() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), Daemon::start(&[]).await);
    for (row, line) in include_str!("../cases/platforms.jsonl").lines().enumerate() {
        let case: Value = serde_json::from_str(line).unwrap();
        let offered = case["offered"].as_array().unwrap().iter().map(|p| p.as_str().unwrap());
        let image = registry.push(&format!("app:{row}"), &index_of(&offered.collect::<Vec<_>>()));
        let answer = daemon.get(for_platform(&image, case["want"].as_str().unwrap())).await;
        match case["chosen"].as_str() {
            Some(chosen) => assert_eq!(answer.unwrap().entrypoint(), chosen, "{line}"),
            None => drop(answer.fails_with(Code::NotFound, "PLATFORM_NOT_FOUND")),
        }
    }
}

#[tokio::test]
async fn hits_on_one_index_each_get_the_platform_that_they_name() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), Daemon::start(&[]).await);
    let platforms = ["linux/arm64", "linux/amd64"];
    let image = registry.push("app:v1", &index_of(&platforms));
    for platform in platforms.repeat(3) {
        assert_eq!(
            daemon.get(for_platform(&image, platform)).await.unwrap().entrypoint(),
            platform
        );
    }
}

#[tokio::test]
async fn without_a_platform_the_daemons_preference_decides_and_attestations_never_count() {
    let registry = Registry::start(Auth::Anonymous);
    let mut children = index_of(&["linux/amd64", "linux/s390x"]).children;
    let attestation = Manifest::attestation(&children[0]);
    children.insert(0, attestation.clone());
    let image = registry.push("app:v1", &Manifest::index(children));
    let foreign = registry.push("app:foreign", &index_of(&["linux/ppc64le", "linux/riscv64"]));
    let daemon = Daemon::start(&["--platforms", "linux/s390x,linux/amd64"]).await;

    let answer = daemon.config(&image, &anonymous()).await.unwrap();
    assert_eq!(answer.entrypoint(), "linux/s390x");
    assert_eq!(answer.platforms, ["linux/amd64", "linux/s390x"]);
    assert!(answer.all_configs.is_empty());
    assert_eq!(daemon.config(&foreign, &anonymous()).await.unwrap().entrypoint(), "linux/ppc64le");

    let all = GetImageConfigRequest { all_platforms: true, ..for_platform(&image, "") };
    let all = daemon.get(all).await.unwrap().all_configs;
    assert_eq!(
        all.iter().map(|config| &*config.entrypoint[0]).collect::<Vec<_>>(),
        answer.platforms
    );
    assert_eq!(registry.count(|request| request.reference == attestation.digest()), 0);

    let absent = daemon.get(for_platform(&image, "windows/amd64")).await;
    let said = absent.fails_with(Code::NotFound, "PLATFORM_NOT_FOUND");
    assert!(said.contains("linux/amd64") && said.contains("linux/s390x"), "{said}");
}

#[tokio::test]
async fn configs_may_hold_nulls_and_fields_in_any_case() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), Daemon::start(&[]).await);
    let read = async |tag: &str, config: Value| {
        let manifest = Image::new("").raw_config(config.to_string()).build();
        let image = registry.push(&format!("app:{tag}"), &manifest);
        daemon.config(&image, &anonymous()).await.unwrap().config.unwrap()
    };

    let empty = json!({"os": "linux", "architecture": "amd64", "config": null, "rootfs": null});
    let empty = read("empty", empty).await;
    assert_eq!((empty.entrypoint, empty.created), (vec![], None));

    let runtime = json!({
        "entrypoint": ["/app"], "USER": "7", "Cmd": null, "Env": null,
        "Labels": {"blank": null}, "Volumes": {"/data": null},
    });
    let odd = read("odd", json!({"OS": "linux", "Architecture": "amd64", "Config": runtime})).await;
    assert_eq!((&*odd.entrypoint[0], &*odd.user, &*odd.platform), ("/app", "7", "linux/amd64"));
    assert_eq!((&*odd.labels["blank"], &*odd.volumes[0]), ("", "/data"));
}

#[tokio::test]
async fn content_that_does_not_match_its_digest_is_data_loss() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), Daemon::start(&[]).await);
    let (real, forged) = (Manifest::image("/real"), Manifest::image("/fake"));
    let swap = |digest: String, content: Vec<u8>, media_type: String| {
        registry.replace(move |request| {
            let headers = [("content-type", media_type.clone())];
            (request.reference == digest).then(|| (headers, content.clone()))
        });
    };

    swap(real.digest(), forged.bytes(), forged.media_type.clone());
    let child = registry.push("child:v1", &Manifest::index([real.clone()]));
    for image in [registry.push("pinned", &real), child] {
        daemon.config(&image, &anonymous()).await.fails_with(Code::DataLoss, "DIGEST_MISMATCH");
    }

    swap(sha256(real.config()), forged.config().to_vec(), "application/json".into());
    let image = registry.push("config:v1", &real);
    daemon.config(&image, &anonymous()).await.fails_with(Code::DataLoss, "DIGEST_MISMATCH");
}

#[tokio::test]
async fn a_redirect_to_storage_is_followed_without_the_login() {
    let (registry, storage) = (Registry::start(Auth::Basic), Registry::start(Auth::Anonymous));
    let image = registry.push_for(&["alice"], "app:v1", &Manifest::image("/app"));
    storage.push("app:v1", &Manifest::image("/app"));
    let storage_url = storage.server.url();
    registry.replace(move |request| {
        let target = format!("{storage_url}{}", request.path);
        (request.kind == Kind::Blob).then(|| Redirect::temporary(&target))
    });

    let answer = Daemon::start(&[]).await.config(&image, &registry.login("alice")).await.unwrap();
    assert_eq!(answer.entrypoint(), "/app");
    let [request] = &storage.requests()[..] else { panic!("{:?}", storage.requests()) };
    assert_eq!(request.header("authorization"), None);
}

#[tokio::test]
async fn a_digest_decides_over_a_tag_and_no_tag_means_latest() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), Daemon::start(&[]).await);
    let (old, new) = (Manifest::image("/old"), Manifest::multi_platform("/new"));
    registry.push("app", &old);
    let latest = registry.push("app:latest", &new);

    let answer = daemon.digest(&registry.reference("app"), &anonymous()).await.unwrap();
    assert_eq!(answer.pinned_reference, format!("{latest}@{}", new.digest()));
    assert_eq!(registry.count(|request| request.kind == Kind::Blob), 0);

    let both = format!("{latest}@{}", old.digest());
    let answer = daemon.config(&both, &anonymous()).await.unwrap();
    assert_eq!((&*answer.entrypoint(), answer.pinned_reference), ("/old", both));
}

#[tokio::test]
async fn each_failure_has_its_code_and_reason() {
    let (mut registry, ca) = (Registry::start(Auth::Anonymous), Ca::new());
    let (untrusted, unlisted) =
        (Registry::start_tls(Auth::Anonymous, &ca), Registry::start(Auth::Anonymous));
    let allowed = format!("{},{}", registry.host, untrusted.host);
    let daemon = Daemon::start(&["--allow-registry", &allowed]).await;
    let image = registry.push("app:v1", &Manifest::image("/app"));
    let chart = registry.push("chart:v1", &Manifest::artifact("application/x.chart", "chart"));

    for (image, code, reason) in [
        (String::new(), Code::InvalidArgument, "INVALID_REFERENCE"),
        (registry.reference("App"), Code::InvalidArgument, "INVALID_REFERENCE"),
        (registry.reference("app@sha256:12"), Code::InvalidArgument, "INVALID_REFERENCE"),
        (registry.reference("app:v2"), Code::NotFound, "IMAGE_NOT_FOUND"),
        (chart, Code::FailedPrecondition, "NOT_AN_IMAGE"),
        (untrusted.reference("app"), Code::FailedPrecondition, "TLS_FAILED"),
        (unlisted.reference("app"), Code::PermissionDenied, "REGISTRY_NOT_ALLOWED"),
    ] {
        daemon.config(&image, &anonymous()).await.fails_with(code, reason);
    }
    assert!(unlisted.requests().is_empty());

    let bad_platform = daemon.get(for_platform(&image, "a/b/c/d")).await;
    bad_platform.fails_with(Code::InvalidArgument, "INVALID_REQUEST");
    let no_cluster = daemon.config(&image, &pod("team", &["pull"])).await;
    no_cluster.fails_with(Code::FailedPrecondition, "NO_CLUSTER");
    daemon.bindings("").await.fails_with(Code::FailedPrecondition, "NO_CLUSTER");
    registry.server.stop();
    daemon.config(&image, &anonymous()).await.fails_with(Code::Unavailable, "REGISTRY_UNAVAILABLE");
}
