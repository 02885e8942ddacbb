//! What counts as an outage, what it costs, and how the daemon comes back from one.

use std::{
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};

use axum::{
    Json,
    body::Body,
    response::{IntoResponse, Redirect, Response},
};
use futures::{StreamExt, stream};
use serde_json::json;
use tonic::{Code, Status};

use crate::{shorthand::*, support::cluster::objects};

/// What Alice gets when she asks again for an image that she has read, once `fault` has set in.
async fn ask_again_under(
    daemon: &Daemon,
    fault: impl FnOnce(&mut Registry),
) -> Result<GetImageConfigResponse, Status> {
    let (mut registry, image) = private_image(Auth::Bearer);
    let alice = registry.login("alice");
    eventually("a first answer", async || daemon.config(&image, &alice).await.ok()).await;
    fault(&mut registry);
    daemon.fresh_config(&image, &alice).await
}

#[track_caller]
fn assert_stale(answer: Result<GetImageConfigResponse, Status>, cause: &str) {
    let answer = answer.expect(cause);
    assert_eq!((answer.cache(), &*answer.entrypoint()), (CacheStatus::Stale, "/app"), "{cause}");
    assert_names(&answer.warnings(), cause);
}

#[tokio::test]
async fn a_429_a_5xx_or_a_lost_connection_gives_a_stale_answer_that_says_why() {
    let daemon = daemon(&[]).await;
    for (code, cause) in [(429, "rate-limit"), (500, "500"), (503, "503"), (520, "520")] {
        assert_stale(ask_again_under(&daemon, |registry| registry.fail_with(code)).await, cause);
    }
    assert_stale(ask_again_under(&daemon, |registry| registry.server.stop()).await, "cannot reach");

    let token_service_down = |registry: &mut Registry| {
        registry.expire_tokens();
        registry.replace(|request| (request.kind == Kind::Token).then(|| status(502)));
    };
    assert_stale(ask_again_under(&daemon, token_service_down).await, "502");

    let cut_short = |registry: &mut Registry| {
        registry.replace(|_| {
            let broken = stream::once(async {
                tokio::task::yield_now().await;
                Err(std::io::Error::other("cut short"))
            });
            Some(Body::from_stream(stream::iter([Ok("{")]).chain(broken)))
        });
    };
    assert_stale(ask_again_under(&daemon, cut_short).await, "cannot reach");
}

#[tokio::test]
async fn a_reply_that_never_begins_or_never_ends_gives_a_stale_answer() {
    let daemon = daemon(&["--registry-timeout", "1s"]).await;
    let (silent, stalling) = tokio::join!(
        ask_again_under(&daemon, |registry| registry.hook(|_, _| std::future::pending())),
        ask_again_under(&daemon, |registry| registry.replace(|_| Some(stalled()))),
    );
    assert_stale(silent, "did not answer within 1s");
    assert_stale(stalling, "did not answer within 1s");
}

#[tokio::test]
async fn a_deadline_that_comes_before_the_timeout_gives_a_stale_answer() {
    let ((registry, image), daemon) = (public_image(), daemon(&[]).await);
    daemon.config(&image, &anonymous()).await.unwrap();
    let _gate = registry.hold(|_| true);

    let request = GetImageConfigRequest::new(&image, &anonymous());
    let request = GetImageConfigRequest { freshness: ask_again(), ..request };
    assert_stale(daemon.get_within(request, Duration::from_secs(2)).await, "deadline");
}

#[tokio::test]
async fn no_other_failure_gives_a_stale_answer() {
    let daemon = daemon(&[]).await;
    type Reply = fn(&Request) -> Response;
    let faults: [(Reply, &str); 7] = [
        (|_| status(400).into_response(), "REGISTRY_UNAVAILABLE"),
        (|_| status(401).into_response(), "CREDENTIALS_REJECTED"),
        (|_| status(403).into_response(), "CREDENTIALS_REJECTED"),
        (|_| status(404).into_response(), "IMAGE_NOT_FOUND"),
        (|_| status(410).into_response(), "IMAGE_NOT_FOUND"),
        (|_| endless().into_response(), "TOO_LARGE"),
        (|request| Redirect::temporary(&request.path).into_response(), "TOO_LARGE"),
    ];
    for (reply, expected) in faults {
        let fault = |registry: &mut Registry| {
            registry.replace(move |r| (r.kind == Kind::Manifest).then(|| reply(r)));
        };
        let failure = ask_again_under(&daemon, fault).await.expect_err(expected);
        assert_eq!(reason(&failure), expected, "{}", failure.message());
    }
}

#[tokio::test]
async fn a_refusal_stands_though_the_request_for_its_reason_meets_an_outage() {
    let daemon = daemon(&[]).await;
    let refused_then_down = |registry: &mut Registry| {
        registry.replace(|request| Some(status(if request.is_head() { 403 } else { 503 })));
    };
    ask_again_under(&daemon, refused_then_down).await.is_refused();

    let password_refused_then_down = |registry: &mut Registry| {
        registry.set_password("alice", "changed");
        registry.expire_tokens();
        registry.replace(|request| request.header("authorization").is_none().then(|| status(503)));
    };
    ask_again_under(&daemon, password_refused_then_down).await.is_refused();
}

#[tokio::test]
async fn lists_and_choices_are_marked_stale_too() {
    let ((registry, image), daemon) = (public_image(), daemon(&["--ttl", "1ms"]).await);
    let (repository, order) = (registry.reference("app"), tag_policy::Order::Ascending);
    let ask = async || {
        let request = ListTagsRequest { repository: repository.clone(), ..Default::default() };
        let mut tags = daemon.client().list_tags(request).await.unwrap().into_inner();
        [
            next(&mut tags).await.unwrap().unwrap().cache(),
            daemon.select(&repository, by_build_time(order, "")).await.unwrap().cache(),
            daemon.referrers(&image).await.unwrap().cache(),
        ]
    };
    assert!(!ask().await.contains(&CacheStatus::Stale));
    registry.fail_with(429);
    assert_eq!(ask().await, [CacheStatus::Stale; 3]);
}

#[tokio::test]
async fn nobody_can_invalidate_what_others_fall_back_on_during_an_outage() {
    let ((registry, image), daemon) = (private_image(Auth::Bearer), daemon(&[]).await);
    let (alice, bob) = (registry.login("alice"), registry.login("bob"));
    for identity in [&alice, &bob] {
        daemon.config(&image, identity).await.unwrap();
    }
    registry.fail_with(503);

    let request = InvalidateRequest { image: image.clone(), identity: Some(bob) };
    daemon.client().invalidate(request).await.is_unavailable();
    assert_stale(daemon.fresh_config(&image, &alice).await, "503");
}

#[tokio::test]
async fn a_tag_that_is_known_to_have_moved_is_not_answered_with_its_old_config() {
    let daemon = daemon(&[]).await;
    let moved_then_down = |registry: &mut Registry| {
        registry.push("app:v1", &Manifest::image("/new"));
        registry.replace(|request| (request.kind == Kind::Blob).then(|| status(503)));
    };
    ask_again_under(&daemon, moved_then_down).await.is_unavailable();
}

#[tokio::test]
async fn a_passing_fault_is_retried_twice_and_no_more() {
    let daemon = daemon(&[]).await;
    for (code, failures, requests) in [(502, 2, 3), (502, 9, 3), (429, 9, 1), (401, 9, 1)] {
        let ((registry, image), seen) = (public_image(), AtomicUsize::new(0));
        registry.replace(move |_| {
            let pause = (code == 429).then_some([("retry-after", "600")]);
            (seen.fetch_add(1, Ordering::Relaxed) < failures).then(|| (status(code), pause, ()))
        });
        let answer = daemon.digest(&image, &anonymous()).await;
        assert_eq!(answer.is_ok(), failures < requests, "{code}: {answer:?}");
        assert_eq!(registry.count(|request| request.kind == Kind::Manifest), requests, "{code}");
    }
}

#[tokio::test]
async fn a_registry_that_names_a_new_realm_each_time_is_given_up_on() {
    let ((registry, image), daemon) = (private_image(Auth::Bearer), daemon(&[]).await);
    let (realm, round) = (format!("{}/token", registry.server.url()), AtomicUsize::new(0));
    registry.replace(move |request| {
        let challenge =
            format!(r#"Bearer realm="{realm}?{}""#, round.fetch_add(1, Ordering::Relaxed));
        (request.kind != Kind::Token).then(|| (status(401), [("www-authenticate", challenge)]))
    });
    daemon.config(&image, &registry.login("alice")).await.is_refused();
    assert!(registry.requests().len() <= 12, "{:?}", registry.requests());
}

#[tokio::test]
async fn one_candidates_outage_makes_the_answer_unavailable_rather_than_denied() {
    let ((registry, image), daemon) = (private_image(Auth::Basic), daemon(&[]).await);
    registry.replace(|request| request.is_from("alice").then(|| status(503)));
    let login = |user| json!({"username": user, "password": password(user)});
    for [first, second] in [["alice", "mallory"], ["mallory", "alice"]] {
        let auths = json!({registry.reference("app"): login(first), &registry.host: login(second)});
        daemon.config(&image, &inline(json!({"auths": auths}).to_string())).await.is_unavailable();
    }
}

#[tokio::test]
async fn a_dead_registry_is_only_probed_until_it_answers_again() {
    let registry = Registry::start(Auth::Anonymous);
    let daemon = daemon(&["--registry-timeout", "1s", "--plain-http", &registry.host]).await;
    let images = push_many(&registry, "app", 4);
    let gate = registry.hold(|_| true);
    daemon.config(&images[0], &anonymous()).await.is_unavailable();
    daemon.logged("registry is down").await;

    for image in &images[1..] {
        daemon.config(image, &anonymous()).await.is_unavailable();
    }
    let waited_for =
        |request: &Request| request.kind != Kind::Ping && request.reference != "t000000";
    assert_eq!(registry.count(waited_for), 0);

    gate.open();
    eventually("an answer", async || daemon.config(&images[1], &anonymous()).await.ok()).await;
    daemon.logged("registry is back").await;
}

#[tokio::test]
async fn one_hanging_repository_does_not_mark_its_registry_as_dead() {
    let (registry, image) = public_image();
    let daemon = daemon(&["--registry-timeout", "3s", "--plain-http", &registry.host]).await;
    let _gate = registry.hold(|request| request.repository == "slow");
    let slow = look_up_all(&daemon, &push_many(&registry, "slow", 10), &anonymous());
    for answer in slow.join_all().await {
        answer.is_unavailable();
    }
    assert_eq!(daemon.config(&image, &anonymous()).await.unwrap().entrypoint(), "/app");
}

/// A real API server cannot be made to hang or to answer 5xx, so a scripted one serves the Secret.
#[tokio::test]
async fn the_last_secret_read_serves_while_the_api_server_fails_but_not_once_it_says_no() {
    let ((registry, image), api_server) =
        (private_image(Auth::Basic), Registry::start(Auth::Anonymous));
    let (kind, key) = ("kubernetes.io/dockerconfigjson", ".dockerconfigjson");
    let secret = objects::secret("team", "pull", kind, key, &registry.docker_config("alice"));
    api_server.replace(move |_| Some(Json(secret.clone())));
    let kubeconfig = json!({
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test"}}],
        "clusters": [{"name": "test", "cluster": {"server": api_server.server.url()}}],
    });
    let folder = Folder::new();
    let kubeconfig = folder.write("kubeconfig", kubeconfig.to_string());
    let flags = ["--kubeconfig", &kubeconfig, "--plain-http", &registry.host];
    let daemon = daemon(&[&flags[..], &["--no-watch", "--secret-ttl", "1ms"]].concat()).await;
    let ask = async || daemon.config(&image, &pod("team", &["pull"])).await;
    assert_eq!(ask().await.unwrap().warnings(), "");

    let outages: [fn(&Registry); 3] = [
        |server| server.fail_with(500),
        |server| server.fail_with(429),
        |server| server.hook(|_, _| std::future::pending()),
    ];
    for outage in outages {
        outage(&api_server);
        api_server.take_requests();
        until("a failed read", async || {
            let was_asked = !api_server.requests().is_empty();
            ask().await.unwrap().warnings().contains("pull") && was_asked
        })
        .await;
    }

    let forbidden = json!({"kind": "Status", "status": "Failure", "code": 403});
    api_server.replace(move |_| Some((status(403), Json(forbidden.clone()))));
    let failure = eventually("the refusal to count", async || ask().await.err()).await;
    Err::<(), _>(failure).fails_with(Code::FailedPrecondition, "SECRET_UNREADABLE");
}
