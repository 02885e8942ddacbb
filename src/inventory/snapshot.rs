//! A namespace's bindings at one time, and the difference between two such times.

use std::{cmp::Ordering, sync::Arc};

use crate::{cluster::Binding, sync::budget::Reservation};

/// One copy of a namespace's bindings, in order, for all the streams that hold it.
pub struct Snapshot {
    pub bindings: Vec<Binding>,
    _memory: Reservation,
}

impl Snapshot {
    pub(super) fn new(bindings: Vec<Binding>, memory: Reservation) -> Self {
        Self { bindings, _memory: memory }
    }
}

/// Yields every binding of two snapshots, once and in order.
///
/// It is worked out as it is read, so a stream whose reader stalls holds nothing for the rest.
#[derive(Clone)]
pub struct Diff {
    old: Option<Arc<Snapshot>>,
    new: Arc<Snapshot>,
    cursor: Cursor,
}

/// The index of one binding in the old snapshot and in the new. It is in at least one of them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pair {
    pub old: Option<usize>,
    pub new: Option<usize>,
}

impl Diff {
    pub fn new(old: Option<Arc<Snapshot>>, new: Arc<Snapshot>) -> Self {
        Self { old, new, cursor: Cursor::default() }
    }
}

impl Iterator for Diff {
    type Item = Pair;

    fn next(&mut self) -> Option<Pair> {
        let old = self.old.as_ref().map(|old| old.bindings.as_slice()).unwrap_or_default();
        self.cursor.next(old, &self.new.bindings, |old, new| old.position().cmp(&new.position()))
    }
}

/// How many items of each of two sorted lists have been paired up.
#[derive(Clone, Default)]
struct Cursor {
    old: usize,
    new: usize,
}

impl Cursor {
    fn next<T>(&mut self, old: &[T], new: &[T], compare: fn(&T, &T) -> Ordering) -> Option<Pair> {
        let order = match (old.get(self.old), new.get(self.new)) {
            (None, None) => return None,
            (Some(_), None) => Ordering::Less,
            (None, Some(_)) => Ordering::Greater,
            (Some(old), Some(new)) => compare(old, new),
        };
        let pair = match order {
            Ordering::Less => Pair { old: Some(self.old), new: None },
            Ordering::Equal => Pair { old: Some(self.old), new: Some(self.new) },
            Ordering::Greater => Pair { old: None, new: Some(self.new) },
        };
        self.old += usize::from(pair.old.is_some());
        self.new += usize::from(pair.new.is_some());
        Some(pair)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pairs(old: &str, new: &str) -> Vec<(Option<usize>, Option<usize>)> {
        let mut cursor = Cursor::default();
        let pairs = std::iter::from_fn(|| cursor.next(old.as_bytes(), new.as_bytes(), u8::cmp));
        pairs.map(|pair| (pair.old, pair.new)).collect()
    }

    #[test]
    fn each_item_is_removed_kept_or_added() {
        assert_eq!(pairs("", ""), []);
        assert_eq!(pairs("", "a"), [(None, Some(0))]);
        assert_eq!(
            pairs("acd", "bc"),
            [(Some(0), None), (None, Some(0)), (Some(1), Some(1)), (Some(2), None)]
        );
    }
}
