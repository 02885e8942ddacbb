//! A grant's way to the index and image behind it, which spares a hit two searches of the store.

use std::sync::{Arc, Weak};

use crate::image::{Content, Digest, Image, Index};

/// Weak, so that the store alone decides what is kept. Only content that the store gave to the
/// grant's own access is ever noted here.
#[derive(Clone, Debug, Default)]
pub struct Shortcuts {
    /// What the granted digest names.
    index: Weak<Index>,
    /// The first one read: usually that of the preferred platform.
    image: Weak<Image>,
}

impl Shortcuts {
    pub fn follow(&self, granted: &Digest, wanted: &Digest) -> Option<Content> {
        if wanted == granted
            && let Some(index) = self.index.upgrade()
        {
            return Some(Content::Index(index));
        }
        self.image
            .upgrade()
            .filter(|image| image.digest.as_ref() == Some(wanted))
            .map(Content::Image)
    }

    /// Whether `content`, which `found` names, has a free place here.
    pub fn would_take(&self, granted: &Digest, found: &Digest, content: &Content) -> bool {
        match content {
            Content::Index(_) => found == granted,
            Content::Image(_) => self.image.strong_count() == 0,
            Content::Manifest(_) | Content::Blob(_) => false,
        }
    }

    pub fn take(&mut self, content: &Content) {
        match content {
            Content::Index(index) => self.index = Arc::downgrade(index),
            Content::Image(image) => self.image = Arc::downgrade(image),
            Content::Manifest(_) | Content::Blob(_) => {}
        }
    }
}

/// Whether a grant leads to `content`, which may then be in use though the store sees no reads.
pub fn lead_to(content: &Content) -> bool {
    match content {
        Content::Index(index) => Arc::weak_count(index) > 0,
        Content::Image(image) => Arc::weak_count(image) > 0,
        Content::Manifest(_) | Content::Blob(_) => false,
    }
}
