//! References, digests, platforms, manifests, configs, tag policies, pod specs and failures. No I/O.

mod attachment;
mod byte_range;
mod cache_status;
mod caveat;
mod config;
mod content;
mod digest;
mod endpoint;
mod fact;
mod failure;
mod image_spec;
mod index;
mod invalid;
mod labels;
mod lineage;
mod listing;
mod manifest;
mod node;
mod nodes;
mod openshift;
mod packed;
mod platform;
pub mod pod;
pub mod policy;
mod process;
mod reference;
mod rewrite;
mod runtime;
mod selection;
mod source;
mod statement;
mod status;
mod view;
mod walk;

pub use attachment::{
    AttachedLayer, AttachmentKind, BUNDLE_PREDICATE_TYPE, CREATED, Listed, Wrapping,
    attachment_tag, is_bundle, is_version_of, predicate_type,
};
pub use byte_range::{BlobPart, ByteRange};
pub use cache_status::CacheStatus;
pub use caveat::{Caveat, CaveatReason};
pub use config::Image;
pub use content::Content;
pub use digest::Digest;
pub use endpoint::{Capabilities, Endpoint, MirrorLogins, TlsSettings};
pub use fact::Fact;
pub use failure::{Failure, Reason};
pub use image_spec::MAX_INDEX_ENTRIES;
pub use index::{Index, IndexEntry};
pub use invalid::InvalidImage;
pub use labels::standard_labels;
pub use lineage::Lineage;
pub use listing::{Discovery, Referrer, Tags};
pub use manifest::{
    Descriptor, DocumentKind, InvalidContent, MANIFEST_MEDIA_TYPES, Manifest, ManifestHeader,
    check_density,
};
pub use node::{LabelRun, Node, NodeType, Taint, TaintEffect};
pub use nodes::{Nodes, SeenNodes, StatedNodes};
pub use openshift::{MirrorSet, OpenShiftConfig, RegistrySources};
pub use platform::Platform;
pub use process::{ImageUser, Process, Words};
pub use reference::{
    DOCKER_HUB, ImageRef, InvalidReference, Name, Repository, Selector, is_tag, split_port,
};
pub use rewrite::Rewrite;
pub use runtime::Runtime;
pub use selection::{ConfigQuery, Others, Selection, platform_list};
pub use source::{ContentSource, Need, ReadError};
pub use statement::{Envelope, Statement, simply_signed_digest};
pub use view::ImageView;
pub use walk::Pick;
