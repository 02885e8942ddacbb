//! A restart of the API server, or of the daemon.

use super::*;
use crate::support::cluster::rbac;

/// A real one refuses everyone for too short a time to count on, so the daemon's role goes for a while.
#[tokio::test]
async fn bindings_stand_and_pods_are_admitted_through_a_restart_and_its_denials() {
    let Some(cluster) = Cluster::start().await else { return };
    let mut scene = Scene::on(cluster).await;
    let (team, image) = (scene.team.clone(), scene.push("alice", "app:v1"));
    scene.login(&team, "pull", "alice").await;
    scene.deploy(&team, "kept", &[&image], &["pull"]).await;
    let account = scene.cluster.account(&[&team], &[]).await;
    let role = scene.cluster.grant(&account.user(), &team, &rbac::default_rules()).await;
    let daemon = account.daemon().args(&["--plain-http", &scene.registry.host]).start().await;
    scene.settled(&daemon, &team, 1).await;
    let mut stream = watch(&daemon, &team, BindingFilter::default()).await;
    read_until(&mut stream, |event, _| event == Event::Synced).await;

    scene.cluster.delete("RoleBinding", &team, &role).await;
    scene.cluster.stop();
    scene.cluster.restart().await;
    let denied = [("kind", "Deployment"), ("reason", "forbidden")];
    until("a denial", async || daemon.metric("imgmeta_watch_errors_total", &denied).await > 0.)
        .await;
    daemon.config(&image, &workload(&team, "Deployment", "kept")).await.unwrap();
    let request = ListBindingsRequest { namespace: team.clone(), ..<_>::default() };
    let page = daemon.client().list_bindings(request).await.unwrap().into_inner();
    assert_eq!(page.bindings.len(), 1);
    assert!(page.warnings.iter().any(|warning| warning.contains("deployments")), "{page:?}");

    scene.cluster.grant(&account.user(), &team, &rbac::default_rules()).await;
    scene.deploy(&team, "new", &[&image], &["pull"]).await;
    let is_new = |_, binding: &Binding| binding.workload.as_ref().unwrap().name == "new";
    assert!(read_until(&mut stream, is_new).await.iter().all(|one| one.event() == Event::Set));
}

#[tokio::test]
async fn what_the_disk_has_is_warmed_without_regard_to_the_rate() {
    let Some(scene) = Scene::new().await else { return };
    let (folder, team) = (Folder::new(), &scene.team);
    let push =
        |n| scene.registry.push_for(&["alice"], &format!("app:{n}"), &Manifest::image("/app"));
    scene.login(team, "pull", "alice").await;
    scene.deploy_all(team, "web", &Vec::from_iter((0..100).map(push))).await;
    let flags = ["--cache-dir", folder.root(), "--ttl", "1h"];
    let mut first = scene.daemon(&flags).await;
    until("warming", async || gauge(&first, "ready").await == 100).await;
    first.signal(Signal::TERM);
    first.exit().await;

    // At this rate they would take longer than a test may wait.
    scene.registry.take_requests();
    let second = scene.daemon(&[&flags[..], &["--warm-rate", "1"]].concat()).await;
    until("warming from the disk", async || gauge(&second, "ready").await == 100).await;
    assert_eq!(scene.registry.requests().len(), 0);
}
