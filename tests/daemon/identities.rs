//! Where credentials come from: inline Docker configs, and Secrets in a real API server.

use std::time::Duration;

use serde_json::json;
use tokio::time::sleep;
use tonic::Code;

use crate::{
    scene::Scene,
    support::{
        api::*,
        cluster::{objects, rbac},
        *,
    },
};

/// A scene with an image that only alice may read.
async fn scene() -> Option<(Scene, String)> {
    let scene = Scene::new().await?;
    let image = scene.push("alice", "team/app:v1");
    Some((scene, image))
}

#[tokio::test]
async fn inline_configs_take_every_form_that_docker_writes() {
    let (registry, daemon) = (Registry::start(Auth::Bearer), Daemon::start(&[]).await);
    let image = registry.push_for(&["alice"], "app:v1", &Manifest::image("/app"));
    let entry = |entry| json!({"auths": {&registry.host: entry}}).to_string();
    let url = format!("https://{}/v1/", registry.host);
    registry.set_password("alice", "with:colon");

    for config in [
        entry(json!({"identitytoken": registry.identity_token("alice")})),
        entry(json!({"registrytoken": registry.registry_token("alice", "app")})),
        entry(json!({"username": "alice", "password": "with:colon"})),
        docker_config(&url, "alice", "with:colon"),
        format!("\u{feff}{}\r\n", registry.docker_config("alice")),
    ] {
        registry.take_requests();
        let answer = daemon.fresh_config(&image, &inline(config.clone())).await.expect(&config);
        assert_eq!((&*answer.entrypoint(), &*answer.credential().kind), ("/app", "inline"));
        assert!(registry.count(|r| r.is_from("alice") && r.status == 200) > 0, "{config}");
    }
}

#[tokio::test]
async fn an_inline_config_cannot_make_the_daemon_run_a_credential_helper() {
    let (registry, folder) = (Registry::start(Auth::Basic), Folder::new());
    let image = registry.push_for(&["alice"], "app:v1", &Manifest::image("/app"));
    folder.script("docker-credential-test", &format!(": > {}", folder.path("ran")));
    let daemon = Daemon::builder().env("PATH", folder.root()).start().await;

    let config =
        json!({"auths": {}, "credsStore": "test", "credHelpers": {&registry.host: "test"}});
    daemon.config(&image, &inline(config.to_string())).await.is_refused();
    assert!(!std::fs::exists(folder.path("ran")).unwrap());
}

#[tokio::test]
async fn both_secret_types_are_read_and_others_are_passed_over() {
    let Some((scene, image)) = scene().await else { return };
    let (config, team) = (scene.registry.docker_config("alice"), &scene.team);
    let legacy =
        json!({&scene.registry.host: {"Username": "alice", "Password": password("alice")}});
    let token = json!({"identitytoken": scene.registry.identity_token("alice")});
    let token = json!({"auths": {&scene.registry.host: token}}).to_string();
    for (name, kind, key, content) in [
        ("current", "kubernetes.io/dockerconfigjson", ".dockerconfigjson", &config),
        ("legacy", "kubernetes.io/dockercfg", ".dockercfg", &legacy.to_string()),
        ("opaque", "Opaque", ".dockerconfigjson", &config),
        ("token", "kubernetes.io/dockerconfigjson", ".dockerconfigjson", &token),
    ] {
        scene.cluster.apply(&objects::secret(team, name, kind, key, content)).await;
    }
    let daemon = scene.daemon(&[]).await;

    for name in ["current", "legacy"] {
        let answer = daemon.config(&image, &pod(team, &[name])).await.unwrap();
        let (secret, key) = (format!("{team}/{name}"), scene.registry.host.clone());
        assert_eq!(
            *answer.credential(),
            CredentialSource { kind: "secret".into(), secret, key, ..Default::default() }
        );
    }
    // The kubelet ignores both an Opaque Secret and an identity token.
    for name in ["opaque", "token"] {
        daemon.config(&image, &pod(team, &[name])).await.is_refused();
    }
}

#[tokio::test]
async fn secrets_are_tried_in_the_kubelets_order_and_wrong_ones_cost_nothing_later() {
    let Some((scene, image)) = scene().await else { return };
    let (registry, team) = (&scene.registry, &scene.team);
    for (user, path) in [("first", ""), ("alice", ""), ("longer", "/team"), ("unmatched", "/x")] {
        let config = docker_config(&format!("{}{path}", registry.host), user, &password(user));
        scene.cluster.pull_secret(team, user, &config).await;
    }
    let daemon = scene.daemon(&["--negative-ttl", "0s"]).await;

    let identity = pod(team, &["absent", "first", "unmatched", "alice", "longer"]);
    let answer = daemon.config(&image, &identity).await.unwrap();
    assert_eq!(answer.credential().secret, format!("{team}/alice"));
    assert!(answer.warnings().contains("absent"), "{}", answer.warnings());
    let mut tried: Vec<_> = registry.take_requests().into_iter().filter_map(|r| r.user).collect();
    tried.dedup();
    assert_eq!(tried, ["longer", "first", "alice"]);

    assert_eq!(daemon.config(&image, &identity).await.unwrap().cache(), CacheStatus::Hit);
    assert_eq!(registry.requests().len(), 0);

    let said = daemon.config(&image, &pod(team, &["first", "longer"])).await.is_refused();
    assert!(
        ["first", "longer"].iter().all(|name| said.contains(&format!("{team}/{name}"))),
        "{said}"
    );
}

#[tokio::test]
async fn a_service_accounts_secrets_apply_only_when_the_pod_lists_none() {
    let Some((scene, image)) = scene().await else { return };
    let (cluster, team) = (&scene.cluster, &scene.team);
    scene.login(team, "alice", "alice").await;
    scene.login(team, "bob", "bob").await;
    cluster.service_account(team, "default", &["alice"]).await;
    cluster.service_account(team, "builder", &["bob"]).await;
    let builder = PodIdentity {
        namespace: team.clone(),
        service_account: "builder".into(),
        ..<_>::default()
    };
    let builder = Identity { source: Some(identity::Source::Pod(builder)) };

    let elsewhere = Registry::start(Auth::Basic);

    for flags in [&[][..], &["--no-watch"]] {
        let daemon = scene.daemon(&[flags, &["--plain-http", &elsewhere.host]].concat()).await;
        daemon.config(&image, &pod(team, &[])).await.unwrap();
        let said = daemon.config(&image, &pod(team, &["bob"])).await.is_refused();
        let hint =
            format!("Secret {team}/alice of ServiceAccount default matches but is not tried");
        assert!(said.contains(&hint), "{said}");
        let said = daemon.config(&elsewhere.reference("app:1"), &pod(team, &["bob"])).await;
        assert!(!said.is_refused().contains("matches but"));
        assert!(daemon.config(&image, &builder).await.is_refused().contains("/bob"));
    }
}

#[tokio::test]
async fn one_malformed_secret_fails_the_look_up_as_on_a_node() {
    let Some((scene, image)) = scene().await else { return };
    scene.login(&scene.team, "pull", "alice").await;
    let broken = r#"{"auths": {"other.test": {"auth": "not base64!"}}}"#;
    scene.cluster.pull_secret(&scene.team, "broken", broken).await;

    let daemon = scene.daemon(&[]).await;
    let answer = daemon.config(&image, &pod(&scene.team, &["pull", "broken"])).await;
    let said = answer.fails_with(Code::FailedPrecondition, "MALFORMED_CREDENTIALS");
    assert!(said.contains("/broken") && !said.contains("not base64!"), "{said}");
}

#[tokio::test]
async fn deleting_or_rotating_a_secret_takes_effect_within_the_secret_ttl() {
    let Some((scene, image)) = scene().await else { return };
    let team = &scene.team;
    for name in ["deleted", "rotated"] {
        scene.login(team, name, "alice").await;
    }
    scene.deploy(team, "web", &[&image], &["deleted"]).await;
    let daemon = scene.daemon(&["--secret-ttl", "1s"]).await;
    scene.settled(&daemon, team, 1).await;
    let identities =
        [pod(team, &["deleted"]), pod(team, &["rotated"]), workload(team, "Deployment", "web")];
    for identity in &identities {
        daemon.config(&image, identity).await.unwrap();
    }

    scene.cluster.delete("Secret", team, "deleted").await;
    scene.login(team, "rotated", "bob").await;
    sleep(Duration::from_secs(1)).await;
    for identity in &identities {
        // On a busy machine the API server may be slow enough for the last read to stand in.
        let is_last_read =
            |answer: &GetImageConfigResponse| answer.warnings().contains("unavailable");
        let answer = eventually("the API server", async || {
            Some(daemon.config(&image, identity).await)
                .filter(|a| !a.as_ref().is_ok_and(is_last_read))
        });
        answer.await.is_refused();
    }
    assert_eq!(daemon.bindings(team).await.unwrap()[0].digest, "");
}

#[tokio::test]
async fn a_refusal_rereads_the_secret_but_at_most_once_a_second() {
    let Some((scene, image)) = scene().await else { return };
    let (cluster, team) = (&scene.cluster, &scene.team);
    scene.login(team, "fixed", "bob").await;
    let daemon = scene.daemon(&["--no-watch", "--secret-ttl", "1h"]).await;

    let began = tokio::time::Instant::now();
    for _ in 0..25 {
        daemon.config(&image, &pod(team, &["fixed"])).await.is_refused();
        daemon.config(&image, &pod(team, &["late"])).await.is_refused();
    }
    let reads = cluster.count(&scene.account, "get", "secrets") as u64;
    assert!(reads <= 2 * (began.elapsed().as_secs() + 1), "{reads} reads");

    scene.login(team, "fixed", "alice").await;
    scene.login(team, "late", "alice").await;
    for name in ["fixed", "late"] {
        eventually(name, async || daemon.config(&image, &pod(team, &[name])).await.ok()).await;
    }
}

#[tokio::test]
async fn watched_secrets_take_effect_at_once_and_no_other_type_is_listed() {
    let Some((scene, image)) = scene().await else { return };
    let (cluster, team) = (&scene.cluster, &scene.team);
    scene.login(team, "pull", "alice").await;
    for namespace in [team, &scene.other] {
        cluster.grant(&scene.account.user(), namespace, &[rbac::WATCH_SECRETS]).await;
    }
    let daemon = scene.daemon(&["--watch-secrets", "--secret-ttl", "1h"]).await;
    let watching = async || daemon.metric("imgmeta_watch_up", &[("kind", "Secret")]).await == 1.;
    until("the Secret watch", watching).await;

    let identity = pod(team, &["pull"]);
    daemon.config(&image, &identity).await.unwrap();
    assert_eq!(cluster.count(&scene.account, "get", "secrets"), 0);
    cluster.delete("Secret", team, "pull").await;
    until("the refusal", async || daemon.config(&image, &identity).await.is_err()).await;

    let mut requests = cluster.requests(&scene.account);
    requests.retain(|request| request.resource == "secrets" && request.verb != "get");
    assert!(!requests.is_empty());
    for request in requests {
        let selector = "fieldSelector=type%3Dkubernetes.io%2Fdocker";
        assert!(request.uri.contains(selector), "{}", request.uri);
    }
}

#[tokio::test]
async fn a_namespace_outside_the_daemons_reach_is_an_error_that_says_why() {
    let Some((scene, image)) = scene().await else { return };
    let foreign = scene.cluster.namespace("foreign").await;
    scene.login(&foreign, "pull", "alice").await;
    let identity = pod(&foreign, &["pull"]);

    let not_served = scene.daemon(&[]).await.config(&image, &identity).await;
    not_served.fails_with(Code::PermissionDenied, "NAMESPACE_NOT_ALLOWED");
    assert_eq!(scene.cluster.count(&scene.account, "get", "secrets"), 0);

    let daemon = scene.daemon(&["--no-watch", "--namespace", &foreign]).await;
    let no_role = daemon.config(&image, &identity).await;
    let said = no_role.fails_with(Code::FailedPrecondition, "SECRET_UNREADABLE");
    assert!(["get", "secrets", &foreign].iter().all(|word| said.contains(word)), "{said}");

    let escape = pod(&scene.team, &[&format!("../../{foreign}/secrets/pull")]);
    daemon.config(&image, &escape).await.unwrap_err();
    let requests = scene.cluster.requests(&scene.account);
    assert!(requests.iter().all(|request| !request.uri.contains("..")), "{requests:?}");
    assert_eq!(scene.registry.count(|request| request.user.is_some()), 0);
}

#[tokio::test]
async fn with_a_cluster_a_loopback_registry_must_be_named_by_the_operator() {
    let Some((scene, image)) = scene().await else { return };
    let daemon = scene.account.daemon().start().await;
    let answer = daemon.config(&image, &scene.registry.login("alice")).await;
    answer.fails_with(Code::PermissionDenied, "REGISTRY_NOT_ALLOWED");
    assert_eq!(scene.registry.requests().len(), 0);
}
