//! A revision's later pods: one digest, and no outage.

use http::StatusCode;
use serde_json::{Value, json};

use super::site::{CONTROLLER, REFUSALS, Reply, Site, TENANT};
use crate::support::{
    cluster::{objects, rbac},
    *,
};

/// One revision of a workload, whose controller the test plays.
struct Revision {
    owner: Value,
    label: &'static str,
    image: String,
}

impl Revision {
    async fn new(site: &Site, kind: &str, name: &str, image: &str) -> Self {
        let owner = site.create_as(TENANT, &site.workload(kind, name, image)).await.object;
        Self { owner, label: "first", image: image.to_owned() }
    }

    fn pod(&self, site: &Site, name: &str) -> Value {
        let mut pod = objects::owned_by(&self.owner, site.pod(name, &self.image));
        if self.owner["kind"] != "ReplicaSet" {
            pod["metadata"]["labels"] = json!({"controller-revision-hash": self.label});
        }
        pod
    }

    /// Creates a pod, has it run, and waits until the daemon has seen that.
    async fn run(&self, site: &Site, name: &str) -> Reply {
        let created = site.create_as(CONTROLLER, &self.pod(site, name)).await;
        let id = sha256(name);
        site.report(&created.object, json!({"running": {}}), &id).await;
        until("the daemon to see the pod run", async || site.sees_running(&id).await).await;
        created
    }

    /// What the controller's next pod would get.
    async fn next(&self, site: &Site) -> Reply {
        site.try_as(CONTROLLER, &self.pod(site, "next")).await
    }
}

/// Deletes a pod, and waits until the daemon has seen that.
async fn delete(site: &Site, name: &str) {
    site.scene.cluster.delete("Pod", &site.scene.team, name).await;
    until("the daemon to see the pod go", async || !site.sees_running(&sha256(name)).await).await;
}

/// Has the registry collect the manifest that `pinned` names.
fn collect(site: &Site, pinned: &str) {
    let digest = pinned.split_once('@').unwrap().1.to_owned();
    let registry = &site.scene.registry;
    registry.replace(move |request| (request.reference == digest).then_some(StatusCode::NOT_FOUND));
}

#[tokio::test]
async fn later_pods_get_the_first_ones_digest_without_a_request_even_from_another_daemon() {
    let Some(mut site) = Site::start("enabled", &[]).await else { return };
    let (image, first) = site.push("app:1", "first");
    let revision = Revision::new(&site, "StatefulSet", "web", &image).await;
    assert_eq!(revision.run(&site, "web-0").await.image(), first);
    let (_, moved) = site.push("app:1", "moved");

    site.scene.registry.take_requests();
    let later = revision.next(&site).await;
    assert_eq!((later.image(), &*later.warnings), (&*first, ""));
    assert!(site.scene.registry.requests().is_empty(), "{:?}", site.scene.registry.requests());

    site.replace_daemon().await;
    assert_eq!(revision.next(&site).await.image(), first);
    let mut always = revision.pod(&site, "always");
    always["spec"]["containers"][0]["imagePullPolicy"] = "Always".into();
    assert_eq!(site.try_as(CONTROLLER, &always).await.image(), moved);
    assert_eq!(Revision { label: "second", ..revision }.next(&site).await.image(), moved);
}

#[tokio::test]
async fn a_collected_manifest_gives_way_to_the_tag_once_and_an_outage_does_not() {
    let flags = ["--ttl", "1ms", "--max-stale", "0s"];
    let Some(site) = Site::start("enabled", &flags).await else { return };
    let (image, first) = site.push("app:1", "first");
    let revision = Revision::new(&site, "ReplicaSet", "web", &image).await;
    revision.run(&site, "a").await;
    let (_, second) = site.push("app:1", "second");
    collect(&site, &first);

    // The API server dates a pod to the second.
    tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    let successor = revision.run(&site, "b").await;
    assert_eq!(successor.image(), second);
    assert!(successor.warnings.contains("can no longer be pulled"), "{successor:?}");
    site.push("app:1", "third");
    assert_eq!(revision.next(&site).await.image(), second);
    site.scene.registry.fail_with(503);
    assert_eq!(revision.next(&site).await.image(), second);
}

#[tokio::test]
async fn a_pod_that_is_stuck_on_a_collected_manifest_is_the_last_and_can_be_mended() {
    let Some(site) = Site::start("enabled", &[]).await else { return };
    let (image, first) = site.push("app:1", "first");
    let revision = Revision::new(&site, "ReplicaSet", "web", &image).await;
    revision.run(&site, "a").await;
    let (_, second) = site.push("app:1", "second");
    collect(&site, &first);
    let stuck = site.create_as(CONTROLLER, &revision.pod(&site, "b")).await;
    assert_eq!(stuck.image(), first, "its grant is still fresh");

    site.report(&stuck.object, json!({"waiting": {"reason": "ImagePullBackOff"}}), "").await;
    until("a new pod to get the tag", async || revision.next(&site).await.image() == second).await;
    let set_image = json!({"spec": {"containers": [{"name": "c0", "image": image}]}});
    assert_eq!(site.patch(&stuck.object, "", &set_image).await.image(), second);
}

#[tokio::test]
async fn a_replacement_is_admitted_when_its_image_is_gone_and_no_other_pod_is() {
    let Some(site) = Site::start("enabled", &["--ttl", "1ms"]).await else { return };
    let (image, pinned) = site.push("app:1", "first");
    let revision = Revision::new(&site, "StatefulSet", "db", &image).await;
    let never_ran = Revision::new(&site, "ReplicaSet", "pending", &image).await;
    site.create_as(CONTROLLER, &never_ran.pod(&site, "pending")).await;
    revision.run(&site, "db-0").await;
    site.scene.registry.delete_tag("app", "1");
    collect(&site, &pinned);
    delete(&site, "db-0").await;

    let replacement = site.create_as(CONTROLLER, &revision.pod(&site, "db-0")).await;
    assert_eq!(replacement.image(), pinned, "a node holds it by its digest");
    assert!(replacement.warnings.contains("this revision has run: container c0: IMAGE_NOT_FOUND"));
    assert_eq!(site.daemon.metric(REFUSALS, &[("object", "replacement")]).await, 1.);

    let claimed = revision.pod(&site, "claimed");
    let mut as_custom = claimed.clone();
    as_custom["metadata"]["ownerReferences"][0]["apiVersion"] = "example.com/v1".into();
    let tenants_account = format!("system:serviceaccount:{}:default", site.scene.team);
    let with_image = |image: String| Revision { image, owner: revision.owner.clone(), ..revision };
    let next_revision = Revision { label: "second", ..with_image(image.clone()) };
    for (user, pod) in [
        (TENANT, claimed.clone()),
        (&tenants_account, claimed),
        (&tenants_account, as_custom),
        (CONTROLLER, never_ran.pod(&site, "new")),
        (CONTROLLER, next_revision.pod(&site, "new")),
        (CONTROLLER, with_image(format!("{image}0")).pod(&site, "new")),
        (CONTROLLER, with_image(format!("{image}@{}", sha256("other"))).pod(&site, "new")),
    ] {
        let reply = site.try_as(user, &pod).await;
        assert!(reply.is_refused_for("IMAGE_NOT_FOUND"), "{user}, {pod}: {reply:?}");
    }
}

#[tokio::test]
async fn a_stateful_set_is_not_stranded_by_a_restart_between_its_pods() {
    let Some(mut site) = Site::start("enabled", &[]).await else { return };
    site.push("app:1", "app");
    let deleted = site.scene.registry.reference("app:deleted");
    let revision = Revision::new(&site, "StatefulSet", "db", &deleted).await;
    let status = json!({"status": {"replicas": 0, "currentRevision": revision.label}});
    assert_eq!(site.patch(&revision.owner, "/status", &status).await.status, 200);
    assert_eq!(revision.next(&site).await.status, 403, "this daemon saw that it never ran");

    // The API server dates an object to the second.
    tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    site.replace_daemon().await;
    assert_eq!(revision.next(&site).await.status, 201);
    assert_eq!(Revision { label: "second", ..revision }.next(&site).await.status, 403);
}

#[tokio::test]
async fn an_operator_that_compares_images_gets_its_pods_unpinned_but_judged() {
    let Some(site) = Site::start("enabled", &[]).await else { return };
    let (image, pinned) = site.push("postgres:17", "postgres");
    let pod_of = |api_version, image: &str| {
        let owner = json!({"apiVersion": api_version, "kind": "Cluster", "metadata": {"name": "db", "uid": "u"}});
        objects::owned_by(&owner, site.pod("db-1", image))
    };
    let operator = "system:serviceaccount:cnpg-system:cnpg-manager";
    let cnpg = "postgresql.cnpg.io/v1";
    let cluster = &site.scene.cluster;
    let status = rbac::Rule {
        group: "postgresql.cnpg.io",
        resources: &["clusters/status"],
        verbs: &["update"],
    };
    cluster.grant(operator, "", &[status]).await;
    cluster.grant(&site.scene.account.user(), "", &rbac::REVIEW_CALLERS).await;
    assert_eq!(site.try_as(operator, &pod_of(cnpg, &image)).await.image(), image);
    let pretender = format!("system:serviceaccount:{}:deployer", site.scene.team);
    assert_eq!(site.try_as(&pretender, &pod_of(cnpg, &image)).await.image(), pinned);
    assert_eq!(site.try_as(TENANT, &pod_of(cnpg, &image)).await.image(), pinned);
    assert_eq!(site.try_as(operator, &pod_of("example.com/v1", &image)).await.image(), pinned);
    let typo = site.try_as(operator, &pod_of(cnpg, &format!("{image}0"))).await;
    assert!(typo.is_refused_for("IMAGE_NOT_FOUND"), "{typo:?}");
}

#[tokio::test]
async fn a_revision_from_before_admission_keeps_the_digest_that_its_pods_run() {
    let Some(site) = Site::start("enabled", &["--ttl", "1ms"]).await else { return };
    // Runs `digest` in a pod that the webhook has not pinned.
    let run_unpinned = async |name: &str, image: &str, digest: &str| {
        let revision = Revision::new(&site, "ReplicaSet", name, image).await;
        let mut pod = revision.pod(&site, name);
        pod["metadata"]["annotations"] = json!({"kubernetes.io/config.mirror": "unseen"});
        pod["spec"]["nodeName"] = "node".into();
        let created = site.create_as("system:node:node", &pod).await;
        assert_eq!(created.image(), image);
        site.report(&created.object, json!({"running": {}}), &format!("app@{digest}")).await;
        until("the daemon to see the pod run", async || site.sees_running(digest).await).await;
        revision
    };
    let (image, first) = site.push("app:1", "first");
    let older = run_unpinned("older", &image, first.split_once('@').unwrap().1).await;
    let one_platform = Manifest::multi_platform("/first").children[0].digest();
    let narrow = run_unpinned("narrow", &image, &one_platform).await;
    assert_eq!(narrow.next(&site).await.image(), first);

    let (_, moved) = site.push("app:1", "moved");
    assert_eq!(older.next(&site).await.image(), first);
    assert_eq!(narrow.next(&site).await.image(), moved);
    site.scene.registry.delete_tag("app", "1");
    assert_eq!(older.next(&site).await.image(), first);
}

#[tokio::test]
async fn under_always_a_deleted_tag_gives_way_to_the_earlier_digest() {
    let Some(site) = Site::start("enabled", &[]).await else { return };
    let (image, pinned) = site.push("app:latest", "first");
    let revision = Revision::new(&site, "ReplicaSet", "web", &image).await;
    revision.run(&site, "a").await;
    site.scene.registry.delete_tag("app", "latest");
    let mut pod = revision.pod(&site, "b");
    pod["spec"]["containers"][0]["imagePullPolicy"] = "Always".into();
    let replacement = site.try_as(CONTROLLER, &pod).await;
    assert_eq!(replacement.image(), pinned);
    assert!(replacement.warnings.contains("the tag can no longer be pulled"), "{replacement:?}");
}
