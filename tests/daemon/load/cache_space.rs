//! Who gives way in a full cache.

use std::time::Duration;

use super::{MIB, SBOM, artifact, image_with_labels, noise};
use crate::{
    scene::Scene,
    support::{api::*, *},
};

/// Four tenants hold 200 entries, and `flood` reads several times the cache's size as a fifth.
async fn quiet_tenants_keep_every_hit(size: &str, flood: impl AsyncFnOnce(&Registry, &Daemon)) {
    let registry = Registry::start(Auth::Bearer);
    let daemon = Daemon::start(&["--cache-size", size, "--registry-timeout", "1m"]).await;
    let mut known = Vec::new();
    for (user, n) in ["a", "b", "c", "d"].into_iter().cycle().zip(0..200) {
        let image =
            registry.push_for(&[user], &format!("{user}:{n}"), &Manifest::image(&format!("/{n}")));
        daemon.config(&image, &registry.login(user)).await.unwrap();
        known.push((image, registry.login(user)));
    }

    flood(&registry, &daemon).await;
    assert!(daemon.metric("imgmeta_cache_evictions_total", &[]).await > 0.);
    for (image, login) in known {
        assert_eq!(
            daemon.config(&image, &login).await.unwrap().cache(),
            CacheStatus::Hit,
            "{image}"
        );
    }
}

async fn read_configs(registry: &Registry, daemon: &Daemon, bytes: usize) {
    for n in 0..48 {
        let image = registry.push_for(
            &["e"],
            &format!("e:{n}"),
            &image_with_labels("linux/amd64", 10, bytes),
        );
        daemon.config(&image, &registry.login("e")).await.unwrap();
    }
}

async fn read_sboms(registry: &Registry, daemon: &Daemon, bytes: usize) {
    for _ in 0..64 {
        let sbom = registry.push_for(&["e"], "e", &Manifest::artifact(SBOM, noise(bytes)));
        artifact(daemon, &sbom, &registry.login("e")).await.unwrap();
    }
}

#[tokio::test]
async fn large_configs_and_sboms_cost_quiet_tenants_no_hit() {
    let flood = async |registry: &Registry, daemon: &Daemon| {
        read_configs(registry, daemon, 100_000).await;
        read_sboms(registry, daemon, 100_000).await;
    };
    quiet_tenants_keep_every_hit("2MiB", flood).await;
}

#[tokio::test]
#[ignore = "moves 380 MB"]
async fn configs_and_sboms_of_megabytes_cost_quiet_tenants_no_hit() {
    let flood = async |registry: &Registry, daemon: &Daemon| {
        read_configs(registry, daemon, 3_900_000).await;
        read_sboms(registry, daemon, 3 * MIB - 1000).await;
    };
    quiet_tenants_keep_every_hit("64MiB", flood).await;
}

#[tokio::test]
async fn a_working_set_a_little_over_the_cache_is_not_pulled_without_end() {
    let Some(scene) = Scene::new().await else { return };
    let push = |n| {
        scene.registry.push_for(
            &["alice"],
            &format!("app:{n}"),
            &image_with_labels("linux/amd64", 10, 40_000),
        )
    };
    let images: Vec<_> = (0..100).map(push).collect();
    scene.login(&scene.team, "login", "alice").await;
    for (n, some) in images.chunks(10).enumerate() {
        let some: Vec<_> = some.iter().map(String::as_str).collect();
        scene.deploy(&scene.team, &format!("app-{n}"), &some, &["login"]).await;
    }
    let daemon = scene.daemon(&["--cache-size", "4MB", "--ttl", "4s", "--warm-rate", "1000"]).await;
    until("a full cache", async || daemon.metric("imgmeta_cache_evictions_total", &[]).await > 0.)
        .await;

    scene.registry.take_requests();
    until("three rounds of warming", async || scene.registry.count(Request::is_head) > 200).await;
    tokio::time::sleep(Duration::from_secs(1)).await;
    let pulls = scene.registry.count(Request::is_pull);
    assert!(pulls <= 80, "{pulls} pulls");
    assert!(daemon.metric("imgmeta_cache_warming_skipped_total", &[]).await > 0.);
    assert!(daemon.metric("imgmeta_bindings", &[("state", "ready")]).await < 100.);
}
