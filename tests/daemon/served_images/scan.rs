//! `imgmeta scan`, by itself and through a daemon.

use std::{fs, path::Path};

use reqwest::Method;
use serde_json::{Value, json};

use super::{
    GET_LAYERS, Puller, SERVE, Service,
    clients::{alpine, offline},
    send, token_with,
};
use crate::{
    scene::Scene,
    support::{
        cluster::{objects, rbac},
        *,
    },
};

/// `imgmeta scan` of the team's namespace, with no daemon.
fn scan(scene: &Scene, flags: &[&str]) -> Cli {
    Cli::new(&["scan", "-n", &scene.team, "--kubeconfig", &scene.account.kubeconfig])
        .args(&["--plain-http", &scene.registry.host, "--platforms", "linux/amd64"])
        .args(flags)
}

fn push(scene: &Scene, name: &str) -> (String, String) {
    let manifest = Manifest::image(name);
    (scene.registry.push_for(&["alice"], name, &manifest), manifest.digest())
}

async fn run_pod(scene: &Scene, name: &str, image: &str, digest: &str) {
    let spec = objects::pod_spec(&[image], &["pull"]);
    scene.cluster.apply(&objects::workload("Pod", &scene.team, name, spec)).await;
    let mut pod = objects::object("Pod", &scene.team, name);
    pod["status"] = json!({"phase": "Running", "containerStatuses": [{
        "name": "c0", "image": image, "imageID": format!("app@{digest}"),
        "ready": true, "restartCount": 0, "state": {"running": {}},
    }]});
    scene.cluster.apply_to(&pod, "/status").await;
}

fn sorted_lines(text: &str) -> Vec<&str> {
    let mut lines = Vec::from_iter(text.lines());
    lines.sort_unstable();
    lines
}

async fn wait_for_output(process: &mut Process, text: &str) {
    process.wait_for(async |process| process.output().contains(text).then_some(())).await;
}

#[tokio::test]
async fn each_named_or_running_digest_is_scanned_once_by_a_workload_that_can_read_it() {
    let Some((scene, crane)) = Scene::new().await.zip(tools::find("crane")) else { return };
    let team = &scene.team;
    let (_, running) = push(&scene, "app:old");
    let (image, named) = push(&scene, "app:v1");
    scene.login(team, "pull", "alice").await;
    scene.deploy(team, "bare", &[&format!("{image}@{named}")], &[]).await;
    scene.deploy(team, "web", &[&image, &image], &["pull"]).await;
    run_pod(&scene, "old", &image, &running).await;

    let folder = Folder::new();
    let script = folder.script(
        "scan",
        r#"cp "$IMGMETA_SCAN_BINDINGS" "$IMGMETA_SCAN_DIGEST.json"
           "$1" validate --remote "${2#image=}" >&2 || exit
           echo "$IMGMETA_SCAN_IMAGE" $IMGMETA_SCAN_WORKLOADS"#,
    );
    let command = ["--", &script, crane.to_str().unwrap(), "image={}"];
    let all = scan(&scene, &["--jobs", "2"]).args(&command).current_dir(&folder).run().await;
    assert_eq!(all.code, Some(0), "{all:?}");
    let mut expected = [
        format!("{image}@{named} {team}/Deployment/bare {team}/Deployment/web {team}/Pod/old"),
        format!("{}@{running} {team}/Pod/old", scene.registry.reference("app")),
    ];
    expected.sort();
    assert_eq!(sorted_lines(&all.stdout), expected);
    assert!(all.stderr.contains("scan 2/2: ") && all.stderr.contains("scanned 2 of 2"), "{all:?}");
    let told = fs::read(folder.path(&format!("{named}.json"))).unwrap();
    let told: Value = serde_json::from_slice(&told).unwrap();
    assert_eq!(told["bindings"].as_array().unwrap().len(), 4);

    scene.cluster.delete("Deployment", team, "bare").await;
    for (flags, digest) in [(&["deploy/web"][..], &named), (&["--digest", &running], &running)] {
        let printed = scan(&scene, flags).args(&["--", "echo", "{}"]).stdout().await;
        assert!(printed.lines().count() == 1 && printed.trim().ends_with(digest), "{printed}");
    }

    scene.registry.delete_tag("app", "v1");
    let untagged = scan(&scene, &["pod/old", "--", "echo", "{}"]).run().await;
    assert!(untagged.code == Some(0) && untagged.stdout.contains(&running), "{untagged:?}");
    assert!(untagged.stderr.contains("is scanned only as its pods run it"), "{untagged:?}");
}

#[tokio::test]
async fn an_index_stands_for_the_platform_that_a_node_reports() {
    let Some(scene) = Scene::new().await else { return };
    let index = Manifest::multi_platform("/app");
    let image = scene.registry.push_for(&["alice"], "app:v1", &index);
    scene.login(&scene.team, "pull", "alice").await;
    run_pod(&scene, "web", &image, &index.children[0].digest()).await;
    let printed = scan(&scene, &["--", "echo", "{}"]).stdout().await;
    assert!(printed.lines().count() == 1 && printed.contains(&index.digest()), "{printed}");
}

#[tokio::test]
async fn the_exit_code_tells_a_failed_command_from_an_unread_image() {
    let Some(scene) = Scene::new().await else { return };
    let (image, _) = push(&scene, "app:v1");
    scene.login(&scene.team, "pull", "alice").await;
    scene.deploy(&scene.team, "web", &[&image], &["pull"]).await;
    let failed = scan(&scene, &["--", "false", "{}"]).exits_with(6).await;
    assert!(failed.contains(&format!("failed: {image}@")), "{failed}");
    for (flags, why) in [
        (&["--", "true"][..], "has no {}"),
        (&["--", "no-such-scanner", "{}"], "cannot run no-such-scanner"),
        (&["-o", "json", "--", "true", "{}"], "prints only"),
        (&["--addr", "127.0.0.1:1", "--", "true", "{}"], "--http-addr"),
    ] {
        let refusal = scan(&scene, flags).exits_with(2).await;
        assert!(refusal.contains(why), "{refusal}");
    }

    let folder = Folder::new();
    scene.deploy(&scene.team, "bare", &[&image], &[]).await;
    scene.deploy(&scene.team, "odd", &["app:$(touch made);`touch made`"], &[]).await;
    let shell = scan(&scene, &["--", "sh", "-c", "echo {}"]).current_dir(&folder).run().await;
    assert_eq!((shell.code, shell.stdout.lines().count()), (Some(5), 1), "{shell:?}");
    for cause in ["bare, c0, could not be scanned: CREDENTIALS_REJECTED", "INVALID_REFERENCE"] {
        let (_, summary) = shell.stderr.split_once("done: ").unwrap();
        assert!(summary.contains(cause), "{shell:?}");
    }
    assert!(!Path::new(&folder.path("made")).exists());
}

#[tokio::test]
async fn only_the_command_has_the_login_and_it_goes_with_the_scan() {
    let Some(scene) = Scene::new().await else { return };
    let (image, _) = push(&scene, "app:v1");
    scene.login(&scene.team, "pull", "alice").await;
    scene.deploy(&scene.team, "web", &[&image], &["pull"]).await;
    let folder = Folder::new();
    folder.write("own/config.json", docker_config("db.example", "me", "mine"));
    let command = ["--", "sh", "-c", "echo at {} $DOCKER_CONFIG end; exec sleep 600"];
    let mut process = scan(&scene, &command).env("DOCKER_CONFIG", &folder.path("own")).spawn();
    wait_for_output(&mut process, " end").await;
    let output = process.output();
    let told = Vec::from_iter(output.lines().find(|it| it.starts_with("at ")).unwrap().split(' '));
    let (host, name) = told[1].split_once('/').unwrap();
    let config = fs::read_to_string(format!("{}/config.json", told[2])).unwrap();
    let auths = &serde_json::from_str::<Value>(&config).unwrap()["auths"];
    assert_eq!(auths.as_object().unwrap().len(), 2);
    assert!(auths["db.example"].is_object());

    let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
    let url = format!("http://{host}/v2/{}", name.replace('@', "/manifests/"));
    let login = format!("Basic {}", auths[host]["auth"].as_str().unwrap());
    assert_eq!(send(client.get(&url).header("authorization", &login)).await.status(), 200);
    assert_eq!(send(client.get(&url)).await.status(), 401);
    assert_eq!(send(client.get(&url).basic_auth("imgmeta", Some("guess"))).await.status(), 401);
    let call = format!("http://{host}/imgmeta.v1.ImageMetadataService/ListBindings");
    let call = client.request(Method::POST, call).json(&json!({})).header("authorization", login);
    assert_eq!(send(call).await.status(), 401);

    process.signal(Signal::TERM);
    assert_eq!(process.exit().await.code(), Some(1));
    assert!(!Path::new(told[2]).exists());
}

#[tokio::test]
async fn syft_and_trivy_scan_with_or_without_a_daemon() {
    let Some((syft, trivy)) = tools::find("syft").zip(tools::find("trivy")) else { return };
    let Some(scene) = Scene::new().await else { return };
    // It has no entrypoint, so its binding fails and has no digest.
    let image = scene.registry.push_for(&["alice"], "app:v1", &alpine().await);
    scene.login(&scene.team, "pull", "alice").await;
    scene.deploy(&scene.team, "web", &[&image], &["pull"]).await;
    let by_trivy = ["--", trivy.to_str().unwrap(), "image", "--format", "cyclonedx", "{}"];
    assert!(offline(scan(&scene, &by_trivy)).stdout().await.contains("musl@1.2.4-r2"));

    let service = Service::start(&scene, &[]).await;
    let folder = Folder::new();
    let through_daemon = async |rules: &[rbac::Rule]| {
        let token = folder.write("token", token_with(&scene, rules).await + "\n");
        offline(Cli::new(&["scan", "-n", &scene.team, "--addr", service.daemon.address()]))
            .args(&["--http-addr", &service.puller(None).host, "--token-file", &token])
            .args(&["--server-ca-file", &service.ca.file])
            .args(&["--", syft.to_str().unwrap(), "registry:{}", "-o", "spdx-json"])
    };
    let sbom = through_daemon(&[GET_LAYERS, rbac::READ_BINDINGS]).await.stdout().await;
    assert!(sbom.contains("musl@1.2.4-r2"));
    let refusal = through_daemon(&[rbac::READ_BINDINGS]).await.exits_with(5).await;
    assert!(refusal.contains("needs the verb get on layers"), "{refusal}");
}

#[tokio::test]
async fn a_watch_scans_each_later_digest_once() {
    let Some(scene) = Scene::new().await else { return };
    let [first, second, third] = ["app:1", "app:2", "app:3"].map(|name| push(&scene, name));
    scene.login(&scene.team, "pull", "alice").await;
    scene.deploy(&scene.team, "web", &[&first.0], &["pull"]).await;
    let daemon = scene.daemon(&SERVE).await;
    let command = ["--watch", "--", "echo", "ran {}"];
    let remote = ["scan", "-n", &scene.team, "--http-addr", &Puller::plain(&daemon).host];
    let mut watches = [
        daemon.cli(&remote).args(&command).spawn(),
        scan(&scene, &command).spawn(),
        scan(&scene, &["deploy/web"]).args(&command).spawn(),
    ];
    let runs = |watch: &Process| {
        let output = watch.output();
        let digests = output.lines().filter_map(|line| line.strip_prefix("ran ")?.split_once('@'));
        Vec::from_iter(digests.map(|(_, digest)| digest.to_owned()))
    };
    for watch in &mut watches {
        wait_for_output(watch, "ran ").await;
    }
    scene.deploy(&scene.team, "copy", &[&first.0, &second.0], &["pull"]).await;
    until("the second image", async || watches[..2].iter().all(|it| runs(it).len() >= 2)).await;
    scene.deploy(&scene.team, "web", &[&third.0], &["pull"]).await;
    until("the third image", async || watches.iter().all(|it| runs(it).contains(&third.1))).await;

    scene.deploy(&scene.team, "bare", &[&third.0], &[]).await;
    wait_for_output(&mut watches[0], "bare, c0, could not be scanned: CREDENTIALS_REJECTED").await;

    let [first, second, third] = [first.1, second.1, third.1];
    let all = vec![first.clone(), second, third.clone()];
    assert_eq!(watches.each_ref().map(runs), [all.clone(), all, vec![first, third]]);
}

#[tokio::test]
async fn a_watch_scans_a_digest_once_any_workload_can_read_it() {
    let Some(scene) = Scene::new().await else { return };
    let (own, digest) = push(&scene, "own:v1");
    let (copy, _) = push(&scene, "copy:v1");
    scene.login(&scene.team, "pull", "alice").await;
    run_pod(&scene, "claims", &copy, &digest).await;
    let mut watch = scan(&scene, &["--watch", "--", "echo", "ran {}"]).spawn();
    wait_for_output(&mut watch, "could not be scanned: IMAGE_NOT_FOUND").await;
    scene.deploy(&scene.team, "has", &[&own], &["pull"]).await;
    wait_for_output(&mut watch, &format!("/own@{digest}\n")).await;

    let (late, digest) = push(&scene, "late:v1");
    scene.deploy(&scene.team, "late", &[&format!("{late}@{digest}")], &["later"]).await;
    wait_for_output(&mut watch, "could not be scanned: CREDENTIALS_REJECTED").await;
    scene.login(&scene.team, "later", "alice").await;
    let ran =
        format!("default_later/{}@{digest}\n", late.replace(":v1", "").replace(':', ".port_"));
    wait_for_output(&mut watch, &ran).await;
}

#[tokio::test]
async fn a_command_that_fails_in_an_outage_has_not_judged_the_image() {
    let Some(scene) = Scene::new().await else { return };
    let (image, _) = push(&scene, "app:v1");
    scene.login(&scene.team, "pull", "alice").await;
    scene.deploy(&scene.team, "web", &[&image], &["pull"]).await;
    let daemon = scene.daemon(&SERVE).await;
    scene.settled(&daemon, &scene.team, 1).await;
    let down = reqwest::StatusCode::BAD_GATEWAY;
    scene.registry.replace(move |request| (request.kind == Kind::Blob).then_some(down));
    let at = |address: &str| {
        daemon
            .cli(&["scan", "-n", &scene.team, "--http-addr", address])
            .args(&["--", "false", "{}"])
    };
    let outage = at(&Puller::plain(&daemon).host).exits_with(5).await;
    assert!(outage.contains("could not be scanned: REGISTRY_UNAVAILABLE"), "{outage}");

    let swapped = at(&daemon.admin_address).exits_with(2).await;
    assert!(swapped.contains("must be the daemon's --http-listen"), "{swapped}");
}
