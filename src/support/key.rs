//! Fixed-size cache keys.

use std::{fmt, hash};

use sha2::{Digest, Sha256};

/// SHA-256 over length-prefixed parts, so that no two lists of parts share a key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Key(pub [u8; 32]);

impl Key {
    pub fn of(parts: &[&[u8]]) -> Self {
        let mut hasher = Sha256::new();
        for part in parts {
            hasher.update((part.len() as u32).to_le_bytes());
            hasher.update(part);
        }
        Self(hasher.finalize().into())
    }
}

impl hash::Hash for Key {
    fn hash<H: hash::Hasher>(&self, state: &mut H) {
        state.write(&self.0[..8]);
    }
}

/// A key may derive from a password, so it is not shown.
impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}

/// What moka itself keeps for an entry, with its key.
const ENTRY_OVERHEAD: usize = 360;

/// A least-recently-used cache that holds at most `capacity` bytes by `weigh`.
pub fn bounded_cache<K, V>(
    capacity: u64,
    weigh: impl Fn(&V) -> usize + Send + Sync + 'static,
) -> moka::sync::CacheBuilder<K, V, moka::sync::Cache<K, V>>
where
    K: Eq + hash::Hash + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
{
    moka::sync::Cache::builder()
        .max_capacity(capacity)
        // The default policy may turn away a new entry that nobody has read yet, as a warmed one is.
        .eviction_policy(moka::policy::EvictionPolicy::lru())
        .weigher(move |_, value| u32::try_from(ENTRY_OVERHEAD + weigh(value)).unwrap_or(u32::MAX))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn moving_a_byte_between_parts_changes_the_key() {
        assert_ne!(Key::of(&[b"ab", b"c"]), Key::of(&[b"a", b"bc"]));
    }
}
