//! Replicas that tell each other of invalidations, with no Valkey between them.

use serde_json::json;

use super::client::*;
use crate::support::{api::*, *};

/// Two replicas' settings, and an image whose tag will move.
struct Pair {
    registry: Registry,
    image: String,
    addresses: [String; 2],
    folder: Folder,
}

impl Pair {
    fn new() -> Self {
        let registry = Registry::start(Auth::Bearer);
        let image = publish(&registry, "app:1", &Manifest::image("/old"));
        let addresses = [(); 2].map(|()| format!("127.0.0.1:{}", free_port()));
        Self { registry, image, addresses, folder: Folder::new() }
    }

    /// As in a Service, each replica finds itself too.
    async fn start(&self, n: usize, key: u8) -> Daemon {
        let daemon = Daemon::builder()
            .args(&LISTEN)
            .args(&["--listen", &self.addresses[n], "--ttl", "1h"])
            .args(&["--replicas", &self.addresses.join(",")])
            .args(&["--cache-key-file", &self.folder.write(&format!("key{n}"), [key; 32])])
            .args(&["--cache-dir", &self.folder.path(&format!("cache{n}"))])
            .args(&["--push-token-file", &self.folder.write(&format!("token{n}"), TOKEN)]);
        daemon.start().await
    }

    async fn entrypoint(&self, daemon: &Daemon) -> String {
        daemon.config(&self.image, &anonymous()).await.unwrap().entrypoint()
    }

    async fn move_tag_and_invalidate(&self, daemon: &Daemon, entrypoint: &str) {
        self.registry.push("app:1", &Manifest::image(entrypoint));
        let request = InvalidateRequest { image: self.image.clone(), identity: Some(anonymous()) };
        daemon.client().invalidate(request).await.unwrap();
    }
}

#[tokio::test]
async fn an_invalidation_reaches_the_other_replica_and_is_not_sent_back() {
    let pair = Pair::new();
    let daemons = [pair.start(0, 1).await, pair.start(1, 1).await];
    for (called, other, entrypoint) in [(0, 1, "/second"), (1, 0, "/third")] {
        pair.entrypoint(&daemons[other]).await;
        pair.move_tag_and_invalidate(&daemons[called], entrypoint).await;
        assert_eq!(pair.entrypoint(&daemons[other]).await, entrypoint);
        assert_eq!(pair.entrypoint(&daemons[called]).await, entrypoint);
    }

    pair.registry.take_requests();
    tokio::time::sleep(std::time::Duration::from_secs(3)).await;
    for daemon in &daemons {
        assert_eq!(pair.entrypoint(daemon).await, "/third");
    }
    assert_eq!(pair.registry.requests().len(), 0);
}

#[tokio::test]
async fn a_push_event_for_many_tags_wakes_the_other_replicas_watcher() {
    let pair = Pair::new();
    let (first, second) = (pair.start(0, 1).await, pair.start(1, 1).await);
    let image = pair.image.clone();
    let request = WatchImageRequest { image, interval: seconds(3600), ..Default::default() };
    let mut changes = second.client().watch_image(request).await.unwrap().into_inner();
    next(&mut changes).await.unwrap();

    let new = Manifest::image("/new");
    pair.registry.push("app:1", &new);
    let http = Http::plain(&first).with_token(TOKEN);
    let tags: Vec<_> = (0..32).map(|n| n.to_string()).collect();
    for repository in ["before", "app"] {
        let event =
            json!({"docker_url": pair.registry.reference(repository), "updated_tags": tags});
        assert_eq!(http.post("/push/quay", &event).await.0, 200);
    }
    assert_eq!(next(&mut changes).await.unwrap().unwrap().digest, new.digest());
    assert!(!first.process.output().contains("refuses the message"));
}

#[tokio::test]
async fn a_replica_that_was_down_is_told_once_it_is_back() {
    let pair = Pair::new();
    let (first, mut second) = (pair.start(0, 1).await, pair.start(1, 1).await);
    assert_eq!(pair.entrypoint(&second).await, "/old");
    second.process.kill();

    pair.move_tag_and_invalidate(&first, "/new").await;
    assert_eq!(first.logged("cannot tell a replica").await["address"], pair.addresses[1]);
    // Its disk still holds a fresh grant for the old digest.
    let second = pair.start(1, 1).await;
    until("the invalidation", async || pair.entrypoint(&second).await == "/new").await;
}

#[tokio::test]
async fn a_daemon_with_another_key_is_not_heard() {
    let pair = Pair::new();
    let (stranger, replica) = (pair.start(0, 2).await, pair.start(1, 1).await);
    pair.entrypoint(&replica).await;
    pair.move_tag_and_invalidate(&stranger, "/new").await;
    stranger.logged("the same --cache-key-file").await;
    assert_eq!(pair.entrypoint(&replica).await, "/old");
}

#[tokio::test]
async fn replicas_need_a_key_and_a_port() {
    let keyless = Daemon::builder().args(&["--replicas", "localhost:50051"]);
    assert!(keyless.is_rejected().await.contains("--cache-key-file"));
    let portless = Daemon::builder().args(&["--replicas", "localhost"]);
    assert!(portless.is_rejected().await.contains("expected HOST:PORT"));
}
