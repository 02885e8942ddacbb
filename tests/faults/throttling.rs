//! `Retry-After` and pull quotas.

use std::{
    sync::atomic::{AtomicUsize, Ordering},
    time::{Duration, SystemTime},
};

use axum::response::{IntoResponse, Redirect};
use tonic_types::StatusExt;

use crate::shorthand::*;

const QUOTA: &str = "imgmeta_registry_quota_remaining";

/// Makes each manifest reply state what is left of 100 pulls, as Docker Hub does.
fn meter(registry: &Registry, remaining: fn(&Request) -> u32) {
    registry.hook(move |request, response| async move {
        let headers = [
            ("ratelimit-limit", "100;w=21600".to_owned()),
            ("ratelimit-remaining", format!("{};w=21600", remaining(&request))),
        ];
        ((request.kind == Kind::Manifest && request.status == 200).then_some(headers), response)
            .into_response()
    });
}

#[tokio::test]
async fn retry_after_pauses_one_credential_at_one_registry() {
    let ((registry, image), daemon) = (private_image(Auth::Bearer), daemon(&[]).await);
    let sibling = registry.push_for(&["alice"], "other:v1", &Manifest::image("/other"));
    let (elsewhere, image_elsewhere) = private_image(Auth::Bearer);
    let alice = registry.login("alice");
    registry.replace(|request| request.is_from("alice").then(|| too_many_requests("600")));
    daemon.config(&image, &alice).await.is_rate_limited();

    registry.clear_hook();
    registry.take_requests();
    daemon.config(&sibling, &alice).await.is_rate_limited();
    daemon.tags(&registry.reference("app"), &alice).await.is_rate_limited();
    assert_eq!(registry.requests().len(), 0);

    daemon.config(&image, &registry.login("bob")).await.unwrap();
    daemon.config(&image_elsewhere, &elsewhere.login("alice")).await.unwrap();
}

#[tokio::test]
async fn a_pause_from_the_target_of_a_redirect_holds_for_that_repository_alone() {
    let daemon = daemon(&[]).await;
    for code in [429, 503] {
        let (registry, image) = public_image();
        let target = Registry::start(Auth::Anonymous);
        let headers = [("retry-after", "600"), ("ratelimit-remaining", "0")];
        target.replace(move |_| Some((status(code), headers)));
        let url = target.server.url();
        registry.replace(move |it| (it.repository == "tenant").then(|| Redirect::temporary(&url)));

        let redirected = registry.reference("tenant:v1");
        daemon.config(&redirected, &anonymous()).await.unwrap_err();
        let paused = daemon.config(&redirected, &anonymous()).await;
        assert_names(
            &paused.fails_with(tonic::Code::ResourceExhausted, "RATE_LIMITED"),
            &target.host,
        );
        assert_eq!(target.requests().len(), 1);
        daemon.config(&image, &anonymous()).await.unwrap();
    }
    assert!(!daemon.metrics().await.0.contains(&format!("{QUOTA}{{")));
}

#[tokio::test]
async fn a_realm_that_one_repository_names_neither_pauses_another_nor_hears_of_it() {
    let daemon = daemon(&[]).await;
    let (registry, image) = private_image(Auth::Bearer);
    registry.make_public("app");
    let realm = Registry::start(Auth::Anonymous);
    realm.replace(|_| Some(too_many_requests("600")));
    let challenge =
        [("www-authenticate", format!(r#"Bearer realm="{}/token""#, realm.server.url()))];
    registry
        .replace(move |it| (it.repository == "tenant").then(|| (status(401), challenge.clone())));

    for _ in 0..2 {
        daemon.config(&registry.reference("tenant:v1"), &anonymous()).await.is_rate_limited();
    }
    daemon.config(&image, &anonymous()).await.unwrap();
    assert_eq!(realm.requests().len(), 1, "{:?}", realm.requests());
}

#[tokio::test]
async fn the_pause_is_passed_on_as_retry_info_and_capped() {
    let daemon = daemon(&[]).await;
    let date = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(400));
    for (header, expected) in
        [("120", 60..=120), (date.as_str(), 200..=400), ("18446744073709551615", 500..=600)]
    {
        let ((registry, image), value) = (public_image(), header.to_owned());
        registry.replace(move |_| Some(too_many_requests(&value)));
        let failure = daemon.config(&image, &anonymous()).await.unwrap_err();
        let delay = failure.get_details_retry_info().unwrap().retry_delay.unwrap();
        assert!(expected.contains(&delay.as_secs()), "{header}: {delay:?}");
    }
}

#[tokio::test]
async fn a_503_with_retry_after_is_not_retried() {
    let daemon = daemon(&[]).await;
    let (registry, image) = public_image();
    registry.replace(|_| Some((status(503), [("retry-after", "600")])));
    for _ in 0..2 {
        daemon.config(&image, &anonymous()).await.unwrap_err();
    }
    assert_eq!(registry.requests().len(), 1);
}

/// Answers every `period`th request with a 429.
fn throttle_every(registry: &Registry, period: usize, retry_after: &'static str) {
    let seen = AtomicUsize::new(1);
    registry.replace(move |_| {
        let is_due = seen.fetch_add(1, Ordering::Relaxed).is_multiple_of(period);
        is_due.then(|| too_many_requests(retry_after))
    });
}

#[tokio::test]
async fn a_long_list_waits_out_each_pause_and_goes_on_from_the_same_page() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), daemon(&[]).await);
    push_many(&registry, "app", 23);
    registry.set_page_size(3);
    throttle_every(&registry, 4, "1");
    assert_eq!(daemon.tags(&registry.reference("app"), &anonymous()).await.unwrap(), numbered(23));
    assert_eq!(registry.requests().len(), 8 + 2);
}

#[tokio::test]
async fn a_pause_is_waited_out_on_any_request_whether_or_not_its_length_is_stated() {
    let daemon = daemon(&[]).await;
    let read = async |period, retry_after| {
        let (registry, image) = private_image(Auth::Bearer);
        throttle_every(&registry, period, retry_after);
        assert_eq!(
            daemon.config(&image, &registry.login("alice")).await.unwrap().entrypoint(),
            "/app"
        );
    };
    tokio::join!(read(2, "0"), read(3, "1"), read(4, "soon"));
}

#[tokio::test]
async fn a_pause_is_not_waited_out_past_the_deadline_or_where_a_stale_answer_will_do() {
    let ((registry, known), daemon) = (public_image(), daemon(&[]).await);
    daemon.config(&known, &anonymous()).await.unwrap();
    registry.replace(|_| Some(too_many_requests("40")));
    registry.take_requests();

    let request = GetImageConfigRequest::new(&known, &anonymous());
    let again = GetImageConfigRequest { freshness: ask_again(), ..request };
    let stale = daemon.get_within(again, Duration::from_secs(55)).await.unwrap();
    assert_names(&stale.warnings(), "rate-limit");
    let unknown = GetImageConfigRequest::new(&registry.reference("app:v2"), &anonymous());
    daemon.get_within(unknown, Duration::from_secs(10)).await.is_rate_limited();
    assert_eq!(registry.requests().len(), 1);
}

#[tokio::test]
async fn a_throttled_login_is_waited_for_once_the_others_are_refused() {
    let ((registry, image), daemon) = (private_image(Auth::Basic), daemon(&[]).await);
    let seen = AtomicUsize::new(0);
    registry.replace(move |request| {
        (request.is_from("alice") && seen.fetch_add(1, Ordering::Relaxed) == 0)
            .then(|| too_many_requests("1"))
    });
    let login = |user| serde_json::json!({"username": user, "password": password(user)});
    let auths = serde_json::json!({"auths": {registry.reference("app"): login("alice"), &registry.host: login("mallory")}});
    daemon.config(&image, &inline(auths.to_string())).await.unwrap();
    assert!(registry.count(|request| request.is_from("mallory")) > 0);
}

#[tokio::test]
async fn the_quota_metric_is_the_lowest_among_credentials() {
    let ((registry, image), daemon) = (private_image(Auth::Bearer), daemon(&[]).await);
    assert!(!daemon.metrics().await.0.contains(&format!("{QUOTA}{{")));
    meter(&registry, |request| if request.is_from("alice") { 7 } else { 76 });
    for user in ["alice", "bob"] {
        daemon.config(&image, &registry.login(user)).await.unwrap();
    }
    let host = [("host", &*registry.host)];
    until("the quota", async || daemon.metric(QUOTA, &host).await == 7.).await;
}

/// The registry, once the warmer has read `app:v1` and learnt that five pulls are left.
async fn nearly_spent(team: &Team) -> (Registry, Daemon) {
    let (registry, image) = public_image();
    meter(&registry, |_| 5);
    team.deploy("first", &image).await;
    let daemon = team.daemon(&registry, &["--ttl", "2s"]).await;
    let ready = async || daemon.metric("imgmeta_bindings", &[("state", "ready")]).await == 1.;
    until("the first image", ready).await;
    (registry, daemon)
}

#[tokio::test]
async fn warming_leaves_the_last_of_a_quota_to_callers() {
    let Some(team) = Team::new().await else { return };
    let (registry, daemon) = nearly_spent(&team).await;
    let second = registry.push("second:v1", &Manifest::image("/second"));
    team.deploy("second", &second).await;

    let failure = eventually("the warmer to hold back", async || {
        daemon.bindings("").await.ok()?.into_iter().find_map(|binding| binding.failure)
    });
    assert_eq!(failure.await.reason, "RATE_LIMITED");
    assert_eq!(registry.count(Request::is_pull), 1);
    let answer = daemon.config(&second, &pod(&team.namespace, &[])).await.unwrap();
    assert_eq!(answer.entrypoint(), "/second");
}

#[tokio::test]
async fn warming_does_not_spend_the_last_of_a_quota_on_a_tag_that_moved() {
    let Some(team) = Team::new().await else { return };
    let (registry, daemon) = nearly_spent(&team).await;
    let warmed = async |result| daemon.metric("imgmeta_warm_total", &[("result", result)]).await;
    registry.push("app:v1", &Manifest::image("/new"));

    until("a renewal that meets the new digest", async || {
        warmed("miss").await + warmed("stale").await + warmed("error").await > 1.
    })
    .await;
    assert_eq!(registry.count(Request::is_pull), 1);
}
