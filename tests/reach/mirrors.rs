//! Mirrors from `--hosts-dir`.

use axum::response::Redirect;
use serde_json::json;

use crate::{
    stand_ins::{Internet, assert_mentions},
    support::{api::*, cluster::rbac, *},
};

/// A daemon whose `--hosts-dir` has this `hosts.toml` for `registry`.
async fn daemon(builder: DaemonBuilder, registry: &str, hosts: &str) -> Daemon {
    let folder = Folder::new();
    folder.write(&format!("{registry}/hosts.toml"), hosts);
    builder.args(&["--hosts-dir", folder.root()]).start().await
}

fn as_on_a_node() -> DaemonBuilder {
    Daemon::builder().args(&["--mirror-credentials", "image"])
}

async fn explain(daemon: &Daemon, image: &str, identity: Identity) -> String {
    let request = ExplainRequest { image: image.into(), identity: Some(identity), dry_run: false };
    daemon.client().explain(request).await.unwrap().into_inner().warnings.join("\n")
}

fn serving(entrypoint: &str) -> Registry {
    let registry = Registry::start(Auth::Anonymous);
    registry.push("app:1", &Manifest::image(entrypoint));
    registry
}

fn host(mirror: &Registry) -> String {
    format!("[host.'{}']\n", mirror.server.url())
}

fn mirror_of(answer: &GetImageConfigResponse) -> &str {
    &answer.provenance.as_ref().unwrap().mirror
}

#[tokio::test]
async fn the_mirror_spares_a_throttled_docker_hub_and_sees_none_of_its_credentials() {
    let internet = Internet::start().await;
    let (hub, mirror) = (internet.registry("registry-1.docker.io"), internet.registry("m.example"));
    hub.fail_with(429);
    mirror.push("library/app:1", &Manifest::image("/mirrored"));
    mirror.make_public("library/app");
    let hosts = "server = 'https://registry-1.docker.io'\n[host.'https://m.example']";
    let daemon = daemon(internet.daemon(), "docker.io", hosts).await;
    let login = inline(docker_config("https://index.docker.io/v1/", "alice", &password("alice")));

    let answer = daemon.config("app:1", &login).await.unwrap();
    assert_eq!((&*answer.entrypoint(), mirror_of(&answer)), ("/mirrored", "m.example"));
    assert!(answer.pinned_reference.starts_with("docker.io/library/app:1@"));
    assert!(hub.requests().is_empty());
    // As containerd does, so that one mirror can serve several registries.
    let names_the_origin = |r: &Request| r.params.get("ns").is_some_and(|ns| ns == "docker.io");
    assert!(mirror.requests().iter().filter(|r| r.kind != Kind::Ping).all(names_the_origin));

    hub.clear_hook();
    hub.push_for(&["alice"], "acme/private:1", &Manifest::image("/origin"));
    let answer = daemon.config("acme/private:1", &login).await.unwrap();
    assert_eq!((&*answer.entrypoint(), mirror_of(&answer)), ("/origin", ""));
    assert!(mirror.count(|request| request.status == 401) > 0);
    assert_eq!(mirror.count(|request| request.header("authorization").is_some()), 0);
}

#[tokio::test]
async fn mirrors_are_tried_in_order_and_then_the_origin() {
    let (origin, mut first, second) = (serving("/origin"), serving("/first"), serving("/second"));
    let daemon = daemon(Daemon::builder(), &origin.host, &(host(&first) + &host(&second))).await;
    let image = origin.reference("app:1");
    let entrypoint = async || daemon.fresh_config(&image, &anonymous()).await.unwrap().entrypoint();

    assert_eq!(entrypoint().await, "/first");
    assert!(second.requests().is_empty() && origin.requests().is_empty());
    first.server.stop();
    assert_eq!(entrypoint().await, "/second");
    second.delete_tag("app", "1");
    assert_eq!(entrypoint().await, "/origin");
}

#[tokio::test]
async fn a_failing_mirror_is_not_asked_again_for_what_the_origin_has_answered() {
    for status in [404, 401, 429, 500] {
        let (origin, mirror) = (serving("/origin"), serving("/mirror"));
        mirror.fail_with(status);
        let daemon = daemon(Daemon::builder(), &origin.host, &host(&mirror)).await;
        let image = origin.reference("app:1");
        assert_eq!(daemon.config(&image, &anonymous()).await.unwrap().entrypoint(), "/origin");
        assert!(!mirror.take_requests().is_empty());
        assert_eq!(daemon.config(&image, &anonymous()).await.unwrap().cache(), CacheStatus::Hit);
        assert!(mirror.requests().is_empty(), "{status}");
    }
}

#[tokio::test]
async fn a_mirror_that_lacks_the_config_gives_way_to_the_origin() {
    let (origin, mirror) = (serving("/app"), serving("/app"));
    mirror.replace(|request| (request.kind == Kind::Blob).then_some(http::StatusCode::NOT_FOUND));
    let daemon = daemon(Daemon::builder(), &origin.host, &host(&mirror)).await;
    let answer = daemon.config(&origin.reference("app:1"), &anonymous()).await.unwrap();
    assert_eq!((&*answer.entrypoint(), mirror_of(&answer)), ("/app", ""));
}

#[tokio::test]
async fn what_a_mirror_resolved_is_fetched_from_the_origin_though_the_tag_has_moved_there() {
    let (origin, mirror) = (serving("/old"), serving("/old"));
    let image = origin.push("app:1", &Manifest::image("/new"));
    mirror.replace(|request| (request.kind == Kind::Blob).then_some(http::StatusCode::NOT_FOUND));
    let daemon = daemon(Daemon::builder(), &origin.host, &host(&mirror)).await;
    assert_eq!(daemon.config(&image, &anonymous()).await.unwrap().entrypoint(), "/old");
    assert_eq!(daemon.config(&image, &anonymous()).await.unwrap().cache(), CacheStatus::Hit);

    origin.fail_with(503);
    assert_eq!(
        daemon.fresh_config(&image, &anonymous()).await.unwrap().cache(),
        CacheStatus::Revalidated
    );
    mirror.fail_with(503);
    let stale = daemon.fresh_config(&image, &anonymous()).await.unwrap();
    assert_eq!((stale.cache(), &*stale.entrypoint()), (CacheStatus::Stale, "/old"));
}

#[tokio::test]
async fn what_one_login_fetched_from_the_origin_is_not_served_under_the_mirrors_open_tag() {
    let (origin, mirror) = (Registry::start(Auth::Basic), serving("/app"));
    let image = origin.push_for(&["alice"], "app:1", &Manifest::image("/app"));
    mirror.replace(|request| (request.kind == Kind::Blob).then_some(http::StatusCode::NOT_FOUND));
    let daemon = daemon(Daemon::builder(), &origin.host, &host(&mirror)).await;
    daemon.config(&image, &origin.login("alice")).await.unwrap();
    daemon.config(&image, &anonymous()).await.is_refused();
}

#[tokio::test]
async fn a_platform_that_the_mirror_lacks_comes_from_the_origin_while_that_can_be_reached() {
    let (mut origin, mirror) = (Registry::start(Auth::Anonymous), Registry::start(Auth::Anonymous));
    let daemon = daemon(Daemon::builder(), &origin.host, &host(&mirror)).await;
    for (name, platforms) in [("app:1", 2), ("app:2", 1)] {
        let mut index = Manifest::multi_platform(name);
        let request = GetImageConfigRequest::new(&origin.push(name, &index), &anonymous());
        index.children.pop();
        mirror.push(name, &index);
        for _ in 0..2 {
            let answer =
                daemon.get(GetImageConfigRequest { all_platforms: true, ..request.clone() });
            assert_eq!(answer.await.unwrap().all_configs.len(), platforms);
        }
        origin.server.stop();
    }
}

#[tokio::test]
async fn a_mirror_that_may_only_pull_spares_the_origin_every_get() {
    let (origin, mirror) = (serving("/app"), serving("/app"));
    let hosts = host(&mirror) + "capabilities = ['pull']";
    let daemon = daemon(Daemon::builder(), &origin.host, &hosts).await;
    let answer = daemon.config(&origin.reference("app:1"), &anonymous()).await.unwrap();
    assert_eq!(mirror_of(&answer), mirror.host);
    assert!(origin.requests().iter().all(Request::is_head), "{:?}", origin.requests());
}

#[tokio::test]
async fn a_malformed_image_at_a_mirror_is_not_passed_over_for_the_origins() {
    let (origin, mirror) = (serving("/origin"), Registry::start(Auth::Anonymous));
    mirror.push("app:1", &Image::new("/mirror").set("Cmd", json!(1)).build());
    let daemon = daemon(Daemon::builder(), &origin.host, &host(&mirror)).await;
    let answer = daemon.config(&origin.reference("app:1"), &anonymous()).await;
    answer.fails_with(tonic::Code::FailedPrecondition, "NOT_AN_IMAGE");
    assert!(origin.requests().is_empty());
}

#[tokio::test]
async fn a_mirror_that_serves_a_web_page_gives_way_to_the_origin() {
    let (origin, mirror) = (serving("/origin"), serving("/mirror"));
    mirror.replace(|_| Some(axum::response::Html("<html>Welcome</html>")));
    let daemon = daemon(Daemon::builder(), &origin.host, &host(&mirror)).await;
    let answer = daemon.config(&origin.reference("app:1"), &anonymous()).await.unwrap();
    assert_eq!(answer.entrypoint(), "/origin");
}

#[tokio::test]
async fn mirror_credentials_says_whose_login_a_mirror_gets_and_explain_tells_of_the_other_way() {
    let (origin, mirror) = (serving("/origin"), Registry::start(Auth::Bearer));
    mirror.push_for(&["alice"], "app:1", &Manifest::image("/mirror"));
    let (image, for_origin, for_mirror) =
        (origin.reference("app:1"), origin.login("alice"), mirror.login("alice"));
    for (builder, taken, passed_over, other) in [
        (Daemon::builder(), &for_mirror, &for_origin, "--mirror-credentials=image"),
        (as_on_a_node(), &for_origin, &for_mirror, "--mirror-credentials=host"),
    ] {
        let daemon = daemon(builder, &origin.host, &host(&mirror)).await;
        mirror.take_requests();
        assert_eq!(daemon.config(&image, passed_over).await.unwrap().entrypoint(), "/origin");
        assert_eq!(mirror.count(|request| request.is_from("alice")), 0);
        assert_eq!(daemon.config(&image, taken).await.unwrap().entrypoint(), "/mirror");

        assert_mentions(
            &explain(&daemon, &image, passed_over.clone()).await,
            &[other, "would offer"],
        );
        assert_mentions(
            &explain(&daemon, &image, taken.clone()).await,
            &[other, "would not offer"],
        );
        assert_eq!(explain(&daemon, &image, anonymous()).await, "");
    }
}

#[tokio::test]
async fn as_on_a_node_one_login_has_its_turn_at_every_host_before_the_next() {
    let (origin, mirror) = (Registry::start(Auth::Basic), Registry::start(Auth::Basic));
    let image = origin.push_for(&["alice"], "app:1", &Manifest::image("/origin"));
    mirror.push_for(&["bob"], "app:1", &Manifest::image("/mirror"));
    let daemon = daemon(as_on_a_node(), &origin.host, &host(&mirror)).await;
    let login = |user| json!({"username": user, "password": password(user)});
    let both =
        json!({"auths": {origin.reference("app"): login("alice"), &origin.host: login("bob")}});
    assert_eq!(
        daemon.config(&image, &inline(both.to_string())).await.unwrap().entrypoint(),
        "/origin"
    );
}

#[tokio::test]
async fn a_mirrors_headers_reach_a_token_service_on_another_host_only_as_on_a_node() {
    let (origin, mirror, tokens) =
        (serving("/origin"), Registry::start(Auth::Bearer), serving("/"));
    mirror.push_for(&["alice"], "app:1", &Manifest::image("/mirror"));
    mirror.set_realm(&format!("{}/token", tokens.server.url()));
    let token = json!({"token": mirror.registry_token("alice", "app")}).to_string();
    tokens.replace(move |request| {
        Some(request.header("x-key").map(|_| token.clone()).ok_or(http::StatusCode::FORBIDDEN))
    });
    let (image, hosts) = (origin.reference("app:1"), host(&mirror) + "header = { x-key = 'k' }");
    for (builder, expected) in [(Daemon::builder(), "/origin"), (as_on_a_node(), "/mirror")] {
        let daemon = daemon(builder, &origin.host, &hosts).await;
        assert_eq!(daemon.config(&image, &anonymous()).await.unwrap().entrypoint(), expected);
        assert_eq!(
            explain(&daemon, &image, anonymous()).await.contains("headers"),
            expected == "/origin"
        );
    }
}

#[tokio::test]
async fn an_edited_folder_takes_effect_and_a_broken_one_leaves_the_last() {
    let (origin, first, second) = (serving("/origin"), serving("/first"), serving("/second"));
    let (folder, file) = (Folder::new(), format!("{}/hosts.toml", origin.host));
    let daemon = Daemon::start(&["--hosts-dir", folder.root()]).await;
    let image = origin.reference("app:1");
    let entrypoint = async || daemon.fresh_config(&image, &anonymous()).await.unwrap().entrypoint();
    for (mirror, expected) in [(&first, "/first"), (&second, "/second")] {
        folder.write(&file, host(mirror));
        until("the new mirror", async || entrypoint().await == expected).await;
    }
    folder.write(&file, "[host");
    daemon.logged("cannot reload").await;
    assert_eq!(entrypoint().await, "/second");
    std::fs::remove_dir_all(folder.path(&origin.host)).unwrap();
    until("the origin", async || entrypoint().await == "/origin").await;
}

#[tokio::test]
async fn a_private_mirror_gets_the_login_for_its_own_host_and_lends_it_to_nobody() {
    let (origin, mirror) = (Registry::start(Auth::Bearer), Registry::start(Auth::Bearer));
    mirror.push_for(&["bob"], "app:1", &Manifest::image("/mirror"));
    let daemon = daemon(Daemon::builder(), &origin.host, &host(&mirror)).await;
    let login = |user| json!({"username": user, "password": password(user)});
    let both = json!({"auths": {&origin.host: login("alice"), &mirror.host: login("bob")}});
    let image = origin.reference("app:1");

    let answer = daemon.config(&image, &inline(both.to_string())).await.unwrap();
    assert_eq!((&answer.credential().key, mirror_of(&answer)), (&mirror.host, &*mirror.host));
    daemon.config(&image, &origin.login("alice")).await.is_refused();
    assert_eq!(mirror.count(|request| request.is_from("alice")), 0);
    assert_eq!(origin.count(|request| request.is_from("bob")), 0);
}

#[tokio::test]
async fn a_mirror_that_may_only_pull_serves_digests_but_never_says_what_a_tag_names() {
    let (origin, mirror) = (serving("/origin"), serving("/planted"));
    let hosts = host(&mirror) + "capabilities = ['pull']";
    let daemon = daemon(Daemon::builder(), &origin.host, &hosts).await;
    let by_tag = daemon.config(&origin.reference("app:1"), &anonymous()).await.unwrap();
    assert_eq!(by_tag.entrypoint(), "/origin");
    assert_eq!(mirror.count(|request| request.reference == "1"), 0);

    let pinned = origin.reference(&format!("app@{}", Manifest::image("/planted").digest()));
    assert_eq!(mirror_of(&daemon.config(&pinned, &anonymous()).await.unwrap()), mirror.host);
}

#[tokio::test]
async fn server_takes_the_place_of_the_origin() {
    let (origin, server) = (serving("/origin"), serving("/server"));
    let hosts = format!("server = '{}'", server.server.url());
    let daemon = daemon(Daemon::builder(), &origin.host, &hosts).await;
    let answer = daemon.config(&origin.reference("app:1"), &anonymous()).await.unwrap();
    assert_eq!(answer.entrypoint(), "/server");
    daemon.config(&origin.reference("app:2"), &anonymous()).await.unwrap_err();
    assert!(origin.requests().is_empty());
}

#[tokio::test]
async fn override_path_names_the_api_root() {
    let (origin, mirror) = (serving("/origin"), serving("/wrong"));
    mirror.push("cache/app:1", &Manifest::image("/cached"));
    let hosts = format!("[host.'{}/v2/cache']\noverride_path = true", mirror.server.url());
    let daemon = daemon(Daemon::builder(), &origin.host, &hosts).await;
    let answer = daemon.config(&origin.reference("app:1"), &anonymous()).await.unwrap();
    assert_eq!(answer.entrypoint(), "/cached");
}

#[tokio::test]
async fn default_covers_only_registries_without_a_folder_and_keeps_them_apart() {
    let (own, mirror, folder) = (serving("/own"), serving("/mirror"), Folder::new());
    let (a, b) = (serving("/a"), serving("/b"));
    folder.write("_default/hosts.toml", host(&mirror));
    folder.write(&format!("{}_/hosts.toml", own.host.replace(':', "_")), "");
    let daemon = Daemon::start(&["--hosts-dir", folder.root()]).await;
    let entrypoint = async |registry: &Registry| {
        daemon.config(&registry.reference("app:1"), &anonymous()).await.unwrap().entrypoint()
    };

    assert_eq!([entrypoint(&own).await, entrypoint(&a).await], ["/own", "/mirror"]);
    mirror.push("app:1", &Manifest::image("/mirror-of-b"));
    assert_eq!([entrypoint(&b).await, entrypoint(&a).await], ["/mirror-of-b", "/mirror"]);
}

#[tokio::test]
async fn a_mirrors_headers_go_to_it_alone() {
    let (origin, mirror, storage) = (serving("/origin"), serving("/app"), serving("/app"));
    let storage_url = storage.server.url();
    mirror.replace(move |request| {
        let url = format!("{storage_url}{}", request.path);
        (request.kind == Kind::Blob).then(|| Redirect::temporary(&url))
    });
    let hosts = host(&mirror) + "header = { x-api-key = 'hunter2' }";
    let daemon = daemon(Daemon::builder(), &origin.host, &hosts).await;
    daemon.config(&origin.reference("app:1"), &anonymous()).await.unwrap();
    daemon.config(&origin.reference("app:2"), &anonymous()).await.unwrap_err();

    for (registry, expected) in [(mirror, Some("hunter2")), (storage, None), (origin, None)] {
        let requests = registry.requests();
        assert!(!requests.is_empty() && requests.iter().all(|r| r.header("x-api-key") == expected));
    }
}

#[tokio::test]
async fn a_mirror_with_the_operators_header_is_skipped_for_a_remote_caller_without_a_namespace() {
    let Some(cluster) = Cluster::shared().await else { return };
    let (origin, mirror, ca) = (serving("/origin"), serving("/mirror"), Ca::new());
    let namespace = cluster.namespace("remote").await;
    let user = format!("{namespace}-caller");
    cluster.grant(&user, "", &[rbac::GET_IMAGES]).await;
    let account =
        cluster.account(&[], &[&[rbac::READ_SECRETS], &rbac::REVIEW_CALLERS[..]].concat()).await;
    let tls = ca.server();
    let builder = (account.daemon().args(&["--no-watch", "--plain-http", &origin.host]))
        .args(&["--tls-cert-file", &tls.file, "--tls-key-file", &tls.key_file])
        .args(&["--client-ca-file", &ca.file, "--allow-address", &origin.host]);
    let daemon = daemon(builder, &origin.host, &(host(&mirror) + "header = { x-key = 'k' }")).await;

    let mut client = client(daemon.tls_channel(&ca, Some(&ca.client(&user, None))), None);
    for (identity, expected) in [(pod(&namespace, &[]), "/mirror"), (anonymous(), "/origin")] {
        let request = GetImageConfigRequest::new(&origin.reference("app:1"), &identity);
        assert_eq!(
            client.get_image_config(request).await.unwrap().get_ref().entrypoint(),
            expected
        );
    }
}

#[tokio::test]
async fn a_broken_hosts_file_stops_the_start() {
    let folder = Folder::new();
    folder.write("r.example/hosts.toml", "[host.'https://m.example'\n");
    let output = Daemon::builder().args(&["--hosts-dir", folder.root()]).is_rejected().await;
    assert_mentions(&output, &["r.example/hosts.toml", "line 1"]);
}

fn caveats(answer: &GetImageConfigResponse) -> Vec<&str> {
    answer.provenance.iter().flat_map(|it| &it.caveats).map(|caveat| &*caveat.reason).collect()
}

#[tokio::test]
async fn a_mirror_that_might_have_answered_a_node_leaves_a_caveat_that_hits_keep() {
    let unread = &["MIRROR_UNREAD"][..];
    for (status, expected) in [(404, &[][..]), (401, unread), (429, unread), (500, unread)] {
        let (origin, mirror) = (serving("/origin"), serving("/mirror"));
        mirror.fail_with(status);
        let daemon = daemon(Daemon::builder(), &origin.host, &host(&mirror)).await;
        let image = origin.reference("app:1");
        for cache in [CacheStatus::Miss, CacheStatus::Hit] {
            let answer = daemon.config(&image, &anonymous()).await.unwrap();
            assert_eq!((answer.cache(), &*caveats(&answer)), (cache, expected), "{status}");
        }
        let pinned = format!("{image}@{}", Manifest::image("/origin").digest());
        assert!(caveats(&daemon.config(&pinned, &anonymous()).await.unwrap()).is_empty());

        origin.fail_with(503);
        let stale = daemon.fresh_config(&image, &anonymous()).await.unwrap();
        assert_eq!((stale.cache(), &*caveats(&stale)), (CacheStatus::Stale, expected), "{status}");
    }
}

#[tokio::test]
async fn the_caveat_follows_what_the_mirror_said_last() {
    let (origin, mirror) = (serving("/origin"), Registry::start(Auth::Anonymous));
    let daemon = daemon(Daemon::builder(), &origin.host, &host(&mirror)).await;
    let image = origin.reference("app:1");
    for (status, count) in [(404, 0), (403, 1), (404, 0)] {
        mirror.fail_with(status);
        daemon.fresh_config(&image, &anonymous()).await.unwrap();
        assert_eq!(caveats(&daemon.config(&image, &anonymous()).await.unwrap()).len(), count);
    }
}

#[tokio::test]
async fn anothers_answer_from_the_origin_does_not_hide_the_mirror_from_one_who_can_read_it() {
    let (origin, mirror) = (serving("/origin"), Registry::start(Auth::Bearer));
    mirror.push_for(&["alice"], "app:1", &Manifest::image("/mirror"));
    let daemon = daemon(Daemon::builder(), &origin.host, &host(&mirror)).await;
    let image = origin.reference("app:1");
    assert_eq!(daemon.config(&image, &anonymous()).await.unwrap().entrypoint(), "/origin");
    let answer = daemon.config(&image, &mirror.login("alice")).await.unwrap();
    assert_eq!((&*answer.entrypoint(), caveats(&answer).len()), ("/mirror", 0));
}

#[tokio::test]
async fn a_mirror_that_begins_to_hang_leaves_time_for_the_origin() {
    let (origin, mirror) = (serving("/origin"), serving("/mirror"));
    let builder = Daemon::builder().args(&["--registry-timeout", "10s"]);
    let daemon = daemon(builder, &origin.host, &host(&mirror)).await;
    daemon.config(&origin.reference("app:1"), &anonymous()).await.unwrap();
    let _hung = mirror.hold(|_| true);

    // Twice the timeout, as a webhook has by default.
    let image = origin.push("app:2", &Manifest::image("/second"));
    let mut request = tonic::Request::new(GetImageConfigRequest::new(&image, &anonymous()));
    request.set_timeout(std::time::Duration::from_secs(20));
    let answer = daemon.client().get_image_config(request).await.unwrap().into_inner();
    assert_eq!((&*answer.entrypoint(), &*caveats(&answer)), ("/second", &["MIRROR_UNREAD"][..]));
}
