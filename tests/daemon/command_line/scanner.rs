//! The Python example, whose grpcio is a C-core client.

use std::{fs, path::Path};

use super::{assert_mentions, run_pod, wait_for_output};
use crate::{scene::Scene, support::*};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// A folder with the example and its stubs.
async fn example(python: &Path, more: &[&str]) -> Folder {
    let folder = Folder::new();
    folder.write("scanner.py", fs::read(format!("{ROOT}/examples/scanner/scanner.py")).unwrap());
    let protoc =
        Cli::program(python).args(&["-m", "grpc_tools.protoc", &format!("-I{ROOT}/proto")]);
    let protoc =
        protoc.args(&["--python_out=.", "--grpc_python_out=.", "imgmeta/v1/imgmeta.proto"]);
    protoc.args(more).current_dir(&folder).stdout().await;
    folder
}

#[tokio::test]
async fn it_passes_mypy() {
    let Some(python) = tools::find("scanner-python") else { return };
    let scripts = "import sysconfig; print(sysconfig.get_path('scripts'), end='')";
    let scripts = Cli::program(&python).args(&["-c", scripts]).stdout().await;
    let plugins = ["mypy", "mypy_grpc"].map(|name| format!("--plugin={scripts}/protoc-gen-{name}"));
    let flags = [&plugins[0], &plugins[1], "--mypy_out=.", "--mypy_grpc_out=."];
    let folder = example(&python, &flags).await;
    let mypy = Cli::program(python).args(&["-m", "mypy", "--strict", "scanner.py"]);
    let output = mypy.current_dir(&folder).run().await;
    assert_eq!(output.code, Some(0), "{output:?}");
}

#[tokio::test]
async fn it_saves_the_sboms_of_named_and_running_digests_across_a_restart() {
    let Some(python) = tools::find("scanner-python") else { return };
    let Some(scene) = Scene::new().await else { return };
    let (folder, team) = (example(&python, &[]).await, &scene.team);
    let socket = format!("unix:{}", folder.path("socket"));
    let push = |entrypoint| {
        let manifest = Manifest::image(entrypoint);
        let sbom = Manifest::artifact("application/spdx+json", entrypoint).attached_to(&manifest);
        scene.registry.push("app", &sbom);
        (scene.registry.push_for(&["alice"], "app:v1", &manifest), manifest.digest())
    };
    let ((_, running), (image, named)) = (push("/running"), push("/named"));
    scene.login(team, "pull", "alice").await;
    run_pod(&scene, "web", &image, &running).await;
    let listen = ["--listen", "127.0.0.1:0", "--listen", &socket];
    let daemon = scene.daemon(&listen).await;

    let scanner = Cli::program(&python).args(&["scanner.py", "--addr", &socket, "sboms"]);
    let mut scanner = scanner.current_dir(&folder).spawn();
    let mut saves = async |digest: &str, sbom: &str| {
        wait_for_output(&mut scanner, &format!("{digest}: saved 1")).await;
        let saved = fs::read_to_string(folder.path(&format!("sboms/{digest}/{}", sha256(sbom))));
        assert_eq!(saved.unwrap(), sbom);
    };
    saves(&named, "/named").await;
    saves(&running, "/running").await;

    drop(daemon);
    let (_, later) = push("/later");
    let _daemon = scene.daemon(&listen).await;
    saves(&later, "/later").await;
    assert_eq!(scanner.output().matches(": saved").count(), 3, "{}", scanner.output());

    // A copy without the SBOM does not hide the one in another repository.
    let manifest = Manifest::image("/copied");
    let copy = scene.registry.push_for(&["alice"], "copy:v1", &manifest);
    scene.deploy(team, "copy", &[&copy], &["pull"]).await;
    wait_for_output(&mut scanner, &format!("{}: saved 0", manifest.digest())).await;
    let (original, digest) = push("/copied");
    scene.deploy(team, "original", &[&format!("{original}@{digest}")], &["pull"]).await;
    wait_for_output(&mut scanner, &format!("{digest}: saved 1")).await;
}

/// If the first call ever succeeds, the option can leave the example and the manual.
#[tokio::test]
async fn the_socket_needs_the_default_authority_option_and_tcp_does_not() {
    let Some(python) = tools::find("scanner-python") else { return };
    let folder = Folder::new();
    let socket = format!("unix:{}", folder.path("socket"));
    let daemon = Daemon::start(&["--listen", "127.0.0.1:0", "--listen", &socket]).await;
    let check = |address: &str, options: &str| {
        let channel = format!("grpc.insecure_channel('{address}', [{options}])");
        let call = format!(
            "import grpc; c = {channel}; c.unary_unary('/grpc.health.v1.Health/Check')(b'')"
        );
        Cli::program(&python).args(&["-c", &call])
    };
    assert_mentions(&check(&socket, "").exits_with(1).await, &["RST_STREAM"]);
    check(&socket, "('grpc.default_authority', 'localhost')").stdout().await;
    check(daemon.address(), "").stdout().await;
}
