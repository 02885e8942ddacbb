//! The `rewrite` table that k3s and RKE2 add to containerd's `hosts.toml`.

use super::{Repository, policy::TagFilter};
use crate::support::excerpt;

/// A regular expression over a repository's path, and what replaces each match.
#[derive(Clone, Debug)]
pub struct Rewrite {
    pattern: String,
    replacement: String,
    filter: TagFilter,
}

impl Rewrite {
    pub fn new(pattern: &str, replacement: &str) -> Result<Self, String> {
        let filter = TagFilter::new(pattern, replacement)
            .map_err(|error| format!("rewrite \"{}\": {error}", excerpt(pattern)))?;
        Ok(Self { pattern: pattern.to_owned(), replacement: replacement.to_owned(), filter })
    }

    /// The path that a node asks for, unless no rule changes it. A node applies the first rule that
    /// does, but tries them in a new order for each request, so rules that disagree are an error.
    pub fn apply(rules: &[Self], repository: &Repository) -> Result<Option<String>, String> {
        let path = repository.path();
        let mut results =
            rules.iter().map(|rule| rule.filter.replace_all(path)).filter(|result| result != path);
        let Some(result) = results.next() else { return Ok(None) };
        if results.any(|other| other != result) {
            return Err(format!("several rewrites apply to {path}, and a node takes any of them"));
        }
        let segments: Vec<_> = result.split('/').filter(|segment| !segment.is_empty()).collect();
        let result = segments.join("/");
        match format!("localhost/{result}").parse::<Repository>() {
            Ok(_) => Ok(Some(result)),
            Err(error) => Err(format!("a rewrite turns {path} into an invalid name: {error}")),
        }
    }
}

impl PartialEq for Rewrite {
    fn eq(&self, other: &Self) -> bool {
        self.pattern == other.pattern && self.replacement == other.replacement
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn apply(rules: &[(&str, &str)]) -> Result<Option<String>, String> {
        let rules: Vec<_> =
            rules.iter().map(|(from, to)| Rewrite::new(from, to).unwrap()).collect();
        Rewrite::apply(&rules, &"r.test/team/app".parse().unwrap())
    }

    #[test]
    fn a_path_is_rewritten_as_go_replaces_matches() {
        for (pattern, replacement, expected) in [
            ("^(.*)$", "hub/$1", Some("hub/team/app")),
            ("(.*)", "/hub//${1}", Some("hub/team/app")),
            ("^team/(?P<name>.*)", "x/$name", Some("x/app")),
            ("a", "o", Some("teom/opp")),
            ("^team/", "", Some("app")),
            ("^other/(.*)", "hub/$1", None),
        ] {
            assert_eq!(apply(&[(pattern, replacement)]).unwrap().as_deref(), expected, "{pattern}");
        }
    }

    #[test]
    fn rules_that_disagree_or_leave_the_repository_give_no_path() {
        assert!(apply(&[("^team/", "a/"), ("^(.*)$", "b/$1")]).unwrap_err().contains("several"));
        assert!(apply(&[("^team/", "../")]).unwrap_err().contains("invalid name"));
    }
}
