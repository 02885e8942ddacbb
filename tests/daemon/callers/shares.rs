//! One caller cannot use up what all of them need.

use bytes::Bytes;
use futures::{
    StreamExt,
    future::join_all,
    stream::{self, FuturesUnordered},
};
use http_body::Frame;
use http_body_util::StreamBody;
use tonic::{Code, Status, body::Body, transport::Channel};
use tower::ServiceExt;

use super::{EVERYTHING, Service, assert_denied};
use crate::{
    calls::Call,
    scene::Scene,
    support::{api::*, *},
};

#[tokio::test]
async fn a_caller_with_no_role_is_refused_every_call_and_its_retries_search_no_namespaces() {
    // With no review reused, each call shows in full in the API server's log.
    let Some(service) = Service::start(&["--auth-ttl", "0s"]).await else { return };
    let Scene { cluster, registry, account, .. } = &service.scene;
    let client = service.with_token(Some(&service.caller(&[]).await.1));
    let reviews = || cluster.count(account, "create", "subjectaccessreviews");
    let watch = async || client.clone().watch_bindings(WatchBindingsRequest::default()).await;

    // The cluster, the caller's own namespace, and the two that are served.
    assert_denied(watch().await);
    until("the first search", async || reviews() == 4).await;
    for _ in 0..3 {
        assert_denied(watch().await);
    }
    until("the retries", async || reviews() >= 10).await;
    assert_eq!(reviews(), 10);

    assert_denied(service.call(Call::ListBindings, &client, "").await);
    for call in Call::WITH_AN_IDENTITY {
        for identity in [anonymous(), registry.login("alice")] {
            assert_denied(call.make(client.clone(), &service.subject, &identity).await);
        }
    }
    assert_eq!(registry.requests().len(), 0);
    let said = service.daemon.logged("unauthorized_call").await;
    assert!(said["cause"].as_str().unwrap().contains("needs the verb watch on bindings"), "{said}");
}

#[tokio::test]
async fn one_caller_leaves_half_of_the_streams_and_calls_to_others() {
    let flags = ["--max-streams", "4", "--max-calls", "4"];
    let Some(service) = Service::start(&flags).await else { return };
    let Scene { registry, team, .. } = &service.scene;
    let greedy = service.with_token(Some(&service.caller(&EVERYTHING).await.1));
    let modest = service.with_token(Some(&service.caller(&EVERYTHING).await.1));

    let watch = async |client: &Client| {
        client.clone().watch_bindings(WatchBindingsRequest::default()).await
    };
    let _open = [watch(&greedy).await.unwrap(), watch(&greedy).await.unwrap()];
    watch(&greedy).await.fails_with(Code::ResourceExhausted, "OVERLOADED");
    watch(&modest).await.unwrap();

    let gate = registry.hold(|_| true);
    let mut calls = FuturesUnordered::from_iter((0..4).map(|_| service.get(&greedy, team)));
    for _ in 0..2 {
        calls.next().await.unwrap().fails_with(Code::ResourceExhausted, "OVERLOADED");
    }
    service.call(Call::ListBindings, &modest, team).await.unwrap();
    gate.open();
    assert!(calls.all(async |answer| answer.is_ok()).await);
}

/// Makes a call that states a length and then sends nothing, and again whenever it has ended.
async fn stalled_call(channel: Channel, token: &str, length: u32) {
    loop {
        let prefix = Frame::data(Bytes::from([&[0][..], &length.to_be_bytes()].concat()));
        let body = stream::iter([Ok::<_, Status>(prefix)]).chain(stream::pending());
        let request = http::Request::post("/imgmeta.v1.ImageMetadataService/ResolvePod")
            .header("authorization", format!("Bearer {token}"))
            .body(Body::new(StreamBody::new(body)));
        _ = channel.clone().oneshot(request.unwrap()).await;
        tokio::time::sleep(std::time::Duration::from_secs(2)).await;
    }
}

#[tokio::test]
async fn requests_that_never_come_take_nothing_without_a_role_and_only_a_share_with_one() {
    let Some(service) = Service::start(&["--memory-limit", "256MiB"]).await else { return };
    let Service { daemon, ca, scene, .. } = &service;
    let modest = service.caller(&EVERYTHING).await.1;
    let reserved =
        async || daemon.metric("imgmeta_memory_reserved_bytes", &[("for", "in_flight")]).await;
    let refused = async |reason| daemon.metric("imgmeta_errors_total", &[("reason", reason)]).await;

    for (rules, reason) in [(&[][..], "NAMESPACE_NOT_ALLOWED"), (&EVERYTHING, "OVERLOADED")] {
        let token = service.caller(rules).await.1;
        let channels = [(); 3].map(|()| daemon.tls_channel(ca, None));
        let lengths = [4_000_000, 500_000, 60_000, 60_000, 60_000].into_iter().cycle();
        let calls = channels.iter().cycle().zip(lengths).take(600);
        let flood =
            join_all(calls.map(|(channel, length)| stalled_call(channel.clone(), &token, length)));
        let beside = async {
            until("refusals", async || refused(reason).await > 100.).await;
            assert!(!rules.is_empty() || reserved().await == 0.);
            service.get(&service.with_token(Some(&modest)), &scene.team).await.unwrap();
        };
        tokio::select! {
            () = beside => {}
            _ = flood => panic!("the flood ended first"),
        }
    }
    let logs = daemon.logs();
    let mut said = logs.iter().filter(|line| line["message"] == "turning callers away");
    assert!(said.clone().count() < 50 && said.any(|line| line["what"] == "call"), "{logs:?}");
    assert!(daemon.metric("imgmeta_turned_away_total", &[("what", "call")]).await > 100.);
}

#[tokio::test]
async fn a_new_callers_first_calls_may_be_many_or_large() {
    let Some(service) = Service::start(&["--memory-limit", "256MiB"]).await else { return };
    let team = &service.scene.team;
    let eager = service.with_token(Some(&service.caller(&EVERYTHING).await.1));
    for answer in join_all((0..400).map(|_| service.call(Call::ListBindings, &eager, team))).await {
        answer.unwrap();
    }

    let container =
        serde_json::json!({"image": service.subject.image, "args": ["x".repeat(2 << 20)]});
    let pod_json = serde_json::json!({"spec": {"containers": [container]}}).to_string().into();
    let large = ResolvePodRequest { namespace: team.clone(), pod_json, ..Default::default() };
    let mut allowed = service.with_token(Some(&service.caller(&EVERYTHING).await.1));
    allowed.resolve_pod(large.clone()).await.unwrap();
    assert_denied(service.with_token(Some(&service.caller(&[]).await.1)).resolve_pod(large).await);
}
