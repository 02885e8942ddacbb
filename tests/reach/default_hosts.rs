//! The operator's credentials under `_default`, which covers any registry that a tenant names.

use axum::response::Redirect;

use crate::support::*;

fn serving_clients_of(ca: &Ca) -> (Registry, String) {
    let registry =
        Registry::start_with(Auth::Anonymous, Some(ca.server().mutual_server_config(ca)));
    let image = registry.push("app:1", &Manifest::image("/app"));
    (registry, image)
}

#[tokio::test]
async fn headers_go_only_to_a_host_that_the_file_spells_out() {
    let unnamed = Registry::start(Auth::Anonymous);
    let image = unnamed.push("app:1", &Manifest::image("/app"));
    // As a pull-through cache that relays the challenge of the registry behind it.
    let mirror = Registry::start(Auth::Bearer);
    mirror.set_realm(&format!("{}/token", unnamed.server.url()));
    let url = mirror.server.url();
    let hosts = format!("[header]\nx-key = 'any'\n[host.'{url}'.header]\nx-key = 'own'");
    let folder = Folder::new();
    folder.write("_default/hosts.toml", hosts);
    let daemon = Daemon::start(&["--hosts-dir", folder.root(), "--mirror-credentials=image"]).await;
    daemon.config(&image, &anonymous()).await.unwrap();

    assert!(unnamed.count(|request| request.kind == Kind::Token) > 0);
    for (registry, expected) in [(mirror, Some("own")), (unnamed, None)] {
        let requests = registry.requests();
        assert!(!requests.is_empty() && requests.iter().all(|r| r.header("x-key") == expected));
    }
    daemon.logged("_default has a header").await;
}

#[tokio::test]
async fn a_client_certificate_goes_only_to_a_host_that_the_file_spells_out() {
    let ca = Ca::new();
    let client = ca.client("node", None);
    let settings = format!("client = [['{}', '{}']]", client.file, client.key_file);
    let (unnamed, image) = serving_clients_of(&ca);
    let (mirror, _) = serving_clients_of(&ca);
    let at_mirror = format!("[host.'{}']\n{settings}", mirror.server.url());
    let read_with = async |files: &[(&str, &str)]| {
        let folder = Folder::new();
        for (name, content) in files {
            folder.write(&format!("_default/{name}"), content);
        }
        let daemon = Daemon::start(&["--hosts-dir", folder.root(), "--ca-file", &ca.file]).await;
        daemon.config(&image, &anonymous()).await
    };

    read_with(&[("hosts.toml", &settings)]).await.unwrap_err();
    read_with(&[("node.cert", &client.pem), ("node.key", &client.key_pem)]).await.unwrap_err();
    read_with(&[("hosts.toml", &at_mirror)]).await.unwrap();
    let url = unnamed.server.url();
    mirror.replace(move |request| Some(Redirect::temporary(&format!("{url}{}", request.path))));
    read_with(&[("hosts.toml", &at_mirror)]).await.unwrap_err();
    assert!(unnamed.requests().is_empty());
}
