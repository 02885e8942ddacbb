//! Version ranges that mean what they mean in Masterminds/semver 3.5, which Flux and Helm use.

use std::borrow::Cow;

use regex::Regex;

use super::{
    InvalidPolicy, check_length,
    version::{self, Version},
};
use crate::support::excerpt;

const MAX_RANGE_BYTES: usize = 512;
const MAX_ALTERNATIVES: usize = 32;

/// Longer spellings come before their prefixes.
const OPERATORS: [(&str, Operator); 11] = [
    (">=", Operator::AtLeast),
    ("=>", Operator::AtLeast),
    ("<=", Operator::AtMost),
    ("=<", Operator::AtMost),
    ("!=", Operator::Not),
    ("~>", Operator::Tilde),
    (">", Operator::Above),
    ("<", Operator::Below),
    ("=", Operator::Is),
    ("~", Operator::Tilde),
    ("^", Operator::Caret),
];

/// Holds a version that passes every comparison of any one alternative.
#[derive(Clone, Debug)]
pub struct Range {
    alternatives: Vec<Vec<Comparison>>,
}

#[derive(Clone, Debug)]
struct Comparison {
    operator: Operator,
    bound: Version,
    /// How many of major, minor and patch were written before a wildcard or the end.
    given: usize,
}

#[derive(Clone, Copy, Debug)]
enum Operator {
    Is,
    Not,
    Above,
    Below,
    AtLeast,
    AtMost,
    Tilde,
    Caret,
}

impl Range {
    pub fn parse(text: &str) -> Result<Self, InvalidPolicy> {
        check_length("semver range", text, MAX_RANGE_BYTES)?;
        let text = spell_out_spans(text)?;
        if text.split("||").count() > MAX_ALTERNATIVES {
            return Err(InvalidPolicy::Range(format!("more than {MAX_ALTERNATIVES} alternatives")));
        }
        let alternatives = text.split("||").map(parse_alternative).collect::<Result<_, _>>()?;
        Ok(Self { alternatives })
    }

    pub fn contains(&self, version: &Version) -> bool {
        self.alternatives.iter().any(|comparisons| {
            let admits_prereleases = comparisons.iter().any(|c| !c.bound.is_release());
            (version.is_release() || admits_prereleases)
                && comparisons.iter().all(|comparison| comparison.holds_for(version))
        })
    }
}

/// Turns `A - B` into two comparisons. Masterminds does this before it splits at `||` and lets a
/// number hold bars, so `3||1 - 2` means `>=3 || 1, <=2` there, and has to here.
fn spell_out_spans(text: &str) -> Result<Cow<'_, str>, InvalidPolicy> {
    if !text.split_ascii_whitespace().any(|word| word == "-") {
        return Ok(Cow::Borrowed(text));
    }
    let (part, words, space) = ("[0-9xX*|]+", r"[[:alnum:]-]+(?:\.[[:alnum:]-]+)*", r"[ \t\n\f\r]");
    let end = format!(r"(v?{part}(?:\.{part}){{0,2}}(?:-{words})?(?:\+{words})?)");
    let span = Regex::new(&format!("{space}*{end}{space}+-{space}+{end}{space}*"))
        .map_err(|error| InvalidPolicy::Range(error.to_string()))?;
    Ok(span.replace_all(text, ">= $1, <= $2 "))
}

/// Comparisons are separated by a comma or by white space.
fn parse_alternative(text: &str) -> Result<Vec<Comparison>, InvalidPolicy> {
    let mut comparisons = Vec::new();
    for listed in text.split(',') {
        let mut rest = listed.trim_ascii();
        loop {
            let (operator, operand) = OPERATORS
                .iter()
                .find_map(|(sign, operator)| Some((*operator, rest.strip_prefix(sign)?)))
                .unwrap_or((Operator::Is, rest));
            let operand = operand.trim_ascii_start();
            let (word, after) =
                operand.split_once(|c: char| c.is_ascii_whitespace()).unwrap_or((operand, ""));
            comparisons.push(Comparison::new(operator, word).ok_or_else(|| not_a_version(word))?);
            rest = after.trim_ascii_start();
            if rest.is_empty() {
                break;
            }
        }
    }
    Ok(comparisons)
}

fn not_a_version(word: &str) -> InvalidPolicy {
    let found = if word.is_empty() { "nothing".into() } else { format!("\"{}\"", excerpt(word)) };
    InvalidPolicy::Range(format!("expected a version such as 1.2.3 or 1.x, found {found}"))
}

impl Comparison {
    fn new(operator: Operator, word: &str) -> Option<Self> {
        let (parts, prerelease) = version::split(word)?;
        let in_part = |b: u8| b.is_ascii_digit() || b"xX*|".contains(&b);
        if parts.iter().any(|part| part.is_empty() || !part.bytes().all(in_part)) {
            return None;
        }
        let given = parts.iter().take_while(|part| !matches!(**part, "x" | "X" | "*")).count();
        Some(Self { operator, bound: Version::from_parts(&parts[..given], prerelease)?, given })
    }

    fn holds_for(&self, version: &Version) -> bool {
        let Self { operator, bound, given } = self;
        let compare_first = |count: usize| version.numbers[..count].cmp(&bound.numbers[..count]);
        let from_bound_within = |count| version >= bound && compare_first(count).is_eq();
        match (operator, *given) {
            (Operator::Is, 3) => version == bound,
            (Operator::Is, _) => from_bound_within(*given),
            (Operator::Not, 1) => compare_first(1).is_ne(),
            (Operator::Not, 2) => {
                compare_first(2).is_ne() || version.prerelease != bound.prerelease
            }
            (Operator::Not, _) => version != bound,
            (Operator::Above, 1 | 2) => compare_first(*given).is_gt(),
            (Operator::Above, _) => version > bound,
            (Operator::Below, _) => version < bound,
            (Operator::AtLeast, _) => version >= bound,
            (Operator::AtMost, 3) => version <= bound,
            (Operator::AtMost, 1) => compare_first(1).is_le(),
            (Operator::AtMost, _) => compare_first(2).is_le(),
            (Operator::Tilde, 3) if bound.numbers == [0; 3] => version >= bound,
            (Operator::Tilde, _) => from_bound_within(2.min(*given)),
            (Operator::Caret, _) => {
                from_bound_within(match (bound.numbers.map(|n| n > 0), given) {
                    ([true, _, _], _) | (_, 1) => 1,
                    ([_, true, _], _) | (_, 2) => 2,
                    _ => 3,
                })
            }
        }
    }
}
