//! The answers that Renovate's and Flux's own code gave for the tag lists in `tests/cases`.

use serde_json::Value;

use super::*;
use crate::checks::cases;

fn text<'a>(case: &'a Value, field: &str) -> &'a str {
    case[field].as_str().unwrap_or_default()
}

fn pick<'a>(policy: &Policy, case: &'a Value) -> Option<&'a str> {
    let mut tags: Vec<_> = text(case, "tags").split(' ').collect();
    tags.sort_unstable();
    policy.choose(tags.into_iter()).ok()?.first()
}

/// A case that has an `imgmeta` field differs on purpose, and says `why`.
#[test]
fn levels_pick_what_renovate_picks() {
    for case in cases("renovate") {
        let current = text(&case, "current");
        let picks = [Level::Patch, Level::Minor, Level::Major].map(|level| {
            let policy = Policy::new("", "", Rule::Level(level)).unwrap();
            let policy = policy.starting_from(format!("app:{current}").parse().ok()).unwrap();
            pick(&policy, &case).unwrap_or(current)
        });
        let expected = case.get("imgmeta").unwrap_or(&case["renovate"]);
        assert_eq!(&Value::from(picks.to_vec()), expected, "{case}");
    }
}

#[test]
fn exclusions_leave_what_flux_leaves() {
    for case in cases("flux") {
        let name = ["semver", "numerical", "alphabetical"]
            .into_iter()
            .find(|name| case[*name].is_string());
        let rule = name.map(|name| format!("{name}:{}", text(&case, name))).unwrap();
        let exclude: Vec<String> = serde_json::from_value(case["exclude"].clone()).unwrap();
        let policy =
            Policy::new(text(&case, "pattern"), text(&case, "extract"), rule.parse().unwrap());
        let policy = policy.unwrap().excluding(&exclude).unwrap();
        assert_eq!(pick(&policy, &case), case["flux"].as_str(), "{case}");
    }
}
