//! The command line, in-process and against a daemon.

use serde_json::{Value, json};

use crate::{
    scene::Scene,
    support::{
        cluster::objects::{self, pod_spec},
        *,
    },
};

fn assert_mentions(text: &str, words: &[&str]) {
    for word in words {
        assert!(text.contains(word), "{word:?} is not in:\n{text}");
    }
}

async fn wait_for_output(process: &mut Process, text: &str) {
    process.wait_for(async |process| process.output().contains(text).then_some(())).await;
}

#[tokio::test]
async fn get_and_digest_print_the_same_in_process_and_through_a_daemon() {
    let (registry, folder) = (Registry::start(Auth::Bearer), Folder::new());
    let image =
        |platform| Image::new("/app").set("User", json!("nobody")).platform(platform).build();
    let index = Manifest::index(["linux/amd64", "linux/arm64"].map(image));
    let (image, arm) = (registry.push_for(&["alice"], "app:v1", &index), &index.children[1]);
    let config = folder.write("config.json", registry.docker_config("alice"));
    let socket = format!("unix:{}", folder.path("socket"));
    let daemon = Daemon::start(&["--listen", "127.0.0.1:0", "--listen", &socket]).await;

    let remote = daemon.addresses.iter().map(|address| vec!["--addr", address]);
    for place in remote.chain([vec![]]) {
        let cli =
            |args: &[&str]| Cli::new(args).args(&[&image, "--docker-config", &config]).args(&place);
        assert_eq!(cli(&["digest"]).stdout().await, index.digest() + "\n");
        assert_mentions(&cli(&["get"]).stdout().await, &["/app", "nobody", &index.digest()]);

        let answer = cli(&["get", "--platform", "linux/arm64"]).json().await;
        assert_eq!(answer["pinnedReference"], format!("{image}@{}", index.digest()));
        assert_eq!(answer["config"]["manifestDigest"], arm.digest());
        assert_eq!(answer["config"]["entrypoint"], json!(["/app"]));
        let all = cli(&["get", "--all-platforms"]).json().await;
        assert_eq!(all["allConfigs"][1]["platform"], "linux/arm64");

        for (part, bytes) in [("config", arm.config()), ("manifest", &arm.bytes())] {
            let raw = cli(&["get", "--platform", "linux/arm64", "--raw", part]).stdout().await;
            assert_eq!(raw.as_bytes(), bytes);
        }
    }
}

#[tokio::test]
async fn in_process_it_uses_the_users_docker_config_and_credential_helpers() {
    let (ca, folder) = (Ca::new(), Folder::new());
    let registry = Registry::start_tls(Auth::Bearer, &ca);
    let image = registry.push_for(&["alice"], "app:v1", &Manifest::image("/app"));
    let get = || Cli::new(&["get", &image, "--ca-file", &ca.file]);
    get().exits_with(4).await;
    get().logged_in(&registry.docker_config("alice")).stdout().await;
    folder.write("config.json", registry.docker_config("alice"));
    get().logged_in("{}").env("DOCKER_CONFIG", folder.root()).stdout().await;

    let reply = json!({"Username": "alice", "Secret": password("alice")});
    let check = format!(r#"read -r host; [ "$1 $host" = "get {}" ]"#, registry.host);
    folder.script("docker-credential-test", &format!("{check} && echo '{reply}'"));
    for config in [json!({"credsStore": "test"}), json!({"credHelpers": {&registry.host: "test"}})]
    {
        get().logged_in(&config.to_string()).env("PATH", folder.root()).stdout().await;
    }
}

#[tokio::test]
async fn the_users_logins_are_not_sent_to_a_daemon_unasked() {
    let (registry, daemon) = (Registry::start(Auth::Basic), Daemon::start(&[]).await);
    let image = registry.push_for(&["alice"], "app:v1", &Manifest::image("/app"));
    daemon.cli(&["get", &image]).logged_in(&registry.docker_config("alice")).exits_with(4).await;
}

#[tokio::test]
async fn exit_codes_tell_failures_apart() {
    let (registry, daemon) = (Registry::start(Auth::Basic), Daemon::start(&[]).await);
    registry.make_public("public");
    let public = registry.push("public:v1", &Manifest::multi_platform("/app"));
    let chart = registry.push("public:chart", &Manifest::artifact("application/x.chart", "chart"));
    let private = registry.push("private:v1", &Manifest::image("/app"));
    let [typo, absent, busy] =
        ["Public", "public:v2", "public:busy"].map(|n| registry.reference(n));
    registry.replace(|r| (r.reference == "busy").then_some(http::StatusCode::TOO_MANY_REQUESTS));

    for (args, code, named) in [
        (&["get", &chart][..], 1, "chart"),
        (&["get"], 2, "IMAGE"),
        (&["get", &typo], 2, "Public"),
        (&["get", &public, "--docker-config", "/absent/config.json"], 2, "/absent/config.json"),
        (&["get", &absent], 3, "v2"),
        (&["get", &public, "--platform", "linux/s390x"], 3, "linux/amd64"),
        (&["get", &private], 4, "anonymous"),
        (&["get", &busy], 5, &registry.host),
    ] {
        for cli in [Cli::new(args), daemon.cli(args)] {
            let output = cli.run().await;
            assert_eq!((output.code, &*output.stdout), (Some(code), ""), "{args:?}: {output:?}");
            assert_mentions(&output.stderr, &[named]);
        }
    }

    let address = daemon.address().to_owned();
    daemon.signal(Signal::STOP);
    for address in [format!("https://{address}"), address] {
        Cli::new(&["get", &public, "--addr", &address, "--timeout", "200ms"]).exits_with(5).await;
    }
    let nobody = format!("127.0.0.1:{}", free_port());
    assert_mentions(
        &Cli::new(&["get", &public, "--addr", &nobody, "--timeout", "200ms"]).exits_with(5).await,
        &[&nobody],
    );
}

#[tokio::test]
async fn text_from_an_image_cannot_control_the_terminal() {
    let registry = Registry::start(Auth::Anonymous);
    let image = Image::new("/app\x1b[2J").set("Labels", json!({"a\x07": "b\r\x1b]0;title"}));
    let image = registry.push("app:v1", &image.set("User", json!("x\x1b[1m")).build());
    let text = Cli::new(&["get", &image]).stdout().await;
    assert!(text.contains("/app") && !text.contains(['\x1b', '\x07', '\r']), "{text:?}");
}

#[tokio::test]
async fn freshness_flags_and_invalidate_reach_the_daemon() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), Daemon::start(&[]).await);
    let image = registry.push("app:v1", &Manifest::image("/old"));
    let get = |flags: &[&str]| daemon.cli(&["get", &image]).args(flags);
    let cache = async |flags| get(flags).json().await["provenance"]["cache"].clone();
    assert_eq!(cache(&[]).await, "CACHE_STATUS_MISS");
    assert_eq!(cache(&["--max-age", "0s"]).await, "CACHE_STATUS_REVALIDATED");

    registry.push("app:v1", &Manifest::image("/new"));
    daemon.cli(&["invalidate", &image]).stdout().await;
    assert_mentions(&get(&[]).stdout().await, &["/new"]);

    registry.fail_with(503);
    assert_eq!(cache(&["--max-age", "0s"]).await, "CACHE_STATUS_STALE");
    get(&["--max-age", "0s", "--max-stale", "0s"]).exits_with(5).await;
}

#[tokio::test]
async fn tags_lists_or_selects_and_watch_follows() {
    let registry = Registry::start(Auth::Anonymous);
    let (repository, manifest) = (registry.reference("app"), Manifest::image("/app"));
    registry.push_tags("app", ["1.10.0", "1.9.0", "ci-10", "ci-9"], &manifest);
    registry.set_page_size(3);
    let tags = |flags: &[&str]| Cli::new(&["tags", &repository]).args(flags);

    let listed = tags(&[]).run().await;
    assert_eq!((&*listed.stdout, &*listed.stderr), ("1.10.0\n1.9.0\nci-10\nci-9\n", ""));
    assert_eq!(tags(&[]).json().await["tags"], json!(["1.10.0", "1.9.0", "ci-10", "ci-9"]));
    for (flags, expected) in [
        (&["--semver", "1.x"][..], "1.10.0"),
        (&["--alphabetical", "asc"], "ci-9"),
        (&["--numerical", "asc", "--pattern", r"^ci-(\d+)$", "--extract", "$1"], "ci-10"),
    ] {
        assert_eq!(tags(flags).json().await["tag"], expected);
        assert_mentions(&tags(flags).stdout().await, &[expected]);
    }
    tags(&["--semver", "2.x"]).exits_with(3).await;
    tags(&["--semver", "one"]).exits_with(2).await;
    tags(&["--semver", "1.x", "--alphabetical", "asc"]).exits_with(2).await;

    let mut watch = Cli::new(&["watch", &format!("{repository}:ci-9"), "--interval", "1s"]).spawn();
    wait_for_output(&mut watch, &manifest.digest()).await;
    let new = Manifest::image("/new");
    registry.push("app:ci-9", &new);
    wait_for_output(&mut watch, &new.digest()).await;
}

#[tokio::test]
async fn referrers_names_what_artifact_reads() {
    let (registry, manifest) = (Registry::start(Auth::Anonymous), Manifest::image("/app"));
    let image = registry.push("app:v1", &manifest);
    let sbom = Manifest::artifact("application/spdx+json", "an SBOM").attached_to(&manifest);
    let reference = registry.push("app", &sbom);

    let text = Cli::new(&["referrers", &image]).stdout().await;
    assert_mentions(&text, &["application/spdx+json", &sbom.digest()]);
    assert_eq!(
        Cli::new(&["referrers", &image]).json().await["referrers"][0]["reference"],
        reference
    );
    assert_mentions(&Cli::new(&["artifact", &reference]).stdout().await, &["an SBOM"]);
}

#[tokio::test]
async fn bindings_explain_and_identity_flags_use_the_cluster() {
    let Some(scene) = Scene::new().await else { return };
    let (team, image) = (&scene.team, scene.push("alice", "app:v1"));
    scene.login(team, "pull", "alice").await;
    scene.login(team, "wrong", "bob").await;
    scene.cluster.service_account(team, "builder", &["pull"]).await;
    scene.deploy(team, "web", &[&image], &["pull"]).await;
    scene.deploy(&scene.other, "bare", &[&image], &[]).await;
    let daemon = scene.daemon(&[]).await;
    scene.settled(&daemon, "", 2).await;

    let table = daemon.cli(&["bindings"]).stdout().await;
    let [header, bare, web] = table.lines().collect::<Vec<_>>()[..] else { panic!("{table}") };
    assert_mentions(header, &["NAMESPACE", "IMAGE"]);
    assert_mentions(bare, &["bare", "CREDENTIALS_REJECTED"]);
    assert_mentions(web, &["web", "pull"]);
    assert_eq!([bare, web].map(|row| row.find(&image)), [header.find("IMAGE"); 2], "{table}");
    let own = daemon.cli(&["bindings", "-n", team]).json().await;
    assert_eq!(own["bindings"].as_array().unwrap().len(), 1);

    let mut watch = daemon.cli(&["bindings", "-n", team, "--watch"]).spawn();
    wait_for_output(&mut watch, "web").await;
    scene.deploy(team, "later", &[&image], &["pull"]).await;
    wait_for_output(&mut watch, "later").await;

    let secret = format!("{team}/pull");
    let in_process =
        ["--kubeconfig", &scene.account.kubeconfig, "--plain-http", &scene.registry.host];
    for identity in [
        ["--pull-secret", "pull"],
        ["--service-account", "builder"],
        ["--workload", "Deployment/web"],
    ] {
        let get = || Cli::new(&["get", &image, "-n", team]).args(&identity);
        for cli in [get().args(&["--addr", daemon.address()]), get().args(&in_process)] {
            assert_eq!(cli.json().await["provenance"]["credential"]["secret"], secret);
        }
    }

    let explain = || daemon.cli(&["explain", &image, "-n", team, "--pull-secret", "wrong"]);
    let text = explain().args(&["--pull-secret", "pull"]).stdout().await;
    assert!(text.find("/wrong").unwrap() < text.find("/pull").unwrap(), "{text}");
    assert_eq!(explain().args(&["--dry-run"]).json().await["attempts"][0]["failure"], Value::Null);
    let refused = explain().run().await;
    assert_eq!(refused.code, Some(4), "{refused:?}");
    assert_mentions(&refused.stdout, &["/wrong"]);
}

#[tokio::test]
async fn pod_reads_manifests_as_people_save_them() {
    let Some(scene) = Scene::new().await else { return };
    let (team, folder) = (&scene.team, Folder::new());
    let (app, job) = (scene.push("alice", "app:v1"), scene.push("alice", "job:v1"));
    scene.login(team, "pull", "alice").await;
    let daemon = scene.daemon(&[]).await;
    let pod =
        |content: &[u8]| daemon.cli(&["pod", "-n", team, "-f", &folder.write("file", content)]);

    let cron_job = objects::workload("CronJob", team, "nightly", pod_spec(&[&job], &["pull"]));
    let yaml = format!(
        "\
# Rendered by a chart
---
apiVersion: v1
kind: Service
metadata: {{name: web}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
spec:
  template:
    spec:
      imagePullSecrets:
        - name: pull
      containers:
        - name: app
          image: {app}
          args: [--verbose]
---
{cron_job}
---
"
    );
    let text = pod(yaml.as_bytes()).stdout().await;
    assert_mentions(&text, &["web", "/app:v1", "--verbose", "nightly", "/job:v1"]);
    let from_windows = format!("\u{feff}{}", yaml.replace('\n', "\r\n"));
    assert_mentions(&pod(from_windows.as_bytes()).stdout().await, &["/app:v1", "/job:v1"]);
    let piped = daemon.cli(&["pod", "-n", team, "-f", "-"]).stdin(&yaml);
    assert_mentions(&piped.stdout().await, &["/app:v1", "/job:v1"]);

    let answer = pod(format!("{cron_job:#}").as_bytes()).json().await;
    assert_eq!(answer["containers"][0]["command"], json!(["/job:v1"]));

    let refused = objects::workload("Pod", team, "bare", pod_spec(&[&app], &[]));
    assert_eq!(pod(refused.to_string().as_bytes()).run().await.code, Some(4));
    for unusable in ["", "kind: Service", "kind: Pod\nspec: [unclosed"] {
        pod(unusable.as_bytes()).exits_with(2).await;
    }
}

#[tokio::test]
async fn pod_needs_no_cluster_in_process() {
    let (registry, folder) = (Registry::start(Auth::Basic), Folder::new());
    let image = registry.push_for(&["alice"], "app:v1", &Manifest::image("/app"));
    let manifest = objects::workload("Deployment", "team", "web", pod_spec(&[&image], &["pull"]));
    let cli = Cli::new(&["pod", "-f", &folder.write("web.json", manifest.to_string())]);
    let answer = cli.logged_in(&registry.docker_config("alice")).json().await;
    assert_eq!(answer["containers"][0]["command"], json!(["/app"]));
}

#[tokio::test]
async fn pod_reads_a_large_rendered_bundle_and_names_a_field_that_needs_quotes() {
    let registry = Registry::start(Auth::Anonymous);
    let image = registry.push("app:v1", &Manifest::image("/app"));
    let pod = |before: &str, args: &str| {
        let pod =
            format!("kind: Pod\nspec:\n  containers:\n  - image: {image}\n    args: {args}\n");
        Cli::new(&["pod", "-f", "-"]).stdin(format!("{before}\n---\n{pod}"))
    };

    let many_documents = "kind: Service\n---\n".repeat(1500);
    let many_values = format!("kind: ConfigMap\nvalues: [{}]", "a,".repeat(300_000));
    let deep_schema = (0..80).map(|depth| format!("{}properties:\n", " ".repeat(depth))).collect();
    let repeated_label = "kind: Service\nmetadata:\n  labels:\n    app: a\n    app: a".to_owned();
    let commit_hash = "kind: Service\nmetadata:\n  labels:\n    commit: 123e4567".to_owned();
    for other_objects in [many_documents, many_values, deep_schema, repeated_label, commit_hash] {
        assert_mentions(&pod(&other_objects, "[]").stdout().await, &["/app"]);
    }
    assert_mentions(&pod("", "[--port, 80]").exits_with(2).await, &["args"]);
}

#[tokio::test]
async fn a_malformed_docker_config_is_bad_input_and_is_named() {
    let (registry, folder) = (Registry::start(Auth::Anonymous), Folder::new());
    let image = registry.push("app:v1", &Manifest::image("/app"));
    let file = folder.write("config.json", r#"{"auths": {},}"#);
    let get = || Cli::new(&["get", &image]);
    for cli in [get().args(&["--docker-config", &file]), get().env("DOCKER_CONFIG", folder.root())]
    {
        assert_mentions(&cli.exits_with(2).await, &[&file, "line 1"]);
    }
}

#[tokio::test]
async fn tags_shows_progress_on_a_terminal_and_stops_quietly_at_a_closed_pipe() {
    let Some(script) = tools::find("script") else { return };
    let registry = Registry::start(Auth::Anonymous);
    registry.push_tags("app", (0..20_000).map(|n| format!("{n:08}")), &Manifest::image("/app"));
    let tags = format!("'{}' tags {}", tools::imgmeta().display(), registry.reference("app"));

    let piped = Cli::program("sh").args(&["-c", &format!("{tags} | head -n 1")]).run().await;
    assert_eq!((&*piped.stdout, &*piped.stderr), ("00000000\n", ""));

    let _gate =
        registry.hold(|request| request.params.get("last").is_some_and(|t| t == "00002999"));
    let on_a_terminal = Cli::program(script).args(&["--quiet", "--command", &tags, "/dev/null"]);
    wait_for_output(&mut on_a_terminal.spawn(), "3000 tags").await;
}
