//! `--static-images`: preloaded images in a cluster with no way to a registry.

use serde_json::json;
use tonic::Code;

use crate::{
    stand_ins::assert_mentions,
    support::{api::*, *},
};

fn with_entries(
    daemon: DaemonBuilder,
    folder: &Folder,
    entries: impl AsRef<[u8]>,
) -> DaemonBuilder {
    daemon.args(&["--static-images", &folder.write("static.yaml", entries)])
}

fn entry(image: &str) -> String {
    json!({"images": [{"image": image, "config": {"Entrypoint": ["/static"]}}]}).to_string()
}

#[tokio::test]
async fn a_preloaded_image_is_answered_and_marked_while_the_registry_is_out_of_reach() {
    let (host, digest, folder) =
        (format!("127.0.0.1:{}", free_port()), sha256("app"), Folder::new());
    let entries = format!(
        "images:
  - image: {host}/app:1
    digest: {digest}
    config: {{Entrypoint: [/app], Cmd: [serve], Env: [A=1], User: '65532'}}
  - image: {host}/app:1
    digest: {digest}
    platform: linux/arm64
    config: {{Entrypoint: [/arm]}}
"
    );
    let daemon = with_entries(Daemon::builder(), &folder, entries).start().await;
    let image = format!("{host}/app:1");

    let answer = daemon.config(&image, &anonymous()).await.unwrap();
    assert_eq!((answer.cache(), &*answer.credential().kind), (CacheStatus::Static, "static"));
    assert_eq!(answer.pinned_reference, format!("{image}@{digest}"));
    assert_eq!(answer.platforms, ["linux/amd64", "linux/arm64"]);
    let config = answer.config.unwrap();
    assert_eq!([config.entrypoint, config.cmd, config.env], [["/app"], ["serve"], ["A=1"]]);
    assert_eq!(config.user, "65532");
    assert_eq!(daemon.digest(&image, &anonymous()).await.unwrap().digest, digest);
    // A webhook that pins the image asks again under the pinned name.
    let pinned = daemon.config(&answer.pinned_reference, &anonymous()).await.unwrap();
    assert_eq!(pinned.cache(), CacheStatus::Static);

    let on = async |platform: &str| {
        let request = GetImageConfigRequest::new(&image, &anonymous());
        daemon.get(GetImageConfigRequest { platform: platform.into(), ..request }).await
    };
    assert_eq!(on("linux/arm64").await.unwrap().entrypoint(), "/arm");
    on("linux/s390x").await.fails_with(Code::NotFound, "PLATFORM_NOT_FOUND");

    let unlisted = daemon.config(&format!("{host}/app:2"), &anonymous()).await;
    unlisted.fails_with(Code::Unavailable, "REGISTRY_UNAVAILABLE");
}

#[tokio::test]
async fn an_entry_answers_ahead_of_the_registry_unless_the_caller_asks_again() {
    let (registry, folder) = (Registry::start(Auth::Anonymous), Folder::new());
    let image = registry.push("app:1", &Manifest::image("/registry"));
    let daemon = with_entries(Daemon::builder(), &folder, entry(&image)).start().await;

    assert_eq!(daemon.config(&image, &anonymous()).await.unwrap().entrypoint(), "/static");
    assert!(registry.requests().is_empty());
    assert_eq!(daemon.metric("imgmeta_lookups_total", &[("result", "static")]).await, 1.0);
    assert_eq!(daemon.fresh_config(&image, &anonymous()).await.unwrap().entrypoint(), "/registry");
}

#[tokio::test]
async fn entries_follow_the_pods_pull_policy_and_their_namespace_limit() {
    let Some(cluster) = Cluster::shared().await else { return };
    let (trusted, other) = (cluster.namespace("trusted").await, cluster.namespace("other").await);
    let (registry, folder) = (Registry::start(Auth::Anonymous), Folder::new());
    let image = registry.push("app:1", &Manifest::image("/registry"));
    let daemon = with_entries(cluster.daemon(&[&trusted, &other]).await, &folder, entry(&image))
        .args(&["--source-namespace", &format!("static={trusted}")])
        .args(&["--plain-http", &registry.host, "--allow-address", &registry.host]);
    let daemon = daemon.start().await;

    for (namespace, policy, expected) in [
        (&trusted, "IfNotPresent", "/static"),
        (&trusted, "Never", "/static"),
        (&trusted, "Always", "/registry"),
        (&other, "IfNotPresent", "/registry"),
    ] {
        let container = json!({"name": "app", "image": image, "imagePullPolicy": policy});
        let pod = json!({"spec": {"containers": [container]}});
        let resolved = daemon.resolve_pod(namespace, &pod).await.unwrap();
        assert_eq!(resolved[0].command, [expected], "{namespace} {policy}");
    }
}

#[tokio::test]
async fn a_bad_file_is_shown_on_its_own_lines() {
    let (folder, entries) = (Folder::new(), "images:\n  - image: app:1\n    confg: {}\n");
    let said = with_entries(Daemon::builder(), &folder, entries).is_rejected().await;
    let has_line = |text| said.lines().any(|line| line.ends_with(text));
    assert!(has_line("- image: app:1") && has_line("confg: {}") && !said.contains("\\n"), "{said}");
}

#[tokio::test]
async fn a_bad_entry_stops_the_start() {
    let folder = Folder::new();
    for (entry, expected) in [
        (json!({"image": "Not An Image", "config": {}}), "Not An Image"),
        (json!({"image": "app:1", "digest": "sha256:short", "config": {}}), "digest"),
        (json!({"image": "app:1", "platfrom": "linux/arm64", "config": {}}), "platfrom"),
    ] {
        let daemon =
            with_entries(Daemon::builder(), &folder, json!({"images": [entry]}).to_string());
        assert_mentions(&daemon.is_rejected().await, &["--static-images", expected]);
    }
}
