//! Warming among namespaces.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::*;

#[tokio::test]
async fn renewals_go_on_while_another_namespaces_images_all_hang() {
    let Some(scene) = Scene::new().await else { return };
    let (registry, team, other) = (&scene.registry, &scene.team, &scene.other);
    let _gate =
        registry.hold(|request| request.repository == "slow" && request.kind == Kind::Manifest);
    registry.allow("bob", "slow");
    let slow = Vec::from_iter((0..2000).map(|n| registry.reference(&format!("slow:{n}"))));
    let quiet = Vec::from_iter((0..20).map(|n| scene.push("alice", &format!("app:{n}"))));
    scene.login(team, "pull", "alice").await;
    scene.login(other, "pull", "bob").await;
    scene.deploy_all(other, "slow", &slow).await;
    let daemon = scene.daemon(&["--ttl", "2s", "--registry-timeout", "5m"]).await;
    until("the slow ones to begin", async || registry.count(|r| r.repository == "slow") >= 4).await;

    scene.deploy_all(team, "web", &quiet).await;
    let renewals = |n: usize| {
        registry.count(|r| r.is_head() && r.repository == "app" && r.reference == n.to_string())
    };
    until("two renewals of each", async || (0..20).all(|n| renewals(n) >= 2)).await;
    assert_eq!(daemon.metric("imgmeta_warm_remaining", &[]).await, 2000.);
    assert_eq!(
        daemon.logged("warming").await["total"].as_u64().map(|total| total >= 2000),
        Some(true)
    );
}

#[tokio::test]
async fn a_binding_whose_renewal_hangs_stops_counting_as_ready() {
    let Some(scene) = Scene::new().await else { return };
    let (team, image) = (&scene.team, scene.push("alice", "app:v1"));
    scene.login(team, "pull", "alice").await;
    scene.deploy(team, "web", &[&image], &["pull"]).await;
    let daemon = scene.daemon(&["--ttl", "2s", "--registry-timeout", "5m"]).await;
    until("warming", async || gauge(&daemon, "ready").await == 1).await;

    let gate = scene.registry.hold(Request::is_head);
    until("the grant to lapse", async || gauge(&daemon, "ready").await == 0).await;
    gate.open();
    until("the renewal", async || gauge(&daemon, "ready").await == 1).await;
}

#[tokio::test]
#[ignore = "needs a quiet machine: warming slows down when replies do"]
async fn one_image_in_60_namespaces_is_checked_in_parallel_and_pulled_once() {
    let Some(cluster) = Cluster::start().await else { return };
    let scene = Scene::on(cluster).await;
    let (registry, cluster) = (&scene.registry, &scene.cluster);
    for n in 0..60 {
        let (namespace, user) = (cluster.namespace("many").await, format!("user{n}"));
        let image = registry.push_for(&[&user], "shared:v1", &Manifest::image("/app"));
        scene.login(&namespace, "pull", &user).await;
        scene.deploy(&namespace, "web", &[&image], &["pull"]).await;
    }
    // The first half pass, so that warming speeds up. Those that follow must pile up.
    let heads = AtomicUsize::new(0);
    let gate = registry.hold(move |request| {
        request.is_head() && request.status == 200 && heads.fetch_add(1, Ordering::Relaxed) >= 30
    });
    let flags = ["--plain-http", &registry.host, "--registry-timeout", "5m"];
    let daemon = cluster.daemon(&[]).await.args(&flags).start().await;

    gate.reached_by(8).await;
    gate.open();
    until("warming", async || gauge(&daemon, "ready").await == 60).await;
    assert_eq!(
        (registry.count(Request::is_pull), registry.count(|r| r.kind == Kind::Blob)),
        (1, 1)
    );
}
