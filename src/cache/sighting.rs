//! What is remembered of a repository's past, from which its tags' ages count.

use std::time::SystemTime;

use crate::image::{Digest, Tags};

/// Something as it was first seen. It opens nothing: only a fresh grant leads to its key.
#[derive(Debug)]
pub enum Sighting {
    List(Tags),
    Tag {
        digest: Digest,
        at: SystemTime,
        /// It was seen to be absent, or at another digest, before.
        has_arrived: bool,
    },
}

impl Sighting {
    pub(super) fn weight(&self) -> usize {
        size_of::<Self>() + if let Self::List(tags) = self { tags.weight() } else { 0 }
    }
}
