//! `WatchImage` across outages, rotation, refusals and readers that do not read.

use tonic::{Streaming, transport::Endpoint};

use crate::shorthand::*;

async fn change(stream: &mut Streaming<WatchImageResponse>) -> WatchImageResponse {
    next(stream).await.unwrap().unwrap()
}

/// Waits for two more polls, of which the second began after this call.
async fn polls_go_by(daemon: &Daemon) {
    let polls = async || daemon.metric("imgmeta_lookups_total", &[("rpc", "WatchImage")]).await;
    let before = polls().await;
    until("two polls", async || polls().await >= before + 2.).await;
}

#[tokio::test]
async fn a_watch_outlives_each_outage_and_then_sends_only_what_changed() {
    // With no stale answer to hide them, the failures reach the stream.
    let ((registry, image), daemon) = (public_image(), daemon(&["--max-stale", "0s"]).await);
    registry.fail_with(503);
    let mut stream = daemon.watch(&image, &anonymous(), None).await.unwrap();
    polls_go_by(&daemon).await;
    registry.clear_hook();
    assert_eq!(change(&mut stream).await.digest, Manifest::image("/app").digest());
    // The last try after a failing HEAD is a GET. From here on, no poll may need one.
    registry.take_requests();

    registry.replace(|_| Some(too_many_requests("1")));
    polls_go_by(&daemon).await;
    registry.clear_hook();
    polls_go_by(&daemon).await;
    let new = Manifest::image("/new");
    registry.push("app:v1", &new);
    assert_eq!(change(&mut stream).await.digest, new.digest());
    assert_eq!(registry.count(|request| request.kind != Kind::Ping && !request.is_head()), 0);
}

#[tokio::test]
async fn a_watch_follows_a_rotated_secret_and_ends_when_it_is_deleted() {
    let Some(team) = Team::new().await else { return };
    let (cluster, namespace) = (&team.cluster, &team.namespace);
    let (registry, image) = private_image(Auth::Basic);
    cluster.pull_secret(namespace, "pull", &registry.docker_config("alice")).await;
    let daemon = team.daemon(&registry, &["--no-watch", "--secret-ttl", "100ms"]).await;
    let mut stream = daemon.watch(&image, &pod(namespace, &["pull"]), None).await.unwrap();
    change(&mut stream).await;

    cluster.pull_secret(namespace, "pull", &registry.docker_config("bob")).await;
    until("the new login", async || registry.count(|request| request.is_from("bob")) > 0).await;
    registry.revoke("alice", "app");
    let new = Manifest::image("/new");
    registry.push("app:v1", &new);
    assert_eq!(change(&mut stream).await.digest, new.digest());

    cluster.delete("Secret", namespace, "pull").await;
    next(&mut stream).await.is_refused();
}

#[tokio::test]
async fn a_revoked_watcher_learns_nothing_from_anothers_poll() {
    let ((registry, image), daemon) = (private_image(Auth::Bearer), daemon(&[]).await);
    let mut alice = daemon.watch(&image, &registry.login("alice"), None).await.unwrap();
    let mut bob = daemon.watch(&image, &registry.login("bob"), None).await.unwrap();
    assert_eq!(change(&mut alice).await.digest, change(&mut bob).await.digest);

    registry.revoke("alice", "app");
    let new = Manifest::image("/new");
    registry.push("app:v1", &new);
    assert_eq!(change(&mut bob).await.digest, new.digest());
    next(&mut alice).await.is_refused();
}

#[tokio::test]
async fn a_policy_watch_waits_for_a_first_match_and_outlives_a_tag_deleted_under_it() {
    let ((registry, _), daemon) = (public_image(), daemon(&[]).await);
    let repository = registry.reference("app");
    let mut stream = daemon.watch(&repository, &anonymous(), Some(semver("1.x"))).await.unwrap();
    polls_go_by(&daemon).await;
    registry.push("app:1.0.0", &Manifest::image("/app"));
    assert_eq!(change(&mut stream).await.tag, "1.0.0");

    // Listed, but gone by the time that its digest is asked for.
    registry.replace(|request| (request.reference == "1.1.0").then(|| status(404)));
    registry.push("app:1.1.0", &Manifest::image("/app"));
    until("its poll", async || registry.count(|request| request.reference == "1.1.0") > 0).await;
    registry.push("app:1.2.0", &Manifest::image("/app"));
    assert_eq!(change(&mut stream).await.tag, "1.2.0");
}

#[tokio::test]
async fn a_reader_that_takes_nothing_holds_up_nobody_and_catches_up_later() {
    let ((registry, image), daemon) = (public_image(), daemon(&[]).await);
    // A window smaller than one message stalls the stream at once.
    let endpoint = Endpoint::from_shared(format!("http://{}", daemon.address())).unwrap();
    let mut narrow = client(endpoint.initial_stream_window_size(16).connect_lazy(), None);
    let request =
        WatchImageRequest { image: image.clone(), interval: seconds(1), ..Default::default() };
    let mut slow = narrow.watch_image(request).await.unwrap().into_inner();
    let mut prompt = daemon.watch(&image, &anonymous(), None).await.unwrap();

    let mut latest = change(&mut prompt).await.digest;
    for entrypoint in ["/second", "/third"] {
        registry.push("app:v1", &Manifest::image(entrypoint));
        latest = change(&mut prompt).await.digest;
        assert_eq!(latest, Manifest::image(entrypoint).digest());
    }
    while change(&mut slow).await.digest != latest {}
}
