use super::{
    Order::{Ascending, Descending},
    *,
};
use crate::checks::cases;

fn semver(range: &str) -> Rule {
    Rule::Semver(range.into())
}

/// The tag picked from `tags`, which are separated by spaces.
fn pick<'a>(pattern: &str, extract: &str, rule: Rule, tags: &'a str) -> Option<&'a str> {
    let mut tags: Vec<_> = tags.split(' ').collect();
    tags.sort_unstable();
    Policy::new(pattern, extract, rule).unwrap().choose(tags.into_iter()).unwrap().first()
}

fn in_range(range: &str, tag: &str) -> bool {
    pick("", "", semver(range), tag).is_some()
}

fn refusal(pattern: &str, extract: &str, range: &str) -> String {
    Policy::new(pattern, extract, semver(range)).unwrap_err().to_string()
}

#[test]
fn ranges_match_what_masterminds_matches() {
    for row in cases("semver") {
        let range = row["range"].as_str().unwrap();
        let mut tags = row["tags"].as_array().unwrap().clone();
        tags.retain(|tag| in_range(range, tag.as_str().unwrap()));
        assert_eq!(&tags, row["matching"].as_array().unwrap(), "{range}");
    }
}

#[test]
fn the_odd_corners_of_ranges_are_kept() {
    for (range, inside, outside) in [
        ("~0.0.0", "9.0.0", "9.0.0-rc"),
        ("^*", "0.0.0", "0.0.1"),
        ("<=*", "0.0.9", "0.1.0"),
        ("^0", "0.9.0", "1.0.0"),
        ("^0.0", "0.0.9", "0.1.0"),
        ("!=1.2-0", "1.2.5", "1.2.5-0"),
        ("=>1 =<2", "2.9.9", "3.0.0"),
        ("~> 1.2", "1.2.9", "1.3.0"),
        (">=1.0.0-0 <2", "1.5.0-rc.1", "2.0.0"),
        ("1.x || >=2.0.0-0", "2.0.0-rc.1", "1.5.0-rc.1"),
        ("3||1 - 2", "4.0.0", "2.0.0"),
    ] {
        assert!(in_range(range, inside), "{range} should hold {inside}");
        assert!(!in_range(range, outside), "{range} should not hold {outside}");
    }
}

#[test]
fn a_version_needs_two_dots_and_may_be_padded() {
    for tag in ["1.2.3", "v1.2.3", "2025.02.03", "1.2-rc.1", "1-a.b.c", "1.2.3-0a"] {
        assert!(in_range(">=0-0", tag), "{tag}");
    }
    for tag in ["1", "1.2", "1.2-rc", "V1.2.3", "1.2.3.4", "1.2.3-01", "1.2.3_1", "1.2.3-"] {
        assert!(!in_range(">=0-0", tag), "{tag}");
    }
}

#[test]
fn versions_rank_by_semver_precedence() {
    let rising = ["1.0.0-2", "1.0.0-10", "1.0.0-a", "1.0.0-a.1", "1.0.0", "1.9.0", "1.10.0"];
    for end in 1..=rising.len() {
        assert_eq!(pick("", "", semver(">=0-0"), &rising[..end].join(" ")), Some(rising[end - 1]));
    }
}

#[test]
fn the_last_in_order_wins() {
    assert_eq!(pick("", "", Rule::Alphabetical(Ascending), "10 9 B a"), Some("a"));
    assert_eq!(pick("", "", Rule::Alphabetical(Descending), "10 9 B a"), Some("10"));
    assert_eq!(pick("", "", Rule::Numerical(Ascending), "10 9 1.5 1_1 nan"), Some("1_1"));
    assert_eq!(pick("", "", Rule::Numerical(Descending), "10 9 1.5 1_1 nan"), Some("1.5"));
}

#[test]
fn ties_fall_as_in_flux() {
    assert_eq!(pick("", "", semver("*"), "1.0.0 v1.0.0"), Some("v1.0.0"));
    assert_eq!(pick("", "", Rule::Numerical(Ascending), "07 7 7.0"), Some("07"));
    for rule in [semver("*"), Rule::Alphabetical(Ascending), Rule::Alphabetical(Descending)] {
        assert_eq!(pick("-(.*)", "$1", rule, "a-1.0.0 b-1.0.0"), Some("a-1.0.0"));
    }
}

#[test]
fn one_tag_that_is_no_number_fails_a_numerical_policy() {
    let policy = Policy::new("", "", Rule::Numerical(Ascending)).unwrap();
    for tag in ["latest", "12e4567", "1__2", "1_", "1.2.3"] {
        let error = policy.choose(["1", tag].into_iter()).unwrap_err();
        assert_eq!(error, InvalidPolicy::NotANumber { tag: tag.into(), value: tag.into() });
    }
}

#[test]
fn signatures_are_never_candidates() {
    assert_eq!(pick("", "", Rule::Alphabetical(Ascending), "main sha256-ab.sig"), Some("main"));
}

#[test]
fn the_extracted_value_is_compared_and_the_tag_returned() {
    let tags = "latest main-ff-9 main-0a-10 dev-0a-11";
    let pattern = "^main-[a-f0-9]+-(?P<ts>[0-9]+)";
    assert_eq!(pick(pattern, "$ts", Rule::Numerical(Ascending), tags), Some("main-0a-10"));
    assert_eq!(pick("^release", "", Rule::Numerical(Ascending), tags), None);
}

#[test]
fn ranking_by_creation_is_left_to_the_caller() {
    let policy = Policy::new("^a", "", Rule::Created(Descending)).unwrap();
    let choice = policy.choose(["a1", "a2", "b"].into_iter());
    assert_eq!(choice, Ok(Choice::ByCreation(Descending, vec!["a1", "a2"])));
    assert_eq!(policy.choose(["b"].into_iter()), Ok(Choice::ByCreation(Descending, Vec::new())));
}

#[test]
fn patterns_and_templates_are_read_as_go_reads_them() {
    for (pattern, extract, tag, value) in [
        (r"[\w-.]+", "$0", "a-b.c", "a-b.c"),
        (r"\Qa.b\E\_", "$0", "axb_a.b_", "a.b_"),
        (r"[a&&b]+", "$0", "cab", "ab"),
        (r"[[a]+", "$0", "ba", "a"),
        (r"a{,2}|b", "$0", "aab", "b"),
        (r"\<|b", "$0", "ab", "b"),
        (r"(?i)\x41\102\pL[[:digit:]]", "$0", "-abc1", "abc1"),
        (r"(?P<n>a)|(?<n>b)", "$n", "b", "b"),
        (r"(?P<1st>a)", "$1st", "a", "a"),
        (r"(a)(b)", "$1x.${1}x.$2.$3.$01", "ab", ".ax.b.."),
        (r"(a)", "$$1 $ ${1 ${a-b} $18446744073709551615", "a", "$1 $ ${1 ${a-b} "),
    ] {
        let filter = TagFilter::new(pattern, extract).unwrap();
        assert_eq!(filter.value_of(tag).as_deref(), Some(value), "{pattern} {extract}");
    }
}

#[test]
fn a_refusal_says_what_is_wrong() {
    for (message, expected) in [
        (refusal("(a", "", "*"), "invalid pattern: unclosed group"),
        (refusal("[a", "", "*"), "a [ is never closed"),
        (refusal("(?!a)", "", "*"), "look-ahead"),
        (refusal(r"(a)\1", "", "*"), r"invalid escape \1"),
        (refusal("(a{999}){999}", "", "*"), "more than 65536 bytes"),
        (refusal(&"a".repeat(1025), "", "*"), "pattern is longer than 1024"),
        (refusal("", &"a".repeat(257), "*"), "template is longer than 256"),
        (refusal("", "", &"1 ".repeat(257)), "range is longer than 512"),
        (refusal("", "", &["1"; 33].join("||")), "more than 32 alternatives"),
        (refusal("", "", ">=1.0 <two\x1b"), r#"found "two\u{1b}""#),
        (refusal("", "", "1 ||"), "found nothing"),
        (refusal("", "", ""), "found nothing"),
    ] {
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn the_size_limit_admits_patterns_as_long_as_a_tag() {
    assert!(TagFilter::new(r"^(?P<branch>.{1,128})-(\w{7,64})-(\pL{1,32})$", "$branch").is_ok());
}

#[test]
fn no_attachments_tag_is_a_candidate() {
    let digest = format!("sha256-{}", "ab".repeat(32));
    let tags = format!("100 {digest} {digest}.att {digest}.sbom {digest}.sig v1.sig");
    for rule in [Rule::Alphabetical(Ascending), Rule::Numerical(Ascending)] {
        assert_eq!(pick("", "", rule, &tags), Some("100"));
    }
    let by_time = Policy::new("", "", Rule::Created(Ascending)).unwrap();
    assert_eq!(by_time.choose(tags.split(' ')), Ok(Choice::ByCreation(Ascending, vec!["100"])));
    assert_eq!(pick("", "", Rule::Alphabetical(Ascending), "a sha256-tool"), Some("sha256-tool"));
}

#[test]
fn many_excluded_tags_do_not_crowd_out_the_candidates() {
    let tags: Vec<_> = (100..400).map(|number| number.to_string()).collect();
    let policy = Policy::new("", "", Rule::Numerical(Ascending)).unwrap().excluding(&["^3"]);
    let choice = policy.unwrap().choose(tags.iter().map(String::as_str)).unwrap();
    assert_eq!(choice.first(), Some("299"));
    let Choice::Ranked(ranked) = choice else { panic!() };
    assert_eq!(ranked[0], RankedTag { tag: "399", is_excluded: true });
    assert_eq!(ranked.iter().filter(|one| !one.is_excluded).count(), MAX_CANDIDATES);
}

#[test]
fn an_exclusion_list_is_checked() {
    let policy = || Policy::new("", "", semver("*")).unwrap();
    assert_eq!(policy().excluding(&["a"; 26]).unwrap_err(), InvalidPolicy::TooManyExclusions);
    let message = policy().excluding(&["rc", "(a"]).unwrap_err().to_string();
    assert_eq!(message, r#"in the exclusion "(a": invalid pattern: unclosed group"#);
}

#[test]
fn a_level_reads_the_tag_in_use_through_the_template() {
    let policy = Policy::new("^release-(.*)", "$1", Rule::Level(Level::Minor)).unwrap();
    let policy = policy.starting_from("app:release-1.2".parse().ok()).unwrap();
    let tags = ["1.11", "release-1.10", "release-1.9", "release-2.0"];
    assert_eq!(policy.choose(tags.into_iter()).unwrap().first(), Some("release-1.10"));
}

#[test]
fn only_a_date_moves_by_more_than_500() {
    for (current, next, moves) in [
        ("1234567", "8765432", false),
        ("202401311200", "202502010900", true),
        ("20240131", "20991399", false),
    ] {
        let policy = Policy::new("", "", Rule::Level(Level::Major)).unwrap();
        let policy = policy.starting_from(format!("app:{current}").parse().ok()).unwrap();
        assert_eq!(
            policy.choose([next].into_iter()).unwrap().first().is_some(),
            moves,
            "{current}"
        );
    }
}
