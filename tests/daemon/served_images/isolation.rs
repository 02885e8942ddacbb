//! A path opens one repository for one identity, to a caller with the right to layers.

use axum::response::Redirect;
use parking_lot::Mutex;
use reqwest::Method;

use super::{GET_LAYERS, OneLayer, Puller, Service, image_of, noise, path, send, token_with};
use crate::{
    scene::Scene,
    support::{cluster::rbac, *},
};

/// Everything that can be asked about `image` under one name.
fn all_of(name: &str, image: &Manifest) -> [String; 6] {
    [
        format!("{name}/manifests/v1"),
        format!("{name}/manifests/{}", image.digest()),
        format!("{name}/blobs/{}", sha256(&image.blobs[0])),
        format!("{name}/blobs/{}", sha256(&image.blobs[1])),
        format!("{name}/referrers/{}", image.digest()),
        format!("{name}/tags/list"),
    ]
}

#[tokio::test]
async fn reading_needs_a_login_and_the_right_to_layers_in_the_paths_namespace() {
    let Some(scene) = Scene::new().await else { return };
    let image = image_of(b"private");
    scene.registry.push_for(&["alice"], "app:v1", &image);
    for namespace in [&scene.team, &scene.other] {
        scene.login(namespace, "pull", "alice").await;
    }
    let service = Service::start(&scene, &["--log-level", "debug"]).await;
    let token = token_with(&scene, &[GET_LAYERS]).await;
    let scanner = service.puller(Some(&token));
    let webhook = token_with(&scene, &[rbac::GET_IMAGES, rbac::READ_BINDINGS]).await;
    let webhook = service.puller(Some(&webhook));
    let strangers = [None, Some("guess"), Some(&scene.account.token)].map(|it| service.puller(it));
    let [own, foreign] =
        [&scene.team, &scene.other].map(|it| path(it, &scene.registry.host, "app"));

    let challenge = strangers[0].get("").await;
    assert_eq!(challenge.headers()["www-authenticate"], "Basic realm=\"imgmeta\"");
    for (own, foreign) in all_of(&own, &image).iter().zip(all_of(&foreign, &image)) {
        scanner.bytes(own).await;
        let asked = scene.registry.requests().len();
        assert_eq!(scanner.refusal(&foreign).await, "403 DENIED NAMESPACE_NOT_ALLOWED");
        assert_eq!(webhook.refusal(own).await, "403 DENIED NAMESPACE_NOT_ALLOWED");
        assert_eq!(send(webhook.request(Method::HEAD, own)).await.status(), 403);
        for stranger in &strangers {
            assert_eq!(stranger.refusal(own).await, "401 UNAUTHORIZED CALLER_UNKNOWN");
        }
        assert_eq!(scene.registry.requests().len(), asked);
    }

    let user = format!("{}-scanner", scene.team);
    scene.cluster.grant(&user, &scene.team, &[GET_LAYERS]).await;
    let certificate = service.ca.client(&user, None);
    let pem = [certificate.pem.as_bytes(), certificate.key_pem.as_bytes()].concat();
    let client = reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only([reqwest::Certificate::from_pem(service.ca.pem.as_bytes()).unwrap()])
        .identity(reqwest::Identity::from_pem(&pem).unwrap());
    let by_certificate = Puller { client: client.build().unwrap(), ..service.puller(None) };
    assert_eq!(by_certificate.bytes(&all_of(&own, &image)[3]).await, b"private");

    let logs = service.daemon.process.output();
    assert!(!logs.contains(&token) && !logs.contains(&password("alice")));
}

#[tokio::test]
async fn a_digest_that_another_has_read_opens_nothing() {
    let Some(scene) = Scene::new().await else { return };
    let (secret, plain) = (image_of(b"alice's"), image_of(b"bob's"));
    scene.registry.push_for(&["alice"], "secret:v1", &secret);
    scene.registry.push_for(&["bob"], "plain:v1", &plain);
    scene.login(&scene.team, "pull", "alice").await;
    scene.login(&scene.other, "pull", "bob").await;
    let daemon = scene.daemon(&super::SERVE).await;
    let (puller, host) = (Puller::plain(&daemon), &scene.registry.host);
    let alices = path(&scene.team, host, "secret");
    for at in all_of(&alices, &secret) {
        puller.bytes(&at).await;
    }

    let without_secret = alices.replace("default_pull", "default__none");
    for name in [path(&scene.other, host, "secret"), without_secret] {
        for at in all_of(&name, &secret) {
            assert_eq!(puller.refusal(&at).await, "403 DENIED CREDENTIALS_REJECTED", "{at}");
            assert_eq!(send(puller.request(Method::HEAD, &at)).await.status(), 403, "{at}");
        }
    }
    for at in &all_of(&path(&scene.other, host, "plain"), &secret)[1..4] {
        assert!(puller.refusal(at).await.starts_with("404"), "{at}");
    }
}

#[tokio::test]
async fn a_path_follows_its_secret_and_ends_with_it() {
    let Some(it) = OneLayer::of(10, &["--secret-ttl", "0s"]).await else { return };
    let OneLayer { scene, puller, blob, .. } = &it;
    puller.bytes(blob).await;
    scene.registry.revoke("alice", "app");
    scene.registry.expire_tokens();
    assert_eq!(puller.refusal(blob).await, "403 DENIED CREDENTIALS_REJECTED");

    scene.registry.allow("bob", "app");
    scene.login(&scene.team, "pull", "bob").await;
    until("the new login", async || puller.get(blob).await.status() == 200).await;
    scene.cluster.delete("Secret", &scene.team, "pull").await;
    until("the end of access", async || puller.get(blob).await.status() == 403).await;
}

#[tokio::test]
async fn neither_a_signed_url_nor_a_registrys_header_reaches_the_caller() {
    let storage = Registry::start(Auth::Bearer);
    let Some(it) = OneLayer::of(200_000, &["--plain-http", &storage.host]).await else { return };
    let signed = format!("http://{}/bucket/blob?signature=SIGNED", storage.host);
    it.scene.registry.replace(move |request| {
        (request.kind == Kind::Blob && request.status == 200).then(|| Redirect::temporary(&signed))
    });
    let layer = it.layer.clone();
    storage.replace(move |_| Some(([("x-amz-id", "SIGNED"), ("etag", "SIGNED")], layer.clone())));
    let reply = it.puller.get(&it.blob).await;
    assert!(!format!("{:?} {}", reply.headers(), reply.url()).contains("SIGNED"));
    assert!(reply.bytes().await.unwrap() == it.layer);
    assert_eq!(storage.count(|request| request.header("authorization").is_some()), 0);

    storage.fail_with(403);
    let refusal = it.puller.get(&it.blob).await.text().await.unwrap();
    assert!(refusal.contains("403") && !refusal.contains("SIGNED"), "{refusal}");
}

/// What arrives of the reply, whether or not it ends well.
async fn bytes_that_arrive(mut reply: reqwest::Response) -> Vec<u8> {
    let mut bytes = Vec::new();
    while let Ok(Some(chunk)) = reply.chunk().await {
        bytes.extend(chunk);
    }
    bytes
}

#[tokio::test]
async fn a_redirect_to_a_private_host_gives_the_blob_or_nothing() {
    let private = Registry::start(Auth::Bearer);
    let Some(it) = OneLayer::of(1 << 20, &["--plain-http", &private.host]).await else { return };
    let target = format!("http://{}/page", private.host);
    it.scene.registry.replace(move |request| {
        (request.kind == Kind::Blob && request.status == 200).then(|| Redirect::temporary(&target))
    });
    let ask = |range| send(it.puller.request(Method::GET, &it.blob).header("range", range));
    let serve = |bodies: Vec<Vec<u8>>| {
        let bodies = Mutex::new(bodies.into_iter().cycle());
        private.replace(move |_| bodies.lock().next());
    };

    serve(vec![it.layer.clone()]);
    assert!(it.puller.bytes(&it.blob).await == it.layer);
    assert!(ask("bytes=7-400006").await.bytes().await.unwrap() == it.layer[7..400_007]);

    let page = noise(1 << 20);
    serve(vec![page.clone()]);
    assert_eq!(bytes_that_arrive(it.puller.get(&it.blob).await).await.len(), 0);
    assert_eq!(bytes_that_arrive(ask("bytes=7-400006").await).await.len(), 0);

    assert_eq!(it.daemon.logged("cannot serve a blob").await["reason"], "DIGEST_MISMATCH");

    // A host that passes the check, and then serves something else from the middle on.
    serve(vec![it.layer.clone(), [&it.layer[..500_000], &page[500_000..]].concat()]);
    for range in ["bytes=0-", "bytes=7-"] {
        let arrived = bytes_that_arrive(ask(range).await).await;
        let from = if range == "bytes=0-" { 0 } else { 7 };
        assert!(arrived.len() < 500_000 && it.layer[from..].starts_with(&arrived), "{range}");
    }
}

#[tokio::test]
async fn a_layer_that_its_registry_labels_is_read_once() {
    let Some(it) = OneLayer::of(1 << 20, &[]).await else { return };
    assert!(it.puller.bytes(&it.blob).await == it.layer);
    let digest = sha256(&it.layer);
    let is_read = |request: &Request| request.path.ends_with(&digest) && request.status == 200;
    assert_eq!(it.scene.registry.count(is_read), 1);
}

#[tokio::test]
async fn a_trusting_listener_serves_no_web_page() {
    let Some(it) = OneLayer::of(10, &[]).await else { return };
    let get = || it.puller.request(Method::GET, &it.blob);
    assert_eq!(send(get().header("origin", "https://page.example")).await.status(), 403);
    assert_eq!(send(get().header("host", "page.example:80")).await.status(), 403);
    assert_eq!(send(get().header("host", "localhost:80")).await.status(), 200);
}
