//! Under `--memory-limit 256MiB`, each burst stays below it, is refused only for its size or for
//! overload, leaves a quiet tenant answered, and gives its memory back.

use std::time::Duration;

use futures::{StreamExt, future::join_all, stream};
use serde_json::json;
use tonic::{Status, transport::Endpoint};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;

use super::{MIB, SBOM, artifact, image_with_labels, noise};
use crate::{
    scene::Scene,
    support::{api::*, *},
};

const FLAGS: [&str; 4] = ["--memory-limit", "256MiB", "--registry-timeout", "1m"];
const HEAVY: [&str; 3] = ["h1", "h2", "h3"];

/// Peak and present resident memory. A debug build maps over 40 MiB of code, of which 16 count.
fn memory(daemon: &Daemon) -> (usize, usize) {
    let status = std::fs::read_to_string(format!("/proc/{}/status", daemon.process.id())).unwrap();
    let read = |field| {
        let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
        line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
    };
    let extra_code = read("RssFile:").saturating_sub(16 * MIB);
    (read("VmHWM:") - extra_code, read("VmRSS:") - extra_code)
}

async fn withstands(
    daemon: &Daemon,
    registry: &Registry,
    burst: impl Future<Output = Vec<Result<(), Status>>>,
) {
    let read_quietly = async |n: usize| {
        let image = registry.push_for(
            &["quiet"],
            &format!("quiet:{n}"),
            &Manifest::image(&format!("/{n}")),
        );
        for status in [CacheStatus::Miss, CacheStatus::Hit] {
            assert_eq!(
                daemon.config(&image, &registry.login("quiet")).await.unwrap().cache(),
                status
            );
        }
    };
    read_quietly(0).await;
    let (_, before) = memory(daemon);

    let is_over = std::cell::Cell::new(false);
    let quiet = async {
        for n in (1..).take_while(|_| !is_over.get()) {
            read_quietly(n).await;
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    let burst = async { (burst.await, is_over.set(true)).0 };
    let (results, ()) = tokio::join!(burst, quiet);

    let served = results.iter().filter(|result| result.is_ok()).count();
    for status in results.iter().filter_map(|result| result.as_ref().err()) {
        assert!(matches!(&*reason(status), "OVERLOADED" | "TOO_LARGE"), "{status}");
    }
    let (peak, _) = memory(daemon);
    println!(
        "{served} of {} served; {} MiB before, {} at the peak",
        results.len(),
        before / MIB,
        peak / MIB
    );
    assert!(served > 0 && peak < 256 * MIB);
    let returned = async || {
        let cached = daemon.metric("imgmeta_cache_size_bytes", &[]).await as usize;
        (memory(daemon).1.saturating_sub(cached), cached)
    };
    for second in 0..60 {
        let (now, cached) = returned().await;
        if now <= before * 3 / 2 {
            return println!("{} MiB and {} of cache after {second} s", now / MIB, cached / MIB);
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    panic!("memory was not given back: {:?} bytes besides and in the cache", returned().await);
}

async fn start() -> (Registry, Daemon) {
    (Registry::start(Auth::Bearer), Daemon::start(&FLAGS).await)
}

#[tokio::test]
async fn many_hits_at_once_on_one_large_sbom() {
    let (registry, daemon) = start().await;
    let sbom = registry.push_for(&["h1"], "app", &Manifest::artifact(SBOM, noise(3_000_000)));
    let login = registry.login("h1");
    artifact(&daemon, &sbom, &login).await.unwrap();
    withstands(&daemon, &registry, join_all((0..150).map(|_| artifact(&daemon, &sbom, &login))))
        .await;
}

#[tokio::test]
#[ignore = "moves 500 MB"]
async fn many_misses_at_once_on_huge_artifacts() {
    let (registry, daemon) = start().await;
    let push = |_| registry.push_for(&HEAVY, "app", &Manifest::artifact(SBOM, noise(15 * MIB)));
    let (all, logins): (Vec<_>, _) =
        ((0..32).map(push).collect(), HEAVY.map(|user| registry.login(user)));
    let calls =
        all.iter().zip(logins.iter().cycle()).map(|(one, login)| artifact(&daemon, one, login));
    withstands(&daemon, &registry, join_all(calls)).await;
    artifact(&daemon, &push(0), &logins[0]).await.unwrap();
}

#[tokio::test]
#[ignore = "moves 400 MB"]
async fn many_misses_at_once_on_huge_tag_lists() {
    let (registry, daemon) = start().await;
    let tags: Vec<_> = (0..100_000).map(|n| format!("{n:0120}")).collect();
    let page = bytes::Bytes::from(json!({ "tags": tags }).to_string());
    let push = |n| registry.push_for(&["h1"], &format!("app-{n}:v1"), &Manifest::image("/app"));
    let all: Vec<_> = (0..33).map(|n| push(n).replace(":v1", "")).collect();
    registry.replace(move |request| {
        let is_first = request.kind == Kind::Tags
            && request.status == 200
            && !request.params.contains_key("last");
        is_first.then(|| ([("content-type", "application/json")], page.clone()))
    });
    let login = registry.login("h1");
    let list = async |name: &String| {
        daemon.tags(name, &login).await.map(|tags| assert!(tags.len() >= 100_000))
    };
    withstands(&daemon, &registry, join_all(all[1..].iter().map(list))).await;
    list(&all[0]).await.unwrap();
}

#[tokio::test]
async fn many_large_pods_that_wait_on_the_registry() {
    let (registry, daemon) = start().await;
    let image = registry.push("slow:v1", &Manifest::image("/app"));
    registry.make_public("slow");
    registry.hook(async |request, response| {
        let is_slow = request.repository == "slow";
        tokio::time::sleep(Duration::from_secs(u64::from(is_slow))).await;
        response
    });
    let pod = json!({"spec": {"containers": [{"name": "app", "image": image, "args": [noise(3_500_000)]}]}});
    let request = ResolvePodRequest {
        namespace: "heavy".into(),
        pod_json: pod.to_string().into(),
        ..Default::default()
    };
    let resolve = async |_| daemon.client().resolve_pod(request.clone()).await.map(drop);
    withstands(&daemon, &registry, join_all((0..100).map(resolve))).await;
    resolve(0).await.unwrap();
}

async fn side_streams_left_open(per_connection: usize) {
    let (registry, daemon) = start().await;
    let address = Endpoint::from_shared(format!("http://{}", daemon.address())).unwrap();
    let on_one_connection = async |n| {
        let channel = address.connect().await.unwrap();
        let open = async |_| match n % 2 {
            0 => Ok(Ok(HealthClient::new(channel.clone())
                .watch(HealthCheckRequest::default())
                .await?)),
            _ => Ok(Err(ServerReflectionClient::new(channel.clone())
                .server_reflection_info(stream::pending())
                .await?)),
        };
        let opened: Vec<Result<_, Status>> =
            stream::iter(0..per_connection).map(open).buffer_unordered(500).collect().await;
        HealthClient::new(channel.clone()).check(HealthCheckRequest::default()).await.unwrap();
        opened
    };
    let burst = async {
        let open = join_all((0..14).map(on_one_connection)).await;
        open.into_iter().flatten().map(|opened| opened.map(drop)).collect()
    };
    withstands(&daemon, &registry, burst).await;
    assert!(daemon.metric("imgmeta_errors_total", &[("reason", "OVERLOADED")]).await > 0.);
}

#[tokio::test]
async fn health_watches_and_reflection_streams_left_open() {
    side_streams_left_open(100).await;
}

#[tokio::test]
#[ignore = "opens 70,000 streams"]
async fn thousands_of_health_watches_and_reflection_streams_left_open() {
    side_streams_left_open(5000).await;
}

#[tokio::test]
#[ignore = "moves 380 MB"]
async fn one_namespace_deploys_images_with_huge_configs() {
    let Some(scene) = Scene::new().await else { return };
    scene.login(&scene.team, "login", "h1").await;
    let push = |n| {
        let both = ["linux/amd64", "linux/arm64"]
            .map(|platform| image_with_labels(platform, 45_000, 3_330_000));
        scene.registry.push_for(&["h1"], &format!("app:{n}"), &Manifest::index(both))
    };
    let images: Vec<_> = (0..48).map(push).collect();
    let daemon = scene.daemon(&FLAGS).await;
    let burst = async {
        for (n, image) in images.iter().enumerate() {
            scene.deploy(&scene.team, &format!("app-{n}"), &[image], &["login"]).await;
        }
        until("a full cache", async || {
            daemon.metric("imgmeta_cache_evictions_total", &[]).await > 0.
        })
        .await;
        let identity = pod(&scene.team, &["login"]);
        join_all(images.iter().map(async |image| daemon.config(image, &identity).await.map(drop)))
            .await
    };
    withstands(&daemon, &scene.registry, burst).await;
}
