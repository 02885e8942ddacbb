//! `imgmeta images --check` neither passes nor fails what it could not check.

use serde_json::json;

use super::{PLATFORMS, assert_mentions, home, kubeconfig, run_pod};
use crate::{
    scene::Scene,
    support::{
        api::BindingStatus,
        cluster::{Account, objects, rbac},
        *,
    },
};

const UNCHECKED: &str = "could not be checked";

async fn check(scene: &Scene, account: &Account, flags: &[&str]) -> Output {
    let home = home(scene, account);
    let cli = Cli::new(&["images", "--check", "--plain-http", &scene.registry.host]);
    cli.args(flags).env("HOME", home.root()).env("IMGMETA_PLATFORMS", PLATFORMS).run().await
}

#[track_caller]
fn assert_unchecked(output: &Output, cause: &str) {
    assert_eq!((output.code, &*output.stdout), (Some(5), ""), "{output:?}");
    assert_mentions(&output.stderr, &[UNCHECKED, cause]);
}

#[tokio::test]
async fn a_user_who_may_not_read_secrets_is_not_told_that_workloads_fail() {
    let Some(scene) = Scene::new().await else { return };
    scene.login(&scene.team, "pull", "alice").await;
    scene.deploy(&scene.team, "web", &[&scene.push("alice", "app:v1")], &["pull"]).await;
    let rules = [rbac::WATCH_CORE, rbac::WATCH_APPS, rbac::WATCH_BATCH];
    let viewer = scene.cluster.account(&[&scene.team], &rules).await;
    assert_unchecked(&check(&scene, &viewer, &["--failing"]).await, "SECRET_UNREADABLE");

    let digest = Manifest::multi_platform("/app:v1").digest();
    let pinned = format!("{}@{digest}", scene.registry.reference("app"));
    for flags in [["--digest", &digest], ["--image", &pinned]] {
        assert_unchecked(&check(&scene, &viewer, &flags).await, "SECRET_UNREADABLE");
        assert_eq!(check(&scene, &scene.account, &flags).await.code, Some(6));
    }

    scene.deploy(&scene.team, "typo", &["app:not a tag"], &[]).await;
    let output = check(&scene, &viewer, &["--failing"]).await;
    assert_eq!(output.code, Some(6), "{output:?}");
    assert!(output.stdout.contains("typo") && !output.stdout.contains("web"), "{output:?}");
}

#[tokio::test]
async fn an_outage_is_neither_a_pass_nor_a_failure() {
    let Some(scene) = Scene::new().await else { return };
    scene.login(&scene.team, "pull", "alice").await;
    scene.deploy(&scene.team, "web", &[&scene.push("alice", "app:v1")], &["pull"]).await;
    let daemon = scene.daemon(&["--ttl", "1s"]).await;
    scene.settled(&daemon, &scene.team, 1).await;
    scene.registry.fail_with(503);
    assert_unchecked(&check(&scene, &scene.account, &["--failing"]).await, "REGISTRY_UNAVAILABLE");

    until("a stale binding", async || {
        daemon.bindings(&scene.team).await.unwrap()[0].status() == BindingStatus::Stale
    })
    .await;
    let asked = daemon.cli(&["images", "-n", &scene.team, "--failing", "--check"]);
    assert_unchecked(&asked.run().await, "old answer");
}

#[tokio::test]
async fn an_image_that_nodes_pull_with_their_own_login_is_not_called_failing() {
    let Some(scene) = Scene::new().await else { return };
    let image = scene.push("alice", "app:v1");
    let mut pod = objects::workload("Pod", &scene.team, "bare", objects::pod_spec(&[&image], &[]));
    scene.cluster.apply(&pod).await;
    assert_eq!(check(&scene, &scene.account, &["--failing"]).await.code, Some(6));

    pod["status"] = json!({"containerStatuses": [{
        "name": "c0", "image": image, "imageID": sha256("app"), "ready": true, "restartCount": 0,
    }]});
    scene.cluster.apply_to(&pod, "/status").await;
    assert_unchecked(&check(&scene, &scene.account, &["--failing"]).await, "login of their own");

    // This one names a Secret: first it is missing, and then it is refused.
    run_pod(&scene, "named", &image, &sha256("app")).await;
    assert_eq!(check(&scene, &scene.account, &["--failing"]).await.code, Some(6));
    scene.login(&scene.team, "pull", "bob").await;
    assert_eq!(check(&scene, &scene.account, &["--failing"]).await.code, Some(6));
}

#[tokio::test]
async fn an_image_that_lacks_one_of_its_platforms_does_not_pass() {
    let Some(scene) = Scene::new().await else { return };
    let [amd64, arm64] = ["linux/amd64", "linux/arm64"]
        .map(|platform| Image::new("/app").platform(platform).build());
    let absent = arm64.digest();
    let image = scene.registry.push("app:v1", &Manifest::index([amd64, arm64]));
    scene.registry.make_public("app");
    scene.registry.replace(move |request| {
        (request.reference == absent).then_some(http::StatusCode::NOT_FOUND)
    });
    scene.deploy(&scene.team, "web", &[&image], &[]).await;
    assert_unchecked(&check(&scene, &scene.account, &["--failing"]).await, "linux/arm64");
}

#[tokio::test]
async fn a_policy_that_is_not_applied_does_not_pass() {
    let Some(scene) = Scene::new().await else { return };
    let image = scene.push("alice", "app:1.0.0");
    scene.login(&scene.team, "pull", "alice").await;
    let annotate = async |annotations| {
        let spec = objects::pod_spec(&[&image], &["pull"]);
        let mut web = objects::workload("Deployment", &scene.team, "web", spec);
        web["metadata"]["annotations"] = annotations;
        scene.cluster.apply(&web).await;
    };
    for key in [
        "imgmeta/policy.typo",
        "imgmeta/pattern.typo",
        "imgmeta/polcy",
        "imgmeta/pattern",
        "imgmeta/extract.c0",
    ] {
        annotate(json!({key: "semver:1.x"})).await;
        assert_unchecked(&check(&scene, &scene.account, &["--outdated"]).await, key);
    }
    annotate(json!({"imgmeta/policy.c0": "semver:1.x", "imgmeta/policy.injected": ""})).await;
    assert_eq!(check(&scene, &scene.account, &["--outdated"]).await.code, Some(0));

    let cold = scene.daemon(&["--no-warm"]).await;
    cold.config(&image, &workload(&scene.team, "Deployment", "web")).await.unwrap();
    let flags = ["images", "-n", &scene.team, "--outdated", "--check", "--timeout", "2s"];
    assert_unchecked(&cold.cli(&flags).run().await, "--no-warm");
}

#[tokio::test]
async fn a_policy_on_a_cron_jobs_job_template_is_applied() {
    let Some(scene) = Scene::new().await else { return };
    let [image, _] = ["app:1.0.0", "app:1.1.0"].map(|name| scene.push("alice", name));
    scene.login(&scene.team, "pull", "alice").await;
    let spec = objects::pod_spec(&[&image], &["pull"]);
    let mut nightly = objects::workload("CronJob", &scene.team, "nightly", spec);
    nightly["spec"]["jobTemplate"]["metadata"] =
        json!({"annotations": {"imgmeta/policy": "semver:1.x"}});
    scene.cluster.apply(&nightly).await;
    let output = check(&scene, &scene.account, &["--outdated"]).await;
    assert_eq!(output.code, Some(6), "{output:?}");
    assert_mentions(&output.stdout, &["1.1.0"]);
}

#[tokio::test]
async fn a_user_who_cannot_list_nodes_is_told_that_a_manifests_platforms_were_not_checked() {
    let Some(scene) = Scene::new().await else { return };
    let arm64 = Manifest::index([Image::new("/app").platform("linux/arm64").build()]);
    let image = scene.registry.push("app:v1", &arm64);
    scene.registry.make_public("app");
    let web = objects::workload("Deployment", "", "web", objects::pod_spec(&[&image, &image], &[]));
    let home = home(&scene, &scene.account);
    let pod = |flags: &[&str]| {
        let cli = Cli::new(&["pod", "-f", "-", "--context", "team"]).args(flags);
        let cli = cli.args(&["--plain-http", &scene.registry.host]);
        cli.env("HOME", home.root()).stdin(web.to_string())
    };

    let said = pod(&[]).exits_with(0).await;
    assert_eq!(said.matches("RBAC forbids list on nodes").count(), 1, "{said}");
    assert_eq!(pod(&["--platforms", "linux/arm64"]).exits_with(0).await, "");
    pod(&["--platforms", "linux/amd64"]).exits_with(3).await;

    let mut expired = kubeconfig(&scene, &scene.account);
    expired["users"][0]["user"]["token"] = "expired".into();
    home.write(".kube/config", expired.to_string());
    assert_mentions(&pod(&[]).run().await.stderr, &["list on nodes", "has expired"]);
}

#[tokio::test]
async fn a_namespace_that_does_not_exist_does_not_pass() {
    let Some(scene) = Scene::new().await else { return };
    let viewer = scene.cluster.account(&[], &rbac::default_rules()).await;
    assert_eq!(check(&scene, &viewer, &["--failing"]).await.code, Some(0));
    let output = check(&scene, &viewer, &["--failing", "-n", "typo"]).await;
    assert_eq!(output.code, Some(5), "{output:?}");
    assert_mentions(&output.stderr, &["namespace typo does not exist"]);
}

#[tokio::test]
async fn a_check_for_failures_does_not_pass_without_the_nodes_platforms() {
    let Some(scene) = Scene::new().await else { return };
    let arm64 = Manifest::index([Image::new("/app").platform("linux/arm64").build()]);
    let image = scene.registry.push("app:v1", &arm64);
    scene.registry.make_public("app");
    scene.deploy(&scene.team, "web", &[&image], &[]).await;
    let home = home(&scene, &scene.account);
    let images = |flags: &[&str]| {
        let cli = Cli::new(&["images", "--check", "--plain-http", &scene.registry.host]);
        cli.args(flags).env("HOME", home.root())
    };

    assert_unchecked(&images(&["--failing"]).run().await, "RBAC forbids list on nodes");
    images(&["--failing", "--platforms", "linux/amd64"]).exits_with(6).await;
    images(&["--failing", "--platforms", "linux/arm64"]).exits_with(0).await;
    images(&["--drifted", "--outdated"]).exits_with(0).await;
}
