//! Tag policies: the rules of Flux's ImagePolicy, build time, and Renovate's levels.

mod filter;
pub mod go_regex;
mod level;
#[cfg(test)]
mod oracle_tests;
mod range;
mod ranking;
mod rule;
#[cfg(test)]
mod tests;
mod version;

use std::{borrow::Cow, cmp::Ordering, time::Duration};

pub(super) use self::filter::TagFilter;
pub use self::{
    level::{Level, TagVersion},
    ranking::{MAX_CANDIDATES, RankedTag},
    rule::{Order, Rule},
};
use self::{range::Range, ranking::best, version::Version};
use super::ImageRef;
use crate::support::excerpt;

/// As in Flux.
const MAX_EXCLUSIONS: usize = 25;

/// What a policy makes of a list of tags.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Choice<'a> {
    /// The best few, the best first. Under a level, only those beyond the tag in use.
    Ranked(Vec<RankedTag<'a>>),
    /// The tags that passed the pattern and the exclusions. Only their configs can rank them.
    ByCreation(Order, Vec<&'a str>),
}

#[cfg(any(test, feature = "internals"))]
impl<'a> Choice<'a> {
    /// The tag that wins if nothing stands against it.
    pub fn first(&self) -> Option<&'a str> {
        let Self::Ranked(ranked) = self else { return None };
        ranked.iter().find(|one| !one.is_excluded).map(|one| one.tag)
    }
}

/// Why a policy cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidPolicy {
    #[error("the {what} is longer than {limit} bytes")]
    TooLong { what: &'static str, limit: usize },
    #[error("invalid pattern: {0}")]
    Pattern(String),
    #[error("invalid semver range: {0}")]
    Range(String),
    #[error("the exclusion list has more than {MAX_EXCLUSIONS} patterns")]
    TooManyExclusions,
    #[error("in the exclusion \"{pattern}\": {cause}")]
    Exclusion { pattern: String, cause: Box<InvalidPolicy> },
    #[error(
        "patch, minor, major and digest start from the image in use, so name that with its tag"
    )]
    NoTagInUse,
    #[error(
        "a numerical policy needs numbers, but tag \"{tag}\" gives \"{value}\"; \
         leave such tags out with a pattern"
    )]
    NotANumber { tag: String, value: String },
}

/// Ranks the tags of a repository.
#[derive(Clone, Debug)]
pub struct Policy {
    filter: TagFilter,
    exclusions: Vec<TagFilter>,
    ranking: Ranking,
    /// The image in use, where there is one. A level starts from it.
    running: Option<ImageRef>,
    /// How old a tag must be before an image moves to it.
    pub min_age: Duration,
}

/// A `Rule` whose range is parsed.
#[derive(Clone, Debug)]
enum Ranking {
    Level(Level),
    Semver(Range),
    Alphabetical(Order),
    Numerical(Order),
    Created(Order),
}

/// A tag that passed the filter, after the text that is compared in its place.
type Candidate<'a> = (Cow<'a, str>, RankedTag<'a>);

impl Policy {
    /// An empty `pattern` passes every tag, and an empty `extract` compares the whole tag.
    pub fn new(pattern: &str, extract: &str, rule: Rule) -> Result<Self, InvalidPolicy> {
        let filter = TagFilter::new(pattern, extract)?;
        let ranking = match rule {
            Rule::Level(level) => Ranking::Level(level),
            Rule::Semver(range) => Ranking::Semver(Range::parse(&range)?),
            Rule::Alphabetical(order) => Ranking::Alphabetical(order),
            Rule::Numerical(order) => Ranking::Numerical(order),
            Rule::Created(order) => Ranking::Created(order),
        };
        Ok(Self { filter, exclusions: Vec::new(), ranking, running: None, min_age: Duration::ZERO })
    }

    /// Adds Flux's exclusion list: regular expressions that a tag must not match.
    pub fn excluding(mut self, patterns: &[impl AsRef<str>]) -> Result<Self, InvalidPolicy> {
        if patterns.len() > MAX_EXCLUSIONS {
            return Err(InvalidPolicy::TooManyExclusions);
        }
        for pattern in patterns.iter().map(AsRef::as_ref) {
            let filter = TagFilter::new(pattern, "").map_err(|cause| InvalidPolicy::Exclusion {
                pattern: excerpt(pattern),
                cause: Box::new(cause),
            })?;
            self.exclusions.push(filter);
        }
        Ok(self)
    }

    /// Names the image in use. Only a level cannot do without one.
    pub fn starting_from(self, running: Option<ImageRef>) -> Result<Self, InvalidPolicy> {
        if self.is_level() && running.as_ref().and_then(ImageRef::tag).is_none() {
            return Err(InvalidPolicy::NoTagInUse);
        }
        Ok(Self { running, ..self })
    }

    pub fn running(&self) -> Option<&ImageRef> {
        self.running.as_ref()
    }

    /// A level never goes backwards: its last candidate is the tag in use.
    pub fn is_level(&self) -> bool {
        matches!(self.ranking, Ranking::Level(_))
    }

    /// False if no tag but the one in use could win, as for `latest` under any level.
    pub fn needs_tag_list(&self) -> bool {
        match self.ranking {
            Ranking::Level(level) => level != Level::Digest && self.running_version().is_some(),
            _ => true,
        }
    }

    /// Ranks in one pass over `tags`, which must be in byte order.
    pub fn choose<'a>(
        &self,
        tags: impl Iterator<Item = &'a str>,
    ) -> Result<Choice<'a>, InvalidPolicy> {
        let candidates = tags.filter(|tag| !is_attachment(tag)).filter_map(|tag| {
            let value = self.filter.value_of(tag)?;
            let is_excluded = self.exclusions.iter().any(|one| one.value_of(tag).is_some());
            Some((value, RankedTag { tag, is_excluded }))
        });
        Ok(Choice::Ranked(match &self.ranking {
            Ranking::Level(level) => match self.running_version() {
                Some(running) => by_level(candidates, *level, &running),
                None => Vec::new(),
            },
            Ranking::Semver(range) => by_version(candidates, range),
            Ranking::Alphabetical(order) => best(candidates, |a, b| order.apply(a.cmp(b))),
            Ranking::Numerical(order) => by_number(candidates, *order)?,
            Ranking::Created(order) => {
                let tags = candidates.map(|(_, one)| one).filter(|one| !one.is_excluded);
                return Ok(Choice::ByCreation(*order, tags.map(|one| one.tag).collect()));
            }
        }))
    }

    fn running_version(&self) -> Option<TagVersion> {
        let tag = self.running.as_ref()?.tag()?;
        TagVersion::parse(&self.filter.value_of(tag).unwrap_or(Cow::Borrowed(tag)))
    }
}

/// Flux's default exclusion list drops `.sig`. Whatever else is attached to an image is tagged with its
/// digest: `sha256-HEX` for a list of referrers, or with a suffix such as `.att` or `.sbom`.
fn is_attachment(tag: &str) -> bool {
    let name = tag.split('.').next().unwrap_or_default();
    let hex = name.strip_prefix("sha256-").or_else(|| name.strip_prefix("sha512-"));
    tag.ends_with(".sig")
        || hex.is_some_and(|hex| hex.len() == 64 && hex.bytes().all(|b| b.is_ascii_hexdigit()))
}

fn by_level<'a>(
    candidates: impl Iterator<Item = Candidate<'a>>,
    level: Level,
    running: &TagVersion,
) -> Vec<RankedTag<'a>> {
    let versions = candidates.filter_map(|(value, tag)| Some((TagVersion::parse(&value)?, tag)));
    best(versions.filter(|(version, _)| level.allows(running, version)), TagVersion::compare)
}

fn by_version<'a>(
    candidates: impl Iterator<Item = Candidate<'a>>,
    range: &Range,
) -> Vec<RankedTag<'a>> {
    let in_range = candidates.filter_map(|(value, tag)| {
        let version = Version::of_tag(&value).filter(|version| range.contains(version))?;
        // Of two spellings of one version Flux takes the later in byte order: v1.0.0 over 1.0.0.
        Some(((version, value), tag))
    });
    best(in_range, |a, b| a.cmp(b))
}

fn by_number<'a>(
    candidates: impl Iterator<Item = Candidate<'a>>,
    order: Order,
) -> Result<Vec<RankedTag<'a>>, InvalidPolicy> {
    let mut fault = None;
    let numbers = candidates.filter_map(|(value, one)| {
        let number = parse_number(&value);
        if number.is_none() && !one.is_excluded {
            fault.get_or_insert_with(|| InvalidPolicy::NotANumber {
                tag: excerpt(one.tag),
                value: excerpt(&value),
            });
        }
        Some((number?, one))
    });
    let compare = |a: &f64, b: &f64| -> Ordering {
        match a.partial_cmp(b) {
            Some(ordering) => order.apply(ordering),
            // NaN loses in either order.
            None => b.is_nan().cmp(&a.is_nan()),
        }
    };
    let ranked = best(numbers, compare);
    fault.map_or(Ok(ranked), Err)
}

/// Reads a decimal as Go does: `20240131_1200` is a number, and `12e4567` is out of range.
fn parse_number(text: &str) -> Option<f64> {
    let is_digit = |c: char| c.is_ascii_digit();
    let underscores_join_digits = text
        .match_indices('_')
        .all(|(at, _)| text[..at].ends_with(is_digit) && text[at + 1..].starts_with(is_digit));
    let number: f64 = text.replace('_', "").parse().ok()?;
    let overflowed = number.is_infinite() && text.contains(is_digit);
    (underscores_join_digits && !overflowed).then_some(number)
}

fn check_length(what: &'static str, text: &str, limit: usize) -> Result<(), InvalidPolicy> {
    if text.len() > limit { Err(InvalidPolicy::TooLong { what, limit }) } else { Ok(()) }
}
