//! Generated indexes, mirrors, logins and `registries.conf` files.
//!
//! `IMGMETA_SKOPEO_CASES` and `IMGMETA_SKOPEO_SEED` say how many to run, and from which seed.

use std::{collections::BTreeMap, env};

use fastrand::Rng;
use futures::{StreamExt, stream};
use http::StatusCode;

use super::*;

const PLATFORMS: [&str; 12] = [
    "linux/amd64",
    "linux/amd64",
    "linux/amd64",
    "linux/arm64",
    "linux/arm64",
    "linux/arm64/v8",
    "linux/amd64/v1",
    "linux/amd64/v2",
    "linux/x86_64",
    "linux/aarch64",
    "linux/386",
    "linux/arm/v7",
];

/// Where a mirror may be, for the prefixes that end at the host.
const MIRRORS: [&str; 5] =
    ["first.test", "second.test", "first.test/copy", "second.test/copy", "r.origin.test/copy"];

#[tokio::test]
async fn no_generated_case_is_silently_wrong() {
    let Some(skopeo) = tools::find("skopeo") else { return };
    let number = |name, default: u64| env::var(name).map_or(default, |text| text.parse().unwrap());
    let (first, count) = (number("IMGMETA_SKOPEO_SEED", 0), number("IMGMETA_SKOPEO_CASES", 20));
    let verdicts = stream::iter(first..first + count).map(|seed| judge(&skopeo, seed));
    let mut tally = BTreeMap::new();
    let mut faults = Vec::new();
    for verdict in verdicts.buffer_unordered(2).collect::<Vec<_>>().await {
        match verdict {
            Ok(kind) => *tally.entry(kind).or_insert(0) += 1,
            Err(fault) => faults.push(fault),
        }
    }
    println!("{tally:?}");
    assert!(faults.is_empty(), "{} of {count}:\n{}", faults.len(), faults.join("\n"));
    assert!(tally.get("agree").is_some_and(|agreed| *agreed >= count / 4), "{tally:?}");
}

async fn judge(skopeo: &Path, seed: u64) -> Result<&'static str, String> {
    let mut case = Case::new().await;
    let has_unsure_mirror = generate(&mut case, &mut Rng::with_seed(seed));
    let (node, daemon) = case.run(skopeo).await;
    let has_same_logins = daemon.logins.iter().all(|login| node.logins.contains(login));
    match (&node.image, &daemon.image) {
        (Err(_), Err(_)) => Ok("both fail"),
        (Ok(pulled), Ok(described)) if pulled == described && daemon.caveats.is_empty() => {
            // To see whether a tag can be pinned, the daemon also asks as for its digest.
            Ok(if has_same_logins { "agree" } else { "agree, after a look at the digest's hosts" })
        }
        (Ok(pulled), Ok(described))
            if pulled == described && daemon.caveats == ["MIRROR_UNREAD"] && has_unsure_mirror =>
        {
            Ok("agree, with a caveat")
        }
        _ => Err(format!(
            "seed {seed}, {} on {}:\n{}{}  {node:?}\n  {daemon:?}",
            case.image, case.platform, case.conf, case.drop_in
        )),
    }
}

/// Returns whether some host fails or wants a login, and so might answer a node otherwise.
fn generate(case: &mut Case, rng: &mut Rng) -> bool {
    case.platform = if rng.u8(..4) == 0 { "linux/arm64" } else { "linux/amd64" };
    case.has_pod_login = rng.bool();
    case.node_logins = [ORIGIN, FIRST, SECOND].into_iter().filter(|_| rng.bool()).collect();
    case.conf = conf(rng);
    if rng.u8(..4) == 0 {
        case.drop_in = conf(rng);
    }
    let original = content(rng, "/origin", case.platform);
    let is_by_digest = rng.u8(..3) == 0;
    if is_by_digest {
        case.image = format!("{}@{}", case.image, original.digest());
    }

    let mut is_unsure = false;
    for registry in [&case.origin, &case.first, &case.second] {
        for repository in ["team/app", "copy/team/app"] {
            let is_source = registry.host == ORIGIN && repository == "team/app";
            let name = format!("/{}/{repository}", registry.host);
            let held = match rng.u8(..8) {
                _ if is_source => Some(original.clone()),
                0 | 1 => None,
                2 => Some(Manifest { children: Vec::new(), blobs: Vec::new(), ..original.clone() }),
                3..6 if !is_by_digest => Some(content(rng, &name, case.platform)),
                _ => Some(original.clone()),
            };
            let is_public = rng.u8(..4) > 0;
            if is_public {
                registry.make_public(repository);
            }
            for user in [POD, NODE].into_iter().filter(|_| is_public || rng.bool()) {
                registry.allow(user, repository);
            }
            if let Some(held) = held {
                registry.push(&format!("{repository}:1"), &held);
            }
            is_unsure |= !is_public;
        }
        if registry.host != ORIGIN && rng.u8(..8) == 0 {
            let status = StatusCode::from_u16(*rng.choice(&[401, 403, 500, 503]).unwrap()).unwrap();
            let kind = if rng.u8(..3) == 0 { Kind::Blob } else { Kind::Manifest };
            registry.replace(move |request| (request.kind == kind).then_some(status));
            is_unsure = true;
        }
    }
    is_unsure
}

fn conf(rng: &mut Rng) -> String {
    let mut prefixes = [
        "r.origin.test",
        "r.origin.test/team",
        "r.origin.test/team/app",
        "r.origin.test/tea",
        "*.origin.test",
    ];
    rng.shuffle(&mut prefixes);
    let mut conf = String::new();
    for prefix in &prefixes[..rng.usize(1..=3)] {
        let path = prefix.find('/').map_or("", |start| &prefix[start..]);
        let mut keys = format!("prefix = '{prefix}'\n");
        if !prefix.starts_with('*') {
            // Entries for one location must agree on `blocked`, and no two have the same path.
            let host = if rng.u8(..6) == 0 { "second.test/copy" } else { ORIGIN };
            keys += &format!("location = '{host}{path}'\n");
        }
        if rng.u8(..6) == 0 {
            keys += "blocked = true\n";
        }
        let is_digest_only = rng.u8(..8) == 0;
        keys += &format!("mirror-by-digest-only = {is_digest_only}");
        let mut mirrors = Vec::new();
        for _ in 0..rng.u8(..4) {
            let choice = *rng.choice(&["", "", "all", "tag-only", "digest-only"]).unwrap();
            let choice = if is_digest_only { "" } else { choice };
            let location = rng.choice(MIRRORS).unwrap();
            mirrors.push((format!("{location}{path}"), format!("pull-from-mirror = '{choice}'")));
        }
        conf += &entry(&keys, &Vec::from_iter(mirrors.iter().map(|(at, keys)| (&**at, &**keys))));
    }
    if rng.u8(..8) == 0 {
        conf += &entry("location = 'first.test'\nblocked = true", &[]);
    }
    conf
}

/// An image or an index. No two images in it have the same entrypoint.
fn content(rng: &mut Rng, name: &str, node: &str) -> Manifest {
    if rng.u8(..5) == 0 {
        return listed(name, rng.choice(PLATFORMS).unwrap());
    }
    let is_docker = rng.u8(..4) == 0;
    let mut entries = Vec::new();
    for position in 0..rng.u8(1..=5) {
        let build = |platform: &str| {
            let image = Image::new(&format!("{name}/{position}")).platform(platform);
            if is_docker { image.docker() } else { image }.build()
        };
        let image = build(if rng.u8(..3) == 0 { node } else { rng.choice(PLATFORMS).unwrap() });
        entries.push(match rng.u8(..20) {
            0..3 => zstd(image),
            3 | 4 => unlisted(build(node)),
            5 => Manifest::attestation(&image),
            6 => Manifest { listing: image.listing.clone(), ..Manifest::index([image]) },
            7 => with_inline_config(image),
            _ => image,
        });
    }
    let index = Manifest::index(entries);
    if rng.u8(..20) == 0 { with_inline_manifests(index) } else { index }
}
