//! Rows that depend on the clock, and so on a quiet machine. The queue's own tests hold the same
//! on a paused one.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::*;

#[tokio::test]
#[ignore = "timed"]
async fn two_thousand_slow_images_cost_another_namespace_no_hit() {
    let Some(scene) = Scene::new().await else { return };
    let (registry, team, other) = (&scene.registry, &scene.team, &scene.other);
    registry.allow("bob", "slow");
    registry.hook(|request, response| async move {
        if request.repository == "slow" && request.status == 404 {
            sleep(Duration::from_secs(4)).await;
        }
        response
    });
    let slow = Vec::from_iter((0..2000).map(|n| registry.reference(&format!("slow:{n}"))));
    let quiet = Vec::from_iter((0..150).map(|n| scene.push("alice", &format!("app:{n}"))));
    scene.login(team, "pull", "alice").await;
    scene.login(other, "pull", "bob").await;
    scene.deploy_all(team, "web", &quiet).await;
    let daemon = scene.daemon(&["--ttl", "10s", "--warm-rate", "100"]).await;
    until("warming", async || gauge(&daemon, "ready").await == 150).await;

    scene.deploy_all(other, "slow", &slow).await;
    for _ in 0..25 {
        sleep(Duration::from_secs(1)).await;
        assert_eq!(gauge(&daemon, "ready").await, 150);
    }
    for image in &quiet {
        assert_eq!(
            daemon.config(image, &pod(team, &["pull"])).await.unwrap().cache(),
            CacheStatus::Hit
        );
    }
}

#[tokio::test]
#[ignore = "timed"]
async fn an_invalidation_is_rewarmed_within_a_second() {
    let Some(scene) = Scene::new().await else { return };
    let team = &scene.team;
    let images = Vec::from_iter((0..50).map(|n| scene.push("alice", &format!("app:{n}"))));
    scene.login(team, "pull", "alice").await;
    scene.deploy_all(team, "web", &images).await;
    let daemon = scene.daemon(&[]).await;
    until("warming", async || gauge(&daemon, "ready").await == 50).await;
    let mut stream = watch(&daemon, team, BindingFilter::default()).await;
    read_until(&mut stream, |event, _| event == Event::Synced).await;

    let new = Manifest::image("/new");
    let (image, identity) = (scene.registry.push("app:7", &new), Some(pod(team, &["pull"])));
    let began = Instant::now();
    daemon.client().invalidate(InvalidateRequest { image, identity }).await.unwrap();
    read_until(&mut stream, |_, binding| binding.digest == new.digest()).await;
    println!("the stream showed it after {:?}", began.elapsed());
    assert!(began.elapsed() < Duration::from_secs(1));
}
