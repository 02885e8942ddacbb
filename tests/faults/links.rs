//! Next-page links as registries and their proxies write them. Only the query counts.

use axum::{Json, response::IntoResponse};
use serde_json::json;

use crate::shorthand::*;

/// Lists the 120 tags of `hub/app`, which come 50 to a page whatever `n` and `last` say.
async fn lists_every_tag(registry: &Registry, link: &'static str) {
    registry.replace(move |request| {
        if request.path.starts_with("/repository/") {
            return Some(status(400).into_response());
        }
        let start = request.params.get("next_page").map_or(0, |start| start.parse().unwrap());
        let end = 120.min(start + 50);
        let link =
            (end < 120).then(|| [("link", link.replace("QUERY", &format!("next_page={end}")))]);
        let page = (link, Json(json!({"tags": numbered(120)[start..end]})));
        (request.repository == "hub/app").then(|| page.into_response())
    });
    let listed = daemon(&[]).await.tags(&registry.reference("hub/app"), &anonymous()).await;
    assert_eq!(listed.unwrap(), numbered(120), "{link}");
}

#[tokio::test]
async fn a_link_without_angle_brackets_or_a_relation_is_followed() {
    let registry = Registry::start(Auth::Anonymous);
    lists_every_tag(&registry, r#"/v2/hub/app/tags/list?QUERY; rel="next""#).await;
    lists_every_tag(&registry, "</v2/hub/app/tags/list?QUERY>").await;
}

#[tokio::test]
async fn a_link_under_a_prefix_that_is_not_served_is_followed() {
    let link = r#"</repository/hub/v2/hub/app/tags/list?QUERY>; rel="next""#;
    lists_every_tag(&Registry::start(Auth::Anonymous), link).await;
}

#[tokio::test]
async fn a_link_that_drops_part_of_the_name_is_followed() {
    lists_every_tag(&Registry::start(Auth::Anonymous), r#"</v2/app/tags/list?QUERY>; rel="next""#)
        .await;
}

#[tokio::test]
async fn a_link_that_names_another_repository_brings_none_of_its_tags() {
    let (registry, _) = public_image();
    lists_every_tag(&registry, r#"</v2/app/tags/list?QUERY>; rel="next""#).await;
    assert_eq!(registry.count(|request| request.repository == "app"), 0);
}

#[tokio::test]
async fn a_link_with_no_query_is_an_error_and_not_the_end() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), daemon(&[]).await);
    let link = [("link", r#"</v2/app/tags/list/2>; rel="next""#)];
    registry.replace(move |_| Some((link, Json(json!({"tags": ["a"]})))));
    assert_names(
        &daemon.tags(&registry.reference("app"), &anonymous()).await.is_unavailable(),
        "link",
    );
}
