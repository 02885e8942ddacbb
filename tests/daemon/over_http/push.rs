//! Push events.

use aws_lc_rs::hmac;
use serde_json::{Value, json};

use super::client::*;
use crate::{
    scene::Scene,
    support::{api::*, *},
};

async fn start(listen: &str, flags: &[&str]) -> (Folder, Daemon, Http) {
    let folder = Folder::new();
    let own = [
        "--http-listen",
        listen,
        "--push-token-file",
        &folder.write("tokens", TOKEN),
        "--ttl",
        "1h",
    ];
    let daemon = Daemon::start(&[&own[..], flags].concat()).await;
    let http = Http::plain(&daemon);
    (folder, daemon, http)
}

fn quay(registry: &Registry) -> Value {
    json!({"docker_url": registry.reference("app"), "updated_tags": ["1"], "digest": sha256("forged")})
}

#[tokio::test]
async fn a_push_to_the_real_registry_wakes_a_watcher() {
    let listen = format!("127.0.0.1:{}", free_port());
    let endpoint = json!({
        "name": "imgmeta",
        "url": format!("http://{listen}/push/distribution"),
        "headers": {"Authorization": [format!("Bearer {TOKEN}")]},
        "timeout": "30s",
    });
    let Some(registry) = Distribution::notifying(&[endpoint]).await else { return };
    let (_folder, daemon, _) = start(&listen, &registry.flags()).await;
    let (old, new) = (Manifest::multi_platform("/old"), Manifest::multi_platform("/new"));
    let (image, alice) = (registry.push("app:1", &old).await, registry.login("alice"));
    let request = WatchImageRequest {
        image: image.clone(),
        identity: Some(alice.clone()),
        interval: seconds(3600),
        ..Default::default()
    };
    let mut changes = daemon.client().watch_image(request).await.unwrap().into_inner();
    assert_eq!(next(&mut changes).await.unwrap().unwrap().digest, old.digest());

    registry.push("app:1", &new).await;
    assert_eq!(next(&mut changes).await.unwrap().unwrap().digest, new.digest());
    assert_eq!(daemon.config(&image, &alice).await.unwrap().entrypoint(), "/new");

    registry.crane(&["delete", &registry.reference(&format!("app@{}", new.digest()))]).await;
    until("the deletion to show", async || daemon.digest(&image, &alice).await.is_err()).await;
    assert_eq!(daemon.metric("imgmeta_push_events_total", &[("result", "refused")]).await, 0.);
}

#[tokio::test]
async fn a_flood_spends_no_pull_and_an_event_is_not_believed() {
    let (registry, (_folder, daemon, http)) =
        (Registry::start(Auth::Bearer), start(LISTEN[1], &[]).await);
    let (http, manifest) = (http.with_token(TOKEN), Manifest::image("/app"));
    let image = publish(&registry, "app:1", &manifest);
    daemon.config(&image, &anonymous()).await.unwrap();
    registry.take_requests();

    let began = tokio::time::Instant::now();
    for _ in 0..200 {
        assert_eq!(http.post("/push/quay", &quay(&registry)).await, (200, json!({})));
        assert_eq!(daemon.config(&image, &anonymous()).await.unwrap().digest, manifest.digest());
    }
    // Each round costs a HEAD, or two if it overtakes one.
    let most_rounds = 1 + began.elapsed().as_millis() as usize / 250;
    assert!((1..=2 * most_rounds).contains(&registry.count(Request::is_head)));
    assert_eq!(registry.count(Request::is_pull), 0);

    // Nor does a hint take away what an outage would be answered with.
    registry.fail_with(503);
    http.post("/push/quay", &quay(&registry)).await;
    let is_stale =
        async || daemon.config(&image, &anonymous()).await.unwrap().cache() == CacheStatus::Stale;
    until("a stale answer", is_stale).await;
}

#[tokio::test]
async fn each_way_to_send_the_token_works_and_it_rotates() {
    let (registry, (folder, daemon, http)) =
        (Registry::start(Auth::Bearer), start(LISTEN[1], &[]).await);
    let event = quay(&registry).to_string();
    let statuses = async |token: &str| {
        let signature =
            hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, token.as_bytes()), event.as_bytes());
        let requests = [
            http.request("/push/quay").bearer_auth(token),
            http.request("/push/quay").header("authorization", token),
            http.request("/push/quay").basic_auth("any", Some(token)),
            http.request(&format!("/push/quay?token={token}")),
            http.request("/push/quay")
                .header("x-hub-signature-256", format!("sha256={}", hex::encode(signature))),
        ];
        let replies = requests.map(async |request| send(request.body(event.clone())).await.0);
        futures::future::join_all(replies).await
    };
    let rotated = "another-token-another-token";
    assert_eq!(statuses(TOKEN).await, [200; 5]);
    assert_eq!(statuses(rotated).await, [401; 5]);
    assert_eq!(statuses("").await, [401; 5]);
    assert_eq!(daemon.metric("imgmeta_push_events_total", &[("result", "accepted")]).await, 5.);

    folder.write("tokens", format!("{rotated}\r\n"));
    until("the new token", async || statuses(rotated).await == [200; 5]).await;
    assert_eq!(statuses(TOKEN).await, [401; 5]);
}

#[tokio::test]
async fn the_url_can_say_what_pods_call_the_registry() {
    let (registry, (_folder, daemon, http)) =
        (Registry::start(Auth::Bearer), start(LISTEN[1], &[]).await);
    let (image, new) =
        (publish(&registry, "app:1", &Manifest::image("/old")), Manifest::image("/new"));
    daemon.digest(&image, &anonymous()).await.unwrap();
    registry.push("app:1", &new);

    let event = json!({"docker_url": "inside.test/app", "updated_tags": ["1"]});
    http.post(&format!("/push/quay?token={TOKEN}&registry={}", registry.host), &event).await;
    let shows = async || daemon.digest(&image, &anonymous()).await.unwrap().digest == new.digest();
    until("the push to show", shows).await;
}

#[tokio::test]
async fn a_workloads_image_is_warmed_again_with_its_own_secret() {
    let Some(scene) = Scene::new().await else { return };
    let (image, folder) = (scene.push("alice", "app:1"), Folder::new());
    scene.login(&scene.team, "pull", "alice").await;
    scene.deploy(&scene.team, "web", &[&image], &["pull"]).await;
    let flags = ["--push-token-file", &folder.write("tokens", TOKEN), "--ttl", "1h"];
    let daemon = scene.daemon(&[&LISTEN[..], &flags].concat()).await;
    scene.settled(&daemon, &scene.team, 1).await;

    let new = Manifest::image("/new");
    scene.registry.push("app:1", &new);
    Http::plain(&daemon).with_token(TOKEN).post("/push/quay", &quay(&scene.registry)).await;
    let is_warm = async || daemon.bindings(&scene.team).await.unwrap()[0].digest == new.digest();
    until("the binding to follow", is_warm).await;
    assert!(daemon.config(&image, &anonymous()).await.is_err());
}
