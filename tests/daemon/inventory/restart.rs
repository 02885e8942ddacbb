//! A restarting API server.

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
