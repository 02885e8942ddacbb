//! `imgmeta images`, in-process and through a daemon.

use serde_json::{Value, json};

use super::{PLATFORMS, assert_mentions, home, kubeconfig, run_pod, wait_for_output};
use crate::{
    scene::Scene,
    support::{
        cluster::{objects, rbac},
        *,
    },
};

async fn deploy_with_policy(scene: &Scene, name: &str, image: &str, policy: &str) {
    let spec = objects::pod_spec(&[image], &["pull"]);
    let mut deployment = objects::workload("Deployment", &scene.team, name, spec);
    deployment["metadata"]["annotations"] = json!({"imgmeta/policy": policy});
    scene.cluster.apply(&deployment).await;
}

fn names(output: &Output) -> Vec<String> {
    let list: Value = serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    let bindings = list["bindings"].as_array().unwrap().iter();
    bindings.map(|binding| binding["workload"]["name"].as_str().unwrap().to_owned()).collect()
}

#[tokio::test]
async fn drift_failures_and_newer_versions_are_listed_with_or_without_a_daemon() {
    let Some(scene) = Scene::new().await else { return };
    let (team, home) = (&scene.team, home(&scene, &scene.account));
    // The user's own login must not stand in for the Secret that `bare` lacks.
    home.write(".docker/config.json", scene.registry.docker_config("alice"));
    let [stable, old, _] = ["app:stable", "lib:1.4.0", "lib:1.4.2"].map(|n| scene.push("alice", n));
    let last_month = sha256("last month's image");
    scene.login(team, "pull", "alice").await;
    scene.deploy(team, "bare", &[&stable], &[]).await;
    scene.deploy(team, "fine", &[&stable], &["pull"]).await;
    scene.deploy(&scene.other, "far", &[&stable], &[]).await;
    deploy_with_policy(&scene, "old", &old, "semver:~1.4").await;
    run_pod(&scene, "drifter", &stable, &last_month).await;
    let daemon = scene.daemon(&["--platforms", PLATFORMS]).await;

    for place in [["--plain-http", &scene.registry.host], ["--addr", daemon.address()]] {
        let images = |flags: &[&str]| {
            Cli::new(&["images", "--platforms", PLATFORMS])
                .args(&place)
                .args(flags)
                .env("HOME", home.root())
        };
        for (flags, expected) in [
            (&[][..], &["bare", "fine", "old", "drifter"][..]),
            (&["--failing"], &["bare"]),
            (&["--drifted", "--outdated"], &["old", "drifter"]),
            (&["--digest", &last_month], &["drifter"]),
            (&["--image", &scene.registry.reference("lib")], &["old"]),
            (&["--context", "other"], &["far"]),
            (&["deploy/fine", "--failing", "--drifted"], &[]),
        ] {
            let output = images(flags).args(&["--check", "-o", "json"]).run().await;
            assert_eq!(names(&output), expected, "{flags:?} {place:?}");
            assert_eq!(output.code, Some(if expected.is_empty() { 0 } else { 6 }), "{output:?}");
            // Only a search by digest is hindered by `bare`, whose digest is unknown.
            assert_eq!(output.stderr.is_empty(), !flags.contains(&"--digest"), "{output:?}");
        }

        let table = images(&[]).stdout().await;
        let rows: Vec<_> = table.lines().collect();
        assert!(rows[0].starts_with("WORKLOAD") && !table.contains("PLATFORMS"), "{table}");
        for (row, word) in rows[1..].iter().zip(["REJECTED", "Ready", "1.4.2", "1,Drifted"]) {
            assert_mentions(row, &[word]);
        }
        let wide = images(&["-o", "wide"]).stdout().await;
        assert_mentions(&wide, &["linux/amd64,linux/arm64", &last_month[..19], "anonymous"]);
        assert_mentions(&images(&["deploy/typo", "--check"]).exits_with(3).await, &["typo"]);
    }
    let all = daemon.cli(&["images", "-A"]).stdout().await;
    assert_mentions(&all, &["NAMESPACE", team, &scene.other]);
}

#[tokio::test]
async fn a_check_that_could_not_see_everything_does_not_pass() {
    let Some(scene) = Scene::new().await else { return };
    let (team, image) = (&scene.team, scene.push("alice", "app:1.0.0"));
    scene.login(team, "pull", "alice").await;
    deploy_with_policy(&scene, "web", &image, "semver:one").await;
    let check = |home: &Folder, flags: &[&str]| {
        let cli = Cli::new(&["images", "--check", "--plain-http", &scene.registry.host]);
        cli.args(flags).env("HOME", home.root()).env("IMGMETA_PLATFORMS", PLATFORMS)
    };
    let listing = [rbac::WATCH_CORE, rbac::WATCH_APPS, rbac::WATCH_BATCH]
        .map(|rule| rbac::Rule { verbs: &["list"], ..rule });
    let rules = [&[rbac::READ_SECRETS], &listing[..]].concat();
    let lister = home(&scene, &scene.cluster.account(&[team], &rules).await);
    check(&lister, &["--failing"]).stdout().await;

    assert_mentions(&check(&lister, &["--outdated"]).exits_with(5).await, &["web", "one"]);
    assert_mentions(&check(&lister, &["--failing", "-A"]).exits_with(5).await, &["deployments"]);
    let no_batch = home(&scene, &scene.cluster.account(&[team], &rules[..3]).await);
    assert_mentions(&check(&no_batch, &["--failing"]).exits_with(5).await, &["cronjobs"]);

    let (folder, mut config) = (Folder::new(), kubeconfig(&scene, &scene.account));
    assert_mentions(&check(&folder, &[]).exits_with(2).await, &["KUBECONFIG"]);
    config["clusters"][0]["cluster"]["server"] =
        format!("https://127.0.0.1:{}", free_port()).into();
    folder.write(".kube/config", config.to_string());
    assert_mentions(&check(&folder, &[]).exits_with(5).await, &["refused"]);

    let cold = scene.daemon(&["--no-warm"]).await;
    let unread = cold.cli(&["images", "-n", team, "--failing", "--check", "--timeout", "2s"]);
    crate::scene::bound(&cold, team, &["Deployment/web/c0"]).await;
    assert_mentions(&unread.exits_with(5).await, &["not read yet: 1"]);
}

#[tokio::test]
async fn a_terminal_shows_a_bar_while_images_are_read() {
    let Some(script) = tools::find("script") else { return };
    let Some(scene) = Scene::new().await else { return };
    scene.login(&scene.team, "pull", "alice").await;
    scene.deploy(&scene.team, "web", &[&scene.push("alice", "app:v1")], &["pull"]).await;
    let (home, gate) = (home(&scene, &scene.account), scene.registry.hold(|_| true));
    let (program, host) = (tools::imgmeta(), &scene.registry.host);
    let images =
        format!("'{}' images --plain-http {host} --registry-timeout 5m", program.display());
    let terminal = Cli::program(script).args(&["--quiet", "--command", &images, "/dev/null"]);
    let mut terminal = terminal.env("HOME", home.root()).env("TERM", "xterm").spawn();
    wait_for_output(&mut terminal, " 0/1").await;
    gate.open();
    wait_for_output(&mut terminal, "Ready").await;
}
