//! What must hold of each parser, for any input. The fuzz targets and the property tests both call
//! these. Each panics on a violation, and returns whether the parser accepted the input.

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use prost::Message;

use crate::{
    credentials::{Dialect, DockerConfig, Fingerprinter, Origin},
    image::{
        Content, Digest, Image, ImageRef, MAX_INDEX_ENTRIES, Selector, Statement, is_tag,
        policy::{Order, Policy, Rule},
    },
    proto,
    registry::{challenge::Challenge, link::next_link},
    resolver::parse_image,
    support::{Secret, is_unprintable},
    sync::budget::{Budget, Tenant},
};

/// Stands for a password wherever a check places one.
pub const MARKER: &str = "s3cr3t-m4rk3r";

/// In byte order.
const TAGS: [&str; 12] = [
    "0.0.0",
    "0.1.0",
    "1.0.0",
    "1.0.0-rc.1",
    "1.10.0",
    "1.2.3",
    "2.0.0-0",
    "20240131_1200",
    "latest",
    "main-0a1b2c3-42",
    "v1.2.3",
    "v3.1.4",
];

/// A reference has one spelling, and cannot reach outside its own place in a URL.
pub fn check_reference(input: &[u8]) -> bool {
    let parsed = parse_image(&String::from_utf8_lossy(input));
    let Ok(image) = parsed.inspect_err(assert_printable) else { return false };
    assert_eq!(image.to_string().parse::<ImageRef>().unwrap(), image);
    assert!(image.tag().is_none_or(is_tag));

    let (repository, digest) = (image.repository(), Digest::sha256(input));
    let pinned: ImageRef = image.pinned(&digest.to_string()).parse().unwrap();
    assert_eq!((pinned.repository(), pinned.selector()), (repository, &Selector::Digest(digest)));

    let path = format!("/v2/{}/manifests/{}", repository.path(), image.selector());
    if let Ok(url) = url::Url::parse(&format!("https://{}{path}", repository.registry())) {
        assert_eq!(
            (url.username(), url.path(), url.query(), url.fragment()),
            ("", &*path, None, None)
        );
    }
    true
}

/// The input serves as a whole config, as the end of an entry and as a key after `user:password@`.
/// However it goes wrong, the password is not shown.
pub fn check_docker_config(input: &[u8]) -> bool {
    let fingerprinter = Fingerprinter::new(&Secret::default());
    let shown = |bytes: &[u8], dialect| {
        let parsed = DockerConfig::parse(bytes, dialect, &Origin::default(), &fingerprinter);
        let parsed = parsed.inspect_err(assert_printable);
        parsed.map(|config| format!("{config:?}")).map_err(|error| format!("{error} {error:?}"))
    };
    let text = String::from_utf8_lossy(input);
    let key = serde_json::json!(format!("https://user:{MARKER}@{text}"));
    let marked = [
        format!(r#"{{"auths":{{"r.test":{{"username":"u","password":"{MARKER}"{text}"#),
        format!(r#"{{"auths":{{{key}:{{"auth":"dTpw"}}}}}}"#),
    ];
    let mut is_accepted = false;
    for dialect in [Dialect::ConfigJson, Dialect::Dockercfg, Dialect::Docker] {
        is_accepted |= shown(input, dialect).is_ok();
        // A fuzzer learns the marker, and may put it where it is no secret.
        for config in marked.iter().filter(|_| !text.contains(MARKER)) {
            let (Ok(shown) | Err(shown)) = shown(config.as_bytes(), dialect);
            assert!(!shown.contains(MARKER), "{shown}");
        }
    }
    is_accepted
}

/// A challenge survives being written out again, and no repository's scope is kept for the host.
pub fn check_challenge(input: &[u8]) -> bool {
    const OWN_SCOPE: &str = "repository:app:pull";
    let parse = |headers: &str| Challenge::parse(headers.lines(), OWN_SCOPE);
    let Some(challenge) = parse(&String::from_utf8_lossy(input)) else { return false };
    let (Challenge::Bearer(realm), Challenge::Bearer(kept)) = (&challenge, challenge.for_host())
    else {
        assert_eq!(challenge.for_host(), Challenge::Basic);
        return true;
    };
    assert!(realm.scopes.iter().all(|scope| scope != OWN_SCOPE));
    assert!(kept.scopes.iter().all(|scope| !scope.starts_with("repository:")));

    let quoted = |text: &str| format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\""));
    let (url, scopes) = (quoted(&realm.url), quoted(&realm.scopes.join(" ")));
    let service: String =
        realm.service.iter().map(|name| format!(",service={}", quoted(name))).collect();
    // Quoting could take a long header over the limit.
    if input.len() < 2000 {
        assert_eq!(parse(&format!("Bearer realm={url},scope={scopes}{service}")), Some(challenge));
    }
    true
}

/// The next page is one of the header's targets, and other links neither hide nor replace it.
pub fn check_link(input: &[u8]) -> bool {
    let header = String::from_utf8_lossy(input);
    let found = next_link(&header);
    assert_eq!(
        next_link(&format!(r#"</a>; rel=prev; title="b, </c>; rel=next", {header}"#)),
        found
    );

    let title = header.replace('\\', r"\\").replace('"', "\\\"");
    let titled = format!(r#"</a>; title="{title}"; rel=prev, </b>; title="{title}"; rel=next"#);
    assert_eq!(next_link(&titled), Some("/b"));

    let Some(target) = found else { return false };
    assert!(header.contains(target));
    true
}

/// A manifest keeps its exact bytes, and is charged to the cache for all that it holds.
pub fn check_manifest(input: &[u8]) -> bool {
    let parsed = Content::parse(Digest::sha256(input), Bytes::copy_from_slice(input));
    let Ok(content) = parsed.inspect_err(assert_printable) else { return false };
    assert_eq!(content.raw(), input);
    match &content {
        Content::Index(index) => {
            assert!(index.entries.len() <= MAX_INDEX_ENTRIES);
            assert!(
                index.entries.iter().flat_map(|entry| &entry.platform).all(|p| p.is_runnable())
            );
        }
        Content::Manifest(manifest) => {
            assert!(manifest.digest.names(input) && content.weight() >= input.len());
            let image = Image::parse(manifest, b"{}").unwrap();
            let config =
                proto::ImageConfig::decode(image.encode(None, Some(&image.raw_config()))).unwrap();
            assert_eq!(
                (&*config.raw_manifest, config.layers.len()),
                (input, manifest.layers.len())
            );
        }
        Content::Image(_) | Content::Blob(_) => unreachable!("a manifest alone is neither"),
    }
    true
}

/// What a client decodes is what was read, with the exact bytes beside it.
pub fn check_config(input: &[u8]) -> bool {
    let parsed = Image::stated("linux/amd64".parse().unwrap(), input);
    let Ok(image) = parsed.inspect_err(assert_printable) else { return false };
    let config = proto::ImageConfig::decode(image.encode(None, Some(&image.raw_config()))).unwrap();
    let summary = image.summary();
    assert_eq!((&summary.entrypoint, &summary.cmd), (&config.entrypoint, &config.cmd));
    assert!(config.created.is_none_or(|time| (0..1_000_000_000).contains(&time.nanos)));
    assert_eq!(config.raw_config, input);
    // Go takes more than serde does, but never another grammar.
    serde_json::from_str::<serde::de::IgnoredAny>(&String::from_utf8_lossy(input)).unwrap();
    true
}

/// A statement is about a digest only if it names it, and says the same in an envelope as alone.
pub fn check_statement(input: &[u8]) -> bool {
    let mut memory = Budget::new(None).account(Tenant::of(()));
    let mut open = |bytes: Bytes| Statement::open(&bytes, &mut memory).unwrap();
    let Some(statement) = open(Bytes::copy_from_slice(input)) else { return false };
    assert!(!statement.is_about(&Digest::sha256(input)));

    let named = Digest::sha256(b"");
    assert!(!(statement.is_about(&named) && statement.is_about_nothing()));
    let payload = statement.envelope.as_ref().map_or(input, |envelope| &envelope.payload);
    let envelope = format!(r#"{{"payload":"{}"}}"#, BASE64_STANDARD.encode(payload));
    let wrapped = open(envelope.into()).unwrap();
    assert_eq!(wrapped.predicate_type, statement.predicate_type);
    assert_eq!(wrapped.is_about(&named), statement.is_about(&named));
    let [document, again] = [statement, wrapped].map(|it| it.into_document(&mut memory).unwrap());
    assert_eq!(document, again);
    true
}

/// The pick is in the range and beats each other tag in it, and `||` is a union.
pub fn check_semver_range(input: &[u8]) -> bool {
    let range = String::from_utf8_lossy(input);
    let policy = |range: &str| Policy::new("", "", Rule::Semver(range.into()));
    let Ok(narrow) = policy(&range).inspect_err(assert_printable) else { return false };
    assert_pick_is_best(&narrow);
    if let Ok(wide) = policy(&format!("{range} || 1.2.3")) {
        for tag in TAGS {
            let expected = pick(&narrow, &[tag]).is_some() || tag.ends_with("1.2.3");
            assert_eq!(pick(&wide, &[tag]).is_some(), expected, "{tag}");
        }
    }
    true
}

/// The input is a pattern and, after a line break, a template. Extraction never changes what matches.
pub fn check_tag_pattern(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let (pattern, extract) = text.split_once('\n').unwrap_or((&text, ""));
    let policy = |extract| Policy::new(pattern, extract, Rule::Alphabetical(Order::Descending));
    let Ok(extracting) = policy(extract).inspect_err(assert_printable) else { return false };
    assert_pick_is_best(&extracting);
    let plain = policy("").unwrap();
    for tag in TAGS {
        assert_eq!(pick(&extracting, &[tag]), pick(&plain, &[tag]));
    }
    true
}

fn pick(policy: &Policy, tags: &[&'static str]) -> Option<&'static str> {
    policy.choose(tags.iter().copied()).unwrap().first()
}

fn assert_pick_is_best(policy: &Policy) {
    let best = pick(policy, &TAGS);
    for tag in TAGS {
        let mut pair: Vec<_> = best.into_iter().chain([tag]).collect();
        pair.sort_unstable();
        assert_eq!(pick(policy, &pair), best);
    }
}

/// An error goes to logs and terminals.
fn assert_printable(error: &impl ToString) {
    let message = error.to_string();
    assert!(!message.is_empty() && !message.contains(is_unprintable), "{message:?}");
}
