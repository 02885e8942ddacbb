//! What each mode does, says, logs and counts.

use serde_json::{Value, json};

use super::site::{CONTROLLER, REFUSALS, Site, TENANT};
use crate::support::cluster::objects;

#[tokio::test]
async fn every_mode_logs_and_counts_a_refusal_and_only_enabled_acts_on_it() {
    for (mode, status, warns) in
        [("enabled", 403, false), ("warn", 201, true), ("audit", 201, false)]
    {
        let Some(site) = Site::start(mode, &[]).await else { return };
        let (image, _) = site.push("app:1", "app");
        let typo = site.scene.registry.reference("app:typo");
        let sound = site.create_as(TENANT, &site.pod("sound", &image)).await;
        let is_unchanged = sound.image() == image && sound.object["spec"]["affinity"].is_null();
        assert_eq!((is_unchanged, &*sound.warnings), (mode != "enabled", ""), "{mode}");

        let set = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "metadata": {"name": "web-5d8", "uid": "u"}});
        let mut pod = objects::owned_by(&set, site.pod("web-5d8-x", &typo));
        pod["metadata"]["labels"] = json!({"pod-template-hash": "5d8"});
        site.try_as(CONTROLLER, &pod).await;
        let reply = site.create_as(CONTROLLER, &pod).await;
        assert_eq!(reply.status, status, "{mode}: {reply:?}");
        assert_eq!(
            reply.warnings.contains("would be refused: container c0: IMAGE_NOT_FOUND"),
            warns
        );
        assert_eq!(reply.warnings.is_empty(), !warns, "{mode}: {reply:?}");

        let line = site.daemon.logged(r#""dry_run":false"#).await;
        let fields = ["mode", "namespace", "workload", "image", "reason"].map(|name| &line[name]);
        assert_eq!(fields, [mode, &site.scene.team, "Deployment/web", &typo, "IMAGE_NOT_FOUND"]);
        let labels = [("mode", mode), ("object", "pod"), ("reason", "IMAGE_NOT_FOUND")];
        assert_eq!(site.daemon.metric(REFUSALS, &labels).await, 1., "{mode}");
    }
}

#[tokio::test]
async fn a_template_is_warned_of_when_it_changes_and_never_patched_or_refused() {
    let Some(site) = Site::start("enabled", &["--admit-on-outage", "deny"]).await else { return };
    let (image, _) = site.push("app:1", "app");
    let typo = site.scene.registry.reference("app:typo");
    let mut stored = Vec::new();
    for kind in ["Deployment", "StatefulSet", "DaemonSet", "ReplicaSet", "Job", "CronJob"] {
        let reply = site.create_as(TENANT, &site.workload(kind, "typo", &typo)).await;
        assert_eq!(reply.status, 201, "{reply:?}");
        assert!(
            reply.warnings.contains("its pods would be refused: container c0: IMAGE_NOT_FOUND")
        );
        stored.push(reply.object);
    }
    assert_eq!(site.daemon.metric(REFUSALS, &[("object", "template")]).await, 6.);

    let deployment = &stored[0];
    let set_image = |image: &str| json!({"spec": {"template": {"spec": {"containers": [{"name": "c0", "image": image}]}}}});
    let copy = objects::owned_by(deployment, site.workload("ReplicaSet", "typo-1", &typo));
    assert_eq!(site.create_as(CONTROLLER, &copy).await.warnings, "");
    for quiet in [json!({"spec": {"replicas": 3}}), set_image("auto"), set_image(&image)] {
        let reply = site.patch(deployment, "", &quiet).await;
        assert_eq!((reply.status, &*reply.warnings), (200, ""), "{quiet}");
        let spec = &reply.object["spec"]["template"]["spec"];
        assert!(spec["affinity"].is_null() && !spec.to_string().contains('@'), "{spec}");
    }
    assert!(site.patch(deployment, "", &set_image(&typo)).await.warnings.contains("NOT_FOUND"));

    site.scene.registry.fail_with(503);
    let unknown = site.scene.registry.reference("app:2");
    let in_outage = site.patch(deployment, "", &set_image(&unknown)).await;
    assert_eq!((in_outage.status, &*in_outage.warnings), (200, ""));
}

#[tokio::test]
async fn the_author_hears_of_a_missing_secret_and_no_password_is_logged() {
    let Some(site) = Site::start("warn", &[]).await else { return };
    let mut pod = site.pod("web", &site.push("app:1", "app").0);
    pod["spec"]["imagePullSecrets"] = objects::names(&["absent"]);
    let warnings = site.try_as(TENANT, &pod).await.warnings;
    assert_eq!(warnings.matches("imgmeta: ").count(), 1, "{warnings}");
    assert!(warnings.contains("/absent was not found"), "{warnings}");

    let slip = format!("alice:hunter2@{}", site.scene.registry.reference("app:1"));
    site.create_as(TENANT, &site.pod("slip", &slip)).await;
    site.daemon.logged("INVALID_REFERENCE").await;
    assert!(!Value::from(site.daemon.logs()).to_string().contains("hunter2"));
}
