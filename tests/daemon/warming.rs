//! Fetching bound images ahead of callers.

use std::time::Duration;

use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::{
    scene::{Scene, bound},
    support::{api::*, cluster::objects::pod_spec, *},
};

/// Deploys one workload of `count` different images, all in the repository `app`.
async fn deploy_many(scene: &Scene, count: usize) {
    let images: Vec<_> = (0..count).map(|n| scene.push("alice", &format!("app:{n}"))).collect();
    let images: Vec<_> = images.iter().map(String::as_str).collect();
    scene.login(&scene.team, "pull", "alice").await;
    scene.deploy(&scene.team, "web", &images, &["pull"]).await;
}

#[tokio::test]
async fn admission_of_a_warmed_workload_makes_no_registry_request() {
    let Some(scene) = Scene::new().await else { return };
    let platforms = ["linux/amd64", "linux/arm64", "linux/s390x"];
    let index = Manifest::index(platforms.map(|p| Image::new("/app").platform(p).build()));
    let app = scene.registry.push_for(&["alice"], "app:v1", &index);
    let sidecar = scene.registry.push_for(&["alice"], "sidecar:v1", &Manifest::image("/sidecar"));
    scene.login(&scene.team, "pull", "alice").await;
    scene.deploy(&scene.team, "web", &[&app, &sidecar], &["pull"]).await;
    let daemon = scene.daemon(&[]).await;
    scene.settled(&daemon, &scene.team, 2).await;
    let ready = async || daemon.metric("imgmeta_bindings", &[("state", "ready")]).await == 2.;
    until("both bindings to be ready", ready).await;

    let metrics = daemon.metrics().await;
    assert_eq!(metrics.sum("imgmeta_lookups_total", &[]), 0., "warming is counted apart");
    assert!(metrics.sum("imgmeta_warm_total", &[("result", "miss")]) >= 2.);
    let pulls = |n: usize| scene.registry.count(|r| r.reference == index.children[n].digest());
    assert_eq!([0, 1, 2].map(pulls), [1, 1, 0], "only the daemon's platforms are warmed");

    scene.registry.take_requests();
    let pod = json!({"spec": pod_spec(&[&app, &sidecar], &["pull"])});
    let containers = daemon.resolve_pod(&scene.team, &pod).await.unwrap();
    let answers: Vec<_> = containers.iter().map(|c| (&*c.command[0], c.cache())).collect();
    assert_eq!(answers, [("/app", CacheStatus::Hit), ("/sidecar", CacheStatus::Hit)]);
    assert_eq!(scene.registry.requests().len(), 0);
    assert_eq!(daemon.metric("imgmeta_lookups_total", &[("result", "hit")]).await, 2.);
}

#[tokio::test]
async fn grants_are_renewed_by_head_and_follow_the_tag_until_the_workload_goes() {
    let Some(scene) = Scene::new().await else { return };
    let (registry, team) = (&scene.registry, &scene.team);
    deploy_many(&scene, 1).await;
    let daemon = scene.daemon(&["--ttl", "2s"]).await;
    scene.settled(&daemon, team, 1).await;
    until("both platforms", async || registry.count(|r| r.kind == Kind::Blob) == 2).await;

    registry.take_requests();
    until("two renewals", async || registry.count(Request::is_head) >= 2).await;
    assert_eq!(registry.count(|request| request.is_pull() || request.kind == Kind::Blob), 0);

    let new = Manifest::image("/new");
    registry.push("app:0", &new);
    until("the new digest", async || {
        daemon.bindings(team).await.unwrap()[0].digest == new.digest()
    })
    .await;

    scene.cluster.delete("Deployment", team, "web").await;
    bound(&daemon, team, &[]).await;
    registry.take_requests();
    sleep(Duration::from_secs(5)).await;
    assert!(registry.count(Request::is_head) <= 1, "only a renewal under way may finish");
}

#[tokio::test]
async fn warming_keeps_to_its_rate() {
    let Some(scene) = Scene::new().await else { return };
    deploy_many(&scene, 16).await;
    let began = Instant::now();
    let daemon = scene.daemon(&["--warm-rate", "4"]).await;
    scene.settled(&daemon, &scene.team, 16).await;
    // One second's worth may start at once.
    assert!(began.elapsed() >= Duration::from_millis(2750), "{:?}", began.elapsed());
}

#[tokio::test]
async fn a_failing_image_is_retried_less_and_less_often() {
    let Some(scene) = Scene::new().await else { return };
    scene.login(&scene.team, "pull", "alice").await;
    scene.registry.allow("alice", "app");
    scene.deploy(&scene.team, "web", &[&scene.registry.reference("app:absent")], &["pull"]).await;
    let daemon = scene.daemon(&["--negative-ttl", "0s"]).await;
    let [binding] = &scene.settled(&daemon, &scene.team, 1).await[..] else { unreachable!() };
    assert_eq!(binding.failure.as_ref().unwrap().reason, "IMAGE_NOT_FOUND");

    sleep(Duration::from_secs(6)).await;
    let attempts = scene.registry.count(|request| request.status == 404);
    assert!(attempts <= 5, "{attempts} attempts");
    assert_eq!(daemon.metric("imgmeta_bindings", &[("state", "failing")]).await, 1.);

    scene.push("alice", "app:absent");
    until("a retry", async || !daemon.bindings(&scene.team).await.unwrap()[0].digest.is_empty())
        .await;
}

#[tokio::test]
async fn a_caller_is_answered_while_all_warming_is_stuck() {
    let Some(scene) = Scene::new().await else { return };
    deploy_many(&scene, 80).await;
    let urgent = scene.push("alice", "urgent:v1");
    let gate = scene.registry.hold(|request| request.repository == "app" && request.is_pull());
    let daemon = scene.daemon(&["--warm-rate", "1000", "--registry-timeout", "5m"]).await;
    gate.reached_by(1).await;
    sleep(Duration::from_millis(500)).await;

    // The same namespace, credential and registry as the stuck warming.
    let answer = daemon.config(&urgent, &pod(&scene.team, &["pull"])).await.unwrap();
    assert_eq!(answer.entrypoint(), "/urgent:v1");
}

#[tokio::test]
async fn a_namespace_with_many_images_does_not_keep_another_from_being_warmed() {
    let Some(scene) = Scene::new().await else { return };
    deploy_many(&scene, 200).await;
    let _daemon = scene.daemon(&["--warm-rate", "5"]).await;
    let warmed = || scene.registry.count(|r| r.is_pull() && r.reference.parse::<u32>().is_ok());
    until("warming to begin", async || warmed() > 0).await;

    scene.login(&scene.other, "pull", "bob").await;
    scene.deploy(&scene.other, "web", &[&scene.push("bob", "small:v1")], &["pull"]).await;
    until("the other namespace's turn, or 100 of the first", async || {
        scene.registry.count(|request| request.is_from("bob")) > 0 || warmed() >= 100
    })
    .await;
    assert!(warmed() < 100, "the second namespace waits behind all of the first");
}

#[tokio::test]
async fn a_binding_shows_an_announced_push_without_waiting_for_its_renewal() {
    let Some(scene) = Scene::new().await else { return };
    deploy_many(&scene, 1).await;
    let daemon = scene.daemon(&["--ttl", "1h"]).await;
    scene.settled(&daemon, &scene.team, 1).await;

    let new = Manifest::image("/new");
    let (image, identity) = (scene.registry.push("app:0", &new), Some(pod(&scene.team, &["pull"])));
    daemon.client().invalidate(InvalidateRequest { image, identity }).await.unwrap();
    let digest = async || daemon.bindings(&scene.team).await.unwrap().remove(0).digest;
    until("the new digest", async || digest().await == new.digest()).await;
}

#[tokio::test]
async fn a_binding_is_stale_during_an_outage_and_fresh_after_it() {
    let Some(scene) = Scene::new().await else { return };
    deploy_many(&scene, 1).await;
    let daemon = scene.daemon(&["--ttl", "2s"]).await;
    let digest = scene.settled(&daemon, &scene.team, 1).await.remove(0).digest;
    let is_stale = async || {
        let binding = daemon.bindings(&scene.team).await.unwrap().remove(0);
        (binding.digest == digest).then(|| binding.cache() == CacheStatus::Stale)
    };

    scene.registry.fail_with(503);
    until("a stale binding", async || is_stale().await == Some(true)).await;
    scene.registry.clear_hook();
    until("a fresh binding", async || is_stale().await == Some(false)).await;
}
