//! `--cache-dir`: what outlasts a restart, for whom, and what a bad folder costs.

use std::{fs, os::unix::fs::MetadataExt};

use serde_json::json;

use crate::{
    scene::Scene,
    shared_cache::PATIENT,
    support::{api::*, *},
};

const FILE: &str = "cache-1.redb";

async fn start(folder: &Folder, flags: &[&str]) -> Daemon {
    Daemon::builder().args(&["--cache-dir", folder.root()]).args(flags).start().await
}

/// Kills the daemon outright, once its writes are done.
async fn kill(mut daemon: Daemon, registry: &Registry) {
    // A refusal waits for the disk, and so for every write before it.
    let missing = format!("{}/missing:{}", registry.host, fastrand::u64(..));
    daemon.digest(&missing, &anonymous()).await.unwrap_err();
    let mut last = -1.;
    until("writes to the folder", async || {
        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        let now =
            daemon.metric("imgmeta_disk_cache_operations_total", &[("result", "stored")]).await;
        now == std::mem::replace(&mut last, now)
    })
    .await;
    daemon.process.kill();
}

/// A private image that a killed daemon had read for alice. Bob may read it too.
async fn known() -> (Registry, String, Folder) {
    let (registry, folder) = (Registry::start(Auth::Bearer), Folder::new());
    let image =
        registry.push_for(&["alice", "bob"], "app:v1", &Manifest::multi_platform("/payroll"));
    let daemon = start(&folder, &[]).await;
    daemon.config(&image, &registry.login("alice")).await.unwrap();
    kill(daemon, &registry).await;
    (registry, image, folder)
}

#[tokio::test]
async fn a_restart_pulls_nothing_again_and_outlasts_an_outage_for_the_same_credential_alone() {
    let Some(scene) = Scene::new().await else { return };
    let (registry, folder) = (&scene.registry, Folder::new());
    let images: Vec<_> = (0..40).map(|n| scene.push("alice", &format!("app-{n}:v1"))).collect();
    scene.login(&scene.team, "login", "alice").await;
    for (n, some) in images.chunks(4).enumerate() {
        let some: Vec<_> = some.iter().map(String::as_str).collect();
        scene.deploy(&scene.team, &format!("app-{n}"), &some, &["login"]).await;
    }
    let own = pod(&scene.team, &["login"]);
    let strangers = [
        pod(&scene.other, &["login"]),
        inline(docker_config(&registry.host, "alice", "wrong")),
        anonymous(),
    ];
    let flags = ["--cache-dir", folder.root(), "--warm-rate", "1000", "--registry-timeout", "1m"];
    let first = scene.daemon(&flags).await;
    scene.settled(&first, &scene.team, 40).await;
    kill(first, registry).await;
    let sent: Vec<_> = registry
        .take_requests()
        .iter()
        .filter_map(|request| Some(request.header("authorization")?.split_once(' ')?.1.to_owned()))
        .collect();

    for (ttl, is_down) in [("1h", false), ("1s", false), ("1s", true)] {
        if is_down {
            registry.fail_with(503);
        }
        let mut daemon = scene.daemon(&[&flags[..], &["--ttl", ttl]].concat()).await;
        for (n, image) in images.iter().enumerate() {
            let answer = match is_down {
                true => daemon.fresh_config(image, &own).await.unwrap(),
                false => daemon.config(image, &own).await.unwrap(),
            };
            assert_eq!(answer.entrypoint(), format!("/app-{n}:v1"));
            assert_eq!(answer.cache() == CacheStatus::Stale, is_down);
            for stranger in strangers.iter().filter(|_| n == 0) {
                daemon.config(image, stranger).await.unwrap_err();
                daemon.config(&answer.pinned_reference, stranger).await.unwrap_err();
            }
        }
        assert_eq!(registry.count(|r| !is_down && (r.is_pull() || r.kind == Kind::Blob)), 0);
        // In the middle of its renewals.
        daemon.process.kill();
    }

    let stored = String::from_utf8_lossy(&fs::read(folder.path(FILE)).unwrap()).into_owned();
    let secrets: std::collections::BTreeSet<_> = sent.into_iter().take(8).collect();
    assert!(secrets.len() > 1);
    for secret in
        secrets.into_iter().chain([password("alice"), "app-1".into(), registry.host.clone()])
    {
        assert!(!stored.contains(&secret), "the file holds {secret}");
    }
}

#[tokio::test]
async fn a_large_config_outlasts_a_restart_too() {
    let (registry, folder) = (Registry::start(Auth::Bearer), Folder::new());
    let noise: String = std::iter::repeat_with(fastrand::alphanumeric).take(1 << 20).collect();
    let large = Image::new("/app").set("Env", json!([noise])).build();
    let (image, alice) = (registry.push_for(&["alice"], "app:v1", &large), registry.login("alice"));
    for status in [CacheStatus::Miss, CacheStatus::Hit] {
        let daemon = start(&folder, &["--memory-limit", "256MiB"]).await;
        assert_eq!(daemon.config(&image, &alice).await.unwrap().cache(), status);
        kill(daemon, &registry).await;
    }
}

#[tokio::test]
async fn content_stays_for_as_long_as_digest_calls_renew_its_grant() {
    let (registry, folder) = (Registry::start(Auth::Bearer), Folder::new());
    let image = registry.push_for(&["alice"], "app:v1", &Manifest::image("/app"));
    let alice = registry.login("alice");
    let brief = ["--ttl=1s", "--negative-ttl=1s", "--max-stale=3s"];
    let daemon = start(&folder, &brief).await;
    daemon.config(&image, &alice).await.unwrap();
    for _ in 0..45 {
        tokio::time::sleep(std::time::Duration::from_millis(200)).await;
        daemon.digest(&image, &alice).await.unwrap();
    }
    kill(daemon, &registry).await;

    // As it opens the folder, this one drops what has been unused for over seven seconds.
    let daemon = start(&folder, &brief).await;
    daemon.config(&image, &alice).await.unwrap();
    assert_eq!(registry.count(|request| request.kind == Kind::Blob), 1);
}

#[tokio::test]
async fn a_revocation_and_an_invalidation_outlast_a_restart() {
    let (registry, image, folder) = known().await;
    let (alice, bob) = (registry.login("alice"), registry.login("bob"));
    let mut daemon = start(&folder, &[]).await;
    assert_eq!(daemon.config(&image, &alice).await.unwrap().cache(), CacheStatus::Hit);
    daemon.config(&image, &bob).await.unwrap();
    registry.revoke("alice", "app");
    daemon.fresh_config(&image, &alice).await.is_refused();
    daemon.process.kill();

    registry.fail_with(503);
    let mut daemon = start(&folder, &[]).await;
    daemon.config(&image, &alice).await.unwrap_err();
    daemon.config(&image, &bob).await.unwrap();

    registry.clear_hook();
    let request = InvalidateRequest { image: image.clone(), identity: Some(bob.clone()) };
    eventually("the invalidation", async || daemon.client().invalidate(request.clone()).await.ok())
        .await;
    daemon.process.kill();
    registry.push("app:v1", &Manifest::image("/new"));
    assert_eq!(start(&folder, &[]).await.config(&image, &bob).await.unwrap().entrypoint(), "/new");
}

#[tokio::test]
async fn another_replicas_revocation_outlasts_a_restart_without_valkey() {
    let Some(mut valkey) = Valkey::start().await else { return };
    let (registry, folder) = (Registry::start(Auth::Bearer), Folder::new());
    let [revoked, kept] = ["app:v1", "other:v1"]
        .map(|name| registry.push_for(&["alice"], name, &Manifest::image("/app")));
    let (url, key, alice) = (valkey.url(), valkey.key_file(), registry.login("alice"));
    let flags = [&["--valkey-url", &url, "--cache-key-file", &key][..], &PATIENT].concat();
    let (daemon, replica) = (start(&folder, &flags).await, Daemon::start(&flags).await);
    for image in [&revoked, &kept] {
        daemon.config(image, &alice).await.unwrap();
    }
    registry.revoke("alice", "app");
    replica.fresh_config(&revoked, &alice).await.is_refused();
    registry.fail_with(503);
    until("the notice", async || daemon.config(&revoked, &alice).await.is_err()).await;
    kill(daemon, &registry).await;

    valkey.stop();
    let daemon = start(&folder, &flags).await;
    daemon.config(&kept, &alice).await.unwrap();
    daemon.config(&revoked, &alice).await.unwrap_err();
}

#[tokio::test]
async fn damaged_files_cost_a_warning_and_a_miss_and_are_replaced() {
    type Damage = fn(&mut Vec<u8>);
    let damages: [(_, Damage); 4] = [
        (FILE, |bytes| bytes.truncate(5000)),
        (FILE, |bytes| bytes.fill(b'x')),
        (FILE, |bytes| bytes.iter_mut().skip(4096).step_by(97).for_each(|byte| *byte ^= 0xff)),
        ("key", |bytes| bytes.truncate(3)),
    ];
    let suffer = async |(name, damage): (&str, Damage)| {
        let (registry, image, folder) = known().await;
        let mut bytes = fs::read(folder.path(name)).unwrap();
        damage(&mut bytes);
        folder.write(name, bytes);

        for status in [CacheStatus::Miss, CacheStatus::Hit] {
            let daemon = start(&folder, &[]).await;
            daemon.logged("the disk cache is open").await;
            let answer = daemon.config(&image, &registry.login("alice")).await.unwrap();
            assert_eq!((&*answer.entrypoint(), answer.cache()), ("/payroll", status));
            assert_eq!(daemon.process.output().contains("damaged"), status == CacheStatus::Miss);
            kill(daemon, &registry).await;
        }
    };
    futures::future::join_all(damages.map(suffer)).await;
}

#[tokio::test]
async fn a_folder_that_cannot_be_written_costs_a_warning() {
    let (registry, folder) = (Registry::start(Auth::Anonymous), Folder::new());
    let image = registry.push("app:v1", &Manifest::image("/app"));
    // Modes do not stop root, but nobody can write these.
    for path in ["/proc/self".to_owned(), folder.write("file", "") + "/cache"] {
        let daemon = Daemon::start(&["--cache-dir", &path]).await;
        assert_eq!(daemon.logged("going on without the disk cache").await["level"], "WARN");
        assert_eq!(daemon.config(&image, &anonymous()).await.unwrap().entrypoint(), "/app");
    }
}

#[tokio::test]
async fn a_revocation_that_a_full_disk_lost_is_not_undone_by_a_restart() {
    let (registry, image, folder) = known().await;
    let alice = registry.login("alice");
    let daemon = start(&folder, &[]).await;
    let pid = rustix::process::Pid::from_raw(daemon.process.id() as i32);
    let nothing = rustix::process::Rlimit { current: Some(1 << 12), maximum: None };
    rustix::process::prlimit(pid, rustix::process::Resource::Fsize, nothing).unwrap();

    registry.revoke("alice", "app");
    daemon.fresh_config(&image, &alice).await.is_refused();
    daemon.logged("going on without the disk cache").await;
    daemon.config(&image, &registry.login("bob")).await.unwrap();
    kill(daemon, &registry).await;
    start(&folder, &[]).await.config(&image, &alice).await.is_refused();
}

#[tokio::test]
async fn a_folder_in_use_is_taken_over_once_its_daemon_is_gone() {
    let (registry, image, folder) = known().await;
    let (old, new) = (start(&folder, &[]).await, start(&folder, &[]).await);
    new.logged("another daemon has it open").await;
    kill(old, &registry).await;
    new.logged("the disk cache is open").await;
    registry.fail_with(503);
    eventually("the answer", async || new.config(&image, &registry.login("alice")).await.ok())
        .await;
}

#[tokio::test]
async fn the_folder_stays_within_its_size_and_large_entries_give_way_first() {
    let (registry, image, folder) = known().await;
    let daemon = start(&folder, &["--cache-dir-size", "32MiB"]).await;
    let noise: String = std::iter::repeat_with(fastrand::alphanumeric).take(132_000).collect();
    for n in 0..140 {
        let large = Image::new(&format!("/{n}")).set("Env", json!([noise])).build();
        let large = registry.push_for(&["bob"], &format!("large:{n}"), &large);
        daemon.config(&large, &registry.login("bob")).await.unwrap();
        assert!(fs::metadata(folder.path(FILE)).unwrap().blocks() * 512 <= 32 << 20, "after {n}");
    }
    kill(daemon, &registry).await;
    let answer = start(&folder, &[]).await.config(&image, &registry.login("alice")).await;
    assert_eq!(answer.unwrap().cache(), CacheStatus::Hit);
}

/// Makes each sync wait while the file `GATE` exists, and makes `WAITING` to say so.
const SLOW_SYNC: &str = "
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>
int fdatasync(int file) {
    for (; access(GATE, F_OK) == 0; usleep(10000)) close(creat(WAITING, 0600));
    return syscall(SYS_fdatasync, file);
}";

#[tokio::test]
#[cfg(target_os = "linux")]
async fn while_a_sync_hangs_only_what_ends_access_waits_for_the_disk() {
    let Some(compiler) = tools::find("cc") else { return };
    let (registry, folder, shim) = (Registry::start(Auth::Anonymous), Folder::new(), Folder::new());
    let (gate, waiting, library) = (shim.path("gate"), shim.path("waiting"), shim.path("sync.so"));
    let mut compile = std::process::Command::new(compiler);
    compile.args([format!("-DGATE={gate:?}"), format!("-DWAITING={waiting:?}")]);
    compile.args(["-shared", "-fPIC", "-o", &library, &shim.write("sync.c", SLOW_SYNC)]);
    assert!(compile.status().unwrap().success());
    let daemon = Daemon::builder().env("LD_PRELOAD", &library);
    let daemon = daemon.args(&["--cache-dir", folder.root()]).start().await;
    // A static build, such as a release, loads no library.
    let loaded = fs::read_to_string(format!("/proc/{}/maps", daemon.process.id())).unwrap();
    if !loaded.contains("libc.so") {
        return;
    }
    let timeouts =
        async || daemon.metric("imgmeta_disk_cache_operations_total", &[("result", "error")]).await;

    shim.write("gate", "");
    for name in ["first:v1", "second:v1"] {
        let image = registry.push(name, &Manifest::image("/app"));
        assert_eq!(daemon.config(&image, &anonymous()).await.unwrap().cache(), CacheStatus::Miss);
        until("a sync", async || fs::exists(&waiting).unwrap()).await;
    }
    assert_eq!(timeouts().await, 0.);

    daemon.digest(&registry.reference("missing:v1"), &anonymous()).await.unwrap_err();
    until("the refusal's wait for the disk", async || timeouts().await > 0.).await;
}
