//! Lists that are nearly always short.

/// Holds its first two items in place, so that a hit allocates nothing for them.
pub type Few<T> = smallvec::SmallVec<[T; 2]>;
