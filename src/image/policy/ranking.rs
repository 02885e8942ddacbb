//! The best few of a long list of tags, found in one pass and in bounded memory.

use std::cmp::Ordering;

/// The most candidates of one ranking. Each may cost requests to check.
pub const MAX_CANDIDATES: usize = 50;
/// Excluded tags are ranked only to be reported.
const MAX_EXCLUDED: usize = 10;

/// A tag that a policy's rule admits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RankedTag<'a> {
    pub tag: &'a str,
    /// It is on the exclusion list, and must be passed over.
    pub is_excluded: bool,
}

/// The tags with the greatest keys, the greatest first. Of equals, the first in byte order leads.
pub(super) fn best<'a, K>(
    tags: impl Iterator<Item = (K, RankedTag<'a>)>,
    compare: impl Fn(&K, &K) -> Ordering,
) -> Vec<RankedTag<'a>> {
    let by_rank = |(a, x): &(K, RankedTag<'a>), (b, y): &(K, RankedTag<'a>)| {
        compare(b, a).then_with(|| x.tag.cmp(y.tag))
    };
    let mut candidates = Vec::new();
    let mut excluded = Vec::new();
    for entry in tags {
        let (kept, limit) = match entry.1.is_excluded {
            true => (&mut excluded, MAX_EXCLUDED),
            false => (&mut candidates, MAX_CANDIDATES),
        };
        let position = kept.partition_point(|held| by_rank(held, &entry).is_lt());
        kept.insert(position, entry);
        kept.truncate(limit);
    }
    candidates.append(&mut excluded);
    candidates.sort_by(by_rank);
    candidates.into_iter().map(|(_, tag)| tag).collect()
}
