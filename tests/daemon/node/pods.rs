//! `ResolvePod`'s inputs, options and platforms.

use axum::http::StatusCode;
use prost_types::value::Kind as ValueKind;
use serde_json::{Value, json};
use tonic::Code;

use super::{caveats, on, pod_of, request, resolve};
use crate::support::{api::*, *};

#[tokio::test]
async fn the_pods_platforms_are_those_that_all_its_images_share() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), Daemon::start(&[]).await);
    let both = registry.push("both:v1", &Manifest::multi_platform("/app"));
    let amd64 = registry.push("amd64:v1", &on("linux/amd64").build());
    let arm64 = registry.push("arm64:v1", &Manifest::index([on("linux/arm64").build()]));
    let absent = registry.reference("absent:v1");

    for (images, expected) in [
        ([&both, &both], &["linux/amd64", "linux/arm64"][..]),
        ([&both, &arm64], &["linux/arm64"]),
        ([&amd64, &absent], &["linux/amd64"]),
        ([&amd64, &arm64], &[]),
    ] {
        let pod = resolve(&daemon, request(&pod_of(&images.map(String::as_str)))).await;
        assert_eq!(pod.platforms, expected, "{images:?}");
        assert_eq!(pod.no_common_platform, expected.is_empty(), "{images:?}");
    }
}

#[tokio::test]
async fn a_root_image_does_not_hide_behind_another_platforms() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), Daemon::start(&[]).await);
    let differing = |tag: &str, field: &str, value: Value| {
        let images = [on("linux/amd64").set(field, value).build(), on("linux/arm64").build()];
        pod_of(&[&registry.push(&format!("app:{tag}"), &Manifest::index(images))])
    };
    for (field, value, named) in [
        ("User", json!("1000"), "user"),
        ("Env", json!(["A=1"]), "environment"),
        ("WorkingDir", json!("/srv"), "working directory"),
        ("Cmd", json!(["serve"]), "command"),
    ] {
        let pod = resolve(&daemon, request(&differing(field, field, value))).await;
        let [caveat] = &pod.containers[0].provenance.as_ref().unwrap().caveats[..] else {
            panic!()
        };
        assert_eq!(caveat.reason, "PLATFORMS_DIFFER");
        assert!(caveat.message.ends_with(&format!("differ in {named}")), "{caveat:?}");
        assert_eq!(pod.containers[0].platforms_agree, field != "Cmd");
    }

    let mut pod = differing("all", "User", json!("1000"));
    let all = resolve(&daemon, ResolvePodRequest { all_platforms: true, ..request(&pod) }).await;
    let users =
        all.containers[0].all_configs.iter().map(|config| (&*config.platform, &*config.user));
    assert_eq!(users.collect::<Vec<_>>(), [("linux/amd64", "1000"), ("linux/arm64", "")]);

    pod["spec"]["securityContext"] = json!({"runAsUser": 7});
    assert!(caveats(&resolve(&daemon, request(&pod)).await.containers[0].provenance).is_empty());
}

#[tokio::test]
async fn options_save_requests() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), Daemon::start(&[]).await);
    let index = Manifest::multi_platform("/app");
    let [app, own] = ["app:v1", "own:v1"].map(|name| registry.push(name, &index));
    let containers =
        json!([{"name": "a", "image": app}, {"name": "b", "image": own, "command": ["/b"]}]);
    let plain = request(&json!({"spec": {"containers": containers}}));
    let lean = ResolvePodRequest { skip_with_command: true, digests_only: true, ..plain };

    let pod = resolve(&daemon, lean.clone()).await;
    let [first, second] = &pod.containers[..] else { panic!("{pod:?}") };
    assert_eq!(first.pinned_reference, format!("{app}@{}", index.digest()));
    assert_eq!((&first.config, caveats(&first.provenance)), (&None, vec!["NODE_MAY_HOLD_OLDER"]));
    let (name, image) = ("b".into(), own.clone());
    assert_eq!(*second, ResolvedContainer { name, image, skipped: true, ..Default::default() });
    assert!(pod.platforms.is_empty() && !pod.no_common_platform);
    assert_eq!(registry.count(|request| !request.is_head() || request.repository != "app"), 0);

    let moved = Manifest::image("/moved");
    registry.push("app:v1", &moved);
    assert_eq!(resolve(&daemon, lean.clone()).await.containers[0].digest, index.digest());
    let freshness = Some(Freshness { max_age: Some(Default::default()), max_stale: None });
    let fresh = resolve(&daemon, ResolvePodRequest { freshness, ..lean }).await;
    assert_eq!(fresh.containers[0].digest, moved.digest());
}

#[tokio::test]
async fn layers_are_checked_only_on_request_and_only_a_get_says_that_one_is_missing() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), Daemon::start(&[]).await);
    let failure = async |image: &str, check_layers| {
        let question = ResolvePodRequest { check_layers, ..request(&pod_of(&[image])) };
        resolve(&daemon, question).await.containers.remove(0).failure
    };
    let image = Manifest::image("/app");
    let layer = sha256(&image.blobs[1]);
    let [whole, proxied, torn] =
        ["whole:1", "proxied:1", "torn:1"].map(|name| registry.push(name, &image));
    let missing = layer.clone();
    registry.replace(move |request| {
        let is_lacking =
            request.repository == "torn" || (request.repository == "proxied" && request.is_head());
        (is_lacking && request.path.ends_with(&missing)).then_some(StatusCode::NOT_FOUND)
    });

    assert_eq!(failure(&torn, false).await, None);
    assert_eq!(failure(&whole, true).await, None);
    assert_eq!(registry.count(|request| request.path.ends_with(&layer)), 1);
    assert_eq!(failure(&proxied, true).await, None);
    let failure = failure(&torn, true).await.unwrap();
    assert!(failure.reason == "IMAGE_NOT_FOUND" && failure.message.contains(&layer), "{failure:?}");
}

fn protobuf(value: &Value) -> prost_types::Value {
    let kind = match value {
        Value::Null => ValueKind::NullValue(0),
        Value::Bool(flag) => ValueKind::BoolValue(*flag),
        Value::Number(number) => ValueKind::NumberValue(number.as_f64().unwrap()),
        Value::String(text) => ValueKind::StringValue(text.clone()),
        Value::Array(list) => ValueKind::ListValue(prost_types::ListValue {
            values: list.iter().map(protobuf).collect(),
        }),
        Value::Object(object) => ValueKind::StructValue(prost_types::Struct {
            fields: object.iter().map(|(key, value)| (key.clone(), protobuf(value))).collect(),
        }),
    };
    prost_types::Value { kind: Some(kind) }
}

#[tokio::test]
async fn a_pod_or_workload_may_be_json_or_a_struct() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), Daemon::start(&[]).await);
    let mut pod = pod_of(&[&registry.push("app:v1", &Manifest::image("/app"))]);
    pod["spec"]["securityContext"] =
        json!({"runAsUser": 1000, "runAsNonRoot": true, "sysctls": null});
    let deployment = json!({"kind": "Deployment", "spec": {"replicas": 2, "template": pod}});
    let cron_job = json!({"kind": "CronJob", "spec": {"jobTemplate": {"spec": {"template": pod}}}});

    for object in [&pod, &deployment, &cron_job] {
        let Some(ValueKind::StructValue(fields)) = protobuf(object).kind else { unreachable!() };
        let both = ResolvePodRequest { pod: Some(fields), ..request(object) };
        for one in [request(object), ResolvePodRequest { pod_json: vec![], ..both.clone() }] {
            assert_eq!(resolve(&daemon, one).await.containers[0].command, ["/app"], "{object}");
        }
        daemon
            .client()
            .resolve_pod(both)
            .await
            .fails_with(Code::InvalidArgument, "INVALID_REQUEST");
    }
    let service = daemon.resolve_pod("team", &json!({"kind": "Service", "spec": {}})).await;
    assert!(service.fails_with(Code::InvalidArgument, "INVALID_REQUEST").contains("Service"));
}

#[tokio::test]
async fn image_volumes_take_artifacts_and_have_their_own_policy() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), Daemon::start(&[]).await);
    let (model, data) =
        (Manifest::artifact("application/x.model", "weights"), on("linux/s390x").build());
    let source = |name, manifest, policy| json!({"reference": registry.push(name, manifest), "pullPolicy": policy});
    let mut pod = pod_of(&[&registry.push("app:v1", &Manifest::multi_platform("/app"))]);
    pod["spec"]["volumes"] = json!([
        {"name": "scratch", "emptyDir": {}},
        {"name": "model", "image": source("model:v1", &model, "Always")},
        {"name": "data", "image": source("data:v1", &data, "Never")},
    ]);

    let pod = resolve(&daemon, request(&pod)).await;
    let seen = pod.volumes.iter().map(|volume| {
        (&*volume.name, volume.digest.clone(), volume.config.is_some(), caveats(&volume.provenance))
    });
    let expected = [
        ("model", model.digest(), false, vec!["AMBIGUOUS_IMAGE"]),
        ("data", data.digest(), true, vec!["NEVER_PULLED"]),
    ];
    assert_eq!(seen.collect::<Vec<_>>(), expected);
    assert_eq!(pod.platforms, ["linux/amd64", "linux/arm64"]);
}

#[tokio::test]
async fn a_containers_failure_has_its_code_and_retry_delay() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), Daemon::start(&[]).await);
    registry.replace(|_| Some((StatusCode::TOO_MANY_REQUESTS, [("retry-after", "600")])));
    let mut pod = resolve(&daemon, request(&pod_of(&[&registry.reference("app:v1")]))).await;
    let failure = pod.containers.remove(0).failure.unwrap();
    assert_eq!((&*failure.reason, failure.code), ("RATE_LIMITED", Code::ResourceExhausted as i32));
    assert!((1..=600).contains(&failure.retry_delay.unwrap().seconds), "{failure:?}");
}
