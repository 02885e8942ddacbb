//! References, digests, platforms, manifests, configs, tag policies, pod specs and failures. No I/O.

mod config;
mod content;
mod digest;
mod endpoint;
mod failure;
mod listing;
mod manifest;
mod packed;
mod platform;
pub mod pod;
pub mod policy;
pub mod proto;
mod reference;

pub use config::{Image, read_config};
pub use content::Content;
pub use digest::Digest;
pub use endpoint::{Capabilities, Endpoint, TlsSettings};
pub use failure::{Failure, Reason};
pub use listing::{Discovery, Referrer, Tags};
pub use manifest::{
    Descriptor, Index, IndexEntry, InvalidContent, MANIFEST_MEDIA_TYPES, MAX_INDEX_ENTRIES,
    Manifest, check_density,
};
pub use platform::Platform;
pub use reference::{
    DOCKER_HUB, ImageRef, InvalidReference, Name, Repository, Selector, is_tag, split_port,
};
