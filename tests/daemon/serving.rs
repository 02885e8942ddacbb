//! Listeners, probes, metrics, logs, settings and shutdown.

use std::collections::BTreeSet;

use tonic::Code;
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};
use tonic_reflection::pb::v1::{
    ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
    server_reflection_request::MessageRequest, server_reflection_response::MessageResponse,
};

use crate::support::{api::*, *};

const SERVICE: &str = "imgmeta.v1.ImageMetadataService";

async fn health(daemon: &Daemon, service: &str) -> ServingStatus {
    let request = HealthCheckRequest { service: service.into() };
    HealthClient::new(daemon.channel()).check(request).await.unwrap().get_ref().status()
}

async fn reflect(daemon: &Daemon, question: MessageRequest) -> MessageResponse {
    let request = ServerReflectionRequest { host: String::new(), message_request: Some(question) };
    let mut client = ServerReflectionClient::new(daemon.channel());
    let answers = client.server_reflection_info(futures::stream::iter([request])).await.unwrap();
    next(&mut answers.into_inner()).await.unwrap().unwrap().message_response.unwrap()
}

#[tokio::test]
async fn tcp_and_a_unix_socket_answer_from_one_cache() {
    let (registry, folder) = (Registry::start(Auth::Anonymous), Folder::new());
    let image = registry.push("app:v1", &Manifest::image("/app"));
    let socket = format!("unix:{}", folder.path("imgmeta.sock"));
    let daemon = Daemon::start(&["--listen", "127.0.0.1:0", "--listen", &socket]).await;
    assert!(daemon.addresses.contains(&socket), "{:?}", daemon.addresses);

    for (address, expected) in daemon.addresses.iter().zip([CacheStatus::Miss, CacheStatus::Hit]) {
        let request = GetImageConfigRequest::new(&image, &anonymous());
        let answer = daemon.connect(address).get_image_config(request).await.unwrap().into_inner();
        assert_eq!((&*answer.entrypoint(), answer.cache()), ("/app", expected));
    }
}

#[tokio::test]
async fn a_socket_left_by_a_crash_is_replaced() {
    let folder = Folder::new();
    let socket = format!("unix:{}", folder.path("imgmeta.sock"));
    Daemon::start(&["--listen", &socket]).await.process.kill();
    assert!(std::fs::exists(folder.path("imgmeta.sock")).unwrap());

    let daemon = Daemon::start(&["--listen", &socket]).await;
    assert_eq!(health(&daemon, "").await, ServingStatus::Serving);
}

#[tokio::test]
async fn health_and_reflection_describe_the_service() {
    let daemon = Daemon::start(&[]).await;
    assert_eq!(daemon.admin("/healthz").await.0, 200);
    assert_eq!(health(&daemon, "").await, ServingStatus::Serving);
    assert_eq!(health(&daemon, SERVICE).await, ServingStatus::Serving);

    let listed = reflect(&daemon, MessageRequest::ListServices(String::new())).await;
    let MessageResponse::ListServicesResponse(listed) = listed else { panic!("{listed:?}") };
    assert!(listed.service.iter().any(|service| service.name == SERVICE), "{listed:?}");

    // The daemon holds configs as bytes, but must describe them as clients see them.
    let files = reflect(&daemon, MessageRequest::FileContainingSymbol(SERVICE.into())).await;
    let MessageResponse::FileDescriptorResponse(files) = files else { panic!("{files:?}") };
    let file: prost_types::FileDescriptorProto =
        prost::Message::decode(&files.file_descriptor_proto[0][..]).unwrap();
    let response = file.message_type.iter().find(|m| m.name() == "GetImageConfigResponse").unwrap();
    let config = response.field.iter().find(|field| field.name() == "config").unwrap();
    assert_eq!(config.type_name(), ".imgmeta.v1.ImageConfig");
}

#[tokio::test]
async fn metrics_count_each_kind_of_answer() {
    let registry = Registry::start(Auth::Bearer);
    let image = registry.push_for(&["alice"], "team/app:v1", &Manifest::image("/app"));
    let daemon = Daemon::start(&["--plain-http", &registry.host]).await;
    let alice = registry.login("alice");

    daemon.config(&image, &alice).await.unwrap();
    daemon.config(&image, &alice).await.unwrap();
    daemon.config(&image, &alice).await.unwrap();
    daemon.digest(&image, &alice).await.unwrap();
    daemon.fresh_config(&image, &alice).await.unwrap();
    daemon.config(&image, &anonymous()).await.is_refused();
    registry.fail_with(503);
    daemon.fresh_config(&image, &alice).await.unwrap();

    let metrics = daemon.metrics().await;
    let lookups =
        |rpc, result| metrics.sum("imgmeta_lookups_total", &[("rpc", rpc), ("result", result)]);
    let results = ["miss", "hit", "revalidated", "error", "stale"];
    assert_eq!(results.map(|result| lookups("GetImageConfig", result)), [1., 2., 1., 1., 1.]);
    assert_eq!(lookups("ResolveDigest", "hit"), 1.);
    assert_eq!(metrics.sum("imgmeta_lookup_duration_seconds_count", &[]), 7.);
    assert_eq!(metrics.sum("imgmeta_errors_total", &[("reason", "CREDENTIALS_REJECTED")]), 1.);

    let requests = |labels: &[_]| metrics.sum("imgmeta_registry_requests_total", labels);
    assert_eq!(requests(&[("host", &*registry.host)]), registry.requests().len() as f64);
    assert_eq!(requests(&[("method", "HEAD"), ("status", "200")]), 1.);
    assert!(!metrics.0.contains("team/app") && !metrics.0.contains("alice"), "{}", metrics.0);
    until("the cache's size", async || daemon.metric("imgmeta_cache_size_bytes", &[]).await > 0.)
        .await;

    let manual = include_str!("../../docs/metrics.md");
    let exported = metrics.0.lines().filter_map(|line| line.strip_prefix("# TYPE "));
    for (name, kind) in exported.map(|line| line.split_once(' ').unwrap()) {
        assert!(manual.contains(&format!("`{name}` | {kind}")), "{name} ({kind}) is undocumented");
    }
}

#[tokio::test]
async fn every_flag_is_in_the_manual() {
    let help = Cli::new(&["serve", "--help"]).stdout().await;
    let manual = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/docs")).unwrap();
    let manual: String =
        manual.filter_map(|page| std::fs::read_to_string(page.unwrap().path()).ok()).collect();
    let flags = help.lines().filter_map(|line| line.strip_prefix("      --"));
    let flags: BTreeSet<_> = flags.map(|line| line.split([' ', '[']).next().unwrap()).collect();

    assert!(flags.contains("max-stale"), "{help}");
    for flag in flags {
        assert!(manual.contains(&format!("--{flag}")), "--{flag} is undocumented");
    }
}

#[tokio::test]
async fn the_environment_sets_what_no_flag_does() {
    let registry = Registry::start(Auth::Anonymous);
    let image = registry.push("app:v1", &Manifest::multi_platform("/app"));
    let daemon = || Daemon::builder().env("IMGMETA_PLATFORMS", "linux/s390x,linux/arm64");
    for (flags, expected) in
        [(&[][..], "linux/arm64"), (&["--platforms", "linux/amd64"], "linux/amd64")]
    {
        let daemon = daemon().env("IMGMETA_NO_CLUSTER", "true").args(flags).start().await;
        let answer = daemon.config(&image, &anonymous()).await.unwrap();
        assert_eq!(answer.config.unwrap().platform, expected);
    }
    assert!(daemon().env("IMGMETA_MAX_STALE", "long").is_rejected().await.contains("--max-stale"));
}

#[tokio::test]
async fn bad_settings_are_named_before_anything_is_bound() {
    let folder = Folder::new();
    let absent = folder.path("absent");
    for (flags, named) in [
        (["--ttl", "soon"], "--ttl"),
        (["--cache-size", "lots"], "--cache-size"),
        (["--platforms", "linux/amd64/v1/more"], "--platforms"),
        (["--listen", "nowhere"], "--listen"),
        (["--ca-file", &absent], &absent),
        (["--kubeconfig", &absent], &absent),
        (["--valkey-url", "redis://127.0.0.1:1"], "--cache-key-file"),
    ] {
        let said = Daemon::builder().args(&flags).is_rejected().await;
        assert!(said.contains(named), "{flags:?}: {said}");
    }
}

#[tokio::test]
async fn text_logs_are_the_default() {
    let flags = ["serve", "--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0"];
    let mut process = Cli::new(&flags).args(&["--no-cluster"]).spawn();
    let log =
        process.wait_for(async |p| Some(p.output()).filter(|o| o.contains("listening"))).await;
    assert!(!log.starts_with('{') && !log.contains('\x1b'), "{log}");
}

#[tokio::test]
async fn no_credential_reaches_a_log_an_error_or_a_metric() {
    let registry = Registry::start(Auth::Bearer);
    let image = registry.push_for(&["alice"], "team/app:v1", &Manifest::image("/app"));
    let daemon = Daemon::start(&["--log-level", "trace"]).await;

    daemon.config(&image, &registry.login("alice")).await.unwrap();
    let mut said = daemon.config(&image, &registry.login("bob")).await.is_refused();
    let malformed = format!(r#"{{"auths": {{"r.test": "{}"}}}}"#, password("carol"));
    let failure = daemon.config(&image, &inline(malformed)).await;
    said += &failure.fails_with(Code::FailedPrecondition, "MALFORMED_CREDENTIALS");
    said += &(daemon.process.output() + &daemon.metrics().await.0);

    let requests = registry.requests();
    let sent = requests.iter().filter_map(|r| Some(r.header("authorization")?.split_once(' ')?.1));
    let posted = requests.iter().filter_map(|r| Some(r.params.get("password")?.as_str()));
    let sent: Vec<_> = sent.chain(posted).collect();
    assert!(sent.len() >= 4, "{requests:?}");
    for secret in sent.into_iter().chain(["-password"]) {
        assert!(!said.contains(secret), "{secret} is in {said}");
    }
}

#[tokio::test]
async fn sigterm_lets_a_call_in_flight_finish() {
    let registry = Registry::start(Auth::Anonymous);
    let image = registry.push("app:v1", &Manifest::image("/app"));
    let mut daemon = Daemon::start(&["--registry-timeout", "1m", "--drain-timeout", "1m"]).await;
    let gate = registry.hold(|request| request.kind == Kind::Blob);

    let nobody = anonymous();
    let (answer, ()) = tokio::join!(daemon.config(&image, &nobody), async {
        gate.reached_by(1).await;
        daemon.signal(Signal::TERM);
        until("unreadiness", async || daemon.admin("/readyz").await.0 == 503).await;
        assert_eq!(daemon.admin("/healthz").await.0, 200);
        gate.open();
    });
    assert_eq!(answer.unwrap().entrypoint(), "/app");
    assert!(daemon.exit().await.success());
}

#[tokio::test]
async fn the_shutdown_delay_serves_while_unready_until_a_second_signal() {
    let registry = Registry::start(Auth::Anonymous);
    let image = registry.push("app:v1", &Manifest::image("/app"));
    let mut daemon = Daemon::start(&["--shutdown-delay", "1h"]).await;

    daemon.signal(Signal::TERM);
    until("NOT_SERVING", async || health(&daemon, "").await == ServingStatus::NotServing).await;
    assert_eq!(daemon.admin("/readyz").await.0, 503);
    assert_eq!(daemon.admin("/readyz/listed").await.0, 503);
    assert_eq!(daemon.config(&image, &anonymous()).await.unwrap().entrypoint(), "/app");

    daemon.signal(Signal::TERM);
    assert!(daemon.exit().await.code().is_some(), "killed by the signal");
}

#[tokio::test]
async fn the_drain_timeout_ends_a_call_that_never_finishes() {
    let registry = Registry::start(Auth::Anonymous);
    let image = registry.push("app:v1", &Manifest::image("/app"));
    let mut daemon = Daemon::start(&["--registry-timeout", "1h", "--drain-timeout", "200ms"]).await;
    let gate = registry.hold(|_| true);

    let nobody = anonymous();
    let (answer, ()) = tokio::join!(daemon.config(&image, &nobody), async {
        gate.reached_by(1).await;
        daemon.signal(Signal::TERM);
    });
    answer.unwrap_err();
    assert!(daemon.exit().await.code().is_some(), "killed by the signal");
}

#[tokio::test]
async fn an_open_health_watch_does_not_hold_up_the_drain() {
    let mut daemon = Daemon::start(&["--drain-timeout", "1h"]).await;
    let watch = HealthClient::new(daemon.channel()).watch(HealthCheckRequest::default()).await;
    let mut watch = watch.unwrap().into_inner();
    assert_eq!(next(&mut watch).await.unwrap().unwrap().status(), ServingStatus::Serving);

    daemon.signal(Signal::TERM);
    assert!(daemon.exit().await.success());
}
