//! The questions about a whole cluster, the report, and the kubectl plugin's login.

mod browser;
mod keep;
mod login;
mod page;
mod questions;
mod report;
mod secrets;

use serde_json::{Value, json};

use crate::{
    scene::Scene,
    support::{
        cluster::{
            objects::{self, owned_by, pod_spec},
            rbac,
        },
        *,
    },
};

/// The test cluster has no Nodes to learn them from.
const PLATFORMS: &str = "linux/amd64";
const LIST_REVISIONS: [rbac::Rule; 2] = [
    rbac::Rule { group: "apps", resources: &["controllerrevisions"], verbs: &["list"] },
    rbac::Rule { group: "", resources: &["replicationcontrollers"], verbs: &["list"] },
];

impl Scene {
    /// With alice's login in `team` as `pull`, and the rights that `keep` needs there.
    async fn for_fleet() -> Option<Self> {
        let scene = Self::new().await?;
        scene.login(&scene.team, "pull", "alice").await;
        scene.cluster.grant(&scene.account.user(), &scene.team, &LIST_REVISIONS).await;
        Some(scene)
    }

    /// A command about `team`, with no daemon unless it is given `--addr`.
    fn ask(&self, args: &[&str]) -> Cli {
        let cli =
            Cli::new(args).args(&["-n", &self.team, "--kubeconfig", &self.account.kubeconfig]);
        cli.args(&["--plain-http", &self.registry.host, "--platforms", PLATFORMS])
    }

    /// Pushes `NAME:v1`, and deploys it in `team` under that name, with the label `app`.
    async fn ship(&self, name: &str, manifest: &Manifest) -> Value {
        let image = self.registry.push_for(&["alice"], &format!("{name}:v1"), manifest);
        let mut deployment =
            objects::workload("Deployment", &self.team, name, pod_spec(&[&image], &["pull"]));
        deployment["metadata"]["labels"] = json!({"app": name});
        self.cluster.apply(&deployment).await
    }
}

/// An amd64 image that nothing is wrong with, but for what is attached to it.
fn sound_image() -> Image {
    let now = humantime::format_rfc3339_seconds(std::time::SystemTime::now()).to_string();
    Image::new("/app").set("User", "1000".into()).created(&now)
}

fn sbom_of(subject: &Manifest) -> Manifest {
    Manifest::artifact("application/spdx+json", r#"{"spdxVersion":"SPDX-2.3"}"#)
        .attached_to(subject)
}

#[track_caller]
fn assert_mentions(text: &str, words: &[&str]) {
    for word in words {
        assert!(text.contains(word), "{word:?} is not in:\n{text}");
    }
}

/// The values of `field` in a list of objects.
fn column<'a>(list: &'a Value, field: &str) -> Vec<&'a str> {
    list.as_array().unwrap().iter().map(|item| item[field].as_str().unwrap()).collect()
}
