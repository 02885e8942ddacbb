//! Choosing a tag by build time, which is the one policy that reads configs.

use tag_policy::Order::{Ascending, Descending};

use crate::shorthand::*;

fn push_built(registry: &Registry, tag: &str, year: u32) -> String {
    let image = Image::new(tag).created(&format!("{year}-01-01T00:00:00Z"));
    registry.push(&format!("app:{tag}"), &image.build())
}

#[tokio::test]
async fn equal_build_times_are_reported_as_stored_and_keep_a_stable_order() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), daemon(&[]).await);
    let undated = registry.push("app:a-undated", &Manifest::image("/app"));
    let [_, dated, _] = ["d", "b", "c"].map(|tag| push_built(&registry, tag, 1970));
    let created = async |image| daemon.config(image, &anonymous()).await.unwrap().config?.created;
    assert_eq!(created(&dated).await, Some(prost_types::Timestamp::default()));
    assert_eq!(created(&undated).await, None);

    for order in [Ascending, Descending] {
        let chosen = daemon.select(&registry.reference("app"), by_build_time(order, "")).await;
        assert_eq!(chosen.unwrap().tag, "b");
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
async fn more_than_250_candidates_are_refused_before_any_is_read() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), daemon(&[]).await);
    push_many(&registry, "app", 250);
    registry.push("app:one-more", &Manifest::image("/app"));
    let repository = registry.reference("app");

    daemon.select(&repository, by_build_time(Ascending, "")).await.is_too_large("250");
    assert_eq!(registry.count(|request| request.kind == Kind::Manifest), 0);
    let chosen = daemon.select(&repository, by_build_time(Ascending, "^t")).await;
    assert_eq!(chosen.unwrap().tag, "t000000");
}

#[tokio::test]
async fn a_vanished_tag_or_an_artifact_is_passed_over_but_an_unread_image_is_not() {
    let daemon = daemon(&[]).await;
    let select_while_the_newest_gives = async |code| {
        let registry = Registry::start(Auth::Anonymous);
        push_built(&registry, "old", 2000);
        push_built(&registry, "new", 2020);
        registry.push("app:chart", &Manifest::artifact("application/x.chart", "chart"));
        registry.replace(move |request| (request.reference == "new").then(|| status(code)));
        daemon.select(&registry.reference("app"), by_build_time(Ascending, "")).await
    };
    assert_eq!(select_while_the_newest_gives(404).await.unwrap().tag, "old");
    select_while_the_newest_gives(403).await.is_refused();
    select_while_the_newest_gives(429).await.is_rate_limited();
    select_while_the_newest_gives(503).await.is_unavailable();
}
