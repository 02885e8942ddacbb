//! Faults that users of similar tools have met, where no other test has that very input.

use std::time::Duration;

use base64::{Engine, engine::general_purpose::STANDARD_NO_PAD};
use serde_json::json;

use crate::{shorthand::*, support::cluster::objects};

#[tokio::test]
async fn an_image_for_one_platform_is_read_whatever_cpu_the_daemon_runs_on() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), daemon(&[]).await);
    for cpu in ["arm64", "amd64"] {
        let only = Image::new(cpu).platform(&format!("linux/{cpu}")).build();
        let image = registry.push(&format!("app:{cpu}"), &Manifest::index([only]));
        assert_eq!(daemon.config(&image, &anonymous()).await.unwrap().entrypoint(), cpu);
    }
}

#[tokio::test]
async fn attestations_are_no_platforms_wherever_they_sit() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), daemon(&[]).await);
    for positions in [[0, 0], [1, 1], [1, 3], [2, 2]] {
        let images = Manifest::multi_platform("/app").children;
        let mut entries = images.clone();
        for (position, image) in positions.into_iter().zip(&images) {
            entries.insert(position, Manifest::attestation(image));
        }
        let image = registry.push("app", &Manifest::index(entries));
        let answer = daemon.config(&image, &anonymous()).await.unwrap();
        assert_eq!(answer.platforms, ["linux/amd64", "linux/arm64"]);
        assert_eq!(answer.entrypoint(), "/app");
    }
}

#[tokio::test]
async fn field_names_ignore_case_and_auth_wins_with_or_without_padding() {
    let ((registry, image), daemon) = (private_image(Auth::Basic), daemon(&[]).await);
    let auth = STANDARD_NO_PAD.encode(format!("alice:{}", password("alice")));
    for entry in [
        json!({"Username": "alice", "Password": password("alice")}),
        json!({"AUTH": auth, "username": "alice", "password": "outdated"}),
        json!({"auth": format!("{auth}=")}),
    ] {
        let config = json!({"auths": {&registry.host: entry}}).to_string();
        daemon.fresh_config(&image, &inline(config.clone())).await.expect(&config);
    }
}

#[tokio::test]
async fn docker_hubs_old_key_in_the_old_secret_type_matches_an_image_without_a_host() {
    let Some(team) = Team::new().await else { return };
    let (namespace, key) = (&team.namespace, "https://index.docker.io/v1/");
    let content = json!({key: {"username": "alice", "password": password("alice")}}).to_string();
    let secret =
        objects::secret(namespace, "hub", "kubernetes.io/dockercfg", ".dockercfg", &content);
    team.cluster.apply(&secret).await;
    // A dry run dials nothing. Should it ever, the proxy keeps it on loopback.
    let proxy = Registry::start(Auth::Anonymous);
    let daemon = team.account.daemon().env("HTTPS_PROXY", &proxy.server.url()).start().await;

    let identity = Some(pod(namespace, &["hub"]));
    let request = ExplainRequest { image: "org/app".into(), identity, dry_run: true };
    let attempts = daemon.client().explain(request).await.unwrap().into_inner().attempts;
    let [attempt] = &attempts[..] else { panic!("{attempts:?}") };
    let (secret, key) = (format!("{namespace}/hub"), key.into());
    assert_eq!(
        attempt.credential,
        Some(CredentialSource { kind: "secret".into(), secret, key, ..Default::default() })
    );
    assert_eq!(proxy.requests().len(), 0);
}

#[tokio::test]
async fn warming_reads_one_tag_of_five_thousand_and_serves_it_stale_under_a_rate_limit() {
    let Some(team) = Team::new().await else { return };
    let registry = Registry::start(Auth::Anonymous);
    let image = push_many(&registry, "app", 5000).remove(42);
    team.deploy("web", &image).await;
    let daemon = team.daemon(&registry, &["--ttl", "1s"]).await;
    until("two renewals", async || registry.count(Request::is_head) >= 2).await;

    registry.replace(|_| Some(too_many_requests("600")));
    let warmed_stale = async || daemon.metric("imgmeta_warm_total", &[("result", "stale")]).await;
    until("the warmer to be throttled", async || warmed_stale().await >= 1.).await;
    let requests = registry.take_requests();
    assert_eq!(requests.iter().filter(|request| request.is_pull()).count(), 1);
    assert!(requests.iter().all(|r| r.kind == Kind::Blob || r.reference == "t000042"));

    let answer = daemon.fresh_config(&image, &pod(&team.namespace, &[])).await.unwrap();
    assert_eq!(answer.cache(), CacheStatus::Stale);
    until("the warmer to try again", async || warmed_stale().await >= 2.).await;
    assert_eq!(registry.requests().len(), 0);
}

#[tokio::test]
async fn unrelated_secrets_are_neither_listed_nor_read() {
    let Some(team) = Team::new().await else { return };
    let (cluster, (registry, image)) = (&team.cluster, private_image(Auth::Basic));
    let config = registry.docker_config("alice");
    for name in numbered(50) {
        cluster.pull_secret(&team.namespace, &name, &config).await;
    }
    let daemon = team.daemon(&registry, &[]).await;
    let watch_up = async || daemon.metric("imgmeta_watch_up", &[("kind", "Pod")]).await == 1.;
    until("the watches to begin", watch_up).await;

    daemon.config(&image, &pod(&team.namespace, &["t000007"])).await.unwrap();
    let requests = cluster.requests(&team.account);
    let on_secrets = requests.iter().filter(|request| request.resource == "secrets");
    let on_secrets: Vec<_> = on_secrets.map(|request| (&*request.verb, &*request.name)).collect();
    assert_eq!(on_secrets, [("get", "t000007")]);
}

#[tokio::test]
async fn a_cold_start_while_the_registry_is_down_is_ready_and_gives_typed_errors() {
    let Some(team) = Team::new().await else { return };
    let (mut registry, image) = public_image();
    team.deploy("web", &image).await;
    let gate = registry.hold(|_| true);
    let daemon = team.daemon(&registry, &[]).await;
    gate.reached_by(1).await;
    assert_eq!(daemon.admin("/readyz").await.0, 200);

    registry.server.stop();
    let containers = daemon.resolve_pod(&team.namespace, &pod_of(&[&image])).await.unwrap();
    assert_eq!(containers[0].failure.as_ref().unwrap().reason, "REGISTRY_UNAVAILABLE");
}

#[tokio::test]
async fn a_slow_manifest_fails_by_the_deadline_and_hits_on_retry_without_any_layer() {
    let ((registry, image), daemon) = (public_image(), daemon(&[]).await);
    let layer = sha256(&Manifest::image("/app").blobs[1]);
    let gate = registry.hold(|request| request.kind == Kind::Manifest);

    let request = GetImageConfigRequest::new(&image, &anonymous());
    let late = daemon.get_within(request, Duration::from_secs(1)).await;
    assert_names(&late.is_unavailable(), "deadline");

    gate.open();
    until("the config", async || registry.count(|request| request.kind == Kind::Blob) > 0).await;
    assert_eq!(daemon.config(&image, &anonymous()).await.unwrap().entrypoint(), "/app");
    assert_eq!(registry.count(Request::is_pull), 1);
    assert_eq!(registry.count(|request| request.reference == layer), 0);
}
