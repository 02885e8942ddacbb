//! containerd's files as k3s and other distributions write them.

use serde_json::json;

use crate::{
    stand_ins::Internet,
    support::{api::*, *},
};

async fn start(builder: DaemonBuilder, registry: &str, hosts: &str) -> Daemon {
    let folder = Folder::new();
    folder.write(&format!("{registry}/hosts.toml"), hosts);
    let flags = ["--mirror-credentials", "image", "--platforms", "linux/amd64"];
    builder.args(&["--hosts-dir", folder.root()]).args(&flags).start().await
}

fn serving(entrypoint: &str) -> Registry {
    let registry = Registry::start(Auth::Anonymous);
    registry.push("team/app:1", &Manifest::image(entrypoint));
    registry
}

fn caveats(answer: &GetImageConfigResponse) -> String {
    let caveats = answer.provenance.iter().flat_map(|known| &known.caveats);
    caveats.map(|caveat| format!("{}: {}", caveat.reason, caveat.message)).collect()
}

#[tokio::test]
async fn a_mirror_is_asked_for_the_rewritten_name_and_the_origin_for_its_own() {
    let (origin, mirror) = (serving("/origin"), Registry::start(Auth::Bearer));
    for (repository, entrypoint) in [("team/app", "/another"), ("hub/team/app", "/copy")] {
        mirror.make_public(repository);
        mirror.push(&format!("{repository}:1"), &Manifest::image(entrypoint));
    }
    let hosts = format!("[host.'{}/v2'.rewrite]\n'^(.*)$' = 'hub/$1'", mirror.server.url());
    let daemon = start(Daemon::builder(), &origin.host, &hosts).await;
    let image = origin.reference("team/app:1");

    let answer = daemon.config(&image, &anonymous()).await.unwrap();
    assert_eq!((&*answer.entrypoint(), &*caveats(&answer)), ("/copy", ""));
    assert!(answer.pinned_reference.starts_with(&image));
    mirror.delete_tag("hub/team/app", "1");
    assert_eq!(daemon.fresh_config(&image, &anonymous()).await.unwrap().entrypoint(), "/origin");
    assert_eq!(mirror.count(|request| request.repository == "team/app"), 0);
}

#[tokio::test]
async fn a_mirror_whose_rewrites_disagree_is_left_out_with_a_caveat() {
    let (origin, mirror) = (serving("/origin"), serving("/mirror"));
    let hosts =
        format!("[host.'{}'.rewrite]\n'^team' = 'a'\n'^(.*)$' = 'b/$1'", mirror.server.url());
    let daemon = start(Daemon::builder(), &origin.host, &hosts).await;
    let answer = daemon.config(&origin.reference("team/app:1"), &anonymous()).await.unwrap();
    assert!(caveats(&answer).contains("several rewrites"), "{answer:?}");
    assert!(mirror.requests().is_empty());
}

#[tokio::test]
async fn a_mirror_gets_the_nodes_login_for_its_own_name_unless_the_pod_has_one_for_the_image() {
    let (origin, mirror) = (serving("/origin"), Registry::start(Auth::Basic));
    mirror.push_for(&["node"], "team/app:1", &Manifest::image("/mirror"));
    let login = |user| json!({"username": user, "password": password(user)});
    let auths = json!({"auths": {&*mirror.host: login("node"), &*origin.host: login("hub")}});
    let folder = Folder::new();
    let builder =
        Daemon::builder().args(&["--docker-config", &folder.write("c", auths.to_string())]);
    let daemon = start(builder, &origin.host, &format!("[host.'{}']", mirror.server.url())).await;
    let image = origin.reference("team/app:1");

    let answer = daemon.config(&image, &origin.login("pod")).await.unwrap();
    assert_eq!(answer.entrypoint(), "/origin");
    assert_eq!(mirror.count(|request| request.is_from("node")), 0);
    assert_eq!(daemon.config(&image, &anonymous()).await.unwrap().entrypoint(), "/mirror");
    assert_eq!(mirror.count(|request| request.is_from("hub")), 0);
}

#[tokio::test]
async fn a_login_replaces_the_header_tables_authorization() {
    let (origin, mirror) = (serving("/origin"), Registry::start(Auth::Basic));
    mirror.push_for(&["pod"], "team/app:1", &Manifest::image("/mirror"));
    let hosts = format!("[host.'{}'.header]\nauthorization = 'Bearer table'", mirror.server.url());
    let daemon = start(Daemon::builder(), &origin.host, &hosts).await;
    let answer = daemon.config(&origin.reference("team/app:1"), &origin.login("pod")).await;
    assert_eq!(answer.unwrap().entrypoint(), "/mirror");
    assert_eq!(mirror.count(|it| it.headers.get_all("authorization").iter().count() > 1), 0);
}

#[tokio::test]
async fn in_a_pod_the_nodes_loopback_mirror_is_not_mistaken_for_the_pods_own() {
    let internet = Internet::start().await;
    let (origin, in_pod) = (internet.registry("r.test"), serving("/in-pod"));
    origin.make_public("team/app");
    origin.push("team/app:1", &Manifest::image("/origin"));
    let builder =
        || internet.daemon().env("KUBERNETES_SERVICE_HOST", "127.0.0.1").args(&["--no-cluster"]);
    let hosts = format!("[host.'{}']\n", in_pod.server.url());

    let daemon = start(builder(), "_default", &format!("{hosts}ca = 'not-mounted.crt'")).await;
    let answer = daemon.config("r.test/team/app:1", &anonymous()).await.unwrap();
    assert!(caveats(&answer).contains("node's loopback"), "{answer:?}");
    assert_eq!(caveats(&daemon.config(&answer.pinned_reference, &anonymous()).await.unwrap()), "");
    let missing = daemon.config("r.test/team/app:2", &anonymous()).await;
    missing.fails_with(tonic::Code::NotFound, "IMAGE_NOT_FOUND");
    assert!(in_pod.requests().is_empty());

    let daemon =
        start(builder().args(&["--allow-address", &in_pod.host]), "_default", &hosts).await;
    assert_eq!(
        daemon.config("r.test/team/app:1", &anonymous()).await.unwrap().entrypoint(),
        "/in-pod"
    );
}

#[tokio::test]
async fn a_key_that_is_not_followed_is_named_without_its_value() {
    let (origin, mirror) = (serving("/origin"), serving("/mirror"));
    let hosts = format!(
        "skip_fallback = true\n[host.'{}'.auth]\npassword = 'hunter2'",
        mirror.server.url()
    );
    let daemon = start(Daemon::builder(), &origin.host, &hosts).await;
    for _ in ["miss", "hit"] {
        let answer = daemon.config(&origin.reference("team/app:1"), &anonymous()).await.unwrap();
        let warnings = answer.warnings();
        assert!(
            warnings.contains("\"auth\"") && warnings.contains("\"skip_fallback\""),
            "{warnings}"
        );
        assert!(!warnings.contains("hunter2") && caveats(&answer).is_empty());
    }
    daemon.logged("skip_fallback").await;
    assert!(!daemon.process.output().contains("hunter2"));
}
