//! The policy for one image in a file: its comment's, its annotations', or the flags'.

use std::{collections::BTreeMap, time::Duration};

use super::find::{FoundImage, ImageOrigin};
use crate::{
    cli::args::{LevelArg, rule_message},
    cluster::PolicyText,
    image::{
        Fact,
        policy::{Policy, Rule},
    },
    proto,
    support::excerpt,
};

/// The setting that stands for Flux's marker. No annotation or comment can spell it.
const FLUX_MARKER: &str = "$imagepolicy";

/// What files say of one image, by the names of the annotations.
pub type PolicySettings = BTreeMap<String, String>;

/// The flags that apply where a file says nothing.
pub struct DefaultPolicy {
    pub level: LevelArg,
    pub exclude: Vec<String>,
    pub min_age: Option<Duration>,
}

/// What a file asks for one of its images.
pub enum Directive {
    /// Leave it alone, for this reason.
    Leave(&'static str),
    Apply {
        policy: proto::TagPolicy,
        /// For a tag whose repository only its chart knows.
        repository: Option<String>,
    },
}

impl Directive {
    pub fn of(mut settings: PolicySettings, default: &DefaultPolicy) -> Result<Self, String> {
        if settings.contains_key(FLUX_MARKER) {
            return Ok(Self::Leave("Flux's $imagepolicy marks it"));
        }
        let has_rule = settings.contains_key("policy");
        let mut take = |name: &str| settings.remove(name).unwrap_or_default();
        let text = PolicyText {
            rule: take("policy"),
            pattern: take("pattern"),
            extract: take("extract"),
            exclude: take("exclude"),
            min_age: take("min-age"),
        };
        if has_rule && text.is_exemption() {
            return Ok(Self::Leave("its policy says to ignore it"));
        }
        let invalid = |cause: String| format!("the policy \"{}\": {cause}", excerpt(&text.rule));
        let rule: Rule = match has_rule {
            true => text.rule.parse().map_err(|cause: &str| invalid(cause.to_owned()))?,
            false => default.level.into(),
        };
        let own_exclusions = text.exclusions().into_iter().map(str::to_owned);
        let policy = proto::TagPolicy {
            rule: Some(rule_message(rule)),
            exclude: own_exclusions.chain(default.exclude.iter().cloned()).collect(),
            min_age: text.min_age()?.or(default.min_age).and_then(|age| age.try_into().ok()),
            pattern: text.pattern,
            extract: text.extract,
        };
        Ok(Self::Apply { policy, repository: settings.remove("repository") })
    }
}

impl DefaultPolicy {
    /// A bad flag is a mistake of usage, and not one of each image.
    pub fn check(&self) -> Result<(), String> {
        let policy = Policy::new("", "", self.level.into());
        let policy = policy.and_then(|policy| policy.excluding(&self.exclude));
        policy.map(drop).map_err(|error| format!("--exclude: {error}"))
    }
}

/// `comments` are those beside the image, the nearest first.
pub fn settings(found: &FoundImage, comments: &[&str]) -> Result<PolicySettings, String> {
    let mut settings = match &found.origin {
        ImageOrigin::Container { name, annotations } => of_annotations(annotations, name)?,
        _ => PolicySettings::new(),
    };
    if comments.iter().any(|comment| comment.contains(FLUX_MARKER)) {
        settings.insert(FLUX_MARKER.to_owned(), String::new());
    }
    for text in comments.iter().rev().filter_map(|comment| after_marker(comment)) {
        overlay(&mut settings, of_comment(text)?);
    }
    Ok(settings)
}

/// Puts `nearer` over `settings`. Any setting of ours takes an image over from Flux.
pub fn overlay(settings: &mut PolicySettings, nearer: PolicySettings) {
    if !nearer.is_empty() {
        settings.remove(FLUX_MARKER);
    }
    settings.extend(nearer);
}

pub fn is_directive(comment: &str) -> bool {
    after_marker(comment).is_some()
}

/// A container's own annotation comes before the general one.
fn of_annotations(
    annotations: &BTreeMap<String, String>,
    container: &str,
) -> Result<PolicySettings, String> {
    let mut settings = BTreeMap::new();
    // In this order, `policy.NAME` follows `policy`.
    for (key, value) in annotations {
        let (name, owner) = key.split_once('.').unwrap_or((key, container));
        let annotation = format!("imgmeta/{key}");
        if !PolicyText::NAMES.contains(&name) && Fact::of_annotation(&annotation).is_none() {
            return Err(format!("the annotation {} is misspelt", excerpt(&annotation)));
        }
        if owner == container {
            settings.insert(name.to_owned(), value.clone());
        }
    }
    Ok(settings)
}

/// What follows the word `imgmeta:` or `imgmeta/policy:`, up to any further `#`.
fn after_marker(comment: &str) -> Option<&str> {
    let lower = comment.to_ascii_lowercase();
    let after = |(at, word): (usize, &str)| {
        let before = &comment[..at];
        let rest = &comment[at + word.len()..];
        let text = rest.strip_prefix("/policy").unwrap_or(rest).trim_start().strip_prefix(':')?;
        // Within a sentence, `imgmeta:0.2` is an image.
        let is_first = before.trim_end().is_empty() || before.trim_end().ends_with('#');
        let is_word = is_first || (before.ends_with(' ') && text.starts_with(' '));
        text.split('#').next().filter(|text| is_word && !text.trim().is_empty())
    };
    lower.match_indices("imgmeta").find_map(after)
}

/// Reads `minor; exclude=^1\.5; min-age=3d`. Each part is optional.
fn of_comment(text: &str) -> Result<PolicySettings, String> {
    let mut settings = PolicySettings::new();
    for part in text.split(';').map(str::trim).filter(|part| !part.is_empty()) {
        // A range such as `semver:>=1.2` has an equals sign of its own.
        let setting = part.split_once('=').filter(|(name, _)| !name.contains(':'));
        let (name, value) =
            setting.map_or(("policy", part), |(name, value)| (name.trim(), value.trim()));
        let name = if name == "level" { "policy" } else { name };
        if !PolicyText::NAMES.contains(&name) && name != "repository" {
            return Err(format!(
                "its comment sets \"{}\", which is none of pattern, extract, exclude, min-age and repository; a ; parts them",
                excerpt(name)
            ));
        }
        match settings.get_mut(name) {
            Some(list) if name == "exclude" => *list = format!("{list}\n{value}"),
            Some(_) => return Err(format!("its comment sets the {name} twice")),
            None => _ = settings.insert(name.to_owned(), value.to_owned()),
        }
    }
    Ok(settings)
}
