//! Tag policies, by the rules of Flux's ImagePolicy.

mod filter;
pub mod go_regex;
mod range;
#[cfg(test)]
mod tests;
mod version;

use std::{borrow::Cow, cmp::Ordering};

pub(super) use self::filter::TagFilter;
use self::{range::Range, version::Version};
use super::ImageRef;
use crate::support::excerpt;

/// The last tag in this order wins, so `Ascending` picks the greatest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Order {
    Ascending,
    Descending,
}

/// How tags are ranked.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Rule {
    Semver(String),
    Alphabetical(Order),
    Numerical(Order),
    Created(Order),
}

/// What a policy makes of a list of tags.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Choice<'a> {
    Tag(&'a str),
    NoMatch,
    /// The tags that passed the pattern, never none. Only their configs can rank them.
    ByCreation(Order, Vec<&'a str>),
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
    #[error(
        "a numerical policy needs numbers, but tag \"{tag}\" gives \"{value}\"; \
         leave such tags out with a pattern"
    )]
    NotANumber { tag: String, value: String },
}

/// Picks one tag of a repository, as a Flux `ImagePolicy` does.
#[derive(Clone, Debug)]
pub struct Policy {
    filter: TagFilter,
    ranking: Ranking,
    /// The image in use, where there is one. It wins a tie between build times.
    pub running: Option<ImageRef>,
}

/// A `Rule` whose range is parsed.
#[derive(Clone, Debug)]
enum Ranking {
    Semver(Range),
    Alphabetical(Order),
    Numerical(Order),
    Created(Order),
}

/// A tag that passed the filter, and the text that is compared in its place.
struct Candidate<'a> {
    tag: &'a str,
    value: Cow<'a, str>,
}

impl Policy {
    /// An empty `pattern` passes every tag, and an empty `extract` compares the whole tag.
    pub fn new(pattern: &str, extract: &str, rule: Rule) -> Result<Self, InvalidPolicy> {
        let filter = TagFilter::new(pattern, extract)?;
        let ranking = match rule {
            Rule::Semver(range) => Ranking::Semver(Range::parse(&range)?),
            Rule::Alphabetical(order) => Ranking::Alphabetical(order),
            Rule::Numerical(order) => Ranking::Numerical(order),
            Rule::Created(order) => Ranking::Created(order),
        };
        Ok(Self { filter, ranking, running: None })
    }

    /// Picks in one pass over `tags`, which must be in byte order for ties to fall as in Flux.
    pub fn choose<'a>(
        &self,
        tags: impl Iterator<Item = &'a str>,
    ) -> Result<Choice<'a>, InvalidPolicy> {
        let candidates = tags
            .filter(|tag| !is_attachment(tag))
            .filter_map(|tag| Some(Candidate { tag, value: self.filter.value_of(tag)? }));
        let winner = match &self.ranking {
            Ranking::Semver(range) => highest_version(candidates, range),
            Ranking::Alphabetical(order) => {
                first_greatest(candidates, |a, b| order.apply(a.value.cmp(&b.value))).map(|c| c.tag)
            }
            Ranking::Numerical(order) => last_number(candidates, *order)?,
            Ranking::Created(order) => {
                let tags: Vec<_> = candidates.map(|candidate| candidate.tag).collect();
                if !tags.is_empty() {
                    return Ok(Choice::ByCreation(*order, tags));
                }
                None
            }
        };
        Ok(winner.map_or(Choice::NoMatch, Choice::Tag))
    }
}

impl Order {
    fn apply(self, ascending: Ordering) -> Ordering {
        match self {
            Self::Ascending => ascending,
            Self::Descending => ascending.reverse(),
        }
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

/// `Iterator::max_by` would keep the last of equals.
fn first_greatest<T>(
    items: impl Iterator<Item = T>,
    compare: impl Fn(&T, &T) -> Ordering,
) -> Option<T> {
    items.reduce(|best, next| if compare(&next, &best).is_gt() { next } else { best })
}

fn highest_version<'a>(
    candidates: impl Iterator<Item = Candidate<'a>>,
    range: &Range,
) -> Option<&'a str> {
    let in_range = candidates.filter_map(|candidate| {
        let version = Version::of_tag(&candidate.value).filter(|v| range.contains(v))?;
        Some((version, candidate))
    });
    // Of two spellings of one version Flux takes the later in byte order: v1.0.0 over 1.0.0.
    first_greatest(in_range, |(a, x), (b, y)| a.cmp(b).then_with(|| x.value.cmp(&y.value)))
        .map(|(_, candidate)| candidate.tag)
}

fn last_number<'a>(
    candidates: impl Iterator<Item = Candidate<'a>>,
    order: Order,
) -> Result<Option<&'a str>, InvalidPolicy> {
    let mut best: Option<(f64, &str)> = None;
    for Candidate { tag, value } in candidates {
        let number = parse_number(&value).ok_or_else(|| InvalidPolicy::NotANumber {
            tag: excerpt(tag),
            value: excerpt(&value),
        })?;
        let wins = best.is_none_or(|(held, _)| match number.partial_cmp(&held) {
            Some(ordering) => order.apply(ordering).is_gt(),
            None => !number.is_nan(),
        });
        if wins {
            best = Some((number, tag));
        }
    }
    Ok(best.map(|(_, tag)| tag))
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
