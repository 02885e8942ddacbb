//! The daemon's side of the kubectl plugin's login, and TLS errors. `tests/node` has the plugin itself,
//! with a real kubelet for its tunnel.

use std::os::unix::fs::symlink;

use base64::prelude::*;
use sha2::{Digest, Sha256};

use super::*;

const NAME: &str = "imgmeta.imgmeta-system.svc";
const SIGNER: &str = "imgmeta.invalid/login";
const REQUESTS: rbac::Rule = rbac::Rule {
    group: "certificates.k8s.io",
    resources: &["certificatesigningrequests"],
    verbs: &["get"],
};

async fn daemon(scene: &Scene, ca: &Ca) -> Daemon {
    scene
        .cluster
        .grant(&scene.account.user(), "", &[&[REQUESTS], &rbac::REVIEW_CALLERS[..]].concat())
        .await;
    let tls = ca.server_for(&[NAME]);
    let tls = ["--tls-cert-file", &tls.file, "--tls-key-file", &tls.key_file];
    scene
        .daemon(&[&tls[..], &["--token-audience", "imgmeta", "--kubectl-audience", NAME]].concat())
        .await
}

/// Has the holder of `as_user` create a login's request, which claims to be the administrator's.
async fn log_in(scene: &Scene, as_user: &str, audience: &str, signer: &str) -> String {
    let token = format!("imgmeta-login.{}", fastrand::u128(..));
    let mut hash = Sha256::new();
    for part in [audience, &token] {
        hash.update((part.len() as u32).to_le_bytes());
        hash.update(part);
    }
    let key = rcgen::KeyPair::generate().unwrap();
    let pem = rcgen::CertificateParams::default().serialize_request(&key).unwrap().pem().unwrap();
    let request = json!({
        "metadata": {"name": format!("imgmeta-login-{}", hex::encode(hash.finalize()))},
        "spec": {
            "signerName": signer, "request": BASE64_STANDARD.encode(pem), "usages": ["digital signature"],
            "username": "admin", "groups": ["system:masters"],
        },
    });
    let port = scene.cluster.port();
    let url =
        format!("https://127.0.0.1:{port}/apis/certificates.k8s.io/v1/certificatesigningrequests");
    let request = scene.cluster.ca().http_client().post(url).bearer_auth(as_user).json(&request);
    request.send().await.unwrap().error_for_status().unwrap();
    token
}

#[tokio::test]
async fn a_login_is_its_creators_and_only_at_the_daemon_that_it_was_made_for() {
    let Some(scene) = Scene::for_fleet().await else { return };
    scene.ship("web", &sound_image().build()).await;
    let (ca, folder) = (Ca::new(), Folder::new());
    let daemon = daemon(&scene, &ca).await;
    let is_up = async || daemon.metric("imgmeta_watch_up", &[("kind", "Deployment")]).await == 1.;
    until("the watch", is_up).await;
    let user = scene.cluster.account(&[&scene.team], &[rbac::READ_BINDINGS]).await;
    scene.cluster.grant(&user.user(), "", &[rbac::Rule { verbs: &["create"], ..REQUESTS }]).await;
    let ask = |token: &str, command: &str, namespace: &str| {
        let tls = ["--server-ca-file", &ca.file, "--server-name", NAME];
        let cli = daemon.cli(&[command, "-n", namespace]).args(&tls);
        cli.args(&["--token-file", &folder.write("token", token)])
    };

    let token = log_in(&scene, &user.token, NAME, SIGNER).await;
    assert_mentions(&ask(&token, "images", &scene.team).stdout().await, &["Deployment/web"]);
    assert_mentions(&ask(&token, "images", &scene.other).exits_with(4).await, &[&user.user()]);
    // To try pull secrets takes the right to get images.
    let secrets = ask(&token, "secrets", &scene.team).args(&["--check"]);
    assert_mentions(&secrets.exits_with(5).await, &["get on images"]);

    let for_another_daemon = log_in(&scene, &user.token, "other.svc", SIGNER).await;
    let of_another_signer = log_in(&scene, &user.token, NAME, "example.com/issuer").await;
    for token in [&for_another_daemon, &of_another_signer, "imgmeta-login.unknown", &user.token] {
        assert_mentions(
            &ask(token, "images", &scene.team).exits_with(4).await,
            &["CALLER_UNKNOWN"],
        );
    }
}

#[tokio::test]
async fn an_error_about_tls_says_so_and_names_the_flag() {
    let Some(scene) = Scene::for_fleet().await else { return };
    let ca = Ca::new();
    let (secure, plain) = (daemon(&scene, &ca).await, scene.daemon(&[]).await);
    for (daemon, flags, mend) in [
        (&secure, &[][..], "https://"),
        (&secure, &["--server-name", NAME], "--server-ca-file"),
        (&secure, &["--server-ca-file", &ca.file], "--server-name"),
        (&plain, &["--server-ca-file", &ca.file], "http://"),
    ] {
        let error = daemon.cli(&["images", "-A"]).args(flags).exits_with(1).await;
        assert_mentions(&error, &["TLS", mend]);
    }
}

#[tokio::test]
async fn with_no_daemon_the_plugin_works_by_itself_and_says_so() {
    let Some(scene) = Scene::for_fleet().await else { return };
    scene.ship("web", &sound_image().build()).await;
    let folder = Folder::new();
    symlink(tools::imgmeta(), folder.path("kubectl-imgmeta")).unwrap();
    let images = async |flags: &[&str]| {
        let cli = Cli::program(folder.path("kubectl-imgmeta")).args(&["images", "-n", &scene.team]);
        let cli = cli.args(&["--plain-http", &scene.registry.host, "--platforms", PLATFORMS]);
        let output = cli.args(flags).env("KUBECONFIG", &scene.account.kubeconfig).run().await;
        assert_mentions(&output.stdout, &["Deployment/web", "Ready"]);
        output.stderr
    };
    assert_mentions(&images(&[]).await, &["may not look for a daemon", "working without one"]);
    let list = rbac::Rule { group: "", resources: &["configmaps"], verbs: &["list"] };
    scene.cluster.grant(&scene.account.user(), "kube-public", &[list]).await;
    assert_mentions(&images(&[]).await, &["the cluster has no daemon", "working without one"]);
    assert_eq!(images(&["--no-daemon"]).await, "");
}
