//! The daemon's own connection to the API server: outages, restarts and its rotating token.

use std::time::Duration;

use futures::StreamExt;
use tokio::time::{Instant, sleep};
use tonic::Code;

use crate::{
    scene::{Scene, bound},
    support::{
        api::*,
        cluster::{objects, rbac},
        *,
    },
};

#[tokio::test]
async fn an_outage_and_restart_lose_no_binding_and_leave_no_ghost() {
    let Some(cluster) = Cluster::start().await else { return };
    let mut scene = Scene::on(cluster).await;
    let (team, image) = (scene.team.clone(), scene.push("alice", "app:v1"));
    scene.login(&team, "pull", "alice").await;
    for name in ["ghost", "kept"] {
        scene.deploy(&team, name, &[&image], &["pull"]).await;
    }
    let daemon = scene.daemon(&["--secret-ttl", "500ms"]).await;
    let strict =
        scene.daemon(&["--no-watch", "--secret-ttl=500ms", "--ttl=1s", "--max-stale=1s"]).await;
    scene.settled(&daemon, &team, 2).await;
    strict.config(&image, &pod(&team, &["pull"])).await.unwrap();

    // First it hangs, then it is gone.
    scene.cluster.signal(Signal::STOP);
    sleep(Duration::from_secs(1)).await;
    let kept = workload(&team, "Deployment", "kept");
    assert!(daemon.config(&image, &kept).await.unwrap().warnings().contains("pull"));
    scene.cluster.stop();
    assert!(daemon.config(&image, &kept).await.unwrap().warnings().contains("pull"));
    bound(&daemon, &team, &["Deployment/ghost/c0", "Deployment/kept/c0"]).await;
    let watch_up = async || daemon.metric("imgmeta_watch_up", &[("kind", "Deployment")]).await;
    until("the watch to be down", async || watch_up().await == 0.).await;
    // A daemon also starts during the outage. It has no read to fall back on; `strict`'s is too old.
    for daemon in [&scene.daemon(&[]).await, &strict] {
        let answer = daemon.config(&image, &pod(&team, &["pull"])).await;
        answer.fails_with(Code::Unavailable, "CLUSTER_UNAVAILABLE");
    }

    // As it starts, it answers 403 until it has loaded its roles.
    let keep_asking = async {
        loop {
            daemon.config(&image, &kept).await.unwrap();
            sleep(Duration::from_millis(50)).await;
        }
    };
    tokio::select! {
        () = scene.cluster.restart() => {}
        () = keep_asking => {}
    }
    scene.cluster.delete("Deployment", &team, "ghost").await;
    scene.deploy(&team, "new", &[&image], &["pull"]).await;

    bound(&daemon, &team, &["Deployment/kept/c0", "Deployment/new/c0"]).await;
    until("the watch to be up", async || watch_up().await == 1.).await;
    assert!(scene.settled(&daemon, &team, 2).await.iter().all(|b| b.failure.is_none()));
    until("a new read", async || daemon.config(&image, &kept).await.unwrap().warnings().is_empty())
        .await;
}

#[tokio::test]
async fn in_a_pod_the_daemon_follows_its_hand_mounted_rotating_token() {
    let Some(scene) = Scene::new().await else { return };
    let (cluster, team, image) = (&scene.cluster, &scene.team, scene.push("alice", "app:v1"));
    scene.login(team, "pull", "alice").await;
    let mount = Folder::new();
    mount.write("ca.crt", &cluster.ca().pem);
    mount.write("token", &scene.account.token);
    let daemon = Daemon::builder()
        .env("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        .env("KUBERNETES_SERVICE_PORT", &cluster.port().to_string())
        .args(&["--service-account-dir", mount.root(), "--plain-http", &scene.registry.host])
        .args(&["--no-watch", "--secret-ttl", "1s"])
        .start()
        .await;
    let identity = pod(team, &["pull"]);
    daemon.config(&image, &identity).await.unwrap();

    // The new token is another account's, so that the audit log shows when it comes into use.
    let successor = cluster.account(&[team], &[rbac::READ_SECRETS]).await;
    mount.write("token", &successor.token);
    for _ in 0..120 {
        daemon.config(&image, &identity).await.unwrap();
        if cluster.count(&successor, "get", "secrets") > 0 {
            return;
        }
        sleep(Duration::from_secs(1)).await;
    }
    panic!("the new token was not used within two minutes");
}

#[tokio::test]
#[ignore = "creating 20,000 Secrets takes minutes"]
async fn twenty_thousand_unrelated_secrets_change_neither_traffic_nor_memory() {
    let Some(cluster) = Cluster::start().await else { return };
    let scene = Scene::on(cluster).await;
    let (cluster, team, image) = (&scene.cluster, &scene.team, scene.push("alice", "app:v1"));
    scene.login(team, "pull", "alice").await;
    scene.deploy(team, "web", &[&image], &["pull"]).await;
    let rules = [rbac::default_rules(), vec![rbac::WATCH_SECRETS]].concat();
    let measure = async |flags: &[&str]| {
        let account = cluster.account(&[], &rules).await;
        let (began, daemon) = (Instant::now(), account.daemon().args(flags));
        let daemon = daemon.args(&["--plain-http", &scene.registry.host]).start().await;
        let ready = began.elapsed();
        scene.settled(&daemon, team, 1).await;
        let (resident, lists) =
            (daemon.resident_bytes(), cluster.count(&account, "list", "secrets"));
        let (warm, kib) = (began.elapsed(), resident / 1024);
        println!("{flags:?}: ready in {ready:.0?}, warm in {warm:.0?}, {kib} KiB, {lists} lists");
        (resident, lists)
    };
    let both_ways = async || [measure(&[]).await, measure(&["--watch-secrets"]).await];

    let before = both_ways().await;
    let (path, filler) = (format!("/api/v1/namespaces/{team}/secrets"), "x".repeat(1024));
    let create = async |n| {
        let secret = objects::secret(team, &format!("other-{n}"), "Opaque", "key", &filler);
        cluster.post(&path, &secret).await;
    };
    futures::stream::iter(0..20_000).for_each_concurrent(16, create).await;

    for (before, after) in before.into_iter().zip(both_ways().await) {
        // Holding those Secrets would take 20 MiB.
        assert!(
            after.0 < before.0 + (2 << 20) && after.1 == before.1,
            "{before:?}, then {after:?}"
        );
    }
}
