//! Grants: their lifetime, staleness, coalescing and bound.

use std::time::Duration;

use futures::future::join_all;
use serde_json::json;
use tokio::time::sleep;
use tonic::Code;

use crate::support::{api::*, cluster::rbac, *};

const SECOND: Duration = Duration::from_secs(1);

fn aged(image: &str, identity: &Identity, max_age: u64, max_stale: u64) -> GetImageConfigRequest {
    let freshness = Some(Freshness { max_age: seconds(max_age), max_stale: seconds(max_stale) });
    GetImageConfigRequest { freshness, ..GetImageConfigRequest::new(image, identity) }
}

#[tokio::test]
async fn a_grant_expires_with_the_ttl_even_by_digest_and_whatever_max_age_asks() {
    let (registry, manifest) = (Registry::start(Auth::Basic), Manifest::image("/app"));
    let images =
        [registry.push_for(&["alice"], "app:v1", &manifest), registry.push("app", &manifest)];
    let (daemon, alice) = (Daemon::start(&["--ttl", "1s"]).await, registry.login("alice"));
    for image in &images {
        daemon.config(image, &alice).await.unwrap();
    }

    registry.revoke("alice", "app");
    sleep(SECOND).await;
    for image in &images {
        daemon.get(aged(image, &alice, 3600, 3600)).await.is_refused();
    }
}

#[tokio::test]
async fn max_age_is_measured_from_the_last_proof() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), Daemon::start(&[]).await);
    let image = registry.push("app:v1", &Manifest::image("/app"));
    let proved = |answer: &GetImageConfigResponse| answer.provenance.clone().unwrap().validated_at;
    let first = daemon.config(&image, &anonymous()).await.unwrap();
    sleep(SECOND).await;

    let hit = daemon.get(aged(&image, &anonymous(), 200, 0)).await.unwrap();
    assert_eq!((hit.cache(), proved(&hit)), (CacheStatus::Hit, proved(&first)));
    let checked = daemon.get(aged(&image, &anonymous(), 1, 0)).await.unwrap();
    assert_eq!(checked.cache(), CacheStatus::Revalidated);
    assert!(proved(&checked).unwrap().seconds > proved(&first).unwrap().seconds);
}

#[tokio::test]
async fn an_outage_gives_a_stale_answer_only_to_the_credential_that_earned_it() {
    let mut registry = Registry::start(Auth::Bearer);
    let image = registry.push_for(&["alice", "bob"], "app:v1", &Manifest::image("/app"));
    let (daemon, alice) = (Daemon::start(&[]).await, registry.login("alice"));
    let first = daemon.config(&image, &alice).await.unwrap();
    registry.server.stop();

    let stale = daemon.fresh_config(&image, &alice).await.unwrap();
    assert_eq!((stale.cache(), &stale.config), (CacheStatus::Stale, &first.config));
    assert_eq!(stale.provenance.unwrap().validated_at, first.provenance.unwrap().validated_at);

    for request in [aged(&image, &alice, 0, 0), aged(&image, &registry.login("bob"), 0, 3600)] {
        daemon.get(request).await.fails_with(Code::Unavailable, "REGISTRY_UNAVAILABLE");
    }
}

#[tokio::test]
async fn a_caller_cannot_stretch_the_stale_limit() {
    let registry = Registry::start(Auth::Anonymous);
    let image = registry.push("app:v1", &Manifest::image("/app"));
    let daemon = Daemon::start(&["--ttl", "500ms", "--max-stale", "1s"]).await;
    daemon.config(&image, &anonymous()).await.unwrap();

    registry.fail_with(503);
    sleep(SECOND).await;
    let answer = daemon.get(aged(&image, &anonymous(), 0, 3600)).await;
    answer.fails_with(Code::Unavailable, "REGISTRY_UNAVAILABLE");
}

#[tokio::test]
async fn a_refusal_drops_the_grant_and_is_remembered_briefly() {
    let registry = Registry::start(Auth::Basic);
    let image = registry.push_for(&["alice"], "app:v1", &Manifest::image("/app"));
    let alice = registry.login("alice");
    let long = Daemon::start(&["--negative-ttl", "1m"]).await;
    let brief = Daemon::start(&["--negative-ttl", "100ms"]).await;
    for daemon in [&long, &brief] {
        registry.allow("alice", "app");
        daemon.config(&image, &alice).await.unwrap();
        registry.revoke("alice", "app");
        daemon.fresh_config(&image, &alice).await.is_refused();
    }

    registry.take_requests();
    long.config(&image, &alice).await.is_refused();
    assert_eq!(registry.requests().len(), 0);

    sleep(Duration::from_millis(100)).await;
    registry.fail_with(503);
    brief.config(&image, &alice).await.fails_with(Code::Unavailable, "REGISTRY_UNAVAILABLE");
    registry.clear_hook();
    registry.allow("alice", "app");
    eventually("access", async || brief.config(&image, &alice).await.ok()).await;
}

#[tokio::test]
async fn a_token_that_the_registry_no_longer_takes_is_exchanged_again() {
    let registry = Registry::start(Auth::Bearer);
    let image = registry.push_for(&["alice"], "app:v1", &Manifest::image("/app"));
    let (daemon, alice) = (Daemon::start(&[]).await, registry.login("alice"));
    daemon.config(&image, &alice).await.unwrap();

    registry.expire_tokens();
    assert_eq!(
        daemon.fresh_config(&image, &alice).await.unwrap().cache(),
        CacheStatus::Revalidated
    );
    assert_eq!(registry.count(|request| request.kind == Kind::Token), 2);
}

#[tokio::test]
async fn a_token_does_not_outlive_the_ttl_so_a_changed_password_is_noticed() {
    let registry = Registry::start(Auth::Bearer);
    let image = registry.push_for(&["alice"], "app:v1", &Manifest::image("/app"));
    let (daemon, old_login) = (Daemon::start(&["--ttl", "1s"]).await, registry.login("alice"));
    daemon.config(&image, &old_login).await.unwrap();

    registry.set_password("alice", "changed");
    sleep(SECOND).await;
    daemon.config(&image, &old_login).await.is_refused();
}

#[tokio::test]
async fn a_fetch_outlives_the_caller_that_began_it() {
    let registry = Registry::start(Auth::Anonymous);
    let image = registry.push("app:v1", &Manifest::multi_platform("/app"));
    let daemon = Daemon::start(&["--registry-timeout", "1m"]).await;
    let gate = registry.hold(|request| request.reference == "v1");

    let nobody = anonymous();
    tokio::select! {
        answer = daemon.config(&image, &nobody) => panic!("answered early: {answer:?}"),
        () = gate.reached_by(1) => {}
    }
    // This answer follows the cancellation on the same connection.
    daemon.config("", &nobody).await.unwrap_err();
    gate.open();

    until("the config", async || registry.count(|request| request.kind == Kind::Blob) > 0).await;
    assert_eq!(daemon.config(&image, &nobody).await.unwrap().entrypoint(), "/app");
    assert_eq!(registry.requests().len(), 3, "{:?}", registry.requests());
}

#[tokio::test]
async fn a_thousand_callers_cause_one_secret_read_one_token_and_one_fetch_of_each_object() {
    let Some(cluster) = Cluster::shared().await else { return };
    let (registry, team) = (Registry::start(Auth::Bearer), cluster.namespace("team").await);
    let image = registry.push_for(&["alice"], "app:v1", &Manifest::multi_platform("/app"));
    cluster.pull_secret(&team, "pull", &registry.docker_config("alice")).await;
    let account = cluster.account(&[&team], &[rbac::READ_SECRETS]).await;
    let flags = ["--no-watch", "--secret-ttl", "5m", "--registry-timeout", "1m"];
    let daemon =
        account.daemon().args(&flags).args(&["--plain-http", &registry.host]).start().await;

    let gate = registry.hold(|request| request.kind == Kind::Token);
    let clients: Vec<_> = (0..10).map(|_| daemon.connect(daemon.address())).collect();
    let call = async |mut client: Client, image: &str| {
        client.get_image_config(GetImageConfigRequest::new(image, &pod(&team, &["pull"]))).await
    };
    let callers = clients.iter().cycle().take(1000).map(|client| call(client.clone(), &image));
    let (answers, ()) = tokio::join!(join_all(callers), async {
        gate.reached_by(1).await;
        // Once a later call on each connection is answered, the earlier ones have arrived.
        join_all(clients.iter().map(|client| call(client.clone(), ""))).await;
        gate.open();
    });

    for answer in answers {
        assert_eq!(answer.unwrap().get_ref().entrypoint(), "/app");
    }
    assert_eq!(cluster.count(&account, "get", "secrets"), 1);
    let answered = |kind| registry.count(|request| request.kind == kind && request.status == 200);
    assert_eq!([Kind::Token, Kind::Manifest, Kind::Blob].map(answered), [1, 2, 1]);
    assert_eq!(registry.requests().len(), 5, "{:?}", registry.requests());
}

/// Random, so that 60 of them exceed 1 MiB even when compressed.
fn push_bulky(registry: &Registry, n: usize) -> String {
    let noise: String = std::iter::repeat_with(fastrand::alphanumeric).take(40_000).collect();
    let manifest = Image::new(&format!("/{n}")).set("Env", json!([noise])).build();
    registry.push(&format!("app:{n}"), &manifest)
}

#[tokio::test]
async fn an_image_that_keeps_being_read_outlasts_those_that_are_read_once() {
    let registry = Registry::start(Auth::Anonymous);
    let daemon = Daemon::start(&["--cache-size", "1MiB"]).await;
    let popular = registry.push("popular:v1", &Manifest::multi_platform("/popular"));
    daemon.config(&popular, &anonymous()).await.unwrap();

    for n in 0..120 {
        daemon.config(&push_bulky(&registry, n), &anonymous()).await.unwrap();
        registry.take_requests();
        assert_eq!(daemon.config(&popular, &anonymous()).await.unwrap().entrypoint(), "/popular");
        assert_eq!(registry.requests().len(), 0, "evicted after {n} other images");
    }
}

#[tokio::test]
async fn the_cache_stays_within_its_size_and_evicted_images_are_fetched_again() {
    let registry = Registry::start(Auth::Anonymous);
    let daemon = Daemon::start(&["--cache-size", "1MiB"]).await;
    let images: Vec<_> = (0..60).map(|n| push_bulky(&registry, n)).collect();
    let read_all = async || {
        for (n, image) in images.iter().enumerate() {
            let answer = daemon.config(image, &anonymous()).await.unwrap();
            assert_eq!(answer.entrypoint(), format!("/{n}"));
        }
    };

    read_all().await;
    until("eviction", async || {
        (1.0..=1024.0 * 1024.0).contains(&daemon.metric("imgmeta_cache_size_bytes", &[]).await)
    })
    .await;
    registry.take_requests();
    read_all().await;
    assert!(registry.count(|request| request.kind == Kind::Blob) >= 30);
}
