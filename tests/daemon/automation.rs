//! Tags, policies, watches and referrers against CNCF distribution, with crane and oras.

use std::time::Duration;

use futures::future::join_all;
use tokio::time::{Instant, sleep};
use tonic::{Code, Status, Streaming};

use crate::{
    calls::{self, Call},
    support::{
        api::{tag_policy::Rule, *},
        *,
    },
};

async fn start() -> Option<(Distribution, Daemon, Identity)> {
    let registry = Distribution::start().await?;
    let daemon = Daemon::start(&registry.flags()).await;
    let alice = registry.login("alice");
    Some((registry, daemon, alice))
}

fn policy(rule: Rule, pattern: &str, extract: &str) -> TagPolicy {
    TagPolicy {
        rule: Some(rule),
        pattern: pattern.into(),
        extract: extract.into(),
        ..Default::default()
    }
}

fn semver(range: &str) -> TagPolicy {
    policy(Rule::Semver(range.into()), "", "")
}

async fn select(
    daemon: &Daemon,
    repository: &str,
    identity: &Identity,
    policy: TagPolicy,
) -> Result<SelectTagResponse, Status> {
    let (repository, identity) = (repository.into(), Some(identity.clone()));
    let request =
        SelectTagRequest { repository, identity, policy: Some(policy), ..Default::default() };
    Ok(daemon.client().select_tag(request).await?.into_inner())
}

async fn watch(
    mut client: Client,
    image: &str,
    identity: &Identity,
    policy: Option<TagPolicy>,
    interval: u64,
) -> Streaming<WatchImageResponse> {
    let (image, identity) = (image.into(), Some(identity.clone()));
    let request = WatchImageRequest { image, identity, policy, interval: seconds(interval) };
    client.watch_image(request).await.unwrap().into_inner()
}

/// The tag and digest of the next message.
async fn change(stream: &mut Streaming<WatchImageResponse>) -> (String, String) {
    let message = next(stream).await.unwrap().unwrap();
    (message.tag, message.digest)
}

#[tokio::test]
async fn tags_equal_cranes_and_each_policy_picks_its_own() {
    let Some((registry, daemon, alice)) = start().await else { return };
    let repository = registry.reference("team/app");
    let tags = ["main-b-9", "v1.9.0", "2.0.0-rc.1", "main-a-10", "1.10.0", "Zeta"];
    for (day, tag) in tags.iter().enumerate() {
        let image = Image::new(tag).created(&format!("2020-01-0{}T00:00:00Z", 9 - day));
        registry.push(&format!("team/app:{tag}"), &image.build()).await;
    }

    let listed = registry.crane(&["ls", &repository]).await;
    let mut listed: Vec<_> = listed.lines().collect();
    listed.sort();
    assert_eq!(listed.len(), tags.len());
    assert_eq!(daemon.tags(&repository, &alice).await.unwrap(), listed);

    let [ascending, descending] = [tag_policy::Order::Ascending, tag_policy::Order::Descending];
    let (ascending, descending) = (ascending.into(), descending.into());
    for (policy, expected) in [
        (semver("1.x"), "1.10.0"),
        (semver(">=1.0.0-0"), "2.0.0-rc.1"),
        (policy(Rule::Alphabetical(ascending), "", ""), "v1.9.0"),
        (policy(Rule::Alphabetical(descending), "^main", ""), "main-a-10"),
        (policy(Rule::Numerical(ascending), r"^main-\w-(?P<n>\d+)$", "$n"), "main-a-10"),
        (policy(Rule::Created(ascending), "", ""), "main-b-9"),
    ] {
        let chosen = select(&daemon, &repository, &alice, policy).await.unwrap();
        let image = format!("{repository}:{expected}");
        let digest = registry.crane(&["digest", &image]).await;
        assert_eq!(chosen.pinned_reference, format!("{image}@{}", digest.trim()));
    }

    let none = select(&daemon, &repository, &alice, semver("3.x")).await;
    none.fails_with(Code::NotFound, "NO_MATCHING_TAG");
}

#[tokio::test]
async fn an_invalid_range_or_pattern_says_what_is_wrong_before_any_request() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), Daemon::start(&[]).await);
    for (policy, named) in [
        (semver(">=one"), "\"one\""),
        (policy(Rule::Semver("1.x".into()), "main-(", ""), "unclosed group"),
        (TagPolicy::default(), "semver"),
    ] {
        let answer = select(&daemon, &registry.reference("app"), &anonymous(), policy).await;
        let said = answer.fails_with(Code::InvalidArgument, "INVALID_REQUEST");
        assert!(said.contains(named), "{said}");
    }
    assert_eq!(registry.requests().len(), 0);
}

#[tokio::test]
async fn a_push_or_a_new_tag_reaches_a_watcher_also_across_a_registry_restart() {
    let Some((mut registry, mut daemon, alice)) = start().await else { return };
    let (old, new) = (Manifest::image("/old"), Manifest::image("/new"));
    let image = registry.push("team/app:1.0.0", &old).await;
    let repository = registry.reference("team/app");
    let mut by_tag = watch(daemon.client(), &image, &alice, None, 1).await;
    let mut by_policy = watch(daemon.client(), &repository, &alice, Some(semver("1.x")), 1).await;
    for stream in [&mut by_tag, &mut by_policy] {
        assert_eq!(change(stream).await, ("1.0.0".into(), old.digest()));
    }

    registry.crane(&["tag", &image, "1.1.0"]).await;
    assert_eq!(change(&mut by_policy).await, ("1.1.0".into(), old.digest()));

    registry.stop();
    let failed = [("status", "error")];
    until("a failed poll", async || {
        daemon.metric("imgmeta_registry_requests_total", &failed).await > 0.
    })
    .await;
    registry.restart().await;
    registry.push("team/app:1.0.0", &new).await;
    assert_eq!(change(&mut by_tag).await, ("1.0.0".into(), new.digest()));

    daemon.signal(Signal::TERM);
    for stream in [&mut by_tag, &mut by_policy] {
        assert_eq!(next(stream).await.unwrap_err().code(), Code::Unavailable);
    }
    assert!(daemon.exit().await.success());
}

#[tokio::test]
async fn five_hundred_watchers_of_one_tag_cost_one_poll() {
    let Some((registry, daemon, alice)) = start().await else { return };
    let (old, new) = (Manifest::image("/old"), Manifest::image("/new"));
    let image = registry.push("team/app:main", &old).await;
    let clients: Vec<_> = (0..5).map(|_| daemon.connect(daemon.address())).collect();
    let watchers =
        clients.iter().cycle().take(500).map(|c| watch(c.clone(), &image, &alice, None, 1));
    let mut watchers = join_all(watchers).await;
    for watcher in &mut watchers {
        assert_eq!(change(watcher).await.1, old.digest());
    }
    assert_eq!(daemon.metric("imgmeta_streams", &[]).await, 500.);

    let (began, before) = (Instant::now(), registry.access_log().len());
    sleep(Duration::from_secs(3)).await;
    registry.push("team/app:main", &new).await;
    let polls_at_push = registry.access_log().len();
    assert_eq!(change(&mut watchers[0]).await.1, new.digest());
    for watcher in &mut watchers[1..] {
        assert_eq!(change(watcher).await.1, new.digest());
    }

    let log = registry.access_log();
    assert!(polls_at_push > before, "{log:#?}");
    assert!(log[before..].iter().all(|line| line.starts_with("\"HEAD ")), "{log:#?}");
    // One poll a second, with room for jitter and for a poll at each end.
    let allowed = began.elapsed().as_secs_f64() * 1.25 + 2.;
    assert!((log.len() - before) as f64 <= allowed, "{log:#?}");

    drop(watchers);
    until("the streams to close", async || daemon.metric("imgmeta_streams", &[]).await == 0.).await;
}

#[tokio::test]
async fn invalidating_a_tag_shows_a_push_to_everyone_and_wakes_its_watchers() {
    let Some((registry, daemon, alice)) = start().await else { return };
    let (old, new) = (Manifest::image("/old"), Manifest::image("/new"));
    let (image, repository) = (registry.push("app:main", &old).await, registry.reference("app"));
    let mut watcher = watch(daemon.client(), &image, &alice, None, 3600).await;
    change(&mut watcher).await;
    daemon.config(&image, &alice).await.unwrap();
    daemon.tags(&repository, &alice).await.unwrap();

    registry.push("app:main", &new).await;
    registry.push("app:next", &new).await;
    assert_eq!(daemon.config(&image, &alice).await.unwrap().entrypoint(), "/old");
    let request = InvalidateRequest { image: image.clone(), identity: Some(registry.login("bob")) };
    daemon.client().invalidate(request).await.unwrap();

    assert_eq!(daemon.config(&image, &alice).await.unwrap().entrypoint(), "/new");
    assert_eq!(daemon.tags(&repository, &alice).await.unwrap(), ["main", "next"]);
    assert_eq!(change(&mut watcher).await.1, new.digest());
}

#[tokio::test]
async fn an_artifact_attached_with_oras_is_found_and_read() {
    const SBOM: &str = r#"{"spdxVersion": "SPDX-2.3"}"#;
    const TYPE: &str = "application/spdx+json";
    let Some(oras) = tools::find("oras") else { return };
    let Some((registry, daemon, alice)) = start().await else { return };
    let (manifest, folder) = (Manifest::multi_platform("/app"), Folder::new());
    let image = registry.push("team/app:v1", &manifest).await;
    let referrers = async || {
        let (image, identity) = (image.clone(), Some(alice.clone()));
        let request =
            ListReferrersRequest { image, identity, freshness: ask_again(), ..<_>::default() };
        daemon.client().list_referrers(request).await.unwrap().into_inner()
    };
    assert_eq!(referrers().await.referrers, []);

    folder.write("sbom.json", SBOM);
    let attach = ["attach", "--artifact-type", TYPE, "--format", "json", &image, "sbom.json"];
    let attached = registry.tool(&oras).args(&attach).current_dir(&folder).stdout().await;
    let attached: serde_json::Value = serde_json::from_str(&attached).unwrap();

    let found = referrers().await;
    assert_eq!(found.digest, manifest.digest());
    let [referrer] = &found.referrers[..] else { panic!("{found:?}") };
    assert_eq!(referrer.reference, attached["reference"]);
    assert_eq!(referrer.artifact_type, TYPE);

    let (reference, identity) = (referrer.reference.clone(), Some(alice.clone()));
    let request = GetArtifactRequest { reference, identity, ..<_>::default() };
    let artifact = daemon.client().get_artifact(request.clone()).await.unwrap().into_inner();
    assert_eq!(sha256(&artifact.raw_manifest), attached["digest"]);
    assert_eq!(artifact.blobs.iter().map(|blob| &blob.data).collect::<Vec<_>>(), [SBOM.as_bytes()]);

    let capped = daemon.client().get_artifact(GetArtifactRequest { max_bytes: 4, ..request }).await;
    capped.fails_with(Code::FailedPrecondition, "TOO_LARGE");
}

#[tokio::test]
async fn a_second_tenant_learns_nothing_through_any_call() {
    let Some((registry, daemon, alice)) = start().await else { return };
    let manifest = Manifest::image("/app");
    let artifact = Manifest::artifact("application/x.note", "note").attached_to(&manifest);
    let subject = calls::Subject {
        repository: registry.reference("team/app"),
        image: registry.push("team/app:1.0.0", &manifest).await,
        artifact: registry.push("team/app:note", &artifact).await,
    };
    let _polling = watch(daemon.client(), &subject.image, &alice, None, 1).await;

    for call in Call::WITH_AN_IDENTITY {
        call.make(daemon.client(), &subject, &alice).await.unwrap();
        for outsider in [registry.login("mallory"), anonymous()] {
            let answer = call.make(daemon.client(), &subject, &outsider).await;
            let said = match call {
                // This one succeeds in telling of the refusal.
                Call::Explain => answer.unwrap(),
                _ => answer.is_refused(),
            };
            assert!(
                !said.contains("sha256:") && !said.contains("accepted: true"),
                "{call:?}: {said}"
            );
        }
    }
}

#[tokio::test]
async fn a_watch_that_begins_in_an_outage_does_not_wait_a_whole_interval_for_its_first_state() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), Daemon::start(&[]).await);
    let manifest = Manifest::image("/app");
    let image = registry.push("app:v1", &manifest);
    registry.fail_with(503);
    let mut watcher = watch(daemon.client(), &image, &anonymous(), None, 7 * 24 * 3600).await;
    let failed = async || daemon.metric("imgmeta_lookups_total", &[("result", "error")]).await > 0.;
    until("the first poll to fail", failed).await;

    registry.clear_hook();
    assert_eq!(change(&mut watcher).await.1, manifest.digest());
}
