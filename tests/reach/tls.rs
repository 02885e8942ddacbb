//! Private CAs, client certificates and plain HTTP.

use tonic::Code;

use crate::{
    stand_ins::{Internet, assert_mentions},
    support::*,
};

fn serving(tls: rustls::ServerConfig) -> (Registry, String) {
    let registry = Registry::start_with(Auth::Bearer, Some(tls));
    registry.make_public("app");
    let image = registry.push("app:1", &Manifest::image("/app"));
    (registry, image)
}

async fn with_files(registry: &Registry, files: &[(&str, &str)]) -> Daemon {
    let folder = Folder::new();
    for (name, content) in files {
        folder.write(&format!("{}/{name}", registry.host), content);
    }
    Daemon::start(&["--hosts-dir", folder.root()]).await
}

#[tokio::test]
async fn an_unknown_ca_is_an_error_that_says_which_host_and_what_to_set() {
    let (registry, image) = serving(Ca::new().server().server_config());
    let error = Daemon::start(&[]).await.config(&image, &anonymous()).await;
    let error = error.fails_with(Code::FailedPrecondition, "TLS_FAILED");
    assert_mentions(&error, &[&registry.host, "--ca-file", "--hosts-dir"]);
}

#[tokio::test]
async fn ca_file_is_trusted_for_every_host_but_not_for_the_wrong_name() {
    let (first, second) = (Ca::new(), Ca::new());
    let daemon = Daemon::start(&["--ca-file", &first.file, "--ca-file", &second.file]).await;
    for ca in [&first, &second] {
        let (_registry, image) = serving(ca.server().server_config());
        assert_eq!(daemon.config(&image, &anonymous()).await.unwrap().entrypoint(), "/app");
    }
    let (_registry, image) = serving(first.server_for(&["other.example"]).server_config());
    daemon.config(&image, &anonymous()).await.fails_with(Code::FailedPrecondition, "TLS_FAILED");
}

#[tokio::test]
async fn a_hosts_own_ca_or_skip_verify_applies_to_that_host_alone() {
    let ca = Ca::new();
    let (registry, image) = serving(ca.server().server_config());
    let (_other, other_image) = serving(ca.server().server_config());
    for files in [
        &[("hosts.toml", "ca = 'root.pem'"), ("root.pem", &ca.pem)][..],
        &[("ca.crt", &ca.pem)],
        &[("hosts.toml", "skip_verify = true")],
    ] {
        let daemon = with_files(&registry, files).await;
        assert_eq!(daemon.config(&image, &anonymous()).await.unwrap().entrypoint(), "/app");
        let refused = daemon.config(&other_image, &anonymous()).await;
        refused.fails_with(Code::FailedPrecondition, "TLS_FAILED");
    }
}

#[tokio::test]
async fn a_client_certificate_is_presented_in_either_layout() {
    let ca = Ca::new();
    let (registry, image) = serving(ca.server().mutual_server_config(&ca));
    let client = ca.client("node", None);
    let hosts =
        format!("ca = '{}'\nclient = [['{}', '{}']]", ca.file, client.file, client.key_file);
    for files in [
        &[("hosts.toml", &*hosts)][..],
        &[("ca.crt", &ca.pem), ("node.cert", &client.pem), ("node.key", &client.key_pem)],
    ] {
        let daemon = with_files(&registry, files).await;
        assert_eq!(daemon.config(&image, &anonymous()).await.unwrap().entrypoint(), "/app");
    }

    let daemon = with_files(&registry, &[("ca.crt", &ca.pem)]).await;
    let error = daemon.config(&image, &anonymous()).await.unwrap_err();
    assert_mentions(error.message(), &[&registry.host]);
}

#[tokio::test]
async fn plain_http_is_used_only_by_a_hosts_own_opt_in() {
    let (internet, registry) = (Internet::start().await, Registry::start(Auth::Anonymous));
    registry.push("app:1", &Manifest::image("/app"));
    let folder = Folder::new();
    folder.write("file.example/hosts.toml", "server = 'http://file.example'");
    let daemon = internet.daemon().args(&["--plain-http", "flag.example"]);
    let daemon = daemon.args(&["--hosts-dir", folder.root()]).start().await;

    for (host, is_allowed) in
        [("flag.example", true), ("file.example", true), ("no.example", false)]
    {
        internet.route(host, &registry.host);
        let answer = daemon.config(&format!("{host}/app:1"), &anonymous()).await;
        assert_eq!(!registry.take_requests().is_empty(), is_allowed, "{host}");
        match answer {
            Ok(_) => assert!(is_allowed),
            Err(error) => assert_mentions(error.message(), &["no.example", "--plain-http"]),
        }
    }
}

#[tokio::test]
async fn a_ca_file_without_a_certificate_stops_the_start() {
    let folder = Folder::new();
    let file = folder.write("empty.pem", "not a certificate");
    let output = Daemon::builder().args(&["--ca-file", &file]).is_rejected().await;
    assert_mentions(&output, &["empty.pem"]);
}
