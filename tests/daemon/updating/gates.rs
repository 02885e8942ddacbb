//! `SelectTag` and `WatchImage` from an image in use, and what a candidate must pass.

use std::time::SystemTime;

use http::StatusCode;
use tonic::{Code, Status};

use super::*;
use crate::support::api::{
    SelectTagRequest, SelectTagResponse, TagPolicy, WatchImageRequest, ask_again, next, seconds,
    tag_policy::{Level, Order, Rule},
};

const DAY: u64 = 24 * 3600;

fn level(level: Level) -> TagPolicy {
    TagPolicy { rule: Some(Rule::Level(level.into())), ..Default::default() }
}

fn by_build_time() -> TagPolicy {
    TagPolicy { rule: Some(Rule::Created(Order::Ascending.into())), ..Default::default() }
}

impl Project {
    async fn daemon(&self, flags: &[&str]) -> Daemon {
        Daemon::start(&[&["--plain-http", &self.registry.host][..], flags].concat()).await
    }

    fn request(&self, image: &str, policy: TagPolicy) -> SelectTagRequest {
        let image = self.registry.reference(image);
        SelectTagRequest {
            image,
            policy: Some(policy),
            freshness: ask_again(),
            ..Default::default()
        }
    }
}

async fn select(daemon: &Daemon, request: SelectTagRequest) -> Result<SelectTagResponse, Status> {
    Ok(daemon.client().select_tag(request).await?.into_inner())
}

fn passed_over(choice: &SelectTagResponse) -> Vec<String> {
    choice.passed_over.iter().map(|one| format!("{} {}", one.tag, one.reason)).collect()
}

#[tokio::test]
async fn a_level_keeps_the_variant_and_never_goes_backwards() {
    let project = Project::new();
    project.push(
        "node",
        &["20.9.0-alpine", "20.9.1-alpine", "20.11.0-alpine", "21.0.0-alpine", "20.11.1", "latest"],
    );
    let daemon = project.daemon(&[]).await;
    for (current, step, expected) in [
        ("20.9.0-alpine", Level::Digest, "20.9.0-alpine"),
        ("20.9.0-alpine", Level::Patch, "20.9.1-alpine"),
        ("20.9.0-alpine", Level::Minor, "20.11.0-alpine"),
        ("20.9.0-alpine", Level::Major, "21.0.0-alpine"),
        ("20.10.0-alpine", Level::Minor, "20.11.0-alpine"),
        ("21.0.0-alpine", Level::Major, "21.0.0-alpine"),
        ("latest", Level::Major, "latest"),
    ] {
        let request = project.request(&format!("node:{current}"), level(step));
        let choice = select(&daemon, request).await.unwrap();
        assert_eq!((&*choice.tag, choice.newer), (expected, expected != current));
        assert_eq!(choice.digest, digest_of(expected));
        assert_eq!(choice.warnings().contains("not compared"), current == "20.10.0-alpine");
    }

    let beyond = project.request("node:22.0.0-alpine", level(Level::Major));
    select(&daemon, beyond).await.fails_with(Code::NotFound, "IMAGE_NOT_FOUND");
    let repository = project.registry.reference("node");
    let no_tag =
        SelectTagRequest { repository, policy: Some(level(Level::Minor)), ..Default::default() };
    let message =
        select(&daemon, no_tag).await.fails_with(Code::InvalidArgument, "INVALID_REQUEST");
    assert_has(&message, &["the image in use"]);
}

#[tokio::test]
async fn each_gate_names_what_it_passed_over_and_no_losers_config_is_read() {
    let project = Project::new();
    let registry = &project.registry;
    project.push("app", &["1.0.0", "1.1.0", "1.2.0", "1.3.0", "1.7.0", "1.8.0"]);
    let mut half_pushed = Manifest::multi_platform("1.4.0");
    half_pushed.children.pop();
    registry.push("app:1.4.0", &half_pushed);
    registry.push("app:1.5.0", &Manifest::artifact("application/x.chart", "chart"));
    let amd64_alone = Manifest::image("1.6.0");
    registry.push("app:1.6.0", &Manifest::index([amd64_alone.clone()]));
    registry.replace(|request| (request.reference == "1.7.0").then_some(StatusCode::FORBIDDEN));
    let daemon = project.daemon(&[]).await;
    let policy = TagPolicy { exclude: vec![r"^1\.8".into()], ..level(Level::Minor) };

    let choice = select(&daemon, project.request("app:1.0.0", policy.clone())).await.unwrap();
    assert_eq!(choice.tag, "1.3.0");
    assert_eq!(
        passed_over(&choice),
        [
            "1.8.0 EXCLUDED",
            "1.7.0 NOT_PULLABLE",
            "1.6.0 PLATFORM_MISSING",
            "1.5.0 NOT_PULLABLE",
            "1.4.0 NOT_PULLABLE"
        ]
    );
    assert_has(&choice.passed_over[2].message, &["linux/arm64", "--platforms"]);
    let untouched = ["1.8.0".to_owned(), "1.2.0".to_owned(), sha256(amd64_alone.config())];
    assert_eq!(registry.count(|request| untouched.contains(&request.reference)), 0);

    let request =
        SelectTagRequest { runners_up: 5, ..project.request("app:1.0.0", policy.clone()) };
    let runners_up = select(&daemon, request).await.unwrap().runners_up;
    assert_eq!(Vec::from_iter(runners_up.iter().map(|one| &*one.tag)), ["1.2.0", "1.1.0"]);

    let on_amd64 = project.daemon(&["--platforms", "linux/amd64"]).await;
    assert_eq!(select(&on_amd64, project.request("app:1.0.0", policy)).await.unwrap().tag, "1.6.0");
}

#[tokio::test]
async fn an_outage_leads_to_no_older_tag() {
    let project = Project::new();
    project.push("app", &["1.0.0", "1.1.0", "1.2.0"]);
    project
        .registry
        .replace(|request| (request.reference == "1.2.0").then_some(StatusCode::BAD_GATEWAY));
    let daemon = project.daemon(&[]).await;
    let answer = select(&daemon, project.request("app:1.0.0", level(Level::Minor))).await;
    answer.fails_with(Code::Unavailable, "REGISTRY_UNAVAILABLE");
}

#[tokio::test]
async fn a_pin_follows_its_tag_only_to_an_image_that_passes() {
    let project = Project::new();
    let first = Manifest::multi_platform("first");
    project.registry.push("app:stable", &first);
    let daemon = project.daemon(&[]).await;
    let from = async |digest: String| {
        let request = project.request(&format!("app:stable@{digest}"), level(Level::Digest));
        select(&daemon, request).await.unwrap()
    };
    assert!(!from(first.digest()).await.newer);
    assert!(!from(first.children[1].digest()).await.newer);

    project.registry.push("app:stable", &Manifest::image("amd64 alone"));
    let held = from(first.digest()).await;
    assert_eq!((held.newer, &held.digest), (false, &first.digest()));
    assert_eq!(passed_over(&held), ["stable PLATFORM_MISSING"]);

    project.push("app", &["stable"]);
    let moved = from(first.digest()).await;
    assert_eq!((moved.newer, moved.digest), (true, digest_of("stable")));
    assert_eq!(project.registry.count(|request| request.kind == Kind::Tags), 0);
}

#[tokio::test]
async fn a_build_time_counts_only_for_a_tag_that_was_not_seen_to_arrive() {
    let project = Project::new();
    let push = |tag: &str, built: &str| {
        project.registry.push(&format!("app:{tag}"), &Image::new(tag).created(built).build());
    };
    push("1.0.0", "2020-01-01T00:00:00Z");
    push("1.1.0", "2020-02-01T00:00:00Z");
    push("1.2.0", "1970-01-01T00:00:00Z");
    push("1.3.0", &prost_types::Timestamp::from(SystemTime::now()).to_string());
    let daemon = project.daemon(&[]).await;
    let at_least = async |age: u64| {
        let policy = TagPolicy { min_age: seconds(age), ..level(Level::Minor) };
        select(&daemon, project.request("app:1.0.0", policy)).await.unwrap()
    };
    let choice = at_least(DAY).await;
    assert_eq!(passed_over(&choice), ["1.3.0 TOO_NEW", "1.2.0 TOO_NEW"]);
    assert_eq!((&*choice.tag, &*choice.age.unwrap().source), ("1.1.0", "BUILD_TIME"));

    // A new tag and a moved one, which both claim to be old.
    push("1.4.0", "2020-03-01T00:00:00Z");
    push("1.1.0", "2020-02-02T00:00:00Z");
    let choice = at_least(DAY).await;
    assert_eq!((&*choice.tag, choice.newer), ("1.0.0", false));
    assert_has(&choice.passed_over[0].message, &["first seen"]);

    let aged = eventually("1.4.0 to age", async || {
        Some(at_least(1).await).filter(|choice| choice.tag == "1.4.0")
    });
    assert_eq!(aged.await.age.unwrap().source, "FIRST_SEEN");
}

#[tokio::test]
async fn a_watch_moves_on_from_the_image_in_use() {
    let project = Project::new();
    project.push("db", &["16.3", "17.0"]);
    let daemon = project.daemon(&[]).await;
    let request = WatchImageRequest {
        image: project.registry.reference("db:16.3"),
        policy: Some(level(Level::Minor)),
        interval: seconds(1),
        identity: None,
    };
    let mut changes = daemon.client().watch_image(request).await.unwrap().into_inner();
    let first = next(&mut changes).await.unwrap().unwrap();
    assert_eq!((&*first.tag, first.newer), ("16.3", false));
    project.push("db", &["16.10"]);
    let second = next(&mut changes).await.unwrap().unwrap();
    assert_eq!((&*second.tag, second.newer), ("16.10", true));
}

#[tokio::test]
async fn build_times_rank_many_tags_and_each_config_is_read_once() {
    let project = Project::new();
    for n in 0..300 {
        let year = if n == 77 { 2021 } else { 2020 };
        let image = Image::new(&n.to_string()).created(&format!("{year}-01-01T00:00:00Z"));
        project.registry.push(&format!("app:build-{n}"), &image.build());
    }
    let daemon = project.daemon(&[]).await;
    for _ in 0..2 {
        let choice = select(&daemon, project.request("app:build-0", by_build_time())).await;
        assert_eq!(choice.unwrap().tag, "build-77");
    }
    assert_eq!(project.registry.count(|request| request.kind == Kind::Blob), 300);
}

/// The cases hold the answers of Argo CD Image Updater's own code, under `newest-build`.
#[tokio::test]
async fn build_times_pick_what_argo_picks() {
    let project = Project::new();
    let daemon = project.daemon(&[]).await;
    for (n, line) in include_str!("../../cases/argo.jsonl").lines().enumerate() {
        let case: Value = serde_json::from_str(line).unwrap();
        for (tag, year) in case["built"].as_object().unwrap() {
            let image = Image::new(tag).created(&format!("{year}-01-01T00:00:00Z")).build();
            project.registry.push(&format!("case-{n}:{tag}"), &image);
        }
        let policy = TagPolicy {
            pattern: case["pattern"].as_str().unwrap_or_default().into(),
            exclude: serde_json::from_value(case["exclude"].clone()).unwrap_or_default(),
            ..by_build_time()
        };
        let repository = project.registry.reference(&format!("case-{n}"));
        let request = SelectTagRequest { repository, policy: Some(policy), ..Default::default() };
        let choice = select(&daemon, request).await.ok().map(|choice| choice.tag);
        assert_eq!(choice.as_deref(), case["argo"].as_str(), "{case}");
    }
}

#[tokio::test]
async fn the_tags_command_takes_a_level_and_tells_what_it_passed_over() {
    let project = Project::new();
    project.push("app", &["v1.0", "v1.1", "v1.2", "v1.3"]);
    let image = project.registry.reference("app:v1.0");
    let flags = ["--level", "minor", "--exclude", "3$", "--runners-up", "1"];
    let command = Cli::new(&["tags", &image, "--plain-http", &project.registry.host]);
    let output = command.args(&flags).run().await;
    assert_eq!(output.stdout, "v1.2\nv1.1\n", "{output:?}");
    assert_has(&output.stderr, &["passed over: v1.3: it is on the exclusion list"]);
}
