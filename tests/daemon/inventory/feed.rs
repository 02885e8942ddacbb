//! `WatchDigests`: each digest once, short pods, and resuming.

use watch_digests_response::Event as FeedEvent;

use super::*;

/// An open feed, and the last cursor that it gave.
struct Feed {
    stream: Streaming<WatchDigestsResponse>,
    cursor: String,
}

impl Feed {
    async fn open(daemon: &Daemon, namespace: &str, cursor: &str) -> Self {
        let request = WatchDigestsRequest {
            namespace: namespace.into(),
            cursor: cursor.into(),
            filter: None,
        };
        let stream = daemon.client().watch_digests(request).await.unwrap().into_inner();
        Self { stream, cursor: cursor.into() }
    }

    async fn next(&mut self) -> WatchDigestsResponse {
        let message = next(&mut self.stream).await.unwrap().unwrap();
        self.cursor.clone_from(&message.cursor);
        message
    }

    /// The digests and other events that come before `last`, which is one or the other.
    async fn before(&mut self, last: &str) -> Vec<String> {
        let mut seen = Vec::new();
        loop {
            let message = self.next().await;
            let name = match message.event() {
                FeedEvent::Digest => message.digest,
                event => event.as_str_name().to_owned(),
            };
            if name == last {
                return seen;
            }
            seen.push(name);
        }
    }
}

const SYNCED: &str = "EVENT_SYNCED";
const NOTHING: [&str; 0] = [];

impl Scene {
    /// Pushes an image for alice, and gives its name and digest.
    fn push_digest(&self, name: &str) -> (String, String) {
        let image = Manifest::multi_platform(name);
        (self.registry.push_for(&["alice"], name, &image), image.digest())
    }

    /// A pod in `team` that is deleted at once. With `ran`, a kubelet first reports that it has
    /// finished, and never that it runs.
    async fn short_pod(&self, name: &str, image: &str, ran: Option<&str>) {
        let pod = objects::workload("Pod", &self.team, name, pod_spec(&[image], &["pull"]));
        self.cluster.apply(&pod).await;
        if let Some(digest) = ran {
            let mut pod = objects::object("Pod", &self.team, name);
            pod["status"] = json!({"phase": "Succeeded", "containerStatuses": [{
                "name": "c0", "image": image, "imageID": format!("example.com/any@{digest}"),
                "ready": false, "restartCount": 0, "state": {"terminated": {"exitCode": 0}},
            }]});
            self.cluster.apply_to(&pod, "/status").await;
        }
        self.cluster.delete("Pod", &self.team, name).await;
    }
}

#[tokio::test]
async fn a_short_pods_digest_is_sent_and_pods_in_turn_send_it_once() {
    let Some(scene) = Scene::new().await else { return };
    scene.login(&scene.team, "pull", "alice").await;
    let [(job, job_digest), (last, last_digest)] =
        ["job:1", "job:2"].map(|it| scene.push_digest(it));
    // Nothing reads a live binding here, so each digest must come from its pod's end.
    let daemon = scene.daemon(&["--no-warm"]).await;
    let mut feed = Feed::open(&daemon, "", "").await;
    assert_eq!(feed.before(SYNCED).await, NOTHING);

    scene.short_pod("first", &job, None).await;
    let message = feed.next().await;
    assert_eq!((&message.digest, message.ended), (&job_digest, true));
    let binding = message.binding.unwrap();
    assert_eq!((binding.status(), &binding.image), (BindingStatus::Ready, &job));
    assert_eq!(binding.workload.unwrap().name, "first");

    let platform = Manifest::multi_platform("job:1").children[0].digest();
    for (name, ran) in [("second", &job_digest), ("third", &platform)] {
        scene.short_pod(name, &job, Some(ran)).await;
    }
    // The node ran its own older copy, so what the tag names now was never run.
    let older = sha256("older");
    scene.short_pod("fourth", &last, Some(&older)).await;
    assert_eq!(feed.before(&older).await, NOTHING);
    scene.short_pod("fifth", &last, None).await;
    assert_eq!(feed.before(&last_digest).await, NOTHING);
}

#[tokio::test]
async fn a_reader_resumes_from_any_cursor_with_no_gap_or_is_told_to_start_again() {
    let Some(scene) = Scene::new().await else { return };
    let team = &scene.team;
    scene.login(team, "pull", "alice").await;
    let [a, b, brief, new] = ["a:1", "b:1", "brief:1", "new:1"].map(|it| scene.push_digest(it));
    for (name, image) in [("a", &a.0), ("b", &b.0), ("c", &a.0)] {
        scene.deploy(team, name, &[image], &["pull"]).await;
    }
    let daemon = scene.daemon(&[]).await;
    scene.settled(&daemon, team, 3).await;
    let mut feed = Feed::open(&daemon, team, "").await;
    let first = feed.next().await;
    assert_eq!((&first.digest, first.ended), (&a.1, false));
    assert_eq!(feed.before(SYNCED).await, [&*b.1]);
    let Feed { cursor: last, stream } = feed;
    drop(stream);

    scene.short_pod("brief", &brief.0, Some(&brief.1)).await;
    scene.deploy(team, "new", &[&new.0], &["pull"]).await;
    scene.settled(&daemon, team, 4).await;
    let saved_in_a_file = format!("\u{feff}{}\r\n", first.cursor);
    for (cursor, mut expected) in [
        (&last, vec![&*brief.1, &new.1, SYNCED]),
        (&saved_in_a_file, vec![&*b.1, &brief.1, &new.1, SYNCED]),
    ] {
        let mut feed = Feed::open(&daemon, team, cursor).await;
        while !expected.is_empty() {
            let message = feed.next().await;
            let name = if message.event() == FeedEvent::Synced { SYNCED } else { &message.digest };
            let position = expected.iter().position(|expected| *expected == name);
            expected.remove(position.unwrap_or_else(|| panic!("{message:?}")));
        }
        assert_eq!(Feed::open(&daemon, team, &feed.cursor).await.before(SYNCED).await, NOTHING);
    }

    let restarted = scene.daemon(&[]).await;
    scene.settled(&restarted, team, 4).await;
    for (daemon, namespace) in [(&restarted, team.as_str()), (&daemon, "")] {
        let again = Feed::open(daemon, namespace, &last).await.before(SYNCED).await;
        assert_eq!(again, ["EVENT_RESET", &a.1, &b.1, &new.1]);
    }
    let request = WatchDigestsRequest { cursor: "12".into(), ..Default::default() };
    let refusal = daemon.client().watch_digests(request).await.unwrap_err();
    assert_eq!(refusal.message(), "cursor did not come from WatchDigests");
}

#[tokio::test]
async fn a_digest_comes_with_a_binding_that_can_read_it_as_soon_as_there_is_one() {
    let Some(scene) = Scene::new().await else { return };
    let team = &scene.team;
    scene.login(team, "pull", "alice").await;
    let [shared, locked] = ["shared:1", "locked:1"].map(|it| scene.push_digest(it));
    for (name, (image, digest)) in [("a", &shared), ("b", &locked)] {
        let owner = scene.deploy(team, name, &[image], &["absent"]).await;
        scene.run_pod(&owner, &format!("{name}-0"), running(digest)).await;
    }
    scene.deploy(team, "z", &[&shared.0], &["pull"]).await;
    let daemon = scene.daemon(&[]).await;
    scene.settled(&daemon, team, 3).await;
    let mut feed = Feed::open(&daemon, team, "").await;
    let summary = |message: WatchDigestsResponse| {
        let binding = message.binding.unwrap();
        (message.digest, binding.workload.unwrap().name, binding.failure.is_some())
    };
    assert_eq!(summary(feed.next().await), (shared.1, "z".into(), false));
    assert_eq!(summary(feed.next().await), (locked.1.clone(), "b".into(), true));
    assert_eq!(feed.before(SYNCED).await, NOTHING);

    scene.login(team, "absent", "alice").await;
    assert_eq!(summary(feed.next().await), (locked.1, "b".into(), false));
}

#[tokio::test]
async fn a_reader_is_told_of_a_gap_in_its_own_namespace_and_of_no_others() {
    let Some(scene) = Scene::new().await else { return };
    let (team, other) = (&scene.team, &scene.other);
    scene.login(team, "pull", "alice").await;
    let (image, digest) = scene.push_digest("job:1");
    let daemon = scene.daemon(&["--no-warm"]).await;
    let mut cursors = Vec::new();
    for namespace in [team, other] {
        let mut feed = Feed::open(&daemon, namespace, "").await;
        feed.before(SYNCED).await;
        cursors.push(feed.cursor);
    }

    scene.short_pod("early", &image, None).await;
    // More than the log holds. No name parses, so that no registry is asked.
    for pod in 0..8 {
        let images = Vec::from_iter((0..500).map(|n| format!("{pod}-{n}-{}", "X".repeat(700))));
        let spec = pod_spec(&Vec::from_iter(images.iter().map(String::as_str)), &[]);
        scene.cluster.apply(&objects::workload("Pod", other, "flood", spec)).await;
        scene.cluster.delete("Pod", other, "flood").await;
    }
    scene.cluster.apply(&objects::workload("Pod", other, "marker", pod_spec(&["X"], &[]))).await;
    crate::scene::bound(&daemon, other, &["Pod/marker/c0"]).await;

    let seen = Feed::open(&daemon, team, &cursors[0]).await.before(&digest).await;
    assert!(seen.iter().all(|event| event == SYNCED), "{seen:?}");
    let seen = Feed::open(&daemon, other, &cursors[1]).await.before("EVENT_GAP").await;
    assert!(seen.iter().all(|event| event == SYNCED), "{seen:?}");
}

#[tokio::test]
async fn a_pod_that_reported_nothing_and_whose_image_cannot_be_read_is_a_gap() {
    let Some(scene) = Scene::new().await else { return };
    scene.login(&scene.team, "pull", "alice").await;
    let (image, digest) = scene.push_digest("job:1");
    let daemon = scene.daemon(&["--no-warm"]).await;
    let mut feed = Feed::open(&daemon, &scene.team, "").await;
    feed.before(SYNCED).await;

    let of_bob = scene.push("bob", "other:1");
    scene.short_pod("refused", &of_bob, None).await;
    assert_eq!(feed.before("EVENT_GAP").await, NOTHING);

    scene.registry.fail_with(503);
    scene.short_pod("silent", &image, None).await;
    assert_eq!(feed.before("EVENT_GAP").await, NOTHING);
    scene.short_pod("reported", &image, Some(&digest)).await;
    let message = feed.next().await;
    assert_eq!(message.digest, digest);
    assert_eq!(message.binding.unwrap().failure.unwrap().reason, "REGISTRY_UNAVAILABLE");
}

#[tokio::test]
async fn a_digest_that_was_only_run_comes_again_from_another_repository() {
    let Some(scene) = Scene::new().await else { return };
    scene.login(&scene.team, "pull", "alice").await;
    let [(lacking, _), (same_repository, _), (holding, digest), (last, last_digest)] =
        ["copy:1", "copy:2", "app:1", "last:1"].map(|it| scene.push_digest(it));
    let daemon = scene.daemon(&["--no-warm"]).await;
    let mut feed = Feed::open(&daemon, &scene.team, "").await;
    feed.before(SYNCED).await;

    for (name, image) in
        [("a", &lacking), ("b", &same_repository), ("c", &holding), ("d", &lacking)]
    {
        scene.short_pod(name, image, Some(&digest)).await;
    }
    scene.short_pod("e", &last, None).await;
    let mut images = Vec::new();
    loop {
        let message = feed.next().await;
        if message.digest == last_digest {
            break;
        }
        // A pod may also be seen before it has a status, with the digest that its tag names.
        if message.digest == digest {
            images.push(message.binding.unwrap().image);
        }
    }
    // Living pods and ended ones are read side by side, so any of them may be seen first.
    images.sort();
    assert!(
        images == [holding.clone(), lacking] || images == [holding, same_repository],
        "{images:?}"
    );
}
