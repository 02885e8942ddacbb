//! Choosing a tag by build time, which is the one policy that reads configs.

use axum::{
    Json,
    response::{IntoResponse, Response},
};
use serde_json::json;
use tag_policy::Order::{Ascending, Descending};
use tonic::{Code, Status};

use crate::shorthand::*;

fn push_built(registry: &Registry, tag: &str, year: u32) -> String {
    let image = Image::new(tag).created(&format!("{year}-01-01T00:00:00Z"));
    registry.push(&format!("app:{tag}"), &image.build())
}

#[tokio::test]
async fn equal_build_times_are_reported_as_stored_and_the_last_tag_wins() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), daemon(&[]).await);
    let undated = registry.push("app:a-undated", &Manifest::image("/app"));
    let [_, dated, _] = ["d", "b", "c"].map(|tag| push_built(&registry, tag, 1970));
    let created = async |image| daemon.config(image, &anonymous()).await.unwrap().config?.created;
    assert_eq!(created(&dated).await, Some(prost_types::Timestamp::default()));
    assert_eq!(created(&undated).await, None);

    for order in [Ascending, Descending] {
        let chosen = daemon.select(&registry.reference("app"), by_build_time(order, "")).await;
        assert_eq!(chosen.unwrap().tag, "d");
    }
}

#[tokio::test]
async fn only_tags_that_pass_the_pattern_are_read_eight_at_a_time() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), daemon(&[]).await);
    for n in 0..20 {
        push_built(&registry, &format!("main-{n}"), if n == 13 { 2020 } else { 2000 });
    }
    push_built(&registry, "newest-but-unwanted", 2021);
    let gate = registry.hold(|request| request.kind == Kind::Manifest);

    let repository = registry.reference("app");
    let select = daemon.select(&repository, by_build_time(Ascending, "^main-"));
    let (chosen, ()) = tokio::join!(select, async {
        gate.reached_by(8).await;
        daemon.tags(&registry.reference("other"), &anonymous()).await.unwrap_err();
        assert_eq!(registry.count(|request| request.kind == Kind::Manifest), 8);
        gate.open();
    });
    assert_eq!(chosen.unwrap().tag, "main-13");
    assert_eq!(registry.count(Request::is_pull), 20);
}

#[tokio::test]
async fn more_than_10_000_candidates_are_refused_before_any_is_read() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), daemon(&[]).await);
    push_many(&registry, "app", 10_000);
    registry.push("app:one-more", &Manifest::image("/app"));
    let repository = registry.reference("app");

    daemon.select(&repository, by_build_time(Ascending, "")).await.is_too_large("10000");
    assert_eq!(registry.count(|request| request.kind == Kind::Manifest), 0);
    let chosen = daemon.select(&repository, by_build_time(Ascending, "^t00000")).await;
    assert_eq!(chosen.unwrap().tag, "t000009");
}

/// The choice between `old`, `new` and a chart, while the registry answers `reply` for `tag`.
async fn select_while(
    daemon: &Daemon,
    tag: &'static str,
    reply: fn() -> Response,
) -> Result<SelectTagResponse, Status> {
    let registry = Registry::start(Auth::Anonymous);
    push_built(&registry, "old", 2000);
    push_built(&registry, "new", 2020);
    registry.push("app:chart", &Manifest::artifact("application/x.chart", "chart"));
    registry.replace(move |request| (request.reference == tag).then(reply));
    daemon.select(&registry.reference("app"), by_build_time(Ascending, "")).await
}

fn blocked() -> Response {
    let error =
        json!({"code": "PROJECTPOLICYVIOLATION", "message": "it has 3 critical vulnerabilities"});
    (status(412), Json(json!({"errors": [error]}))).into_response()
}

#[tokio::test]
async fn a_vanished_tag_or_an_artifact_is_passed_over_but_an_outage_is_not() {
    let daemon = daemon(&[]).await;
    assert_eq!(
        select_while(&daemon, "new", || status(404).into_response()).await.unwrap().tag,
        "old"
    );
    select_while(&daemon, "new", || too_many_requests("600")).await.is_rate_limited();
    select_while(&daemon, "old", || status(503).into_response()).await.is_unavailable();
    select_while(&daemon, "old", || web_page(200)).await.is_unavailable();
}

#[tokio::test]
async fn a_withheld_tag_does_not_fail_the_policy() {
    let daemon = daemon(&[]).await;
    for reply in [blocked, || explained(403, "quarantined"), || status(451).into_response()] {
        let chosen = select_while(&daemon, "old", reply).await.unwrap();
        assert_eq!(chosen.tag, "new");
        assert_names(&chosen.warnings(), "app:old");
    }
}

#[tokio::test]
async fn a_login_that_is_refused_everywhere_does_not_pass_for_a_withheld_tag() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), daemon(&[]).await);
    let (old, repository) = (push_built(&registry, "old", 2000), registry.reference("app"));
    push_built(&registry, "new", 2020);
    daemon.tags(&repository, &anonymous()).await.unwrap();
    daemon.config(&old, &anonymous()).await.unwrap();
    registry.fail_with(401);
    daemon.select(&repository, by_build_time(Ascending, "")).await.is_refused();
}

#[tokio::test]
async fn a_refusal_just_before_an_outage_does_not_make_a_lesser_tag_the_choice() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), daemon(&[]).await);
    let (old, repository) = (push_built(&registry, "old", 2000), registry.reference("app"));
    let new = push_built(&registry, "new", 2020);
    daemon.tags(&repository, &anonymous()).await.unwrap();
    daemon.config(&old, &anonymous()).await.unwrap();
    registry.fail_with(401);
    daemon.config(&new, &anonymous()).await.is_refused();
    registry.fail_with(503);
    daemon.select(&repository, by_build_time(Ascending, "")).await.is_unavailable();
}

#[tokio::test]
async fn a_block_is_reported_with_the_registrys_reason_and_ends_access() {
    let ((registry, image), daemon) = (public_image(), daemon(&[]).await);
    daemon.config(&image, &anonymous()).await.unwrap();
    registry.replace(|_| Some(blocked()));
    let config = daemon.fresh_config(&image, &anonymous()).await.map(drop);
    for answer in [config, daemon.digest(&image, &anonymous()).await.map(drop)] {
        assert_names(&answer.fails_with(Code::FailedPrecondition, "IMAGE_BLOCKED"), "3 critical");
    }
}

#[tokio::test]
async fn an_attestation_with_an_image_config_never_wins() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), daemon(&[]).await);
    push_built(&registry, "new", 2020);
    let mut attestation = Image::new("/attestation").created("2030-01-01T00:00:00Z").build();
    attestation.body["layers"][0]["mediaType"] = "application/vnd.dsse.envelope.v1+json".into();
    for tag in [sha256("new").replace(':', "-") + ".att", "provenance".into()] {
        registry.push(&format!("app:{tag}"), &attestation);
    }
    let chosen = daemon.select(&registry.reference("app"), by_build_time(Ascending, "")).await;
    assert_eq!(chosen.unwrap().tag, "new");
}

#[tokio::test]
async fn a_tag_whose_config_is_gone_is_passed_over() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), daemon(&[]).await);
    push_built(&registry, "new", 2020);
    registry.push("app:gone", &Manifest { blobs: Vec::new(), ..Manifest::image("/gone") });
    let chosen = daemon.select(&registry.reference("app"), by_build_time(Ascending, "")).await;
    assert_eq!(chosen.unwrap().tag, "new");
}
