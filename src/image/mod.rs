//! References, digests, platforms, manifests, configs and tag policies. No I/O.

mod digest;
pub mod policy;
mod reference;

pub use digest::Digest;
pub use reference::{
    DOCKER_HUB, ImageRef, InvalidReference, Name, Repository, Selector, is_tag, split_port,
};
