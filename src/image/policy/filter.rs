//! A policy's pattern and its extract template.

use std::borrow::Cow;

use regex::bytes::{Captures, Regex, RegexBuilder};

use super::{InvalidPolicy, check_length, go_regex};
use crate::support::excerpt;

const MAX_PATTERN_BYTES: usize = 1024;
const MAX_EXTRACT_BYTES: usize = 256;
/// Matching one tag takes time in proportion to this, at worst.
const MAX_COMPILED_BYTES: usize = 64 * 1024;

/// The pattern that tags must match, and the part of each that is compared.
#[derive(Clone, Debug)]
pub struct TagFilter {
    regex: Regex,
    /// Empty when the whole tag is compared.
    template: Vec<Piece>,
}

#[derive(Clone, Debug)]
enum Piece {
    Text(String),
    /// The first of these groups that took part in the match: Go lets groups share a name.
    Group(Vec<usize>),
}

impl TagFilter {
    pub fn new(pattern: &str, extract: &str) -> Result<Self, InvalidPolicy> {
        check_length("pattern", pattern, MAX_PATTERN_BYTES)?;
        check_length("extract template", extract, MAX_EXTRACT_BYTES)?;
        let translation = go_regex::translate(pattern).map_err(InvalidPolicy::Pattern)?;
        let regex = RegexBuilder::new(&translation.pattern)
            .unicode(false)
            .size_limit(MAX_COMPILED_BYTES)
            .build()
            .map_err(|error| InvalidPolicy::Pattern(explain(&error)))?;
        Ok(Self { regex, template: parse_template(extract, &translation.group_names) })
    }

    /// What to compare in place of `tag`, if it matches anywhere.
    pub fn value_of<'a>(&self, tag: &'a str) -> Option<Cow<'a, str>> {
        if self.template.is_empty() {
            return self.regex.is_match(tag.as_bytes()).then_some(Cow::Borrowed(tag));
        }
        Some(Cow::Owned(self.expand(tag, &self.regex.captures(tag.as_bytes())?)))
    }

    /// `text`, which is ASCII, with the template in place of each match.
    pub fn replace_all(&self, text: &str) -> String {
        let expand = |groups: &Captures| self.expand(text, groups);
        String::from_utf8_lossy(&self.regex.replace_all(text.as_bytes(), expand)).into_owned()
    }

    fn expand(&self, text: &str, groups: &Captures) -> String {
        let pieces = self.template.iter().filter_map(|piece| match piece {
            Piece::Text(literal) => Some(literal.as_str()),
            Piece::Group(numbers) => text.get(numbers.iter().find_map(|&n| groups.get(n))?.range()),
        });
        pieces.collect()
    }
}

/// The crate's message quotes the translated pattern, which the user never wrote.
fn explain(error: &regex::Error) -> String {
    match error {
        regex::Error::CompiledTooBig(limit) => format!("it compiles to more than {limit} bytes"),
        other => excerpt(other.to_string().rsplit("error: ").next().unwrap_or_default()),
    }
}

/// Follows Go's `Regexp.Expand`: a name runs as far as it can, an unknown group is empty, `$$` is
/// a dollar sign and so is a `$` that starts no reference.
fn parse_template(mut rest: &str, group_names: &[Option<&str>]) -> Vec<Piece> {
    let mut pieces = Vec::new();
    while let Some((text, after)) = rest.split_once('$') {
        pieces.push(Piece::Text(text.into()));
        if let Some((name, after)) = split_reference(after) {
            pieces.push(Piece::Group(groups_called(name, group_names)));
            rest = after;
        } else {
            pieces.push(Piece::Text("$".into()));
            rest = after.strip_prefix('$').unwrap_or(after);
        }
    }
    if !rest.is_empty() {
        pieces.push(Piece::Text(rest.into()));
    }
    pieces
}

/// Splits a leading `name` or `{name}` from what follows it.
fn split_reference(text: &str) -> Option<(&str, &str)> {
    let (text, closer) = text.strip_prefix('{').map_or((text, ""), |inner| (inner, "}"));
    let after = text.trim_start_matches(|c: char| c.is_alphanumeric() || c == '_');
    let name = text.strip_suffix(after).filter(|name| !name.is_empty())?;
    Some((name, after.strip_prefix(closer)?))
}

fn groups_called(name: &str, group_names: &[Option<&str>]) -> Vec<usize> {
    match name.parse::<usize>() {
        Ok(number) if number.to_string() == name => {
            (number <= group_names.len()).then_some(number).into_iter().collect()
        }
        _ => (1..).zip(group_names).filter(|(_, n)| **n == Some(name)).map(|(i, _)| i).collect(),
    }
}
