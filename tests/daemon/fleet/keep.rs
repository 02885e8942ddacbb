//! `imgmeta keep`, by which people delete.

use std::collections::BTreeSet;

use super::*;

impl Scene {
    /// Pushes a distinct image as `app:TAG`, and gives it with a pod spec that names it.
    fn version(&self, tag: &str) -> (Manifest, Value) {
        let manifest = Manifest::image(&format!("/{tag}"));
        let image = self.registry.push_for(&["alice"], &format!("app:{tag}"), &manifest);
        (manifest, pod_spec(&[&image], &["pull"]))
    }

    fn references(&self, manifests: &[&Manifest]) -> BTreeSet<String> {
        let reference = |one: &&Manifest| self.registry.reference(&format!("app@{}", one.digest()));
        manifests.iter().map(reference).collect()
    }

    async fn kept(&self, flags: &[&str]) -> BTreeSet<String> {
        self.ask(&["keep"]).args(flags).stdout().await.lines().map(str::to_owned).collect()
    }
}

#[tokio::test]
async fn all_that_runs_is_named_or_could_be_rolled_back_to_is_kept_with_its_parts() {
    let Some(scene) = Scene::for_fleet().await else { return };
    let Scene { cluster, registry, team, .. } = &scene;
    let [amd64, s390x] =
        ["linux/amd64", "linux/s390x"].map(|it| Image::new("/app").platform(it).build());
    let attestation = Manifest::attestation(&amd64);
    let nested = Manifest::index([s390x.clone()]);
    let index = Manifest::index([amd64.clone(), nested.clone(), attestation.clone()]);
    let web = scene.ship("app", &index).await;
    let sbom = sbom_of(&s390x);
    let sbom_signature = Manifest::artifact("application/x.signature", "signed").attached_to(&sbom);
    let signature = Manifest::artifact("application/vnd.dev.cosign.simplesigning.v1+json", "{}");
    registry.push("app", &sbom);
    registry.push("app", &sbom_signature);
    registry.push(&format!("app:{}.sig", index.digest().replace(':', "-")), &signature);

    // The tag has moved on since this pod started.
    let running = Manifest::image("/last-week");
    registry.push("app", &running);
    let pod = objects::workload("Pod", team, "web-a", web["spec"]["template"]["spec"].clone());
    cluster.apply(&owned_by(&web, pod)).await;
    let mut pod = objects::object("Pod", team, "web-a");
    pod["status"] = json!({"containerStatuses": [{
        "name": "c0", "image": "", "ready": true, "restartCount": 0,
        "imageID": registry.reference(&format!("app@{}", running.digest())),
    }]});
    cluster.apply_to(&pod, "/status").await;

    let (undone, spec) = scene.version("undone");
    let mut superseded = objects::workload("ReplicaSet", team, "web-old", spec);
    superseded["spec"]["replicas"] = 0.into();
    cluster.apply(&owned_by(&web, superseded)).await;
    let (revised, mut spec) = scene.version("revised");
    spec["imagePullSecrets"] = objects::names(&["rotated-away"]);
    let revision = json!({
        "metadata": {"name": "db-1"}, "revision": 1,
        "data": {"spec": {"template": {"$patch": "replace", "spec": spec}}},
    });
    cluster.post(&format!("/apis/apps/v1/namespaces/{team}/controllerrevisions"), &revision).await;
    let (nightly, spec) = scene.version("nightly");
    cluster.apply(&objects::workload("CronJob", team, "nightly", spec)).await;
    scene.version("unused");

    let of_web = [
        &index,
        &amd64,
        &nested,
        &s390x,
        &attestation,
        &sbom,
        &sbom_signature,
        &signature,
        &running,
        &undone,
    ];
    let all = scene.references(&[&of_web[..], &[&revised, &nightly]].concat());
    assert_eq!(scene.kept(&[]).await, all);
    assert_eq!(scene.kept(&["-l", "app=app", "-o", "name"]).await, scene.references(&of_web));

    // A daemon's cached answer would be an hour old.
    let daemon = scene.daemon(&["--ttl", "1h"]).await;
    assert_eq!(scene.kept(&["--addr", daemon.address()]).await, all);
    let pushed = Manifest::image("/pushed");
    registry.push("app:nightly", &pushed);
    assert!(
        scene.kept(&["--addr", daemon.address()]).await.is_superset(&scene.references(&[&pushed]))
    );

    registry.delete_tag("app", "undone");
    assert_mentions(
        &scene.ask(&["keep", "--check"]).exits_with(6).await,
        &["app:undone is not in its registry", "Deployment/app"],
    );
}

#[tokio::test]
async fn the_list_of_referrers_is_kept_where_it_is_itself_a_manifest() {
    let Some(scene) = Scene::for_fleet().await else { return };
    scene.registry.disable_referrers_api();
    let image = Manifest::image("/app");
    let sbom = sbom_of(&image);
    let list = Manifest::index([sbom.clone()]);
    scene.ship("app", &image).await;
    scene.registry.push(&format!("app:{}", image.digest().replace(':', "-")), &list);
    assert_eq!(scene.kept(&[]).await, scene.references(&[&image, &sbom, &list]));
}

#[tokio::test]
async fn nothing_is_printed_while_any_part_is_unknown() {
    let Some(scene) = Scene::for_fleet().await else { return };
    let image = Manifest::image("/app");
    scene.ship("app", &image).await;
    let fails_with = async |cli: Cli, code, cause: &str| {
        let output = cli.run().await;
        assert_eq!((output.code, &*output.stdout), (Some(code), ""), "{output:?}");
        assert_mentions(&output.stderr, &[cause]);
    };

    for status in [http::StatusCode::SERVICE_UNAVAILABLE, http::StatusCode::FORBIDDEN] {
        scene
            .registry
            .replace(move |request| request.reference.ends_with(".sig").then_some(status));
        fails_with(scene.ask(&["keep", "-o", "json"]), 5, "app:v1").await;
    }
    scene.registry.clear_hook();

    let private = scene.push("bob", "apple:v1");
    scene.deploy(&scene.team, "locked-out", &[&private], &["pull"]).await;
    fails_with(scene.ask(&["keep"]), 5, "Deployment/locked-out").await;
    assert_eq!(scene.kept(&[&scene.registry.reference("app")]).await, scene.references(&[&image]));
    fails_with(scene.ask(&["keep", &scene.registry.reference("typo")]), 3, "no workload").await;
    let [app, typo] = ["app", "typo"].map(|name| scene.registry.reference(name));
    fails_with(scene.ask(&["keep", &app, &typo]), 3, &typo).await;

    // With no -n it is about every namespace, whatever the context's is.
    let everywhere = Cli::new(&["keep", "--kubeconfig", &scene.account.kubeconfig]);
    fails_with(everywhere, 4, "cluster scope").await;
    let blind = scene
        .cluster
        .account(&[&scene.team], &[&rbac::default_rules()[..], &LIST_REVISIONS[1..]].concat())
        .await;
    let blind = Cli::new(&["keep", "-n", &scene.team, "--kubeconfig", &blind.kubeconfig]);
    fails_with(blind, 4, "controllerrevisions").await;
}
