//! Push events.

use std::time::Duration;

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

async fn shows(daemon: &Daemon, image: &str, manifest: &Manifest) {
    let is_new =
        async || daemon.digest(image, &anonymous()).await.unwrap().digest == manifest.digest();
    until("the push to show", is_new).await;
}

/// Reads `app:v1`, moves the tag, and sends `event`.
async fn shows_the_moved_tag(sender: &str, event: Value) {
    let registry = Registry::start(Auth::Bearer);
    let (_folder, daemon, http) = start(LISTEN[1], &[]).await;
    let image = publish(&registry, "app:v1", &Manifest::image("/old"));
    daemon.digest(&image, &anonymous()).await.unwrap();
    let new = Manifest::image("/new");
    registry.push("app:v1", &new);

    let path = format!("/push/{sender}?token={TOKEN}&registry={}", registry.host);
    assert_eq!(http.post(&path, &event).await.0, 200);
    shows(&daemon, &image, &new).await;
}

#[tokio::test]
async fn harbor_may_name_another_tag_than_the_one_that_moved() {
    let resources = json!([{"tag": "v3", "resource_url": "harbor.test/app:v3"}]);
    let data = json!({"resources": resources, "repository": {"repo_full_name": "app"}});
    shows_the_moved_tag("harbor", json!({"type": "PUSH_ARTIFACT", "event_data": data})).await;
}

fn ecr(kind: &str, mut detail: Value) -> Value {
    detail["repository-name"] = json!("app");
    detail["image-tag"] = json!("v1");
    json!({"detail-type": kind, "account": "1", "region": "eu-west-1", "detail": detail})
}

#[tokio::test]
async fn a_replica_region_of_ecr_hears_of_a_push() {
    let detail = json!({"action-type": "REPLICATE", "result": "SUCCESS"});
    shows_the_moved_tag("ecr", ecr("ECR Replication Action", detail)).await;
}

#[tokio::test]
async fn a_pull_through_repository_of_ecr_hears_of_a_push() {
    let detail = json!({"sync-status": "SUCCESS"});
    shows_the_moved_tag("ecr", ecr("ECR Pull Through Cache Action", detail)).await;
}

#[tokio::test]
async fn a_signature_shows_whether_it_was_pushed_by_digest_or_by_tag() {
    let registry = Registry::start(Auth::Bearer);
    let (_folder, daemon, http) = start(LISTEN[1], &[]).await;
    let http = http.with_token(TOKEN);
    for (repository, is_tagged) in [("plain", false), ("tagged", true)] {
        let manifest = Manifest::image("/app");
        let image = publish(&registry, &format!("{repository}:1"), &manifest);
        let request = ListReferrersRequest { image, ..Default::default() };
        let count = async || {
            let reply = daemon.client().list_referrers(request.clone()).await;
            reply.unwrap().into_inner().referrers.len()
        };
        assert_eq!(count().await, 0);

        let signature = Manifest::artifact("application/x.sig", "sig").attached_to(&manifest);
        registry.push(repository, &signature);
        let tag = if is_tagged { manifest.digest().replace(':', "-") } else { String::new() };
        let target = json!({"repository": repository, "tag": tag});
        let event = json!({"action": "push", "target": target, "request": {"host": registry.host}});
        http.post("/push/acr", &event).await;
        until("the signature", async || count().await == 1).await;
    }
}

#[tokio::test]
async fn a_tag_that_moves_after_its_event_shows() {
    let registry = Registry::start(Auth::Bearer);
    let (_folder, daemon, http) = start(LISTEN[1], &[]).await;
    let image = publish(&registry, "app:1", &Manifest::image("/old"));
    let request =
        WatchImageRequest { image: image.clone(), interval: seconds(3600), ..Default::default() };
    let mut changes = daemon.client().watch_image(request).await.unwrap().into_inner();
    next(&mut changes).await.unwrap();

    // The tag moves only once the watcher has been answered with the old digest.
    let gate = registry.hold(Request::is_head);
    http.with_token(TOKEN).post("/push/quay", &quay(&registry)).await;
    gate.reached_by(1).await;
    let new = Manifest::image("/new");
    registry.push("app:1", &new);
    gate.open();
    assert_eq!(next(&mut changes).await.unwrap().unwrap().digest, new.digest());
    shows(&daemon, &image, &new).await;
}

#[tokio::test]
async fn an_invalidation_outlasts_tens_of_thousands_of_others() {
    let registry = Registry::start(Auth::Bearer);
    let (_folder, daemon, http) = start(LISTEN[1], &[]).await;
    let http = http.with_token(TOKEN);
    let image = publish(&registry, "app:1", &Manifest::image("/old"));
    let other = publish(&registry, "other:1", &Manifest::image("/old"));
    let new = Manifest::image("/new");
    for image in [&image, &other] {
        daemon.digest(image, &anonymous()).await.unwrap();
    }
    let request = InvalidateRequest { image: image.clone(), identity: Some(anonymous()) };
    daemon.client().invalidate(request).await.unwrap();
    registry.push("app:1", &new);
    registry.push("other:1", &new);
    let event = |host: &str, repository: String, tag: usize| {
        let target = json!({"repository": repository, "tag": tag.to_string()});
        json!({"action": "push", "target": target, "request": {"host": host}})
    };
    http.post("/push/acr", &event(&registry.host, "other".into(), 1)).await;
    // Past the event's repeats.
    tokio::time::sleep(Duration::from_secs(6)).await;

    for post in 0..8 {
        let numbers = post * 4000..(post + 1) * 4000;
        let events: Vec<_> =
            numbers.map(|n| event("busy.test", format!("r{}", n / 32), n % 32)).collect();
        assert_eq!(http.post("/push/distribution", &json!({"events": events})).await.0, 200);
    }
    // Events are acted on in the background.
    tokio::time::sleep(Duration::from_secs(3)).await;
    for image in [&image, &other] {
        assert_eq!(daemon.digest(image, &anonymous()).await.unwrap().digest, new.digest());
    }
}

#[tokio::test]
async fn every_push_to_the_real_registry_wakes_its_watcher() {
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

    // Distribution notifies before it writes the tag. That race shows only in a repository that
    // has been quiet, where an event is acted on at once.
    let mut watchers = Vec::new();
    for n in 0..6 {
        let name = format!("quiet{n}:1");
        let image = registry.push(&name, &old).await;
        let identity = Some(alice.clone());
        let request =
            WatchImageRequest { image, identity, interval: seconds(3600), ..Default::default() };
        let mut changes = daemon.client().watch_image(request).await.unwrap().into_inner();
        assert_eq!(next(&mut changes).await.unwrap().unwrap().digest, old.digest());
        watchers.push((name, changes));
    }
    tokio::time::sleep(Duration::from_secs(6)).await;
    for (name, changes) in &mut watchers {
        let lone = Manifest::image("/lone");
        registry.push(name, &lone).await;
        assert_eq!(next(changes).await.unwrap().unwrap().digest, lone.digest());
    }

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
    shows(&daemon, &image, &new).await;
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
