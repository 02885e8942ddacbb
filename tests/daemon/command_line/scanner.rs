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
async fn it_saves_an_attached_sbom_or_has_syft_make_one_across_restarts() {
    let Some((python, syft)) = tools::find("scanner-python").zip(tools::find("syft")) else {
        return;
    };
    let Some(scene) = Scene::new().await else { return };
    let folder = example(&python, &[]).await;
    let socket = format!("unix:{}", folder.path("socket"));
    let push = |entrypoint, sbom: Option<&str>| {
        let manifest = Manifest::image(entrypoint);
        if let Some(sbom) = sbom {
            let sbom = Manifest::artifact("application/spdx+json", sbom).attached_to(&manifest);
            scene.registry.push("app", &sbom);
        }
        (scene.registry.push_for(&["alice"], "app:v1", &manifest), manifest.digest())
    };
    let own = r#"{"spdxVersion":"SPDX-2.3","name":"own"}"#;
    let (_, running) = push("/running", None);
    let (image, named) = push("/named", Some(own));
    scene.login(&scene.team, "pull", "alice").await;
    run_pod(&scene, "web", &image, &running).await;
    let http = format!("127.0.0.1:{}", free_port());
    let listen =
        ["--listen", "127.0.0.1:0", "--listen", &socket, "--http-listen", &http, "--serve-images"];
    let daemon = scene.daemon(&listen).await;

    let path = format!("{}:{}", syft.parent().unwrap().display(), std::env::var("PATH").unwrap());
    let start = || {
        let flags = ["scanner.py", "--addr", &socket, "--http-addr", &http, "sboms"];
        let scanner = Cli::program(&python).args(&flags).env("PATH", &path);
        scanner.env("SYFT_CHECK_FOR_APP_UPDATE", "false").current_dir(&folder).spawn()
    };
    let saved = |digest| fs::read_to_string(folder.path(&format!("sboms/{digest}.json"))).unwrap();
    let mut scanner = start();
    wait_for_output(&mut scanner, &format!("{named}: saved the image's own")).await;
    wait_for_output(&mut scanner, &format!("{running}: saved Syft's")).await;
    assert_eq!(saved(&named), own);
    assert_mentions(&saved(&running), &["spdxVersion", &running]);

    drop(daemon);
    let (_, later) = push("/later", Some(own));
    let _daemon = scene.daemon(&listen).await;
    wait_for_output(&mut scanner, &format!("{later}: saved")).await;
    assert_eq!(scanner.output().matches(": saved").count(), 3, "{}", scanner.output());

    drop(scanner);
    let (image, meanwhile) = push("/meanwhile", Some(own));
    scene.deploy(&scene.team, "new", &[&format!("{image}@{meanwhile}")], &["pull"]).await;
    let mut scanner = start();
    wait_for_output(&mut scanner, &format!("{meanwhile}: saved")).await;
    assert!(!scanner.output().contains(&named), "{}", scanner.output());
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
