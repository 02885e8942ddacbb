//! One caller cannot use up what all of them need.

use futures::{StreamExt, stream::FuturesUnordered};
use tonic::Code;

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
