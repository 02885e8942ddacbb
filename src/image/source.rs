//! Content that is at hand, and what is still missing of it.

use std::sync::Arc;

use super::{Content, Descriptor, Digest, Failure, InvalidImage, Manifest};

/// Gives content without I/O. Whoever reads it says what is missing, and is run again once that
/// has been fetched. So a hit, a miss and a stale answer share one logic.
pub trait ContentSource {
    fn get(&self, need: Need) -> Result<Content, ReadError>;

    /// Whether the registry lately lacked it, as one that copied only some platforms does.
    fn lacks(&self, need: &Need) -> bool;

    /// Whether neither the registry nor a cache can supply it now.
    fn is_out_of_reach(&self, _: &Need) -> bool {
        false
    }
}

/// Why the content at hand gave no answer.
pub enum ReadError {
    Missing(Need),
    /// No other credential would see anything else.
    Failed(Failure),
}

/// One thing to fetch from a repository.
#[derive(Clone)]
pub enum Need {
    Manifest(Digest),
    Config(Arc<Manifest>),
    Blob(Box<Descriptor>),
}

impl Need {
    pub fn is_met_by(&self, content: &Content) -> bool {
        !matches!(self, Self::Config(_)) || matches!(content, Content::Image(_))
    }

    /// One digest can be asked for in each of these roles, with a different result.
    pub fn kind(&self) -> &'static [u8] {
        match self {
            Self::Manifest(_) => b"manifest",
            Self::Config(_) => b"config",
            Self::Blob(_) => b"blob",
        }
    }

    /// The digest of what is fetched for it.
    pub fn object(&self) -> &Digest {
        match self {
            Self::Manifest(digest) => digest,
            Self::Config(manifest) => &manifest.config.digest,
            Self::Blob(blob) => &blob.digest,
        }
    }
}

impl From<Failure> for ReadError {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

impl From<InvalidImage> for ReadError {
    fn from(defect: InvalidImage) -> Self {
        Self::Failed(defect.into())
    }
}
