//! References, digests, platforms, manifests, configs, tag policies, pod specs and failures. No I/O.

mod caveat;
mod config;
mod content;
mod digest;
mod endpoint;
mod failure;
mod flaw;
mod image_spec;
mod index;
mod listing;
mod manifest;
mod nodes;
mod packed;
mod platform;
pub mod pod;
pub mod policy;
mod process;
pub mod proto;
mod reference;
mod status;

pub use caveat::{Caveat, CaveatReason};
pub use config::Image;
pub use content::Content;
pub use digest::Digest;
pub use endpoint::{Capabilities, Endpoint, TlsSettings};
pub use failure::{Failure, Reason};
pub use flaw::Flaw;
pub use image_spec::MAX_INDEX_ENTRIES;
pub use index::{Index, IndexEntry};
pub use listing::{Discovery, Referrer, Tags};
pub use manifest::{
    Descriptor, Envelope, InvalidContent, Kind, MANIFEST_MEDIA_TYPES, Manifest, check_density,
};
pub use nodes::NodePlatforms;
pub use platform::Platform;
pub use process::{ImageUser, Process, Words};
pub use reference::{
    DOCKER_HUB, ImageRef, InvalidReference, Name, Repository, Selector, is_tag, split_port,
};
