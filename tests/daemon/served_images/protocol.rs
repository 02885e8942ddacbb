//! What the distribution API asks of a registry.

use reqwest::Method;
use serde_json::{Value, json};

use super::{OneLayer, Puller, SERVE, path, send};
use crate::{scene::Scene, support::*};

#[tokio::test]
async fn a_bindings_path_reads_warmed_manifests_without_a_pull_and_outlives_its_workload() {
    let Some(scene) = Scene::new().await else { return };
    let index = Manifest::index([Image::new("/app").docker().build()]);
    let image = scene.registry.push_for(&["alice"], "app:v1", &index);
    scene.login(&scene.team, "pull", "alice").await;
    scene.deploy(&scene.team, "web", &[&image], &["pull"]).await;
    let daemon = scene.daemon(&[&SERVE[..], &["--platforms", "linux/amd64"]].concat()).await;
    let binding = scene.settled(&daemon, &scene.team, 1).await.remove(0);
    assert_eq!(binding.proxy_path, path(&scene.team, &scene.registry.host, "app"));
    scene.cluster.delete("Deployment", &scene.team, "web").await;
    scene.settled(&daemon, &scene.team, 0).await;
    scene.registry.take_requests();

    let puller = Puller::plain(&daemon);
    let child = &index.children[0];
    for (reference, manifest) in
        [("v1".to_owned(), &index), (index.digest(), &index), (child.digest(), child)]
    {
        let at = format!("{}/manifests/{reference}", binding.proxy_path);
        assert_eq!(puller.bytes(&at).await, manifest.bytes());
        let head = send(puller.request(Method::HEAD, &at)).await;
        assert_eq!(head.headers()["content-type"], manifest.media_type);
        assert_eq!(head.headers()["docker-content-digest"], manifest.digest());
        assert_eq!(head.headers()["content-length"], manifest.bytes().len().to_string());
    }
    assert_eq!(scene.registry.count(Request::is_pull), 0);
    let config = format!("{}/blobs/{}", binding.proxy_path, sha256(child.config()));
    assert_eq!(puller.bytes(&config).await, child.config());
}

#[tokio::test]
async fn a_blob_is_served_whole_or_by_range() {
    const SIZE: usize = 300_000;
    let Some(it) = OneLayer::of(SIZE, &[]).await else { return };
    assert_eq!(it.puller.bytes(&it.blob).await, it.layer);
    let head = send(it.puller.request(Method::HEAD, &it.blob)).await;
    assert_eq!(head.headers()["content-length"], SIZE.to_string());

    let ask = |range| send(it.puller.request(Method::GET, &it.blob).header("range", range));
    for (range, first, end) in
        [("bytes=5-9", 5, 10), ("bytes=1000-", 1000, SIZE), ("bytes=-7", SIZE - 7, SIZE)]
    {
        let reply = ask(range).await;
        assert_eq!(reply.status(), 206);
        assert_eq!(reply.headers()["content-range"], format!("bytes {first}-{}/{SIZE}", end - 1));
        assert!(reply.bytes().await.unwrap() == it.layer[first..end], "{range}");
    }
    let beyond = ask("bytes=300000-").await;
    assert_eq!(beyond.status(), 416);
    assert_eq!(beyond.headers()["content-range"], "bytes */300000");
}

#[tokio::test]
async fn referrers_and_tags_are_listed_and_filtered() {
    let Some(scene) = Scene::new().await else { return };
    let image = Manifest::image("/app");
    let sbom = Manifest::artifact("application/spdx+json", "{}").attached_to(&image);
    for tag in ["app:a", "app:b", "app:c"] {
        scene.registry.push_for(&["alice"], tag, &image);
    }
    scene.registry.push("app", &sbom);
    scene.registry.push("app", &Manifest::artifact("text/plain", "a").attached_to(&image));
    scene.login(&scene.team, "pull", "alice").await;
    let daemon = scene.daemon(&SERVE).await;
    let (puller, name) = (Puller::plain(&daemon), path(&scene.team, &scene.registry.host, "app"));
    let json = async |rest: &str| -> Value {
        serde_json::from_slice(&puller.bytes(&format!("{name}/{rest}")).await).unwrap()
    };

    let referrers = format!("referrers/{}", image.digest());
    assert_eq!(json(&referrers).await["manifests"].as_array().unwrap().len(), 2);
    let filtered = json(&format!("{referrers}?artifactType=application/spdx+json")).await;
    assert_eq!(filtered["manifests"], json!([sbom.descriptor()]));
    assert_eq!(json(&format!("referrers/{}", sha256("nothing"))).await["manifests"], json!([]));

    assert_eq!(json("tags/list").await, json!({"name": name, "tags": ["a", "b", "c"]}));
    assert_eq!(json("tags/list?n=1&last=a").await["tags"], json!(["b"]));
    let page = puller.get(&format!("{name}/tags/list?n=2")).await;
    assert_eq!(page.headers()["link"], format!("</v2/{name}/tags/list?n=2&last=b>; rel=\"next\""));
}

#[tokio::test]
async fn writes_and_bad_names_are_refused_in_the_specs_form() {
    let Some(it) = OneLayer::of(10, &[]).await else { return };
    let name = path(&it.scene.team, &it.scene.registry.host, "app");
    for (method, rest) in [
        (Method::POST, "blobs/uploads/"),
        (Method::PUT, "manifests/v1"),
        (Method::PATCH, "blobs/uploads/1"),
        (Method::DELETE, "manifests/v1"),
    ] {
        let reply = send(it.puller.request(method, &format!("{name}/{rest}"))).await;
        assert_eq!(reply.status(), 405);
        assert_eq!(reply.json::<Value>().await.unwrap()["errors"][0]["code"], "UNSUPPORTED");
    }
    assert!(it.scene.registry.requests().is_empty());
    for (at, expected) in [
        (format!("{name}/manifests/none"), "404 MANIFEST_UNKNOWN IMAGE_NOT_FOUND"),
        (format!("{name}/blobs/{}", sha256("none")), "404 BLOB_UNKNOWN IMAGE_NOT_FOUND"),
        (format!("{name}/blobs/sha256:12"), "400 DIGEST_INVALID INVALID_REQUEST"),
        ("library/nginx/manifests/latest".to_owned(), "400 NAME_INVALID INVALID_REFERENCE"),
        ("_catalog".to_owned(), "404 UNSUPPORTED INVALID_REQUEST"),
    ] {
        assert_eq!(it.puller.refusal(&at).await, expected, "{at}");
    }
}

#[tokio::test]
async fn the_endpoint_is_off_until_asked_for_and_needs_a_cluster() {
    let daemon = Daemon::start(&SERVE[..2]).await;
    let reply = Puller::plain(&daemon).get("").await;
    assert_eq!(reply.status(), 404);
    assert!(reply.text().await.unwrap().contains("--serve-images"));
    let refusal = Daemon::builder().args(&SERVE).is_rejected().await;
    assert!(refusal.contains("--serve-images") && refusal.contains("cluster"), "{refusal}");
}

#[tokio::test]
async fn a_layer_comes_from_the_nodes_mirror_or_else_from_the_origin() {
    let Some(scene) = Scene::new().await else { return };
    let (mirrored, unmirrored) = (super::image_of(b"near"), super::image_of(b"far"));
    let mirror = Registry::start(Auth::Bearer);
    mirror.make_public("app");
    mirror.push("app:near", &mirrored);
    scene.registry.push_for(&["alice"], "app:far", &unmirrored);
    scene.login(&scene.team, "pull", "alice").await;
    let hosts = Folder::new();
    let origin = &scene.registry.host;
    let file = format!("server = \"http://{origin}\"\n[host.\"http://{}\"]\n", mirror.host);
    hosts.write(&format!("{origin}/hosts.toml"), file);
    let daemon = scene.daemon(&[&SERVE[..], &["--hosts-dir", hosts.root()]].concat()).await;

    let (puller, name) = (Puller::plain(&daemon), path(&scene.team, origin, "app"));
    assert_eq!(puller.bytes(&format!("{name}/blobs/{}", sha256("near"))).await, b"near");
    assert_eq!(scene.registry.count(|request| request.kind == Kind::Blob), 0);
    assert_eq!(puller.bytes(&format!("{name}/blobs/{}", sha256("far"))).await, b"far");
    assert_eq!(mirror.count(|request| request.is_from("alice")), 0);
}
