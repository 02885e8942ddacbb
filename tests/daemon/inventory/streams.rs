//! `WatchBindings`: running digests, filters, pushes, and what a stream costs.

use super::*;

#[tokio::test]
async fn a_scanner_learns_each_running_digest_once_and_a_filter_removes_what_stops_matching() {
    let Some(scene) = Scene::new().await else { return };
    let (team, image, old) = (&scene.team, scene.push("alice", "app:v1"), sha256("old"));
    scene.login(team, "pull", "alice").await;
    let a = scene.deploy(team, "a", &[&image], &["pull"]).await;
    let b = scene.deploy(team, "b", &[&image], &["pull"]).await;
    let daemon = scene.daemon(&[]).await;
    let named = scene.settled(&daemon, team, 2).await.remove(0).digest;
    let mut all = watch(&daemon, team, BindingFilter::default()).await;
    let mut drifted = watch(&daemon, team, BindingFilter { drifted: true, ..<_>::default() }).await;
    let mut messages = read_until(&mut all, |event, _| event == Event::Synced).await;
    assert_eq!(read_until(&mut drifted, |event, _| event == Event::Synced).await.len(), 1);

    scene.run_pod(&a, "a-0", running(&old)).await;
    scene.run_pod(&b, "b-0", running(&old)).await;
    scene.run_pod(&b, "b-1", running(&named)).await;
    messages.extend(read_until(&mut all, |_, binding| binding.running.len() == 2).await);
    assert_eq!(Vec::from_iter(messages.iter().flat_map(|one| &one.new_running_digests)), [&old]);
    assert_eq!(messages.iter().filter(|one| one.new_digest).count(), 1);

    read_until(&mut drifted, |_, binding| binding.running.len() == 2).await;
    scene.cluster.delete("Pod", team, "a-0").await;
    let removed = read_until(&mut drifted, |event, _| event == Event::Removed).await.pop();
    assert_eq!(removed.unwrap().binding.unwrap().workload.unwrap().name, "a");
}

#[tokio::test]
async fn an_invalidation_rewarms_every_namespace_with_nobody_asking() {
    let Some(scene) = Scene::new().await else { return };
    let (registry, team) = (&scene.registry, &scene.team);
    let image = registry.push_for(&["alice", "bob"], "app:v1", &Manifest::image("/old"));
    let untouched = scene.push("alice", "app:v2");
    scene.login(team, "pull", "alice").await;
    scene.login(&scene.other, "pull", "bob").await;
    scene.deploy(team, "web", &[&image, &untouched], &["pull"]).await;
    scene.deploy(&scene.other, "web", &[&image], &["pull"]).await;
    let daemon = scene.daemon(&["--ttl", "1h"]).await;
    until("warming", async || gauge(&daemon, "ready").await == 3).await;

    registry.push("app:v1", &Manifest::image("/new"));
    registry.take_requests();
    let request = InvalidateRequest { image: image.clone(), identity: Some(pod(team, &["pull"])) };
    daemon.client().invalidate(request).await.unwrap();
    until("rewarming", async || gauge(&daemon, "ready").await == 3).await;
    let answer = daemon.config(&image, &pod(&scene.other, &["pull"])).await.unwrap();
    assert_eq!((answer.cache(), &*answer.entrypoint()), (CacheStatus::Hit, "/new"));
    assert_eq!(registry.count(|request| request.reference == "v2"), 0);
}

#[tokio::test]
#[ignore = "the API server is slow to take 20,000 containers"]
async fn twelve_unread_streams_over_20_000_bindings_cost_little() {
    let Some(scene) = Scene::new().await else { return };
    let images = Vec::from_iter((0..20_000).map(|n| scene.registry.reference(&format!("app:{n}"))));
    scene.login(&scene.team, "pull", "alice").await;
    scene.deploy_all(&scene.team, "web", &images).await;
    let daemon = scene.daemon(&["--no-warm"]).await;
    until("the lists", async || daemon.bindings(&scene.other).await.is_ok()).await;
    let mut whole = watch(&daemon, &scene.team, BindingFilter::default()).await;
    assert_eq!(read_until(&mut whole, |event, _| event == Event::Synced).await.len(), 20_001);

    let (before, mut streams) = (daemon.resident_bytes(), Vec::new());
    for _ in 0..12 {
        // A window as small as most clients', or the test would take in the whole list for each.
        let endpoint =
            tonic::transport::Endpoint::from_shared(format!("http://{}", daemon.address()));
        let channel = endpoint.unwrap().initial_stream_window_size(65_535).connect_lazy();
        let request = WatchBindingsRequest { namespace: scene.team.clone(), filter: None };
        let mut stream = client(channel, None).watch_bindings(request).await.unwrap().into_inner();
        next(&mut stream).await.unwrap();
        streams.push(stream);
    }
    // The merge with what was sent must also get through a long list.
    scene.cluster.delete("Deployment", &scene.team, "web-9").await;
    let is_last = |_, binding: &Binding| binding.container == "c99";
    assert_eq!(read_until(&mut whole, is_last).await.len(), 500);
    let grown = daemon.resident_bytes().saturating_sub(before);
    println!("12 streams took {} KiB", grown >> 10);
    assert!(grown < 24 << 20);
}
