//! What a repository lists: its tags, and the artifacts attached to an image.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Descriptor;

/// Distinct tags in byte order, in one string, which is shared without another copy.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Tags(Arc<String>);

impl Tags {
    pub fn from_lines(lines: &str) -> Self {
        let mut tags: Vec<_> = lines.lines().collect();
        tags.sort_unstable();
        tags.dedup();
        Self(tags.join("\n").into())
    }

    pub fn iter(&self) -> std::str::Lines<'_> {
        self.0.lines()
    }

    /// Runs of tags of about `bytes` each. There is always one, if only an empty one.
    pub fn batches(self, bytes: usize) -> impl Iterator<Item = Vec<String>> {
        let mut next = Some(0);
        std::iter::from_fn(move || {
            let rest = &self.0[next?..];
            let end = rest.bytes().skip(bytes).position(|b| b == b'\n').map(|extra| bytes + extra);
            next = next.zip(end).map(|(start, end)| start + end + 1);
            Some(rest[..end.unwrap_or(rest.len())].lines().map(str::to_owned).collect())
        })
    }

    pub fn weight(&self) -> usize {
        self.0.len()
    }
}

/// A signature, SBOM or other artifact that refers to an image.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Referrer {
    pub manifest: Descriptor,
    pub discovery: Discovery,
}

/// How a referrer was found.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Discovery {
    Api,
    FallbackTag,
    CosignTag,
    /// An entry of the image's own index. No stored list has one.
    BuildKit,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn batches_hold_every_tag_once_in_order() {
        let batches: Vec<_> = Tags::from_lines("ccc\na\nbb\na\nd\n").batches(3).collect();
        assert_eq!(batches, [vec!["a", "bb"], vec!["ccc"], vec!["d"]]);
        assert_eq!(Tags::from_lines("").batches(3).count(), 1);
    }
}
