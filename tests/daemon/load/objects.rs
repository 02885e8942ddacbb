//! A tenant's largest objects, from a real API server.

use serde_json::json;

use super::*;
use crate::{
    scene::{Scene, bound},
    support::cluster::{objects, rbac},
};

#[tokio::test]
async fn a_workload_past_a_limit_has_a_binding_that_says_so_until_it_is_deleted() {
    let Some(scene) = Scene::new().await else { return };
    let (team, image) = (&scene.team, scene.push("alice", "app:v1"));
    scene.login(team, "pull", "alice").await;
    let with_args = |name, args: Vec<String>| {
        let mut spec = objects::pod_spec(&[&image], &["pull"]);
        spec["containers"][0]["args"] = json!(args);
        objects::workload("Deployment", team, name, spec)
    };
    // The API server writes each of these characters as six.
    scene.cluster.apply(&with_args("long", vec!["<".repeat(800_000)])).await;
    scene.deploy(team, "web", &[&image], &["pull"]).await;
    let daemon = scene.daemon(&["--memory-limit", "256MiB"]).await;
    scene.cluster.apply(&with_args("many", vec![String::new(); 100_001])).await;
    scene.cluster.apply(&with_args("padded", vec!["x".repeat(600_000)])).await;

    let all = ["Deployment/long/", "Deployment/many/", "Deployment/padded/c0", "Deployment/web/c0"];
    bound(&daemon, team, &all).await;
    let bindings = scene.settled(&daemon, team, all.len()).await;
    let failures = bindings.iter().filter_map(|binding| binding.failure.as_ref());
    assert_eq!(
        Vec::from_iter(failures.map(|failure| format!("{}: {}", failure.reason, failure.message))),
        [
            "TOO_LARGE: Deployment long is not tracked: its JSON exceeds 4 MiB",
            "TOO_LARGE: Deployment many is not tracked: its JSON has more than 100000 values",
        ]
    );
    daemon.logged("going on without an object").await;
    assert!(!daemon.process.output().contains("invalid image reference"));
    assert!(daemon.metric("imgmeta_watch_untracked_total", &[("reason", "too_large")]).await >= 2.);

    for name in ["long", "many"] {
        scene.cluster.delete("Deployment", team, name).await;
    }
    bound(&daemon, team, &all[2..]).await;
    assert_eq!(daemon.metric("imgmeta_watch_errors_total", &[("kind", "Deployment")]).await, 0.);
}

#[tokio::test]
async fn a_secret_past_its_namespaces_share_is_read_by_name_and_still_revoked_at_once() {
    let Some(scene) = Scene::new().await else { return };
    let (team, image) = (&scene.team, scene.push("alice", "app:v1"));
    let padded = |config: &str| format!("{config}{}", " ".repeat(MIB - 1000));
    for n in 0..9 {
        scene.cluster.pull_secret(team, &format!("a{n}"), &padded("{}")).await;
    }
    let rules = [rbac::default_rules(), vec![rbac::WATCH_SECRETS]].concat();
    let account = scene.cluster.account(&[team], &rules).await;
    let flags = ["--watch-secrets", "--secret-ttl=1h", "--memory-limit=64MiB", "--no-warm"];
    let daemon = account.daemon().args(&["--plain-http", &scene.registry.host]).args(&flags);
    let daemon = daemon.start().await;
    daemon.logged("going on without an object").await;

    scene.cluster.pull_secret(team, "pull", &padded(&scene.registry.docker_config("alice"))).await;
    let identity = api::pod(team, &["pull"]);
    daemon.config(&image, &identity).await.unwrap();
    assert!(scene.cluster.count(&account, "get", "secrets") > 0);
    scene.cluster.delete("Secret", team, "pull").await;
    until("the refusal", async || daemon.config(&image, &identity).await.is_err()).await;
}
