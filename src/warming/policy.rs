//! Tag policies as annotations spell them, such as `semver:~1.4`.

use crate::{
    cluster::PolicyText,
    image::{
        Failure, Reason,
        policy::{Order, Policy, Rule},
    },
    support::excerpt,
};

pub fn parse(text: &PolicyText) -> Result<Policy, Failure> {
    let invalid = |cause: &dyn std::fmt::Display| {
        let rule = excerpt(&text.rule);
        Reason::InvalidRequest.because(format!("the policy \"{rule}\" (imgmeta/policy): {cause}"))
    };
    let (name, argument) = text.rule.split_once(':').unwrap_or((&text.rule, ""));
    let argument = argument.trim();
    let order = || match &*argument.to_ascii_lowercase() {
        "" | "asc" | "ascending" => Ok(Order::Ascending),
        "desc" | "descending" => Ok(Order::Descending),
        _ => Err(invalid(&"the order must be asc or desc")),
    };
    let rule = match &*name.trim().to_ascii_lowercase() {
        "semver" if argument.is_empty() => {
            return Err(invalid(&"it needs a range, as in semver:~1.4"));
        }
        "semver" => Rule::Semver(argument.to_owned()),
        "alphabetical" => Rule::Alphabetical(order()?),
        "numerical" => Rule::Numerical(order()?),
        "created" => Rule::Created(order()?),
        _ => return Err(invalid(&"it must be semver:RANGE, alphabetical, numerical or created")),
    };
    Policy::new(&text.pattern, &text.extract, rule).map_err(|error| invalid(&error))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::image::policy::Choice;

    fn choose(rule: &str, pattern: &str, extract: &str) -> Result<String, String> {
        let text =
            PolicyText { rule: rule.into(), pattern: pattern.into(), extract: extract.into() };
        let policy = parse(&text).map_err(|failure| failure.message)?;
        match policy.choose(["1.4.2", "1.5.0", "main-10", "main-9"].into_iter()) {
            Ok(Choice::Tag(tag)) => Ok(tag.to_owned()),
            other => Err(format!("{other:?}")),
        }
    }

    #[test]
    fn each_rule_is_read() {
        assert_eq!(choose("semver:~1.4", "", "").unwrap(), "1.4.2");
        assert_eq!(choose("SemVer: >=1.0 <2", "", "").unwrap(), "1.5.0");
        assert_eq!(choose("alphabetical", "", "").unwrap(), "main-9");
        assert_eq!(choose("alphabetical:desc", "", "").unwrap(), "1.4.2");
        assert_eq!(choose("numerical:asc", r"^main-(\d+)$", "$1").unwrap(), "main-10");
        assert!(choose("created", "^main", "").unwrap_err().contains("ByCreation(Ascending"));
    }

    #[test]
    fn a_bad_policy_names_its_fault() {
        for (rule, pattern, fault) in [
            ("~1.4", "", "must be semver:RANGE"),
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
