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
    /// `comments` are those beside the image's tag, the nearest first.
    pub fn of<'a>(
        found: &FoundImage,
        comments: impl Iterator<Item = &'a str>,
        default: &DefaultPolicy,
    ) -> Result<Self, String> {
        let mut settings = match &found.origin {
            ImageOrigin::Container { name, annotations } => of_annotations(annotations, name)?,
            _ => BTreeMap::new(),
        };
        for comment in comments {
            if let Some(text) = after_marker(comment) {
                settings.extend(of_comment(text)?);
                break;
            }
            if comment.contains("$imagepolicy") {
                return Ok(Self::Leave("Flux's $imagepolicy marks it"));
            }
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

/// A container's own annotation comes before the general one.
fn of_annotations(
    annotations: &BTreeMap<String, String>,
    container: &str,
) -> Result<BTreeMap<String, String>, String> {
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

/// What follows `imgmeta:` or `imgmeta/policy:`, at the start of a comment or of a further `#`.
fn after_marker(comment: &str) -> Option<&str> {
    comment.split('#').find_map(|part| {
        let (marker, text) = part.split_once(':')?;
        let is_marker = |name: &&str| marker.trim().eq_ignore_ascii_case(name);
        ["imgmeta", "imgmeta/policy"].iter().any(is_marker).then_some(text)
    })
}

/// Reads `minor; exclude=^1\.5; min-age=3d`. Each part is optional.
fn of_comment(text: &str) -> Result<BTreeMap<String, String>, String> {
    let mut settings = BTreeMap::<String, String>::new();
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
