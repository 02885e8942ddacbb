//! Seeded property tests of the parsers, and a check that no type shows a credential.
//!
//! Each parser meets damaged copies of the samples in `fuzz/seeds`, under the checks that the fuzz
//! targets use. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` make a longer or a different run.

use std::{cell::Cell, fmt::Debug, fs};

use base64::{Engine, prelude::BASE64_STANDARD};
use clap::{Args, Command, FromArgMatches};
use proptest::{
    collection::vec,
    prelude::*,
    sample::{Index, select},
    test_runner::{RngSeed, TestRunner},
};

use crate::{
    app::config::Config,
    checks::{
        candidates,
        internals::{self, MARKER},
    },
    credentials::{Issued, Login, Reuse, Scope, StoredSecret, Subject},
    image::{
        Endpoint, ImageRef, TlsSettings,
        policy::{Order, Policy, Rule},
    },
    proto,
    registry::{
        challenge::{Challenge, Realm},
        link::next_link,
    },
    resolver::parse_image,
    support::Secret,
};

fn settings() -> ProptestConfig {
    let mut settings = ProptestConfig { failure_persistence: None, ..ProptestConfig::default() };
    if std::env::var_os("PROPTEST_CASES").is_none() {
        settings.cases = 1000;
    }
    if settings.rng_seed == RngSeed::Random {
        settings.rng_seed = RngSeed::Fixed(1);
    }
    settings
}

/// A sample with a few stretches cut out, or replaced by bytes that parsers care about.
fn damaged_samples(target: &str) -> impl Strategy<Value = Vec<u8>> + use<> {
    let path = format!("{}/fuzz/seeds/{target}.txt", env!("CARGO_MANIFEST_DIR"));
    let samples: Vec<_> = fs::read_to_string(path).unwrap().lines().map(String::from).collect();
    let byte =
        prop_oneof![4 => select(&b"\"\\,;:=<>{}[]()@/.-_*|^$ \n\x1b01av"[..]), 1 => any::<u8>()];
    let damage = (any::<Index>(), 0..4_usize, vec(byte, 0..3));
    (select(samples), vec(damage, 0..3)).prop_map(|(sample, damages)| {
        let mut bytes = sample.into_bytes();
        for (place, cut, inserted) in damages {
            let start = place.index(bytes.len() + 1);
            bytes.splice(start..bytes.len().min(start + cut), inserted);
        }
        bytes
    })
}

fn withstands_damage(target: &str, check: fn(&[u8]) -> bool) {
    let accepted = Cell::new(0);
    let result = TestRunner::new(settings()).run(&damaged_samples(target), |input| {
        accepted.set(accepted.get() + u32::from(check(&input)));
        Ok(())
    });
    result.unwrap();
    let percent = accepted.get() * 100 / settings().cases;
    assert!((10..98).contains(&percent), "with {percent}% accepted, one side goes untested");
}

macro_rules! damage_tests {
    ($($target:ident: $check:ident,)*) => {
        mod damaged {
            $(#[test]
            fn $target() {
                super::withstands_damage(stringify!($target), super::internals::$check);
            })*
        }
    };
}

damage_tests! {
    reference: check_reference,
    docker_config: check_docker_config,
    challenge: check_challenge,
    link: check_link,
    manifest: check_manifest,
    config: check_config,
    statement: check_statement,
    semver_range: check_semver_range,
    tag_pattern: check_tag_pattern,
}

fn chosen(rule: Rule, tags: &[String]) -> Option<&str> {
    let choice = Policy::new("", "", rule).unwrap().choose(tags.iter().map(String::as_str));
    choice.unwrap().first()
}

proptest! {
    #![proptest_config(settings())]

    #[test]
    fn a_reference_splits_into_the_parts_it_was_made_of(
        registry in r"[a-z]{1,5}\.test(:[0-9]{1,4})?",
        path in r"[a-z0-9]{1,4}((\.|_|__|-{1,3}|/)[a-z0-9]{1,4}){0,4}",
        tag in r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,20}",
    ) {
        let image: ImageRef = format!("{registry}/{path}:{tag}").parse().unwrap();
        let repository = image.repository();
        prop_assert_eq!(repository.registry(), registry);
        prop_assert_eq!(repository.path(), path);
        prop_assert_eq!(image.tag(), Some(&*tag));
    }

    #[test]
    fn a_bearer_challenge_is_read_in_any_order(
        url in "[ !#-Z]{1,20}",
        service in "[ !#-Z]{1,20}",
        order in Just([0, 1, 2]).prop_shuffle(),
        before in "(Basic realm=x, )?",
    ) {
        let params = [format!("realm=\"{url}\""), format!("Service=\"{service}\""), "a=b".into()];
        let header = format!("{before}bearer {}", order.map(|at| &*params[at]).join(", "));
        let expected = Challenge::Bearer(Realm { url, service: Some(service), scopes: Vec::new() });
        prop_assert_eq!(Challenge::parse([&*header].into_iter(), ""), Some(expected));
    }

    #[test]
    fn the_first_next_link_is_found(links in vec(("[a-z/?=&,;]{1,12}", "next|prev|nextish"), 0..5)) {
        let written = links.iter().map(|(target, rel)| format!("<{target}>; rel=\"{rel}\""));
        let header = written.collect::<Vec<_>>().join(", ");
        let expected = links.iter().find(|(_, rel)| rel == "next").map(|(target, _)| &**target);
        prop_assert_eq!(next_link(&header), expected);
    }

    #[test]
    fn a_range_picks_the_greatest_version_between_its_bounds(
        versions in vec([0..12_u8, 0..12, 0..12], 0..12),
        low in [0..12_u8, 0..12, 0..12],
        high in [0..12_u8, 0..12, 0..12],
    ) {
        let spell = |[major, minor, patch]: &[u8; 3]| format!("{major}.{minor}.{patch}");
        let tags: Vec<_> = versions.iter().map(spell).collect();
        let expected = versions.iter().filter(|version| (low..high).contains(version)).max().map(spell);
        let range = format!(">={} <{}", spell(&low), spell(&high));
        prop_assert_eq!(chosen(Rule::Semver(range), &tags), expected.as_deref());
    }

    #[test]
    fn a_numerical_policy_picks_the_greatest_number(numbers in vec(any::<u32>(), 0..12)) {
        let tags: Vec<_> = numbers.iter().map(u32::to_string).collect();
        let expected = numbers.iter().max().map(u32::to_string);
        prop_assert_eq!(chosen(Rule::Numerical(Order::Ascending), &tags), expected.as_deref());
    }
}

/// Looks for the marker as text, as base64 and as the list of numbers that bytes print as.
#[track_caller]
fn assert_hidden(value: &dyn Debug) {
    let shown = format!("{value:?}");
    let numbers = format!("{:?}", MARKER.as_bytes());
    for form in [MARKER, &marked_auth(), numbers.trim_matches(['[', ']'])] {
        assert!(!shown.contains(form), "{shown}");
    }
}

fn marked_auth() -> String {
    BASE64_STANDARD.encode(format!("user:{MARKER}"))
}

fn marked_config() -> String {
    let auths = serde_json::json!({
        "r.test": { "username": MARKER, "password": MARKER },
        "r.test/a": { "auth": marked_auth() },
        "r.test/ap": { "identitytoken": MARKER },
        format!("https://user:{MARKER}@r.test/app"): { "registrytoken": MARKER },
    });
    serde_json::json!({ "auths": auths }).to_string()
}

#[test]
#[should_panic(expected = "[115, 51, 99")]
fn the_search_for_the_marker_finds_plain_bytes() {
    assert_hidden(&MARKER.as_bytes());
}

#[tokio::test]
async fn debug_output_hides_credentials_on_their_way_to_a_registry() {
    let secret = Secret::new(MARKER);
    let logins = vec![("r.test".into(), Login::basic(MARKER, secret.clone()))];
    assert_hidden(&Issued { logins, reuse: Reuse::Global, lifetime: Default::default() });
    assert_hidden(&StoredSecret { type_name: String::new(), data: secret.clone() });

    let tls = TlsSettings { identity: Some(secret.clone()), ..TlsSettings::default() };
    let endpoint = Endpoint { tls, ..Endpoint::default() };
    let candidates =
        candidates(marked_config(), &secret, endpoint, "r.test/app", &Subject::Tags).await;
    assert_eq!(candidates.iter().len(), 4);
    assert_hidden(&(Scope::Inline(marked_config().into()), candidates));
}

#[test]
fn debug_output_hides_credentials_in_requests_and_flags() {
    let source = proto::identity::Source::DockerConfig(marked_config().into());
    let identity = Some(proto::Identity { source: Some(source) });
    assert_hidden(&proto::GetImageConfigRequest { identity, ..Default::default() });
    assert_hidden(&proto::ResolvePodRequest { pod_json: MARKER.into(), ..Default::default() });
    assert_hidden(&parse_image(&format!("user:{MARKER}@r.test/app")).unwrap_err());

    let url = format!("--valkey-url=redis://user:{MARKER}@valkey.test");
    let flags = Config::augment_args(Command::new("serve"));
    let flags = flags.try_get_matches_from(["serve", "--cache-key-file=key", &url]).unwrap();
    assert_hidden(&Config::from_arg_matches(&flags).unwrap());
}
