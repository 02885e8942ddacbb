//! Levels and gates for a cluster's workloads, with their own pull secrets.

use serde_json::json;

use super::*;
use crate::{
    scene::Scene,
    support::{api::*, cluster::objects},
};

#[tokio::test]
async fn update_acts_as_each_workload_and_never_as_the_user() {
    let Some(scene) = Scene::new().await else { return };
    let [image, _] = ["app:1.0.0", "app:1.1.0"].map(|name| scene.push("alice", name));
    scene.login(&scene.team, "pull", "alice").await;
    let folder = Folder::new();
    for (name, namespace) in [("a-own", &scene.team), ("b-other", &scene.other)] {
        let workload = objects::workload(
            "Deployment",
            namespace,
            name,
            objects::pod_spec(&[&image], &["pull"]),
        );
        folder.write(&format!("{name}.json"), workload.to_string());
    }
    let entry = json!({"name": scene.registry.reference("app"), "newTag": "1.0.0"});
    folder.write("kustomization.yaml", json!({"images": [entry]}).to_string());
    let daemon = scene.daemon(&[]).await;

    for place in [["--kubeconfig", &*scene.account.kubeconfig], ["--addr", daemon.address()]] {
        let command = Cli::new(&[
            "update",
            folder.root(),
            "-o",
            "json",
            "--plain-http",
            &scene.registry.host,
        ]);
        let output =
            command.args(&place).logged_in(&scene.registry.docker_config("alice")).run().await;
        assert_eq!(outcomes(&output.stdout), ["1.1.0", "UNCHECKED", "1.1.0"], "{output:?}");
        assert_eq!(output.code, Some(5));
    }
}

#[tokio::test]
async fn a_level_applies_where_no_annotation_does_and_the_gates_apply_to_both() {
    let Some(scene) = Scene::new().await else { return };
    let [image, ..] = ["app:1.0.0", "app:1.0.1", "app:1.1.0"].map(|name| scene.push("alice", name));
    scene.registry.push("app:1.2.0", &Manifest::image("amd64 alone"));
    scene.login(&scene.team, "pull", "alice").await;
    for (name, annotations, selector) in [
        ("a-bare", json!({}), json!({})),
        ("b-patch", json!({"imgmeta/policy": "patch"}), json!({})),
        ("c-exempt", json!({"imgmeta/policy": ""}), json!({})),
        ("d-range", json!({"imgmeta/policy": "semver:1.x"}), json!({})),
        ("e-amd64", json!({"imgmeta/policy": "minor"}), json!({"kubernetes.io/arch": "amd64"})),
        (
            "f-excluding",
            json!({"imgmeta/policy": "minor", "imgmeta/exclude": "^1.1\n^1.2\n"}),
            json!({}),
        ),
        ("g-waiting", json!({"imgmeta/policy": "minor", "imgmeta/min-age": "3d"}), json!({})),
    ] {
        let mut spec = objects::pod_spec(&[&image], &["pull"]);
        spec["nodeSelector"] = selector;
        let mut workload = objects::workload("Deployment", &scene.team, name, spec);
        workload["metadata"]["annotations"] = annotations;
        scene.cluster.apply(&workload).await;
    }
    let flags = [
        "--kubeconfig",
        &*scene.account.kubeconfig,
        "-n",
        &scene.team,
        "--plain-http",
        &scene.registry.host,
    ];
    let list = Cli::new(&[
        "images",
        "--outdated",
        "--level",
        "minor",
        "--platforms",
        "linux/amd64,linux/arm64",
    ]);
    let list = list.args(&flags).json().await;
    let row = |binding: &Value| {
        format!("{} {}", binding["workload"]["name"], binding["newer"]["tag"]).replace('"', "")
    };
    let rows: Vec<_> = list["bindings"].as_array().unwrap().iter().map(row).collect();
    assert_eq!(
        rows,
        ["a-bare 1.1.0", "b-patch 1.0.1", "d-range 1.1.0", "e-amd64 1.2.0", "f-excluding 1.0.1"]
    );
}

#[tokio::test]
async fn a_login_that_is_replaced_during_a_search_does_not_make_a_lesser_tag_the_choice() {
    let Some(scene) = Scene::new().await else { return };
    let Scene { registry, team, .. } = &scene;
    let [old, _] = ["app:1.0.0", "app:2.0.0"]
        .map(|name| registry.push_for(&["alice", "bob"], name, &Manifest::image(name)));
    scene.login(team, "pull", "alice").await;
    let daemon = scene.daemon(&[]).await;
    let (repository, identity) = (registry.reference("app"), pod(team, &["pull"]));
    daemon.tags(&repository, &identity).await.unwrap();
    daemon.config(&old, &identity).await.unwrap();

    registry.revoke("alice", "app");
    let proof = registry.hold(|request| request.kind == Kind::Tags);
    let rule = Some(tag_policy::Rule::Semver("*".into()));
    let policy = Some(TagPolicy { rule, ..Default::default() });
    let request =
        SelectTagRequest { repository, identity: Some(identity), policy, ..Default::default() };
    let mut client = daemon.client();
    let (chosen, ()) = tokio::join!(client.select_tag(request), async {
        proof.reached_by(1).await;
        scene.login(team, "pull", "bob").await;
        // A refusal has a Secret read again, but at most once a second.
        tokio::time::sleep(std::time::Duration::from_millis(1100)).await;
        proof.open();
    });
    assert_eq!(chosen.unwrap().into_inner().tag, "2.0.0");
}
