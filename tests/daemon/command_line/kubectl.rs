//! kubectl's habits, and the command lines that they must leave alone.

use std::{env, os::unix::fs::symlink};

use serde_json::{Value, json};

use super::{assert_mentions, home, kubeconfig};
use crate::{
    scene::Scene,
    support::{cluster::objects, *},
};

/// Each namespace has the Secret `pull` and a Deployment `web`. Only `team` has a StatefulSet.
async fn scene() -> Option<(Scene, String)> {
    let scene = Scene::new().await?;
    let image = scene.push("alice", "app:v1");
    for namespace in [&scene.team, &scene.other] {
        scene.login(namespace, "pull", "alice").await;
        scene.deploy(namespace, "web", &[&image], &["pull"]).await;
    }
    let spec = objects::pod_spec(&[&image], &["pull"]);
    scene.cluster.apply(&objects::workload("StatefulSet", &scene.team, "db", spec)).await;
    Some((scene, image))
}

/// The namespace whose Secret read the image, or else the credential's kind.
fn reader(answer: &Value) -> &str {
    let answer = answer.pointer("/containers/0").unwrap_or(answer);
    let text = |field: &str| answer["provenance"]["credential"][field].as_str().unwrap();
    text("secret").strip_suffix("/pull").unwrap_or(text("kind"))
}

fn manifest(image: &str) -> String {
    objects::workload("Job", "", "once", objects::pod_spec(&[image], &["pull"])).to_string()
}

#[tokio::test]
async fn a_pods_identity_finds_its_cluster_and_namespace_as_kubectl_does() {
    let Some((scene, image)) = scene().await else { return };
    let (home, team, other) = (home(&scene, &scene.account), &scene.team, &scene.other);
    let get = |flags: &[&str]| {
        let cli = Cli::new(&["get", &image, "--plain-http", &scene.registry.host]);
        cli.args(flags).env("HOME", home.root())
    };
    for (flags, expected) in [
        (&["--pull-secret", "pull"][..], team),
        (&["--workload", "sts/db"], team),
        (&["--workload", "deploy/web", "--context", "other"], other),
        (&["--workload", "deployment.apps/web", "-n", other], other),
    ] {
        assert_eq!(reader(&get(flags).json().await), expected, "{flags:?}");
    }

    let first = home.write("first", json!({"current-context": "other"}).to_string());
    let list = format!("{}:{first}:{}", home.path("absent"), home.path(".kube/config"));
    let merged = get(&["--pull-secret", "pull"]).env("KUBECONFIG", &list);
    assert_eq!(reader(&merged.json().await), other);

    assert_mentions(&get(&["--context", "typo"]).exits_with(2).await, &["typo"]);
    assert_mentions(&get(&["--workload", "svc/web"]).exits_with(2).await, &["StatefulSet"]);
}

#[tokio::test]
async fn a_kubeconfig_that_is_merely_there_changes_no_command_line() {
    let Some((scene, image)) = scene().await else { return };
    let home = home(&scene, &scene.account);
    home.write(".docker/config.json", scene.registry.docker_config("alice"));
    let (daemon, file) = (scene.daemon(&[]).await, home.path(".kube/config"));
    let cli = |args: &[&str]| {
        let cli = Cli::new(args).env("IMGMETA_PLAIN_HTTP", &scene.registry.host);
        cli.env("HOME", home.root()).env("KUBECONFIG", &file).stdin(manifest(&image))
    };

    for args in [&["get", &image][..], &["pod", "-f", "-"], &["pod", "-f", "-", "-n", &scene.team]]
    {
        assert_eq!(reader(&cli(args).json().await), "docker-config", "{args:?}");
    }
    let get = |place: &[&str]| cli(&["get", &image, "--pull-secret", "pull"]).args(place);
    assert_mentions(&get(&["--addr", daemon.address()]).exits_with(4).await, &["default"]);
    assert_eq!(reader(&get(&["--kubeconfig", &file]).json().await), scene.team);

    let bindings = async |flags: &[&str]| {
        let list = cli(&["bindings", "--addr", daemon.address()]).args(flags).json().await;
        list["bindings"].as_array().unwrap().len()
    };
    assert_eq!(bindings(&[]).await, 3);
    assert_eq!(bindings(&["--context", "other"]).await, 1);
    assert_eq!(bindings(&["--context", "other", "-A"]).await, 3);

    let server = Daemon::builder().env("KUBECONFIG", &file).env("HOME", home.root()).start().await;
    assert_eq!(reason(&server.bindings("").await.unwrap_err()), "NO_CLUSTER");
}

#[tokio::test]
async fn a_flag_overrides_the_address_in_the_environment() {
    let Some((scene, image)) = scene().await else { return };
    let (home, nobody) = (home(&scene, &scene.account), format!("127.0.0.1:{}", free_port()));
    let daemon = scene.daemon(&[]).await;
    let get = |flags: &[&str]| {
        let cli =
            Cli::new(&["get", &image, "-n", &scene.team, "--pull-secret", "pull"]).args(flags);
        let cli = cli.env("IMGMETA_PLAIN_HTTP", &scene.registry.host);
        cli.env("HOME", home.root()).env("IMGMETA_ADDR", &nobody)
    };
    assert_mentions(&get(&["--timeout", "1s"]).exits_with(5).await, &[&nobody]);
    get(&["--addr", daemon.address()]).stdout().await;
    for flags in [["--kubeconfig", &scene.account.kubeconfig], ["--context", "team"]] {
        get(&flags).env("IMGMETA_TOKEN_FILE", "/absent").stdout().await;
    }
}

#[tokio::test]
async fn kubectl_runs_it_as_a_plugin_and_completes_its_words() {
    let Some(kubectl) = tools::find("kubectl") else { return };
    let Some((scene, image)) = scene().await else { return };
    let folder = Folder::new();
    for name in ["kubectl-imgmeta", "kubectl_complete-imgmeta"] {
        symlink(tools::imgmeta(), folder.path(name)).unwrap();
    }
    let file = folder.write("config", kubeconfig(&scene, &scene.account).to_string());
    let path = format!("{}:{}", folder.root(), env::var("PATH").unwrap());
    let kubectl = |args: &[&str]| {
        let cli = Cli::program(&kubectl).args(args).env("PATH", &path).env("KUBECONFIG", &file);
        cli.env("IMGMETA_PLAIN_HTTP", &scene.registry.host).stdin(manifest(&image))
    };

    assert_eq!(reader(&kubectl(&["imgmeta", "pod", "-f", "-"]).json().await), scene.team);
    let table = kubectl(&["imgmeta", "-n", &scene.other, "images"]).stdout().await;
    assert!(table.contains("Deployment/web") && !table.contains("StatefulSet"), "{table}");
    let help = kubectl(&["imgmeta", "images", "--help"]).stdout().await;
    assert_mentions(&help, &["Usage: kubectl imgmeta images"]);

    for (words, expected) in [(&["ima"][..], "images\n"), (&["images", "-o", "y"], "yaml\n")] {
        let completions = kubectl(&["__complete", "imgmeta"]).args(words).stdout().await;
        assert_eq!(completions, format!("{expected}:4\n"));
    }
}

#[tokio::test]
async fn an_empty_namespace_context_or_kubeconfig_is_unset() {
    let Some((scene, image)) = scene().await else { return };
    let home = home(&scene, &scene.account);
    let cli = |args: &[&str]| {
        let cli = Cli::new(args).env("IMGMETA_PLAIN_HTTP", &scene.registry.host);
        cli.env("HOME", home.root()).stdin(manifest(&image))
    };
    for flag in ["-n", "--context", "--kubeconfig"] {
        let list = cli(&["images", flag, ""]).json().await;
        assert_eq!(list["bindings"].as_array().unwrap().len(), 2, "{flag}");
        let answer = cli(&["get", &image, "--pull-secret", "pull", flag, ""]).json().await;
        assert_eq!(reader(&answer), scene.team, "{flag}");
    }
    let answer = cli(&["pod", "-f", "-", "--context", "other", "-n", ""]).json().await;
    assert_eq!(reader(&answer), scene.other);

    home.write(".docker/config.json", scene.registry.docker_config("alice"));
    let answer = cli(&["get", &image, "--context", "", "--kubeconfig", ""]).json().await;
    assert_eq!(reader(&answer), "docker-config");
    cli(&["get", &image, "-n", ""]).exits_with(4).await;
}
