//! Content, as it is addressed and kept.

use std::sync::Arc;

use crate::{
    credentials::Access,
    image::{Content, Digest, Need},
    support::Key,
};

/// Which content at a repository.
#[derive(Clone, Debug, PartialEq)]
pub enum ContentAddress {
    Manifest(Digest),
    Blob(Digest),
}

impl ContentAddress {
    /// A config is kept with its manifest, as one image.
    pub fn of(need: &Need) -> Self {
        match need {
            Need::Manifest(digest) => Self::Manifest(digest.clone()),
            Need::Config(manifest) => Self::Manifest(manifest.digest.clone()),
            Need::Blob(blob) => Self::Blob(blob.digest.clone()),
        }
    }

    pub(super) fn key(&self, access: &Access) -> Key {
        access.content_key(self.digest(), matches!(self, Self::Blob(_)))
    }

    pub fn digest(&self) -> &Digest {
        let (Self::Manifest(digest) | Self::Blob(digest)) = self;
        digest
    }
}

/// Content that an answer was built from.
#[derive(Clone, Debug)]
pub struct ContentItem {
    pub address: ContentAddress,
    pub content: Content,
    /// Whether it has just come from the registry.
    pub is_new: bool,
}

/// One cache entry: a blob, or an index with those of its images that have been read.
#[derive(Clone, Default)]
pub struct Bundle(Arc<[(Digest, Content)]>);

impl Bundle {
    pub fn get(&self, digest: &Digest) -> Option<&Content> {
        self.0.iter().find(|(held, _)| held == digest).map(|(_, content)| content)
    }

    /// Of a bundle of manifests.
    pub(super) fn items(&self) -> impl Iterator<Item = ContentItem> {
        self.0.iter().cloned().map(|(digest, content)| ContentItem {
            address: ContentAddress::Manifest(digest),
            content,
            is_new: false,
        })
    }

    pub(super) fn with(self, digest: &Digest, content: Content) -> Self {
        // A bare manifest must not displace the image that was built from it.
        if let (Content::Manifest(_), Some(Content::Image(_))) = (&content, self.get(digest)) {
            return self;
        }
        let others = self.0.iter().filter(|(held, _)| held != digest).cloned();
        Self(others.chain([(digest.clone(), content.slimmed())]).collect())
    }

    pub(super) fn is_blob(&self) -> bool {
        matches!(*self.0, [(_, Content::Blob(_))])
    }

    pub(super) fn weight(&self) -> usize {
        self.0.iter().map(|item| size_of_val(item) + item.1.weight()).sum()
    }
}
