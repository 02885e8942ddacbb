//! A new user's first five minutes.

use std::{env, net::TcpListener};

use super::{assert_mentions, home, run_pod};
use crate::{
    scene::Scene,
    support::{cluster::rbac, *},
};

/// Those that the README names.
const PORTS: [u16; 2] = [50051, 8080];

#[tokio::test]
async fn the_readmes_first_block_works_pasted_whole() {
    let Some(bash) = tools::find("bash") else { return };
    let Some(_) = tools::find("curl") else { return };
    // It lists every namespace, so the cluster must hold no other test's workloads.
    let Some(cluster) = Cluster::start().await else { return };
    let scene = Scene::on(cluster).await;
    let nginx = Manifest::multi_platform("/docker-entrypoint.sh");
    scene.registry.push("library/nginx:1.27", &nginx);
    scene.registry.make_public("library/nginx");
    run_pod(&scene, "web", "nginx:1.27", &sha256("last month's image")).await;
    let home = home(&scene, &scene.cluster.account(&[], &rbac::default_rules()).await);
    let server = format!("server = \"http://{}\"", scene.registry.host);
    home.write("hosts/docker.io/hosts.toml", server);
    // What `cargo install` leaves is the binary under test, here made slow to start as a daemon.
    let imgmeta = tools::imgmeta();
    home.script("bin/cargo", r#"[ "$*" = "install --locked --path ." ]"#);
    home.script(
        "bin/imgmeta",
        &format!("[ \"$1\" != serve ] || sleep 1\nexec '{}' \"$@\"", imgmeta.display()),
    );
    for port in PORTS {
        TcpListener::bind(("127.0.0.1", port)).expect("the README's ports must be free");
    }

    let readme = include_str!("../../../README.md");
    let block = readme.split("```").nth(1).unwrap().strip_prefix("sh\n").unwrap();
    let report = readme.split('`').find(|code| code.starts_with("imgmeta report")).unwrap();
    let script = format!("trap 'kill $(jobs -p)' EXIT\n{block}{report}");
    let output = Cli::program(bash)
        .args(&["-e", "-c", &script])
        .env("HOME", home.root())
        .env("PATH", &format!("{}:{}", home.path("bin"), env::var("PATH").unwrap()))
        .env("IMGMETA_HOSTS_DIR", &home.path("hosts"))
        .env("IMGMETA_ALLOW_ADDRESS", &scene.registry.host)
        .env("IMGMETA_ADMIN_LISTEN", "127.0.0.1:0")
        // Nothing may leave this machine, even if the stand-in is passed over.
        .env("HTTPS_PROXY", &format!("http://127.0.0.1:{}", free_port()))
        .env("NO_PROXY", "127.0.0.1")
        .run()
        .await;

    assert_eq!(output.code, Some(0), "{output:?}");
    let as_text = "[\"/docker-entrypoint.sh\"]\n";
    let as_json = format!("\"digest\":\"{}\"", nginx.digest());
    assert_mentions(&output.stdout, &[as_text, &as_json, "Pod/web", "running something other"]);
}

#[tokio::test]
async fn a_command_waits_for_a_daemon_that_is_starting_but_not_for_ever() {
    let registry = Registry::start(Auth::Anonymous);
    let image = registry.push("app:v1", &Manifest::image("/app"));
    let folder = Folder::new();
    let socket = format!("unix:{}", folder.path("socket"));
    let digest = || Cli::new(&["digest", &image, "--addr", &socket]);
    let said = digest().args(&["--timeout", "200ms"]).exits_with(5).await;
    assert_mentions(&said, &["cannot reach the daemon"]);

    let start_late = async {
        tokio::time::sleep(std::time::Duration::from_millis(500)).await;
        Daemon::start(&["--listen", &socket]).await
    };
    let (printed, _daemon) = tokio::join!(digest().args(&["--timeout", "1m"]).stdout(), start_late);
    assert_eq!(printed.trim(), Manifest::image("/app").digest());
}

#[tokio::test]
async fn the_first_log_line_states_the_version_and_the_main_settings() {
    let flags = ["--log-format", "text", "--ttl", "90s", "--memory-limit", "256MiB"];
    let mut daemon = Daemon::builder().args(&flags).spawn();
    super::wait_for_output(&mut daemon, "listening").await;
    let output = daemon.output();
    let (_, line) = output.lines().next().unwrap().split_once(" INFO ").unwrap();
    let settings = "cluster=none namespaces=all caller_auth=false ttl=1m 30s max_stale=1h \
                    memory_limit=256.0MiB disk_cache=false valkey=false";
    assert_eq!(line, format!("starting imgmeta version={} {settings}", env!("CARGO_PKG_VERSION")));
}
