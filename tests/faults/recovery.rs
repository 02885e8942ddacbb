//! Known images under a hang or a full queue, and the first caller after an outage.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use futures::future::join_all;
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    sync::watch,
    time::sleep,
};

use crate::shorthand::*;

async fn learn(daemon: &Daemon, images: &[String]) {
    for image in images {
        eventually("a first answer", async || daemon.config(image, &anonymous()).await.ok()).await;
    }
}

#[tokio::test]
async fn every_known_image_gets_its_stale_answer_while_manifests_hang() {
    let (registry, daemon) =
        (Registry::start(Auth::Anonymous), daemon(&["--registry-timeout", "1s"]).await);
    let images = push_many(&registry, "app", 80);
    learn(&daemon, &images).await;
    let _gate = registry.hold(|request| request.kind == Kind::Manifest);

    let ask = |image: &String| {
        let request = GetImageConfigRequest::new(image, &anonymous());
        daemon.get_within(
            GetImageConfigRequest { freshness: ask_again(), ..request },
            Duration::from_secs(8),
        )
    };
    for answer in join_all(images.iter().map(ask)).await {
        assert_eq!(answer.unwrap().cache(), CacheStatus::Stale);
    }
}

#[tokio::test]
async fn a_caller_who_is_shed_gets_the_stale_answer_for_its_own_credential_alone() {
    let ((registry, known), daemon) = (public_image(), daemon(&["--max-pending", "1"]).await);
    daemon.config(&known, &anonymous()).await.unwrap();
    let gate = registry.hold(|_| true);
    let _waiting = look_up_all(&daemon, &push_many(&registry, "slow", 1), &anonymous());
    gate.reached_by(1).await;

    let answer = daemon.fresh_config(&known, &anonymous()).await.unwrap();
    assert_eq!(answer.cache(), CacheStatus::Stale);
    assert_names(&answer.warnings(), "--max-pending");
    daemon.config(&known, &registry.login("bob")).await.is_overloaded("--max-pending");
}

#[tokio::test]
async fn a_body_that_memory_has_no_room_for_is_refused_and_a_known_list_is_stale() {
    let ((registry, _), daemon) =
        (public_image(), daemon(&["--memory-limit", "64MiB", "--ttl", "1ms"]).await);
    let repository = registry.reference("app");
    daemon.tags(&repository, &anonymous()).await.unwrap();
    let pages = AtomicUsize::new(0);
    let rest = format!(r#","{}""#, "x".repeat(120)).repeat(100_000);
    registry.replace(move |_| {
        let page = pages.fetch_add(1, Ordering::Relaxed);
        Some((
            [("link", format!("<?page={page}>; rel=next"))],
            format!(r#"{{"tags":["t{page}"{rest}]}}"#),
        ))
    });
    assert_eq!(daemon.tags(&repository, &anonymous()).await.unwrap(), ["v1"]);
    daemon.tags(&registry.reference("other"), &anonymous()).await.is_overloaded("--memory-limit");
}

fn answer_slowly(registry: &Registry) {
    registry.hook(|_, response| async {
        sleep(Duration::from_millis(400)).await;
        response
    });
}

#[tokio::test]
async fn the_first_caller_after_refused_connections_is_answered() {
    let ((mut registry, image), daemon) = (public_image(), daemon(&[]).await);
    registry.server.stop();
    daemon.config(&image, &anonymous()).await.is_unavailable();
    daemon.logged("registry is down").await;

    answer_slowly(&registry);
    registry.server.restart();
    assert_eq!(daemon.config(&image, &anonymous()).await.unwrap().entrypoint(), "/app");
}

#[tokio::test]
async fn the_first_caller_after_a_hang_is_answered() {
    let (registry, image) = public_image();
    let daemon = daemon(&["--registry-timeout", "2s", "--plain-http", &registry.host]).await;
    let _gate = registry.hold(|_| true);
    daemon.config(&image, &anonymous()).await.is_unavailable();
    daemon.logged("registry is down").await;

    answer_slowly(&registry);
    assert_eq!(daemon.config(&image, &anonymous()).await.unwrap().entrypoint(), "/app");
}

/// Relays to `server`, and on each signal forgets the connections that it has without closing them.
async fn forgetful_firewall(server: String) -> (String, watch::Sender<()>, Arc<AtomicUsize>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (host, forget) = (listener.local_addr().unwrap().to_string(), watch::Sender::new(()));
    let (signal, connections) = (forget.clone(), Arc::<AtomicUsize>::default());
    let count = connections.clone();
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            count.fetch_add(1, Ordering::Relaxed);
            let (mut forgotten, mut server) =
                (signal.subscribe(), TcpStream::connect(&server).await.unwrap());
            tokio::spawn(async move {
                tokio::select! {
                    _ = copy_bidirectional(&mut client, &mut server) => {}
                    _ = forgotten.changed() => std::future::pending().await,
                }
            });
        }
    });
    (host, forget, connections)
}

#[tokio::test]
async fn pooled_connections_that_go_silent_cost_one_timeout_and_no_answer() {
    let registry = Registry::start(Auth::Anonymous);
    let (host, forget, connections) = forgetful_firewall(registry.host.clone()).await;
    let daemon = daemon(&["--registry-timeout", "3s", "--plain-http", &host]).await;
    let images = push_many(&registry, "app", 18);
    let images: Vec<_> = images.iter().map(|image| image.replace(&registry.host, &host)).collect();
    let gate = registry.hold(|_| true);
    let calls = look_up_all(&daemon, &images[..16], &anonymous());
    gate.reached_by(16).await;
    gate.open();
    all_succeed(calls).await;

    forget.send_replace(());
    let pooled = connections.load(Ordering::Relaxed);
    for image in &images[16..] {
        assert_eq!(daemon.config(image, &anonymous()).await.unwrap().cache(), CacheStatus::Miss);
    }
    assert!(pooled >= 16 && connections.load(Ordering::Relaxed) > pooled);
}
