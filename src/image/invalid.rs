//! Why a node cannot pull or start an image that is well-formed JSON.

use super::{Failure, Reason};

/// Why a node would refuse content that could be decoded.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum InvalidImage {
    #[error("the document is both an index and a manifest")]
    BothKinds,
    #[error("a manifest has the media type of an index, or an index that of a manifest")]
    OppositeMediaType,
    #[error("the index's entry has a media type that is neither a manifest's nor an index's")]
    EntryMediaType,
    #[error("its entry is another index, which CRI-O does not open")]
    NestedIndex,
    #[error("the config's media type is not that of an image config")]
    ConfigMediaType,
    #[error("the index's entry has no valid digest")]
    Digest,
    #[error("a descriptor states the wrong size")]
    Size,
    #[error("a descriptor's data does not match its digest")]
    Data,
    #[error("the config's rootfs.diff_ids are not one digest for each layer")]
    DiffIds,
    #[error("it has no layer for its command to be in")]
    NoLayer,
    #[error("its command holds a NUL")]
    Command,
    #[error("its command begins with an empty word")]
    Program,
    #[error("its Env has a variable with no name, or a NUL")]
    Env,
    #[error("its User is neither a name nor an id, with or without a group")]
    User,
    #[error("its working directory is not an absolute path")]
    WorkingDir,
}

impl From<InvalidImage> for Failure {
    fn from(defect: InvalidImage) -> Self {
        Reason::NotAnImage.because(format!("a node cannot run this image: {defect}"))
    }
}
