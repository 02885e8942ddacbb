//! Which digests a stream's reader has been told of, so that new ones can be marked as such.

use std::{
    collections::HashMap,
    hash::{BuildHasher, Hash, RandomState},
    num::NonZeroU64,
};

/// Stands for a longer value. It is keyed for each stream, so that nobody can choose a collision.
pub type ShortHash = NonZeroU64;

/// Counts, for each digest, the bindings that a reader has which name it or run it.
#[derive(Default)]
pub struct KnownDigests {
    key: RandomState,
    holders: HashMap<ShortHash, Holders>,
    /// Still counted until `commit`, so that a digest which only moves between workloads is not new.
    released_named: Vec<ShortHash>,
    released_running: Vec<ShortHash>,
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Holders {
    naming: u32,
    running: u32,
}

impl KnownDigests {
    pub fn hash(&self, value: impl Hash) -> ShortHash {
        ShortHash::new(self.key.hash_one(value)).unwrap_or(ShortHash::MIN)
    }

    /// Counts a binding whose reference names `digest`. True if no other names it.
    pub fn add_named(&mut self, digest: ShortHash) -> bool {
        let holders = self.holders.entry(digest).or_default();
        holders.naming += 1;
        holders.naming == 1
    }

    /// Counts a binding whose pods run `digest`. True if no other runs it, and none names it.
    pub fn add_running(&mut self, digest: ShortHash) -> bool {
        let holders = self.holders.entry(digest).or_default();
        holders.running += 1;
        *holders == Holders { naming: 0, running: 1 }
    }

    pub fn release_named(&mut self, digest: ShortHash) {
        self.released_named.push(digest);
    }

    pub fn release_running(&mut self, digest: ShortHash) {
        self.released_running.push(digest);
    }

    /// Makes the releases count.
    pub fn commit(&mut self) {
        for digest in std::mem::take(&mut self.released_named) {
            self.subtract(digest, |holders| holders.naming -= 1);
        }
        for digest in std::mem::take(&mut self.released_running) {
            self.subtract(digest, |holders| holders.running -= 1);
        }
    }

    /// In bytes of memory.
    pub fn weight(&self) -> usize {
        let released = self.released_named.capacity() + self.released_running.capacity();
        self.holders.capacity() * (size_of::<(ShortHash, Holders)>() + 1)
            + released * size_of::<ShortHash>()
    }

    fn subtract(&mut self, digest: ShortHash, change: impl FnOnce(&mut Holders)) {
        let Some(holders) = self.holders.get_mut(&digest) else { return };
        change(holders);
        if *holders == Holders::default() {
            self.holders.remove(&digest);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_digest_that_moves_between_bindings_is_not_new_but_one_that_returns_is() {
        let mut known = KnownDigests::default();
        let digest = known.hash("a");
        assert!(known.add_named(digest));
        known.release_named(digest);
        assert!(!known.add_named(digest));
        known.release_named(digest);
        known.commit();
        assert!(known.holders.is_empty());
        assert!(known.add_named(digest));
    }

    #[test]
    fn a_running_digest_is_new_only_if_no_binding_names_it() {
        let mut known = KnownDigests::default();
        let [named, other] = ["a", "b"].map(|digest| known.hash(digest));
        known.add_named(named);
        assert!(!known.add_running(named));
        assert!(known.add_running(other));
        assert!(!known.add_running(other));
        assert!(known.add_named(other));
    }
}
