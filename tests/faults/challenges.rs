//! Whatever containerd or crane can log in to.

use axum::{
    Json,
    response::{IntoResponse, Redirect},
};
use http::{HeaderValue, Method};
use serde_json::json;

use crate::shorthand::*;

/// Reads Alice's image from a registry whose 401s carry these headers, with `REALM` filled in.
async fn logs_in_under(auth: Auth, challenges: &'static [&'static str]) {
    let (registry, image) = private_image(auth);
    let realm = format!("{}/token", registry.server.url());
    registry.replace(move |request| {
        let mut headers = http::HeaderMap::new();
        for challenge in challenges {
            let value = HeaderValue::from_bytes(challenge.replace("REALM", &realm).as_bytes());
            headers.append("www-authenticate", value.unwrap());
        }
        (request.status == 401).then(|| (status(401), headers, ()))
    });
    daemon(&[]).await.config(&image, &registry.login("alice")).await.expect(challenges[0]);
}

#[tokio::test]
async fn an_unquoted_realm_is_understood() {
    logs_in_under(Auth::Basic, &["Basic realm=/"]).await;
    logs_in_under(Auth::Bearer, &["Bearer realm=REALM,service=registry.test:443"]).await;
}

#[tokio::test]
async fn negotiate_does_not_hide_a_lower_case_basic() {
    logs_in_under(Auth::Basic, &["Negotiate", r#"basic realm="Café""#]).await;
}

#[tokio::test]
async fn a_redirect_targets_challenge_is_answered_without_the_login() {
    let ((backend, _), front) = (private_image(Auth::Bearer), Registry::start(Auth::Anonymous));
    backend.make_public("app");
    let (daemon, origin) = (daemon(&[]).await, backend.server.url());
    front.replace(move |request| Some(Redirect::temporary(&format!("{origin}{}", request.path))));
    let image = front.reference("app:v1");

    for identity in [anonymous(), front.login("alice")] {
        assert_eq!(daemon.config(&image, &identity).await.unwrap().entrypoint(), "/app");
        backend.expire_tokens();
        assert_eq!(daemon.tags(&front.reference("app"), &identity).await.unwrap(), ["v1"]);
    }
    assert_eq!(backend.count(|request| request.user.is_some()), 0);
}

#[tokio::test]
async fn a_token_service_that_takes_only_post_logs_in_and_can_still_refuse() {
    let ((registry, image), daemon) = (private_image(Auth::Bearer), daemon(&[]).await);
    registry
        .replace(|it| (it.kind == Kind::Token && it.method == Method::GET).then(|| status(405)));
    daemon.config(&image, &registry.login("alice")).await.unwrap();
    daemon.config(&image, &registry.login("mallory")).await.is_refused();
}

fn is_post(request: &Request) -> bool {
    request.method == Method::POST
}

#[tokio::test]
async fn a_token_service_that_takes_only_get_is_posted_to_once() {
    let daemon = daemon(&[]).await;
    for code in [400, 401, 403, 404, 405, 501] {
        let (registry, image) = private_image(Auth::Bearer);
        registry.replace(move |request| is_post(request).then(|| status(code)));
        for user in ["alice", "bob"] {
            daemon.config(&image, &registry.login(user)).await.unwrap();
        }
        assert_eq!(registry.count(is_post), 1, "{code}");
    }
}

#[tokio::test]
async fn a_token_service_that_takes_a_post_for_an_anonymous_get_is_asked_again() {
    let ((registry, image), daemon) = (private_image(Auth::Bearer), daemon(&[]).await);
    let useless = json!({"token": registry.registry_token("nobody", "app")});
    registry.replace(move |request| is_post(request).then(|| Json(useless.clone())));
    for user in ["alice", "bob"] {
        daemon.config(&image, &registry.login(user)).await.unwrap();
    }
    assert_eq!(registry.count(is_post), 1);
}

#[tokio::test]
async fn a_tag_list_gets_the_scope_that_it_asks_for_even_from_a_service_that_reads_only_the_first()
{
    const SCOPE: &str = "repository:app:metadata_read";
    let daemon = daemon(&[]).await;
    for scopes_read in [usize::MAX, 1] {
        let (registry, image) = public_image();
        let realm = format!("{}/token", registry.server.url());
        registry.replace(move |request| {
            if request.kind == Kind::Token {
                let scopes: Vec<_> = request.params["scope"].split(' ').take(scopes_read).collect();
                return Some(Json(json!({"access_token": scopes.join(",")})).into_response());
            }
            let needed = if request.kind == Kind::Tags { SCOPE } else { "repository:app:pull" };
            let challenge =
                [("www-authenticate", format!(r#"Bearer realm="{realm}",scope="{needed}""#))];
            let is_held = request.header("authorization").is_some_and(|it| it.contains(needed));
            (!is_held).then(|| (status(401), challenge).into_response())
        });
        for identity in [anonymous(), registry.login("alice")] {
            daemon.config(&image, &identity).await.unwrap();
            assert_eq!(daemon.tags(&registry.reference("app"), &identity).await.unwrap(), ["v1"]);
            registry.take_requests();
            daemon.fresh_config(&image, &identity).await.unwrap();
            assert_eq!(registry.requests().len(), 1);
        }
    }
}
