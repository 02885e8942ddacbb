//! Addresses that tenants and their registries choose. Each one here is a listener of the test's
//! own on loopback; the guard's unit tests cover the other ranges without dialling.

use std::{io::ErrorKind, net::TcpListener};

use axum::{
    Json,
    response::{IntoResponse, Redirect},
};
use serde_json::json;

use crate::shorthand::*;

/// A listener that the daemon was not told to allow.
struct Bystander(TcpListener);

impl Bystander {
    fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        Self(listener)
    }

    fn host(&self) -> String {
        self.0.local_addr().unwrap().to_string()
    }

    /// Ways to write this listener's `HOST:PORT`.
    fn spellings(&self) -> [String; 5] {
        ["127.0.0.1", "localhost", "127.1", "2130706433", "[::ffff:7f00:1]"]
            .map(|host| self.host().replace("127.0.0.1", host))
    }

    #[track_caller]
    fn saw_no_connection(&self) {
        assert_eq!(self.0.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    }
}

/// A daemon with a cluster, and so with the guard, that may reach the registry and nothing else.
async fn guarded(auth: Auth) -> Option<(Registry, String, Daemon)> {
    let (registry, image) = private_image(auth);
    let daemon = Team::new().await?.daemon(&registry, &["--no-watch"]).await;
    Some((registry, image, daemon))
}

fn redirect(registry: &Registry, kind: Kind, origin: &str) {
    let origin = origin.to_owned();
    registry.replace(move |request| {
        let target = format!("{origin}{}", request.path);
        (request.kind == kind).then(|| Redirect::temporary(&target))
    });
}

#[tokio::test]
async fn an_image_on_loopback_is_refused_however_it_is_spelled_and_by_every_call() {
    let Some((_registry, _, daemon)) = guarded(Auth::Anonymous).await else { return };
    let bystander = Bystander::new();
    for host in bystander.spellings() {
        let name = format!("{host}/app");
        daemon.config(&name, &anonymous()).await.is_not_allowed("--allow-address");
        daemon.tags(&name, &anonymous()).await.is_not_allowed("--allow-address");
        daemon.referrers(&name).await.is_not_allowed("--allow-address");
        daemon.artifact(&name, 0).await.is_not_allowed("--allow-address");
    }
    bystander.saw_no_connection();
}

#[tokio::test]
async fn the_guard_can_be_turned_on_without_a_cluster() {
    let (registry, image) = public_image();
    let daemon = daemon(&["--guard-addresses", "--plain-http", &registry.host]).await;
    daemon.config(&image, &anonymous()).await.unwrap();
    let bystander = Bystander::new();
    let image = format!("{}/app", bystander.host());
    daemon.config(&image, &anonymous()).await.is_not_allowed("--allow-address");
    bystander.saw_no_connection();
}

#[tokio::test]
async fn a_workload_cannot_point_the_warmer_at_loopback() {
    let Some(team) = Team::new().await else { return };
    let bystander = Bystander::new();
    team.deploy("web", &format!("{}/app", bystander.host())).await;
    let daemon = team.account.daemon().start().await;

    let failure =
        eventually("the binding to fail", async || daemon.bindings("").await.ok()?.pop()?.failure);
    assert_eq!(failure.await.reason, "REGISTRY_NOT_ALLOWED");
    bystander.saw_no_connection();
}

#[tokio::test]
async fn a_realm_on_loopback_is_refused() {
    let Some((registry, image, daemon)) = guarded(Auth::Bearer).await else { return };
    let bystander = Bystander::new();
    for host in bystander.spellings() {
        registry.set_realm(&format!("http://{host}/token"));
        daemon.config(&image, &registry.login("alice")).await.is_not_allowed("--allow-address");
    }
    bystander.saw_no_connection();
}

#[tokio::test]
async fn a_redirect_to_loopback_is_refused_at_each_step_of_a_look_up() {
    let Some((registry, image, daemon)) = guarded(Auth::Bearer).await else { return };
    let bystander = Bystander::new();
    for kind in [Kind::Token, Kind::Manifest, Kind::Blob] {
        // The last has the allowed host as its user name.
        let disguised = format!("{}@{}", registry.host, bystander.host());
        for host in bystander.spellings().into_iter().chain([disguised]) {
            redirect(&registry, kind, &format!("http://{host}"));
            daemon.config(&image, &registry.login("alice")).await.is_not_allowed("--allow-address");
        }
    }
    bystander.saw_no_connection();
}

#[tokio::test]
async fn a_page_link_to_another_host_is_never_dialled_even_without_a_cluster() {
    let ((registry, image), daemon) = (public_image(), daemon(&[]).await);
    let bystander = Bystander::new();
    for origin in ["http://", "//"].map(|scheme| format!("{scheme}{}", bystander.host())) {
        registry.replace(move |request| {
            let link = [("link", format!(r#"<{origin}{}?page=2>; rel="next""#, request.path))];
            let page = Json(json!({"tags": ["v0"], "manifests": []}));
            let is_first = !request.params.contains_key("page");
            (is_first && matches!(request.kind, Kind::Tags | Kind::Referrers))
                .then_some((link, page))
        });
        let tags = daemon.tags(&registry.reference("app"), &anonymous()).await;
        assert_eq!(tags.unwrap(), ["v0", "v1"]);
        daemon.referrers(&image).await.unwrap();
    }
    bystander.saw_no_connection();
}

#[tokio::test]
async fn allow_address_opens_the_named_port_alone() {
    let Some(team) = Team::new().await else { return };
    let ((registry, image), (storage, _)) = (public_image(), public_image());
    let daemon = team.daemon(&registry, &["--no-watch", "--allow-address", &storage.host]).await;
    let bystander = Bystander::new();
    redirect(&registry, Kind::Blob, &storage.server.url());

    redirect(&storage, Kind::Blob, &format!("http://{}", bystander.host()));
    daemon.config(&image, &anonymous()).await.is_not_allowed(&bystander.host());
    bystander.saw_no_connection();
    storage.clear_hook();
    assert_eq!(daemon.config(&image, &anonymous()).await.unwrap().entrypoint(), "/app");
}

#[tokio::test]
async fn allow_registry_bars_every_other_image_host_but_not_a_registrys_storage() {
    let ((registry, image), (storage, _)) = (public_image(), public_image());
    let daemon = daemon(&["--allow-registry", &format!("{},*.r.test", registry.host)]).await;
    redirect(&registry, Kind::Blob, &storage.server.url());
    daemon.config(&image, &anonymous()).await.unwrap();

    let bystander = Bystander::new();
    let name = format!("{}/app", bystander.host());
    daemon.digest(&name, &anonymous()).await.is_not_allowed("--allow-registry");
    daemon.tags(&name, &anonymous()).await.is_not_allowed("--allow-registry");
    daemon.referrers(&name).await.is_not_allowed("--allow-registry");
    let explain = ExplainRequest { image: name.clone(), ..Default::default() };
    daemon.client().explain(explain).await.is_not_allowed("--allow-registry");
    let containers = daemon.resolve_pod("team", &pod_of(&[&name])).await.unwrap();
    assert_eq!(containers[0].failure.as_ref().unwrap().reason, "REGISTRY_NOT_ALLOWED");
    bystander.saw_no_connection();
}

#[tokio::test]
async fn a_tls_registry_cannot_name_a_realm_or_redirect_without_tls() {
    let (ca, bystander) = (Ca::new(), Bystander::new());
    let (registry, daemon) =
        (Registry::start_tls(Auth::Bearer, &ca), daemon(&["--ca-file", &ca.file]).await);
    let image = registry.push_for(&["alice"], "app:v1", &Manifest::image("/app"));
    let plain = format!("http://{}", bystander.host());

    registry.set_realm(&format!("{plain}/token"));
    daemon.config(&image, &registry.login("alice")).await.is_not_allowed("token realm");
    registry.set_realm(&format!("{}/token", registry.server.url()));
    redirect(&registry, Kind::Blob, &plain);
    daemon.config(&image, &registry.login("alice")).await.is_not_allowed("redirect");
    bystander.saw_no_connection();
}

#[tokio::test]
async fn no_login_follows_a_redirect_on_any_hop_nor_answers_another_hosts_challenge() {
    let ((registry, image), (storage, _)) = (private_image(Auth::Bearer), public_image());
    let (daemon, tokens) = (daemon(&[]).await, Registry::start(Auth::Bearer));
    let challenge = format!(r#"Bearer realm="{}/token""#, tokens.server.url());
    storage.replace(move |request| {
        Some(match request.params.contains_key("second") {
            false => Redirect::temporary("?second").into_response(),
            true => (status(401), [("www-authenticate", challenge.clone())]).into_response(),
        })
    });
    let refresh =
        json!({"auths": {&registry.host: {"identitytoken": registry.identity_token("bob")}}});

    for kind in [Kind::Token, Kind::Blob] {
        redirect(&registry, kind, &storage.server.url());
        for identity in [registry.login("alice"), inline(refresh.to_string())] {
            daemon.fresh_config(&image, &identity).await.is_refused();
            let requests = storage.take_requests();
            assert!(requests.len() >= 2, "{requests:?}");
            for request in requests.iter().chain(&tokens.take_requests()) {
                let has_login =
                    request.header("authorization").is_some_and(|it| it.starts_with("Basic"));
                let has_form =
                    ["password", "refresh_token"].iter().any(|it| request.params.contains_key(*it));
                assert!(
                    !has_login && !has_form && request.header("referer").is_none(),
                    "{request:?}"
                );
                if let Some(token) = request.header("authorization") {
                    assert!(tokens.has_issued(token) && !registry.has_issued(token));
                }
            }
        }
    }
}

#[tokio::test]
async fn one_repositorys_realm_never_gets_the_login_for_another() {
    let ((registry, image), daemon) = (private_image(Auth::Bearer), daemon(&[]).await);
    let rival = Registry::start(Auth::Bearer);
    let challenge = format!(r#"Bearer realm="{}/token""#, rival.server.url());
    registry.replace(move |request| {
        let challenge = [("www-authenticate", challenge.clone())];
        (request.repository == "rival").then_some((status(401), challenge))
    });

    daemon.config(&registry.reference("rival"), &anonymous()).await.is_refused();
    daemon.config(&image, &registry.login("alice")).await.unwrap();
    assert_eq!(rival.count(|request| request.is_from("alice")), 0);
}

#[tokio::test]
async fn the_urls_in_a_descriptor_are_never_followed() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), daemon(&[]).await);
    let (bystander, mut manifest) = (Bystander::new(), Manifest::image("/app"));
    manifest.body["config"]["urls"] = json!([format!("http://{}/config", bystander.host())]);
    manifest.blobs.clear();
    let answer = daemon.config(&registry.push("app:v1", &manifest), &anonymous()).await;
    answer.fails_with(tonic::Code::NotFound, "IMAGE_NOT_FOUND");
    bystander.saw_no_connection();
}
