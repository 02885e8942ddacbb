//! Replicas that share a real Valkey.

use std::{cell::Cell, time::Duration};

use futures::future::join_all;
use serde_json::json;
use tokio::time::sleep;
use tonic::Code;

use crate::{
    scene::Scene,
    support::{api::*, *},
};

const OPERATIONS: &str = "imgmeta_shared_cache_operations_total";

/// The default timeout would turn a busy test machine into misses.
pub const PATIENT: [&str; 2] = ["--valkey-timeout", "10s"];

async fn replica(valkey: &Valkey, flags: &[&str]) -> Daemon {
    let store = ["--valkey-url", &valkey.url(), "--cache-key-file", &valkey.key_file()];
    Daemon::builder().args(&store).args(flags).start().await
}

/// Waits until the writes that follow an answer have reached the store.
async fn written(daemon: &Daemon) {
    let mut last = 0.;
    until("writes to the store", async || {
        sleep(Duration::from_millis(300)).await;
        let now = daemon.metric(OPERATIONS, &[("result", "stored")]).await;
        now > 0. && now == std::mem::replace(&mut last, now)
    })
    .await;
}

/// Every key with its serialised value.
fn snapshot(valkey: &Valkey) -> Vec<(Vec<u8>, Vec<u8>)> {
    let keys: Vec<Vec<u8>> = valkey.query(&["KEYS", "*"]);
    keys.into_iter().map(|key| (key.clone(), valkey.query(&[&b"DUMP"[..], &key]))).collect()
}

fn restore(valkey: &Valkey, key: &[u8], value: &[u8]) {
    valkey.query::<()>(&[b"RESTORE", key, b"600000", value, b"REPLACE"]);
}

/// A private image that alice and bob may read, and a first replica that has read it for alice.
async fn known(valkey: &Valkey) -> (Registry, String, Daemon) {
    let registry = Registry::start(Auth::Bearer);
    let image = registry.push_for(&["alice", "bob"], "app:v1", &Manifest::multi_platform("/app"));
    let first = replica(valkey, &PATIENT).await;
    first.config(&image, &registry.login("alice")).await.unwrap();
    written(&first).await;
    registry.take_requests();
    (registry, image, first)
}

#[tokio::test]
async fn other_and_restarted_replicas_answer_a_known_credential_without_the_registry() {
    let Some(valkey) = Valkey::start().await else { return };
    let (registry, image, first) = known(&valkey).await;
    let (alice, repository) = (registry.login("alice"), registry.reference("app"));
    let original = first.config(&image, &alice).await.unwrap();
    first.tags(&repository, &alice).await.unwrap();
    written(&first).await;
    registry.take_requests();

    let second = replica(&valkey, &PATIENT).await;
    assert_eq!(second.config(&image, &alice).await.unwrap(), original, "same proof time");
    assert_eq!(second.tags(&repository, &alice).await.unwrap(), ["v1"]);
    assert_eq!(registry.requests().len(), 0);
    second.config(&image, &registry.login("mallory")).await.is_refused();

    drop((first, second));
    registry.fail_with(503);
    registry.take_requests();
    let restarted = replica(&valkey, &PATIENT).await;
    assert_eq!(restarted.config(&image, &alice).await.unwrap(), original);
    assert_eq!(registry.requests().len(), 0);
    let unproved = restarted.config(&image, &registry.login("bob")).await;
    unproved.fails_with(Code::Unavailable, "REGISTRY_UNAVAILABLE");
}

#[tokio::test]
async fn a_raw_config_that_valkey_or_the_disk_holds_needs_no_registry() {
    let Some(valkey) = Valkey::start().await else { return };
    let folder = Folder::new();
    let (url, key) = (valkey.url(), valkey.key_file());
    let shared = [&["--valkey-url", &url, "--cache-key-file", &key][..], &PATIENT].concat();
    for flags in [shared, vec!["--cache-dir", folder.root()]] {
        let registry = Registry::start(Auth::Bearer);
        let lone = registry.push_for(&["alice"], "lone:v1", &Manifest::image("/lone"));
        let index = registry.push_for(&["alice"], "index:v1", &Manifest::multi_platform("/index"));
        let alice = registry.login("alice");
        let read_raw = async |daemon: &Daemon, image: &str, freshness| {
            let request = GetImageConfigRequest::new(image, &alice);
            let request = GetImageConfigRequest { include_raw: true, freshness, ..request };
            let answer = daemon.get(request).await.unwrap();
            let config = answer.config.as_ref().unwrap();
            assert_eq!(sha256(&config.raw_config), config.config_digest);
            assert_eq!(sha256(&config.raw_manifest), config.manifest_digest);
            answer.cache()
        };

        let first = Daemon::start(&flags).await;
        for image in [&lone, &index] {
            first.config(image, &alice).await.unwrap();
        }
        registry.take_requests();
        assert_eq!(read_raw(&first, &lone, None).await, CacheStatus::Hit);
        assert_eq!(registry.requests().len(), 0);
        drop(first);

        registry.fail_with(503);
        let restarted = Daemon::start(&flags).await;
        assert_eq!(read_raw(&restarted, &index, ask_again()).await, CacheStatus::Stale);
    }
}

#[tokio::test]
async fn a_notice_that_was_trimmed_from_the_log_still_ends_freshness() {
    let Some(valkey) = Valkey::start().await else { return };
    let (registry, image, first) = known(&valkey).await;
    let (second, alice) = (replica(&valkey, &PATIENT).await, registry.login("alice"));
    second.config(&image, &alice).await.unwrap();
    let other = registry.push_for(&["alice"], "other:v1", &Manifest::image("/other"));

    second.signal(Signal::STOP);
    registry.push("app:v1", &Manifest::image("/new"));
    for image in [&image].into_iter().chain([&other; 260]) {
        let request = InvalidateRequest { image: image.clone(), identity: Some(alice.clone()) };
        first.client().invalidate(request).await.unwrap();
    }
    let keys: Vec<String> = valkey.query(&["KEYS", "*"]);
    let log = keys.iter().find(|key| valkey.query::<String>(&["TYPE", key]) == "stream").unwrap();
    valkey.query::<()>(&["XTRIM", log, "MAXLEN", "510"]);
    second.signal(Signal::CONT);
    let is_new = async || second.config(&image, &alice).await.unwrap().entrypoint() == "/new";
    until("the new image", is_new).await;
}

#[tokio::test]
async fn a_shared_grant_ages_from_its_original_proof() {
    let Some(valkey) = Valkey::start().await else { return };
    let (registry, image, _first) = known(&valkey).await;
    sleep(Duration::from_secs(1)).await;

    let second = replica(&valkey, &[&PATIENT[..], &["--ttl", "1s"]].concat()).await;
    let answer = second.config(&image, &registry.login("alice")).await.unwrap();
    assert_eq!(answer.cache(), CacheStatus::Revalidated);
    assert_eq!(registry.count(Request::is_pull), 0);
}

#[tokio::test]
async fn a_refusal_reaches_the_other_replicas_and_an_older_record_cannot_undo_it() {
    let Some(valkey) = Valkey::start().await else { return };
    let (registry, image, first) = known(&valkey).await;
    let (second, alice) = (replica(&valkey, &PATIENT).await, registry.login("alice"));
    second.config(&image, &alice).await.unwrap();
    let before = snapshot(&valkey);

    registry.revoke("alice", "app");
    first.fresh_config(&image, &alice).await.is_refused();
    eventually("the refusal", async || second.config(&image, &alice).await.err()).await;
    replica(&valkey, &PATIENT).await.config(&image, &alice).await.is_refused();

    // As after a failover to a copy that was behind. The wait outlasts the memory of a refusal.
    sleep(Duration::from_secs(5)).await;
    before.iter().for_each(|(key, value)| restore(&valkey, key, value));
    for daemon in [&first, &second] {
        daemon.config(&image, &alice).await.is_refused();
    }
}

#[tokio::test]
async fn an_invalidation_reaches_the_other_replicas_and_their_watchers() {
    let Some(valkey) = Valkey::start().await else { return };
    let (registry, image, first) = known(&valkey).await;
    let (second, alice) = (replica(&valkey, &PATIENT).await, registry.login("alice"));
    second.config(&image, &alice).await.unwrap();
    let identity = Some(alice.clone());
    let request =
        WatchImageRequest { image: image.clone(), identity, policy: None, interval: seconds(3600) };
    let mut watcher = second.client().watch_image(request).await.unwrap().into_inner();
    next(&mut watcher).await.unwrap();
    let before = snapshot(&valkey);

    let new = Manifest::image("/new");
    registry.push("app:v1", &new);
    let request = InvalidateRequest { image: image.clone(), identity: Some(registry.login("bob")) };
    first.client().invalidate(request).await.unwrap();
    assert_eq!(next(&mut watcher).await.unwrap().unwrap().digest, new.digest());

    let third = replica(&valkey, &PATIENT).await;
    assert_eq!(third.config(&image, &alice).await.unwrap().entrypoint(), "/new");
    before.iter().for_each(|(key, value)| restore(&valkey, key, value));
    for daemon in [&first, &second] {
        assert_eq!(daemon.config(&image, &alice).await.unwrap().entrypoint(), "/new");
    }
}

#[tokio::test]
async fn three_replicas_warm_with_at_most_one_and_a_half_times_the_requests_of_one() {
    const IMAGES: usize = 20;
    let Some(scene) = Scene::new().await else { return };
    let Some(valkey) = Valkey::start().await else { return };
    let (url, key_file) = (valkey.url(), valkey.key_file());
    let flags = [&PATIENT[..], &["--valkey-url", &url, "--cache-key-file", &key_file]].concat();
    // With a delay, replicas that did not agree on who fetches would all be under way at once.
    scene.registry.hook(async |_, response| {
        sleep(Duration::from_millis(30)).await;
        response
    });

    let requests_of = async |replicas: usize, namespace: &str| {
        let daemons = join_all((0..replicas).map(|_| scene.daemon(&flags))).await;
        let user = format!("user{replicas}");
        scene.login(namespace, "pull", &user).await;
        for n in 0..IMAGES {
            let image = scene.push(&user, &format!("{user}/app{n}:v1"));
            scene.deploy(namespace, &format!("web{n}"), &[&image], &["pull"]).await;
        }
        for daemon in &daemons {
            let bindings = scene.settled(daemon, namespace, IMAGES).await;
            assert!(bindings.iter().all(|binding| binding.failure.is_none()));
        }
        scene.registry.count(|request| request.repository.starts_with(&user))
    };
    let (one, three) = (requests_of(1, &scene.team).await, requests_of(3, &scene.other).await);
    println!("requests: {one} by one replica, {three} by three");
    assert!(one >= 6 * IMAGES && 2 * three <= 3 * one, "{one} against {three}");
}

#[tokio::test]
async fn a_dead_frozen_or_flushed_store_fails_no_call() {
    let Some(mut valkey) = Valkey::start().await else { return };
    let (registry, daemon) = (Registry::start(Auth::Anonymous), replica(&valkey, &[]).await);
    let (answered, done) = (Cell::new(0), Cell::new(false));
    // Each call is for a new image, so each one turns to the store.
    let load = join_all((0..8).map(async |_| {
        while !done.get() {
            let name = format!("app:{}", fastrand::u64(..));
            let image = registry.push(&name, &Manifest::image(&name));
            assert_eq!(daemon.config(&image, &anonymous()).await.unwrap().entrypoint(), name);
            answered.set(answered.get() + 1);
        }
    }));
    let more = async |result| {
        let count = async || daemon.metric(OPERATIONS, &[("result", result)]).await;
        let (operations, calls) = (count().await, answered.get());
        until(result, async || count().await > operations && answered.get() > calls + 30).await;
    };

    tokio::join!(load, async {
        more("stored").await;
        valkey.query::<()>(&["FLUSHALL"]);
        more("stored").await;
        valkey.process.signal(Signal::STOP);
        more("error").await;
        valkey.stop();
        more("error").await;
        valkey.restart().await;
        until("the store to fill again", async || valkey.query::<u32>(&["DBSIZE"]) > 10).await;
        done.set(true);
    });
}

#[tokio::test]
async fn a_daemon_starts_without_its_store_and_takes_it_up_later() {
    let Some(mut valkey) = Valkey::start().await else { return };
    valkey.stop();
    let (registry, daemon) = (Registry::start(Auth::Anonymous), replica(&valkey, &[]).await);
    let image = registry.push("app:v1", &Manifest::image("/app"));
    daemon.config(&image, &anonymous()).await.unwrap();

    valkey.restart().await;
    until("a write", async || {
        daemon.fresh_config(&image, &anonymous()).await.unwrap();
        daemon.metric(OPERATIONS, &[("result", "stored")]).await > 0.
    })
    .await;
}

#[tokio::test]
async fn a_dump_shows_no_image_name_environment_value_or_credential_and_everything_expires() {
    let Some(valkey) = Valkey::start().await else { return };
    let registry = Registry::start(Auth::Bearer);
    let manifest = Image::new("/payroll").set("Env", json!(["KEY=swordfish"])).build();
    let image = registry.push_for(&["alice"], "finance/payroll:quarterly", &manifest);
    let (daemon, alice) = (replica(&valkey, &PATIENT).await, registry.login("alice"));
    let request = InvalidateRequest { image: image.clone(), identity: Some(alice.clone()) };
    daemon.client().invalidate(request).await.unwrap();
    daemon.config(&image, &alice).await.unwrap();
    daemon.tags(&registry.reference("finance/payroll"), &alice).await.unwrap();
    daemon.config(&image, &registry.login("mallory")).await.is_refused();
    written(&daemon).await;

    let keys: Vec<Vec<u8>> = valkey.query(&["KEYS", "*"]);
    assert!(keys.len() >= 3, "a grant, content and a tag list");
    for key in keys {
        let expiry: i64 = valkey.query(&[&b"PTTL"[..], &key]);
        assert_ne!(expiry, -1, "{} never expires", String::from_utf8_lossy(&key));
    }

    let (dump, requests) =
        (String::from_utf8_lossy(&valkey.dump()).into_owned(), registry.requests());
    let sent = requests.iter().filter_map(|r| Some(r.header("authorization")?.split_once(' ')?.1));
    let names =
        ["finance", "payroll", "quarterly", "swordfish", "alice", "mallory", &registry.host];
    for secret in sent.chain(names).chain([&manifest.digest()["sha256:".len()..]]) {
        assert!(!dump.contains(secret), "the dump holds {secret}");
    }
}

#[tokio::test]
async fn an_entry_copied_under_another_key_is_rejected() {
    let Some(valkey) = Valkey::start().await else { return };
    let (registry, image, first) = known(&valkey).await;
    let (alices, bob) = (snapshot(&valkey), registry.login("bob"));
    first.config(&image, &bob).await.unwrap();
    let bobs = eventually("bob's grant", async || {
        let mut keys = snapshot(&valkey).into_iter().map(|(key, _)| key);
        keys.find(|key| alices.iter().all(|(known, _)| known != key))
    });
    let bobs = bobs.await;
    drop(first);

    // Whichever of alice's entries is her grant, it does nothing for bob, who has lost access.
    registry.revoke("bob", "app");
    let mut rejected = 0.;
    for (_, value) in &alices {
        valkey.query::<()>(&["FLUSHALL"]);
        alices.iter().for_each(|(key, value)| restore(&valkey, key, value));
        restore(&valkey, &bobs, value);
        let daemon = replica(&valkey, &PATIENT).await;
        daemon.config(&image, &bob).await.is_refused();
        rejected += daemon.metric(OPERATIONS, &[("result", "rejected")]).await;
    }
    assert!(rejected >= 1.);
}

#[tokio::test]
async fn garbage_and_entries_under_another_cache_key_are_misses() {
    let Some(valkey) = Valkey::start().await else { return };
    let (registry, image, first) = known(&valkey).await;
    drop(first);
    let (alice, folder) = (registry.login("alice"), Folder::new());

    let other_key = folder.write("key", [7; 32]);
    let stranger =
        Daemon::start(&["--valkey-url", &valkey.url(), "--cache-key-file", &other_key]).await;
    assert_eq!(stranger.config(&image, &alice).await.unwrap().cache(), CacheStatus::Miss);

    for (key, _) in snapshot(&valkey) {
        valkey.query::<()>(&[&b"SET"[..], &key, b"garbage"]);
    }
    let answer = replica(&valkey, &PATIENT).await.config(&image, &alice).await.unwrap();
    assert_eq!((&*answer.entrypoint(), answer.cache()), ("/app", CacheStatus::Miss));

    let short_key =
        ["--valkey-url", &valkey.url(), "--cache-key-file", &folder.write("key", "short")];
    assert!(Daemon::builder().args(&short_key).is_rejected().await.contains("32"));
}

#[tokio::test]
async fn commands_that_valkey_refuses_are_logged_and_counted() {
    let Some(valkey) = Valkey::start().await else { return };
    let (registry, image, daemon) = known(&valkey).await;
    valkey.query::<()>(&["CONFIG", "SET", "maxmemory", "1"]);
    daemon.config(&image, &registry.login("bob")).await.unwrap();

    let line = daemon.logged("Valkey refuses commands").await;
    assert_eq!((&line["level"], &line["code"]), (&json!("WARN"), &json!("OOM")));
    assert!(daemon.metric("imgmeta_shared_cache_refusals_total", &[("code", "OOM")]).await > 0.);
}

#[tokio::test]
async fn a_huge_value_or_notice_is_not_read_whole() {
    let Some(valkey) = Valkey::start().await else { return };
    let (registry, image, first) = known(&valkey).await;
    let alice = registry.login("alice");
    let request = InvalidateRequest { image: image.clone(), identity: Some(alice.clone()) };
    first.client().invalidate(request).await.unwrap();
    written(&first).await;
    drop(first);
    let enlarge = "
        if redis.call('TYPE', KEYS[1]).ok == 'stream' then
          redis.call('XADD', KEYS[1], '*', 'v', string.rep('x', 100000000))
        else redis.call('SETRANGE', KEYS[1], 100000000, 'x') end";
    let keys: Vec<String> = valkey.query(&["KEYS", "*"]);
    for key in &keys {
        valkey.query::<()>(&["EVAL", enlarge, "1", key]);
    }

    let second = replica(&valkey, &PATIENT).await;
    let idle = second.resident_bytes();
    assert_eq!(second.config(&image, &alice).await.unwrap().cache(), CacheStatus::Miss);
    assert!(second.peak_bytes() - idle < 90 << 20, "{} after {idle}", second.peak_bytes());
}
