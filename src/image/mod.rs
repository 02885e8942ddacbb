//! References, digests, platforms, manifests, configs and tag policies. No I/O.

mod config;
mod digest;
mod listing;
mod manifest;
mod packed;
mod platform;
pub mod policy;
mod reference;

pub use config::{Image, read_config};
pub use digest::Digest;
pub use listing::{Discovery, Referrer, Tags};
pub use manifest::{
    Content, Descriptor, Index, IndexEntry, InvalidContent, MANIFEST_MEDIA_TYPES,
    MAX_INDEX_ENTRIES, Manifest, check_density,
};
pub use platform::Platform;
pub use reference::{
    DOCKER_HUB, ImageRef, InvalidReference, Name, Repository, Selector, is_tag, split_port,
};
