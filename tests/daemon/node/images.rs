//! Several platforms, Windows, and what the cache keeps of an image.

use std::time::Duration;

use axum::http::StatusCode;
use serde_json::json;
use tonic::Code;

use super::{caveats, on, pod_of, request, resolve};
use crate::support::{api::*, *};

#[tokio::test]
async fn a_platform_that_is_missing_for_a_moment_is_named_and_then_served() {
    let registry = Registry::start(Auth::Anonymous);
    let flags = ["--negative-ttl", "1s", "--platforms", "linux/amd64,linux/arm64"];
    let daemon = Daemon::start(&flags).await;
    let index = Manifest::multi_platform("/app");
    let (image, amd64) = (registry.push("app:v1", &index), index.children[0].digest());
    registry.replace(move |request| (request.reference == amd64).then_some(StatusCode::NOT_FOUND));

    let answer = daemon.config(&image, &anonymous()).await.unwrap();
    assert_eq!(answer.config.unwrap().platform, "linux/arm64");
    assert_eq!(caveats(&answer.provenance), ["PLATFORM_UNREAD"]);
    let pod = resolve(&daemon, request(&pod_of(&[&image]))).await;
    assert_eq!(caveats(&pod.containers[0].provenance), ["PLATFORM_UNREAD"]);
    assert_eq!(pod.platforms, ["linux/arm64"]);

    // The 404 has expired, and the registry cannot say whether it still holds.
    registry.fail_with(503);
    tokio::time::sleep(Duration::from_millis(1100)).await;
    let stale = daemon.config(&image, &anonymous()).await.unwrap();
    assert_eq!(
        (stale.cache(), caveats(&stale.provenance)),
        (CacheStatus::Stale, vec!["PLATFORM_UNREAD"])
    );

    registry.clear_hook();
    until("amd64, with no caveat", async || {
        let answer = daemon.config(&image, &anonymous()).await.unwrap();
        caveats(&answer.provenance).is_empty() && answer.config.unwrap().platform == "linux/amd64"
    })
    .await;
}

#[tokio::test]
async fn an_image_known_for_one_platform_is_answered_while_another_cannot_be_read() {
    let (down, garbled) = ((StatusCode::SERVICE_UNAVAILABLE, ""), (StatusCode::OK, "garbled"));
    for (fault, has_mirror) in [(down, false), (garbled, false), (down, true)] {
        let [registry, mirror] = [Auth::Anonymous, Auth::Anonymous].map(Registry::start);
        let hosts = Folder::new();
        if has_mirror {
            let file = format!("{}/hosts.toml", registry.host);
            hosts.write(&file, format!("[host.'{}']", mirror.server.url()));
        }
        let daemon = Daemon::start(&["--hosts-dir", hosts.root()]).await;
        let image = registry.push("app:v1", &Manifest::multi_platform("/app"));
        let pod = || request(&pod_of(&[&image]));
        let named = GetImageConfigRequest::new(&image, &anonymous());
        daemon.get(named.clone()).await.unwrap();
        registry.replace(move |request| (request.kind == Kind::Blob).then_some(fault));

        let answer = resolve(&daemon, pod()).await;
        let container = &answer.containers[0];
        assert_eq!(container.config.as_ref().unwrap().platform, "linux/amd64");
        assert_eq!(container.provenance.as_ref().unwrap().cache(), CacheStatus::Stale);
        assert_eq!(caveats(&container.provenance), ["PLATFORM_UNREAD"]);
        assert!(!container.platforms_agree);
        assert_eq!(answer.platforms, ["linux/amd64", "linux/arm64"], "a fault narrows nothing");

        // No platform stands in for the one that was asked for, and a caller may refuse a stale answer.
        let arm64 = GetImageConfigRequest { platform: "linux/arm64".into(), ..named };
        assert!(daemon.get(arm64).await.is_err());
        let mut strict = pod();
        strict.freshness = Some(Freshness { max_stale: Some(Default::default()), max_age: None });
        assert!(resolve(&daemon, strict).await.containers[0].failure.is_some());

        registry.clear_hook();
        until("both platforms", async || {
            let container = resolve(&daemon, pod()).await.containers.remove(0);
            container.platforms_agree && caveats(&container.provenance).is_empty()
        })
        .await;
    }
}

#[tokio::test]
async fn a_broken_platform_stops_only_its_own_nodes() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), Daemon::start(&[]).await);
    let mut broken = on("linux/arm64").build();
    broken.body["layers"] = json!([]);
    let image = registry.push("app:v1", &Manifest::index([on("linux/amd64").build(), broken]));

    let pod = resolve(&daemon, request(&pod_of(&[&image]))).await;
    let caveat = &pod.containers[0].provenance.as_ref().unwrap().caveats[0];
    assert_eq!((&*caveat.reason, pod.platforms), ("PLATFORM_UNREAD", vec!["linux/amd64".into()]));
    assert!(caveat.message.contains("linux/arm64") && caveat.message.contains("diff_ids"));

    let named = GetImageConfigRequest::new(&image, &anonymous());
    let arm64 = daemon.get(GetImageConfigRequest { platform: "linux/arm64".into(), ..named }).await;
    arm64.fails_with(Code::FailedPrecondition, "NOT_AN_IMAGE");
}

#[tokio::test]
async fn windows_nodes_choose_by_build_and_split_an_escaped_command() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), Daemon::start(&[]).await);
    let build = |version: &str, line: &str| {
        let image = on("windows/amd64").set("Entrypoint", json!(null)).set("Cmd", json!([line]));
        let mut manifest = image.set("ArgsEscaped", json!(true)).build();
        manifest.listing["platform"]["os.version"] = version.into();
        manifest
    };
    let builds =
        [build("10.0.17763.1", "old.exe"), build("10.0.20348.2", "cmd /S /C app.exe --serve")];
    let image = registry.push("app:v1", &Manifest::index(builds));
    let run = async |selector, args: &[&str]| {
        let mut pod = pod_of(&[&image]);
        pod["spec"]["nodeSelector"] = selector;
        pod["spec"]["containers"][0]["args"] = json!(args);
        resolve(&daemon, request(&pod)).await.containers.remove(0)
    };
    let at =
        |build| json!({"kubernetes.io/os": "windows", "node.kubernetes.io/windows-build": build});

    let new = run(at("10.0.20348"), &[]).await;
    assert_eq!(new.command, ["cmd", "/S", "/C", "app.exe", "--serve"]);
    assert_eq!(
        (caveats(&new.provenance), &*new.platforms),
        (vec![], &["windows/amd64".into()][..])
    );
    assert_eq!(run(at("10.0.20348"), &["a b"]).await.command, ["a b"]);
    assert_eq!(run(at("10.0.17763"), &[]).await.command, ["old.exe"]);
    assert_eq!(run(at("10.0.19041"), &[]).await.failure.unwrap().reason, "PLATFORM_NOT_FOUND");
    let any = run(json!({"kubernetes.io/os": "windows"}), &[]).await;
    assert_eq!((caveats(&any.provenance), any.platforms_agree), (vec!["PLATFORMS_DIFFER"], false));
}

#[tokio::test]
async fn an_index_gives_its_own_annotations() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), Daemon::start(&[]).await);
    let mut index = Manifest::multi_platform("/app");
    index.body["annotations"] = json!({"revision": "abc"});
    let answer = daemon.config(&registry.push("app:v1", &index), &anonymous()).await.unwrap();
    assert_eq!(answer.index_annotations, [("revision".into(), "abc".into())].into());
    assert!(answer.config.unwrap().annotations.is_empty());
}

#[tokio::test]
async fn the_raw_config_is_cached_once_it_has_been_asked_for() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), Daemon::start(&[]).await);
    let manifest = Manifest::image("/app");
    let plain = GetImageConfigRequest::new(&registry.push("app:v1", &manifest), &anonymous());
    daemon.get(plain.clone()).await.unwrap();
    registry.take_requests();

    for _ in 0..2 {
        let raw = GetImageConfigRequest { include_raw: true, ..plain.clone() };
        let config = daemon.get(raw).await.unwrap().config.unwrap();
        assert_eq!(
            (config.raw_manifest, &*config.raw_config),
            (manifest.bytes(), manifest.config())
        );
    }
    assert_eq!(registry.requests().iter().map(|one| one.kind).collect::<Vec<_>>(), [Kind::Blob]);
}
