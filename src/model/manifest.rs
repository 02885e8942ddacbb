//! OCI and Docker manifests and indexes, read leniently.

use std::collections::BTreeMap;

use bytes::Bytes;
use oci_client::manifest as oci;
use serde::{Deserialize, Deserializer, Serialize};

use super::{Digest, Platform, packed::Packed, proto};
use crate::support::json::{JsonError, Object, count_values, nullable};

pub const MANIFEST_MEDIA_TYPES: [&str; 4] = [
    oci::OCI_IMAGE_INDEX_MEDIA_TYPE,
    oci::IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    oci::OCI_IMAGE_MEDIA_TYPE,
    oci::IMAGE_MANIFEST_MEDIA_TYPE,
];

pub const MAX_INDEX_ENTRIES: usize = 1024;
/// Parsed, a tiny value takes dozens of times its size, so a limit on bytes is not enough.
const MAX_VALUES: usize = 100_000;

#[derive(Clone, Debug, thiserror::Error)]
pub enum InvalidContent {
    #[error("the manifest is unreadable: {0}")]
    Manifest(JsonError),
    #[error("the image config is unreadable: {0}")]
    Config(JsonError),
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

pub fn check_density(raw: &[u8]) -> Result<(), InvalidContent> {
    if count_values(raw) > MAX_VALUES { Err(InvalidContent::TooManyValues) } else { Ok(()) }
}

#[derive(Debug)]
pub struct Index {
    /// Without attestations and other entries that no node runs.
    pub entries: Box<[IndexEntry]>,
    pub(super) raw: Packed,
}

#[derive(Clone, Debug)]
pub struct IndexEntry {
    pub digest: Digest,
    pub platform: Option<Platform>,
    pub is_index: bool,
}

#[derive(Debug)]
pub struct Manifest {
    pub digest: Digest,
    pub artifact_type: String,
    pub config: Descriptor,
    pub layers: Vec<Descriptor>,
    pub annotations: BTreeMap<String, String>,
    pub raw: Bytes,
}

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
    #[serde(default, skip_serializing, deserialize_with = "platform")]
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

fn platform<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Platform>, D::Error> {
    platform_in(&nullable(deserializer)?).map_err(serde::de::Error::custom)
}

pub(super) fn platform_in(object: &Object) -> Result<Option<Platform>, JsonError> {
    let field = |name| object.get::<String>(name);
    Ok(Platform::new(&field("os")?, &field("architecture")?, &field("variant")?))
}

impl Index {
    pub(super) fn read(object: &Object, raw: &[u8]) -> Result<Self, InvalidContent> {
        let descriptors: Vec<Descriptor> =
            object.get("manifests").map_err(InvalidContent::Manifest)?;
        if descriptors.len() > MAX_INDEX_ENTRIES {
            return Err(InvalidContent::TooManyEntries);
        }
        let entries =
            descriptors.into_iter().filter(Descriptor::is_runnable).map(|entry| IndexEntry {
                is_index: MANIFEST_MEDIA_TYPES[..2].contains(&entry.media_type.as_str()),
                digest: entry.digest,
                platform: entry.platform,
            });
        Ok(Self { entries: entries.collect(), raw: Packed::new(raw, &[]) })
    }
}

impl Manifest {
    pub(super) fn read(
        digest: Digest,
        config: Descriptor,
        object: &Object,
        raw: Bytes,
    ) -> Result<Self, JsonError> {
        Ok(Self {
            digest,
            artifact_type: object
                .optional("artifactType")?
                .unwrap_or_else(|| config.media_type.clone()),
            config,
            layers: object.get("layers")?,
            annotations: object.get::<StringMap>("annotations")?.0,
            raw,
        })
    }

    pub fn has_image_config(&self) -> bool {
        is_image_config(&self.config.media_type)
            || self.config.media_type == "application/octet-stream"
    }

    /// Cosign's signatures carry an image config too, so the layers decide.
    pub fn has_file_system(&self) -> bool {
        let is_layer = |layer: &Descriptor| {
            ["application/vnd.oci.image.layer.", "application/vnd.docker.image.rootfs."]
                .iter()
                .any(|prefix| layer.media_type.starts_with(prefix))
        };
        self.has_image_config() && self.layers.iter().any(is_layer)
    }
}

impl Descriptor {
    fn is_runnable(&self) -> bool {
        let reference_type = self.annotations.0.get("vnd.docker.reference.type");
        self.platform.as_ref().is_none_or(Platform::is_runnable)
            && reference_type.is_none_or(|kind| kind != "attestation-manifest")
            && is_image_config(&self.artifact_type)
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

fn is_image_config(media_type: &str) -> bool {
    matches!(media_type, "" | oci::IMAGE_CONFIG_MEDIA_TYPE | oci::IMAGE_DOCKER_CONFIG_MEDIA_TYPE)
}

pub(super) fn map_weight(map: &BTreeMap<String, String>) -> usize {
    map.iter().map(|(key, value)| 128 + key.len() + value.len()).sum()
}
