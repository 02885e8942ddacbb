//! OCI and Docker manifests, and what they share with indexes.

use std::collections::BTreeMap;

use bytes::Bytes;
use oci_client::manifest as oci;
use serde::{Deserialize, Deserializer, Serialize};

use super::{
    Digest, InvalidImage, Platform,
    image_spec::{self, Document, MAX_INDEX_ENTRIES},
};
use crate::proto;
use crate::support::{
    go_json::{self, Map, Text},
    json::{count_values, nullable},
};

pub const MANIFEST_MEDIA_TYPES: [&str; 4] = [
    oci::OCI_IMAGE_INDEX_MEDIA_TYPE,
    oci::IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    oci::OCI_IMAGE_MEDIA_TYPE,
    oci::IMAGE_MANIFEST_MEDIA_TYPE,
];

/// Parsed, a tiny value takes dozens of times its size, so a limit on bytes is not enough.
const MAX_VALUES: usize = 100_000;

/// Why a registry's bytes could not be decoded.
#[derive(Clone, Debug, thiserror::Error)]
pub enum InvalidContent {
    #[error("the manifest is unreadable: {0}")]
    Manifest(go_json::Error),
    #[error("the image config is unreadable: {0}")]
    Config(go_json::Error),
    #[error(
        "the manifest is Docker schema 1, which containerd no longer pulls; push the image again"
    )]
    SchemaOne,
    #[error("the reply is neither a manifest nor an index")]
    Unknown,
    #[error("the index has more than the limit of {MAX_INDEX_ENTRIES} entries")]
    TooManyEntries,
    #[error("the manifest or config has more than the limit of {MAX_VALUES} JSON values")]
    TooManyValues,
}

impl InvalidContent {
    pub fn reason(&self) -> super::Reason {
        match self {
            Self::TooManyEntries | Self::TooManyValues => super::Reason::TooLarge,
            _ => super::Reason::NotAnImage,
        }
    }

    /// False for a reply that is no manifest at all.
    pub fn is_broken_image(&self) -> bool {
        use go_json::Error::{NotAnObject, Syntax};
        !matches!(self, Self::Unknown | Self::Manifest(Syntax { .. } | NotAnObject))
    }
}

pub fn check_density(raw: &[u8]) -> Result<(), InvalidContent> {
    if count_values(raw) > MAX_VALUES { Err(InvalidContent::TooManyValues) } else { Ok(()) }
}

/// Whether a document lists other manifests, or a config and layers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DocumentKind {
    Index,
    Manifest,
}

impl DocumentKind {
    pub fn of(media_type: &str) -> Option<Self> {
        let position = MANIFEST_MEDIA_TYPES.iter().position(|known| *known == media_type)?;
        Some(if position < 2 { Self::Index } else { Self::Manifest })
    }
}

/// What a node checks of an index or manifest as a whole.
#[derive(Clone, Copy, Debug)]
pub struct ManifestHeader {
    pub kind: DocumentKind,
    /// What its `Content-Type` made it out to be.
    pub served_as: Option<DocumentKind>,
    pub size: u32,
    pub defect: Option<InvalidImage>,
    /// Whether parsers other than Go's would read something else in it.
    pub is_ambiguous: bool,
}

impl ManifestHeader {
    /// For what no registry served.
    pub(super) fn sound(kind: DocumentKind) -> Self {
        Self { kind, served_as: Some(kind), size: 0, defect: None, is_ambiguous: false }
    }
}

/// The manifest of one image or artifact.
#[derive(Debug)]
pub struct Manifest {
    pub digest: Digest,
    pub artifact_type: String,
    pub config: Descriptor,
    /// The config's bytes, where its descriptor holds them. They match its digest.
    pub inline_config: Option<Bytes>,
    pub layers: Vec<Descriptor>,
    pub annotations: BTreeMap<String, String>,
    pub raw: Bytes,
    pub header: ManifestHeader,
}

/// A reference from a manifest or an index to other content.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    #[serde(default, deserialize_with = "nullable")]
    pub media_type: String,
    pub digest: Digest,
    #[serde(default, deserialize_with = "nullable")]
    pub size: u64,
    #[serde(default, deserialize_with = "nullable")]
    pub artifact_type: String,
    #[serde(default)]
    pub annotations: StringMap,
    #[serde(skip)]
    pub platform: Option<Platform>,
}

/// A map in which null is the empty string.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct StringMap(pub BTreeMap<String, String>);

impl<'de> Deserialize<'de> for StringMap {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Value(#[serde(deserialize_with = "nullable")] String);

        let map: BTreeMap<String, Value> = nullable(deserializer)?;
        Ok(Self(map.into_iter().map(|(key, value)| (key, value.0)).collect()))
    }
}

impl Manifest {
    pub(super) fn read(
        digest: Digest,
        document: &Document,
        config: &image_spec::Descriptor,
        raw: Bytes,
        mut header: ManifestHeader,
    ) -> Result<Self, go_json::Error> {
        let layers = document.layers.0.as_deref().unwrap_or_default();
        let defect = layers.iter().chain([config]).find_map(|blob| inline_data(blob).err());
        header.defect = header.defect.or(defect);
        let artifact_type = match &*document.artifact_type {
            "" => &config.media_type,
            stated => stated,
        };
        Ok(Self {
            digest,
            artifact_type: artifact_type.to_owned(),
            config: Descriptor::read(config)?,
            inline_config: inline_data(config).ok().flatten().map(Bytes::copy_from_slice),
            layers: layers.iter().map(Descriptor::read).collect::<Result<_, _>>()?,
            annotations: owned(&document.annotations),
            raw,
            header,
        })
    }

    /// Only then does a node unpack the layers.
    pub fn has_image_config(&self) -> bool {
        is_image_config(&self.config.media_type)
    }

    /// As some old tools push an image.
    pub fn has_untyped_config(&self) -> bool {
        matches!(&*self.config.media_type, "" | "application/octet-stream")
    }

    /// Cosign's signatures carry an image config too, so the layers decide.
    pub fn has_file_system(&self) -> bool {
        (self.has_image_config() || self.has_untyped_config())
            && self.layers.iter().any(Descriptor::is_layer)
    }
}

impl Descriptor {
    pub(super) fn read(descriptor: &image_spec::Descriptor) -> Result<Self, go_json::Error> {
        Ok(Self {
            media_type: descriptor.media_type.to_string(),
            digest: descriptor.digest.parse().map_err(|_| go_json::Error::Field("digest"))?,
            size: descriptor.size.try_into().map_err(|_| go_json::Error::Field("size"))?,
            artifact_type: descriptor.artifact_type.to_string(),
            annotations: StringMap(owned(&descriptor.annotations)),
            platform: None,
        })
    }

    /// Whether a node unpacks it.
    pub(super) fn is_layer(&self) -> bool {
        let base = self.media_type.split('+').next().unwrap_or_default();
        base.starts_with("application/vnd.oci.image.layer.")
            || matches!(
                base.strip_prefix("application/vnd.docker.image.rootfs."),
                Some(
                    "diff.tar"
                        | "diff.tar.gzip"
                        | "diff.tar.zstd"
                        | "foreign.diff.tar"
                        | "foreign.diff.tar.gzip"
                )
            )
    }

    /// Whether it is a layer that the registry must have. Old Windows images name some elsewhere.
    pub fn is_hosted_layer(&self) -> bool {
        let is_foreign = |mark| self.media_type.contains(mark);
        self.is_layer() && ![".foreign.", ".nondistributable."].into_iter().any(is_foreign)
    }

    /// Whether a node needs a key to unpack it.
    pub(super) fn is_encrypted_layer(&self) -> bool {
        self.is_layer() && self.media_type.split('+').any(|suffix| suffix == "encrypted")
    }

    pub fn weight(&self) -> usize {
        size_of::<Self>()
            + self.media_type.len()
            + self.artifact_type.len()
            + map_weight(&self.annotations.0)
    }
}

impl From<&Descriptor> for proto::Descriptor {
    fn from(descriptor: &Descriptor) -> Self {
        Self {
            media_type: descriptor.media_type.clone(),
            digest: descriptor.digest.to_string(),
            size: i64::try_from(descriptor.size).unwrap_or(i64::MAX),
            annotations: descriptor.annotations.0.clone(),
        }
    }
}

/// What a node takes in place of asking the registry: `data`, if it has the stated size.
pub(super) fn inline_data<'d>(
    descriptor: &'d image_spec::Descriptor,
) -> Result<Option<&'d [u8]>, InvalidImage> {
    let data = &*descriptor.data;
    let is_named = || descriptor.digest.parse::<Digest>().is_ok_and(|digest| digest.names(data));
    match descriptor.size {
        ..=0 => Err(InvalidImage::Size),
        size if size != data.len() as i64 => Ok(None),
        _ if is_named() => Ok(Some(data)),
        _ => Err(InvalidImage::Data),
    }
}

pub(super) fn is_image_config(media_type: &str) -> bool {
    matches!(media_type, oci::IMAGE_CONFIG_MEDIA_TYPE | oci::IMAGE_DOCKER_CONFIG_MEDIA_TYPE)
}

fn owned(map: &Map<Text>) -> BTreeMap<String, String> {
    map.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
}

pub(super) fn map_weight(map: &BTreeMap<String, String>) -> usize {
    map.iter().map(|(key, value)| 128 + key.len() + value.len()).sum()
}
