//! The command line, as kubectl users use it.

mod checks;
mod formats;
mod images;
mod kubeconfigs;
mod kubectl;
mod logins;
mod manifests;
mod readme;
mod scanner;

use serde_json::{Value, json};

use crate::{
    scene::Scene,
    support::{
        Folder, Process,
        cluster::{Account, objects},
    },
};

/// The test cluster has no Nodes to learn them from.
const PLATFORMS: &str = "linux/amd64,linux/arm64";

#[track_caller]
fn assert_mentions(text: &str, words: &[&str]) {
    for word in words {
        assert!(text.contains(word), "{word:?} is not in:\n{text}");
    }
}

async fn wait_for_output(process: &mut Process, text: &str) {
    process.wait_for(async |process| process.output().contains(text).then_some(())).await;
}

/// `account`'s kubeconfig, whose current context `team` and other context `other` name those namespaces.
fn kubeconfig(scene: &Scene, account: &Account) -> Value {
    let mut config: Value =
        serde_json::from_slice(&std::fs::read(&account.kubeconfig).unwrap()).unwrap();
    let context = |(name, namespace)| json!({"name": name, "context": {"cluster": "test", "user": "test", "namespace": namespace}});
    config["contexts"] = json!([("team", &scene.team), ("other", &scene.other)].map(context));
    config["current-context"] = "team".into();
    config
}

/// A home folder with that kubeconfig in it.
fn home(scene: &Scene, account: &Account) -> Folder {
    let home = Folder::new();
    home.write(".kube/config", kubeconfig(scene, account).to_string());
    home
}

/// A Pod of `image`, whose status says that it runs `digest`.
async fn run_pod(scene: &Scene, name: &str, image: &str, digest: &str) {
    let spec = objects::pod_spec(&[image], &["pull"]);
    scene.cluster.apply(&objects::workload("Pod", &scene.team, name, spec)).await;
    let (repository, _) = image.rsplit_once(':').unwrap();
    let mut pod = objects::object("Pod", &scene.team, name);
    pod["status"] = json!({"phase": "Running", "containerStatuses": [{
        "name": "c0", "image": image, "imageID": format!("{repository}@{digest}"),
        "ready": true, "restartCount": 0, "state": {"running": {}},
    }]});
    scene.cluster.apply_to(&pod, "/status").await;
}
