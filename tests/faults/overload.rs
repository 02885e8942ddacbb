//! Floods and hanging registries: what is shed, what waits, and who is left unharmed.

use std::time::Duration;

use axum::response::IntoResponse;
use futures::stream;
use tonic::client::Grpc;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tonic_prost::ProstCodec;

use crate::shorthand::*;

/// While the registry holds the others, the first calls to end can only be those that were shed.
async fn are_shed(calls: &mut Calls, count: usize, flag: &str) {
    for _ in 0..count {
        in_time("a call to be shed", calls.join_next()).await.unwrap().unwrap().is_overloaded(flag);
    }
}

fn for_repository(name: &'static str) -> impl Fn(&Request) -> bool + Send + Sync {
    move |request| request.repository == name
}

/// Callers share one `GET /v2/`, so holding that would let only one of them be counted.
fn after_first_contact(request: &Request) -> bool {
    request.kind != Kind::Ping
}

#[tokio::test]
async fn a_flood_of_misses_is_shed_and_spares_hits_other_tenants_and_other_registries() {
    let ((registry, cached), (_other, elsewhere)) = (public_image(), public_image());
    let (daemon, alice) = (daemon(&["--max-pending", "8"]).await, registry.login("alice"));
    daemon.config(&cached, &alice).await.unwrap();
    let gate = registry.hold(for_repository("slow"));

    // One tenant may take half of the places at a registry.
    let mut flood = look_up_all(&daemon, &push_many(&registry, "slow", 100), &alice);
    are_shed(&mut flood, 96, "--max-pending").await;

    assert_eq!(daemon.config(&cached, &alice).await.unwrap().cache(), CacheStatus::Hit);
    daemon.config(&elsewhere, &alice).await.unwrap();
    daemon.config(&cached, &registry.login("bob")).await.unwrap();
    gate.open();
    all_succeed(flood).await;
    daemon.fresh_config(&cached, &alice).await.unwrap();
}

#[tokio::test]
async fn many_tenants_together_fill_only_their_own_registry() {
    let ((registry, image), (_other, elsewhere)) = (public_image(), public_image());
    let daemon = daemon(&["--max-pending", "2"]).await;
    let gate = registry.hold(after_first_contact);
    let waiting = ["alice", "bob"]
        .map(|user| look_up_all(&daemon, std::slice::from_ref(&image), &registry.login(user)));
    gate.reached_by(2).await;

    let carol = registry.login("carol");
    daemon.config(&image, &carol).await.is_overloaded("this registry");
    daemon.config(&elsewhere, &carol).await.unwrap();
    gate.open();
    for calls in waiting {
        all_succeed(calls).await;
    }
}

#[tokio::test]
async fn a_namespace_keeps_to_its_share_of_a_registry_whichever_secret_it_names() {
    let Some(team) = Team::new().await else { return };
    let (registry, image) = public_image();
    let daemon = team.daemon(&registry, &["--no-watch", "--namespace-concurrency", "2"]).await;
    let (slow, gate) = (push_many(&registry, "slow", 5), registry.hold(for_repository("slow")));
    let mut floods = Vec::new();
    for user in ["alice", "bob"] {
        team.cluster.pull_secret(&team.namespace, user, &registry.docker_config(user)).await;
        floods.push(look_up_all(&daemon, &slow, &pod(&team.namespace, &[user])));
    }
    gate.reached_by(2).await;
    let reads = async || daemon.metric("imgmeta_secret_reads_total", &[("kind", "Secret")]).await;
    until("both Secrets to be read", async || reads().await >= 2.).await;

    daemon.config(&image, &registry.login("carol")).await.unwrap();
    assert_eq!(registry.count(for_repository("slow")), 2);
    gate.open();
    for flood in floods {
        all_succeed(flood).await;
    }
}

#[tokio::test]
async fn another_spelling_of_the_host_gives_no_second_share() {
    let (registry, _) = public_image();
    let daemon = daemon(&["--namespace-concurrency", "1", "--registry-concurrency", "2"]).await;
    let (slow, gate) = (push_many(&registry, "slow", 1), registry.hold(for_repository("slow")));
    let spelled = |reference: &str, host| reference.replace("127.0.0.1", host);
    let slow = ["localhost", "LOCALHOST", "LocalHost"].map(|host| spelled(&slow[0], host));
    let flood = look_up_all(&daemon, &slow, &anonymous());
    gate.reached_by(1).await;

    let image = spelled(&registry.reference("app:v1"), "localhost");
    daemon.config(&image, &registry.login("bob")).await.unwrap();
    assert_eq!(registry.count(for_repository("slow")), 1);
    gate.open();
    all_succeed(flood).await;
}

#[tokio::test]
async fn a_registry_gets_no_more_than_its_concurrency_from_all_tenants() {
    let (registry, (_other, elsewhere)) = (Registry::start(Auth::Anonymous), public_image());
    let daemon = daemon(&["--registry-concurrency", "3"]).await;
    let (images, gate) = (push_many(&registry, "app", 5), registry.hold(after_first_contact));
    let floods = ["alice", "bob"].map(|user| look_up_all(&daemon, &images, &registry.login(user)));
    gate.reached_by(3).await;

    daemon.config(&elsewhere, &registry.login("alice")).await.unwrap();
    assert_eq!(registry.count(after_first_contact), 3);
    gate.open();
    for flood in floods {
        all_succeed(flood).await;
    }
}

#[tokio::test]
async fn a_call_that_runs_out_of_time_in_the_queue_blames_only_a_registry_that_answers_nobody() {
    let (registry, image) = public_image();
    let daemon = daemon(&["--namespace-concurrency", "1"]).await;
    let (alice, bob) = (registry.login("alice"), registry.login("bob"));
    let (slow, gate) = (push_many(&registry, "slow", 1), registry.hold(for_repository("slow")));
    let ahead = look_up_all(&daemon, &slow, &alice);
    gate.reached_by(1).await;
    let queued = async || {
        let request = GetImageConfigRequest::new(&image, &alice);
        daemon.get_within(request, Duration::from_secs(3)).await
    };
    assert_names(&queued().await.is_unavailable(), "did not answer");

    let others_are_served = async {
        loop {
            daemon.fresh_config(&image, &bob).await.unwrap();
        }
    };
    tokio::select! {
        late = queued() => late.is_overloaded("own queue"),
        () = others_are_served => {}
    }
    gate.open();
    all_succeed(ahead).await;
}

#[tokio::test]
async fn a_look_up_that_gets_no_turn_gives_up_and_names_the_flags() {
    let (registry, image) = public_image();
    let daemon = daemon(&["--registry-concurrency", "1", "--registry-timeout", "1s"]).await;
    // A listing whose pages trickle in without end keeps the only turn.
    registry.hook(|_, _| async {
        tokio::time::sleep(Duration::from_millis(100)).await;
        let page = fastrand::u64(..);
        let link = [("link", format!(r#"<?page={page}>; rel="next""#))];
        (link, format!(r#"{{"tags":["{page}"]}}"#)).into_response()
    });
    let (repository, nobody) = (registry.reference("app"), anonymous());
    let look_up = async {
        until("the listing", async || !registry.requests().is_empty()).await;
        daemon.config(&image, &nobody).await
    };
    tokio::select! {
        listed = daemon.tags(&repository, &nobody) => panic!("the listing ended: {listed:?}"),
        answer = look_up => answer.is_overloaded("--registry-concurrency"),
    }
}

#[tokio::test]
async fn calls_beyond_max_calls_are_shed_but_probes_never_are() {
    let (registry, daemon) =
        (Registry::start(Auth::Anonymous), daemon(&["--max-calls", "2"]).await);
    let (images, gate) = (push_many(&registry, "app", 10), registry.hold(|_| true));
    let mut flood = look_up_all(&daemon, &images, &anonymous());
    are_shed(&mut flood, 8, "--max-calls").await;

    HealthClient::new(daemon.channel()).check(HealthCheckRequest::default()).await.unwrap();
    assert_eq!(daemon.admin("/readyz").await.0, 200);
    assert_eq!(daemon.metric("imgmeta_errors_total", &[("reason", "OVERLOADED")]).await, 8.);
    gate.open();
    all_succeed(flood).await;
    daemon.config(&images[0], &anonymous()).await.unwrap();
}

#[tokio::test]
async fn a_call_whose_request_never_arrives_gives_up_its_place() {
    let ((_registry, image), daemon) = (public_image(), daemon(&["--max-calls", "1"]).await);
    let mut client = Grpc::new(daemon.channel());
    client.ready().await.unwrap();
    let call = client.client_streaming::<_, GetImageConfigRequest, GetImageConfigResponse, _>(
        tonic::Request::new(stream::pending()),
        "/imgmeta.v1.ImageMetadataService/GetImageConfig".parse().unwrap(),
        ProstCodec::default(),
    );
    in_time("the daemon to end the call", call).await.unwrap_err();
    daemon.config(&image, &anonymous()).await.unwrap();
}

#[tokio::test]
async fn streams_beyond_max_streams_are_shed_until_one_closes() {
    let ((registry, image), daemon) = (public_image(), daemon(&["--max-streams", "2"]).await);
    let (repository, nobody) = (registry.reference("app"), anonymous());
    let watch = async || daemon.watch(&image, &nobody, None).await;
    let (first, _second) = (watch().await.unwrap(), watch().await.unwrap());

    watch().await.is_overloaded("--max-streams");
    daemon.tags(&repository, &nobody).await.is_overloaded("--max-streams");
    daemon.config(&image, &nobody).await.unwrap();
    assert_eq!(daemon.metric("imgmeta_streams", &[]).await, 2.);

    drop(first);
    eventually("a free place", async || daemon.tags(&repository, &nobody).await.ok()).await;
    until("one open stream", async || daemon.metric("imgmeta_streams", &[]).await == 1.).await;
}
