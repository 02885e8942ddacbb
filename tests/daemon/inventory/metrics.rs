//! `--workload-metrics`.

use super::*;

const STATUS: &str = "imgmeta_workload_image_status";

#[tokio::test]
async fn each_container_is_exported_until_its_workload_goes() {
    let Some(scene) = Scene::new().await else { return };
    let (team, old) = (&scene.team, sha256("old"));
    let user = Image::new("/app").set("User", "a\"b\\c\nd".into()).created("1970-01-02T00:00:00Z");
    let image = scene.registry.push_for(&["alice"], "app:1.0.0", &user.build());
    scene.push("alice", "app:1.1.0");
    scene.login(team, "pull", "alice").await;
    scene.annotated("policy", &[&image], json!({"imgmeta/policy": "semver:1.x"})).await;
    let web = scene.deploy(team, "web", &[&image, "me:hunter2@host/app"], &["pull"]).await;
    scene.run_pod(&web, "old", running(&old)).await;
    let (daemon, without) = (scene.daemon(&["--workload-metrics"]).await, scene.daemon(&[]).await);

    let metrics = eventually("every series", async || {
        let metrics = daemon.metrics().await;
        (metrics.sum(STATUS, &[("status", "ready")]) == 2.).then_some(metrics)
    })
    .await;
    let web = [("workload_namespace", &**team), ("workload", "web"), ("workload_container", "c0")];
    let drifted = [&web[..], &[("digest", &*old), ("drifted", "true")]].concat();
    assert_eq!(metrics.sum("imgmeta_workload_image_running_pods", &drifted), 1.);
    assert_eq!(metrics.sum("imgmeta_workload_image_created_timestamp_seconds", &web), 86_400.);
    assert_eq!(metrics.sum("imgmeta_workload_image_newer", &[("tag", "1.1.0")]), 1.);
    assert_eq!(metrics.sum(STATUS, &[("reason", "INVALID_REFERENCE")]), 1.);
    assert_eq!(metrics.sum(STATUS, &[("user", r#"a\"b\\c\\nd"#)]), 2.);
    assert_eq!(metrics.sum("imgmeta_workload_series", &[]), 7.);
    assert!(!metrics.0.contains("hunter2") && !format!("{:?}", daemon.logs()).contains("hunter2"));
    assert!(!without.metrics().await.0.contains("imgmeta_workload_"));

    scene.cluster.delete("Deployment", team, "policy").await;
    until("its series to go", async || !daemon.metrics().await.0.contains("\"policy\"")).await;
}

#[tokio::test]
async fn over_the_cap_failing_containers_are_kept_and_namespaces_take_turns() {
    let Some(scene) = Scene::new().await else { return };
    let (team, other, image) = (&scene.team, &scene.other, scene.push("alice", "app:v1"));
    let mut images = vec![image.clone(); 9];
    images.push(scene.registry.reference("app:gone"));
    for (namespace, images) in [(other, &images[..]), (team, &[image][..])] {
        scene.login(namespace, "pull", "alice").await;
        scene.deploy_all(namespace, "web", images).await;
    }
    let daemon = scene.daemon(&["--workload-metrics", "--workload-metrics-max-series", "4"]).await;

    let metrics = eventually("the failure", async || {
        let metrics = daemon.metrics().await;
        (metrics.sum(STATUS, &[("reason", "IMAGE_NOT_FOUND")]) == 1.).then_some(metrics)
    })
    .await;
    assert_eq!(metrics.sum(STATUS, &[("workload_namespace", team)]), 1.);
    let cap = ["", "_limit", "_dropped"]
        .map(|end| metrics.sum(&format!("imgmeta_workload_series{end}"), &[]));
    assert_eq!((metrics.sum(STATUS, &[]), cap), (4., [4., 4., 7.]));
}
