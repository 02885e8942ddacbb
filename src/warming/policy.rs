//! Tag policies as annotations spell them, such as `semver:~1.4`.

use std::fmt::Display;

use crate::{
    cluster::PolicyText,
    image::{
        Failure, ImageRef, Reason,
        policy::{Policy, Rule},
    },
    support::excerpt,
};

/// The policy for a workload that names `running`.
pub fn parse(text: &PolicyText, running: &ImageRef) -> Result<Policy, Failure> {
    let invalid = |cause: &dyn Display| {
        let rule = excerpt(&text.rule);
        Reason::InvalidRequest.because(format!("the policy \"{rule}\" (imgmeta/policy): {cause}"))
    };
    let rule = text.rule.parse::<Rule>().map_err(|cause| invalid(&cause))?;
    let mut policy = Policy::new(&text.pattern, &text.extract, rule)
        .and_then(|policy| policy.excluding(&text.exclusions()))
        .and_then(|policy| policy.starting_from(Some(running.clone())))
        .map_err(|error| invalid(&error))?;
    policy.min_age = text.min_age().map_err(|cause| invalid(&cause))?.unwrap_or_default();
    Ok(policy)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(rule: &str, pattern: &str, extract: &str) -> Result<String, String> {
        let text = PolicyText {
            rule: rule.into(),
            pattern: pattern.into(),
            extract: extract.into(),
            ..Default::default()
        };
        let policy =
            parse(&text, &"app:1.4.0".parse().unwrap()).map_err(|failure| failure.message)?;
        let choice = policy.choose(["1.4.2", "1.5.0", "main-10", "main-9"].into_iter()).unwrap();
        choice.first().map(str::to_owned).ok_or_else(|| format!("{choice:?}"))
    }

    #[test]
    fn each_rule_is_read() {
        assert_eq!(choose("semver:~1.4", "", "").unwrap(), "1.4.2");
        assert_eq!(choose("SemVer: >=1.0 <2", "", "").unwrap(), "1.5.0");
        assert_eq!(choose("patch", "", "").unwrap(), "1.4.2");
        assert_eq!(choose("Minor", "", "").unwrap(), "1.5.0");
        assert_eq!(choose("alphabetical", "", "").unwrap(), "main-9");
        assert_eq!(choose("alphabetical:desc", "", "").unwrap(), "1.4.2");
        assert_eq!(choose("numerical:asc", r"^main-(\d+)$", "$1").unwrap(), "main-10");
        assert!(choose("created", "^main", "").unwrap_err().contains("ByCreation(Ascending"));
    }

    #[test]
    fn a_bad_policy_names_its_fault() {
        for (rule, pattern, fault) in [
            ("~1.4", "", "must be semver:RANGE"),
            ("minor:1", "", "nothing may follow"),
            ("semver", "", "needs a range"),
            ("semver:one", "", "invalid semver range"),
            ("numerical:up", "", "asc or desc"),
            ("alphabetical", "(", "invalid pattern"),
        ] {
            let message = choose(rule, pattern, "").unwrap_err();
            assert!(message.contains(fault) && message.contains(rule), "{message}");
        }
    }
}
