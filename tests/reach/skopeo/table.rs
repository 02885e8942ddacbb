//! Hard cases. The daemon must agree with skopeo, and give no caveat unless one is named.

use http::StatusCode;

use super::*;

const OWN: &str = "location = 'r.origin.test'";
const TAG_ONLY: &str = "pull-from-mirror = 'tag-only'";
const DIGEST_ONLY: &str = "pull-from-mirror = 'digest-only'";

/// A name, how it is set up, and the entrypoint that runs, or `fails`. A caveat may follow that.
type Row = (&'static str, fn(&mut Case), &'static str);

async fn check(rows: &[Row]) {
    let Some(skopeo) = tools::find("skopeo") else { return };
    let mut faults = Vec::new();
    for (name, set_up, expected) in rows {
        let mut case = Case::new().await;
        publish(&case.origin, "team/app", &Manifest::image("/origin"));
        publish(&case.first, "team/app", &Manifest::image("/first"));
        publish(&case.second, "team/app", &Manifest::image("/second"));
        set_up(&mut case);
        let (node, daemon) = case.run(&skopeo).await;
        let (runs, caveat) = expected.split_once(' ').unwrap_or((expected, ""));
        let is_right = if runs == "fails" {
            let is_meant =
                |error: &String| !error.contains("unauthorized") && !error.contains("UNAVAILABLE");
            [&node, &daemon].iter().all(|side| side.image.as_ref().is_err_and(is_meant))
        } else {
            node.entrypoint == runs
                && node.image == daemon.image
                && daemon.caveats.join(" ") == caveat
        };
        if !is_right || daemon.logins.iter().any(|login| !node.logins.contains(login)) {
            faults.push(format!("{name}, where {expected}:\n  {node:?}\n  {daemon:?}"));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

fn serve(case: &Case, entries: impl Into<Vec<Manifest>>) {
    publish(&case.origin, "team/app", &Manifest::index(entries));
}

/// Names the origin's image by digest, and copies it to both mirrors.
fn by_digest(case: &mut Case) {
    let image = Manifest::image("/origin");
    for mirror in [&case.first, &case.second] {
        mirror.push("team/app", &image);
    }
    case.image = format!("{ORIGIN}/team/app:1@{}", image.digest());
}

fn make_private(case: &mut Case, users: &[&str]) {
    case.first.push_for(users, "private/app:1", &Manifest::image("/private"));
    case.conf = entry("location = 'r.origin.test/team'", &[("first.test/private", "")]);
}

#[tokio::test]
async fn an_index_is_read_as_cri_o_reads_it() {
    check(&[
        ("an index in an index", |c| serve(c, [Manifest::multi_platform("/app")]), "fails"),
        ("only amd64/v1", |c| serve(c, [listed("/v1", "linux/amd64/v1")]), "fails"),
        ("only x86_64", |c| serve(c, [listed("/alias", "linux/x86_64")]), "fails"),
        ("only 386", |c| serve(c, [listed("/old", "linux/386")]), "fails"),
        ("capitals", |c| serve(c, [listed("/upper", "Linux/AMD64")]), "fails"),
        ("no os", |c| serve(c, [listed("/bare", "/amd64")]), "fails"),
        (
            "amd64/v1 ahead of amd64",
            |c| serve(c, [listed("/v1", "linux/amd64/v1"), listed("/plain", "linux/amd64")]),
            "/plain",
        ),
        (
            "a higher level and an attestation",
            |c| {
                let image = listed("/plain", "linux/amd64");
                serve(c, [listed("/v3", "linux/amd64/v3"), Manifest::attestation(&image), image]);
            },
            "/plain",
        ),
        (
            "zstd last",
            |c| serve(c, [Manifest::image("/gzip"), zstd(Manifest::image("/zstd"))]),
            "/zstd",
        ),
        (
            "zstd in a Docker list",
            |c| {
                serve(
                    c,
                    [
                        Image::new("/gzip").docker().build(),
                        zstd(Image::new("/zstd").docker().build()),
                    ],
                )
            },
            "/gzip",
        ),
        (
            "no platform comes last",
            |c| serve(c, [unlisted(Manifest::image("/any")), Manifest::image("/listed")]),
            "/listed",
        ),
        (
            "no platform will do",
            |c| serve(c, [listed("/arm", "linux/arm64"), unlisted(Manifest::image("/any"))]),
            "/any",
        ),
        (
            "but not in a Docker list",
            |c| serve(c, [unlisted(Image::new("/any").docker().build())]),
            "fails",
        ),
        (
            "arm64 prefers v8",
            |c| {
                c.platform = "linux/arm64";
                serve(c, [listed("/plain", "linux/arm64"), listed("/v8", "linux/arm64/v8")]);
            },
            "/v8",
        ),
        (
            "32-bit arm on arm64",
            |c| {
                c.platform = "linux/arm64";
                serve(c, [listed("/v7", "linux/arm/v7")]);
            },
            "fails",
        ),
        (
            "a manifest only in data",
            |c| {
                let index = with_inline_manifests(Manifest::index([Manifest::image("/inline")]));
                publish(&c.origin, "team/app", &index);
            },
            "fails",
        ),
        (
            "a config only in data",
            |c| publish(&c.origin, "team/app", &with_inline_config(Manifest::image("/inline"))),
            "fails",
        ),
        (
            "a lone manifest of another platform",
            |c| publish(&c.origin, "team/app", &listed("/arm", "linux/arm64")),
            "/arm",
        ),
    ])
    .await;
}

#[tokio::test]
async fn names_lead_where_registries_conf_says() {
    check(&[
        ("mirrors in order", |c| c.conf = entry(OWN, &[(SECOND, ""), (FIRST, "")]), "/second"),
        (
            "a mirror without the image",
            |c| {
                c.first.make_public("other/team/app");
                c.conf = entry(OWN, &[("first.test/other", "")]);
            },
            "/origin",
        ),
        (
            "another location",
            |c| c.conf = entry("prefix = 'r.origin.test'\nlocation = 'first.test'", &[]),
            "/first",
        ),
        (
            "the longest prefix, with a path",
            |c| {
                publish(&c.first, "copies/app", &Manifest::image("/copy"));
                c.conf = entry(OWN, &[(SECOND, "")])
                    + &entry("location = 'r.origin.test/team'", &[("first.test/copies", "")]);
            },
            "/copy",
        ),
        (
            "half a word is no prefix",
            |c| c.conf = entry("location = 'r.origin.test/te'", &[("first.test/te", "")]),
            "/origin",
        ),
        ("a wildcard", |c| c.conf = entry("prefix = '*.origin.test'", &[(FIRST, "")]), "/first"),
        (
            "a drop-in file replaces the entry",
            |c| {
                c.conf = entry(OWN, &[(FIRST, "")]);
                c.drop_in = entry(OWN, &[(SECOND, "")]);
            },
            "/second",
        ),
        (
            "a tag skips a mirror for digests",
            |c| c.conf = entry(OWN, &[(FIRST, DIGEST_ONLY), (SECOND, TAG_ONLY)]),
            "/second",
        ),
        (
            "mirror-by-digest-only",
            |c| c.conf = entry(&format!("{OWN}\nmirror-by-digest-only = true"), &[(FIRST, "")]),
            "/origin",
        ),
        (
            "a digest skips a mirror for tags",
            |c| {
                by_digest(c);
                c.conf = entry(OWN, &[(FIRST, TAG_ONLY), (SECOND, DIGEST_ONLY)]);
            },
            "/origin",
        ),
        ("blocked", |c| c.conf = entry(&format!("{OWN}\nblocked = true"), &[]), "fails"),
        (
            "blocked, with a mirror",
            |c| c.conf = entry(&format!("{OWN}\nblocked = true"), &[(FIRST, "")]),
            "/first",
        ),
        (
            "blocked, with a mirror for tags alone",
            |c| {
                by_digest(c);
                c.conf = entry(&format!("{OWN}\nblocked = true"), &[(FIRST, TAG_ONLY)]);
            },
            "fails",
        ),
        (
            "a blocked mirror",
            |c| {
                c.conf = entry(OWN, &[(FIRST, ""), (SECOND, "")])
                    + &entry("location = 'first.test'\nblocked = true", &[]);
            },
            "/second",
        ),
        (
            "an insecure mirror with no TLS",
            |c| {
                c.first = Registry::start(Auth::Anonymous);
                c.internet.route(FIRST, &c.first.host);
                c.first.host = FIRST.into();
                publish(&c.first, "team/app", &Manifest::image("/plain"));
                c.conf = entry(OWN, &[(FIRST, "insecure = true")]);
            },
            "/plain",
        ),
    ])
    .await;
}

#[tokio::test]
async fn fallback_and_logins_are_cri_os() {
    fn lacking_blobs(case: &mut Case) {
        case.first.replace(|request| (request.kind == Kind::Blob).then_some(StatusCode::NOT_FOUND));
        case.conf = entry(OWN, &[(FIRST, "")]);
    }
    check(&[
        ("a mirror with no config ends the pull", lacking_blobs, "fails"),
        (
            "by digest too",
            |c| {
                by_digest(c);
                lacking_blobs(c);
            },
            "fails",
        ),
        (
            "and one that refuses the config",
            |c| {
                c.first.replace(|it| (it.kind == Kind::Blob).then_some(StatusCode::FORBIDDEN));
                c.conf = entry(OWN, &[(FIRST, "")]);
                c.node_logins = vec![FIRST];
            },
            "fails",
        ),
        (
            "so does one with the index alone",
            |c| {
                let index = Manifest::multi_platform("/app");
                publish(&c.origin, "team/app", &index);
                publish(&c.first, "team/app", &Manifest { children: Vec::new(), ..index });
                c.conf = entry(OWN, &[(FIRST, "")]);
            },
            "fails",
        ),
        (
            "a mirror that is down",
            |c| {
                c.first.fail_with(503);
                c.conf = entry(OWN, &[(FIRST, "")]);
            },
            "/origin MIRROR_UNREAD",
        ),
        (
            "the pod's login stays at its own host",
            |c| {
                make_private(c, &[POD]);
                c.has_pod_login = true;
            },
            "/origin MIRROR_UNREAD",
        ),
        (
            "the node's login opens a mirror",
            |c| {
                make_private(c, &[NODE]);
                c.has_pod_login = true;
                c.node_logins = vec![FIRST];
            },
            "/private",
        ),
        (
            "a mirror that refuses the node's login",
            |c| {
                make_private(c, &[]);
                c.node_logins = vec![FIRST];
            },
            "/origin",
        ),
        (
            "the node's login for the origin stays there too",
            |c| {
                make_private(c, &[NODE]);
                c.node_logins = vec![ORIGIN];
            },
            "/origin MIRROR_UNREAD",
        ),
        (
            "a mirror on the image's own host gets the pod's login",
            |c| {
                c.origin.push_for(&[POD], "cache/team/app:1", &Manifest::image("/cached"));
                c.conf = entry(OWN, &[("r.origin.test/cache", "")]);
                c.has_pod_login = true;
            },
            "/cached",
        ),
    ])
    .await;
}

/// The pod's login reaches `image` at the origin's own mirror, and the node's does not.
fn mirror_for_the_pod_alone(case: &mut Case, image: &Manifest, later: &[(&str, &str)]) {
    case.origin.push_for(&[POD], "cache/team/app:1", image);
    case.conf = entry(OWN, &[&[("r.origin.test/cache", "")], later].concat());
    case.has_pod_login = true;
    case.node_logins = vec![ORIGIN];
}

#[tokio::test]
async fn a_pull_that_fails_on_its_image_is_made_again_with_the_next_login() {
    fn arm_only() -> Manifest {
        Manifest::index([listed("/arm", "linux/arm64")])
    }
    check(&[
        ("at the source", |c| mirror_for_the_pod_alone(c, &arm_only(), &[]), "/origin"),
        (
            "at a mirror on the way there",
            |c| mirror_for_the_pod_alone(c, &arm_only(), &[(FIRST, "")]),
            "/first",
        ),
        (
            "after a nested index",
            |c| mirror_for_the_pod_alone(c, &Manifest::index([arm_only()]), &[]),
            "/origin",
        ),
        (
            "but not with no other login",
            |c| {
                mirror_for_the_pod_alone(c, &arm_only(), &[]);
                c.node_logins.clear();
            },
            "fails",
        ),
        (
            "and not past a mirror that every pull reaches",
            |c| {
                mirror_for_the_pod_alone(c, &arm_only(), &[(FIRST, "")]);
                publish(&c.first, "team/app", &arm_only());
            },
            "fails",
        ),
    ])
    .await;
}

/// A policy that rejects all but the `accepted` scopes, and then the `rejected` within those.
fn trust(case: &mut Case, accepted: &[&str], rejected: &[&str]) {
    case.policy = json!({"default": [{"type": "reject"}], "transports": {"docker": {}}});
    for (scopes, kind) in [(accepted, "insecureAcceptAnything"), (rejected, "reject")] {
        for scope in scopes {
            case.policy["transports"]["docker"][scope] = json!([{"type": kind}]);
        }
    }
}

#[tokio::test]
async fn the_narrowest_scope_of_the_nodes_policy_decides() {
    check(&[
        ("the default", |c| trust(c, &[FIRST, "r.origin.test/tea"], &[]), "fails"),
        ("the transport's default", |c| trust(c, &[""], &[]), "/origin"),
        ("a wildcard", |c| trust(c, &["*.origin.test"], &["*.test"]), "/origin"),
        ("a path within a host", |c| trust(c, &[ORIGIN], &["r.origin.test/team"]), "fails"),
        ("one tag", |c| trust(c, &["r.origin.test/team/app:1"], &[ORIGIN]), "/origin"),
        (
            "a tag's scope does not cover its digest",
            |c| {
                trust(c, &["r.origin.test/team/app:1"], &[]);
                by_digest(c);
            },
            "fails",
        ),
        (
            "the name counts, and not the mirror",
            |c| {
                trust(c, &[ORIGIN], &[FIRST]);
                c.conf = entry(OWN, &[(FIRST, "")]);
            },
            "/first",
        ),
    ])
    .await;
}
