//! OCI indexes and Docker manifest lists.

use std::sync::Arc;

use super::{
    Digest, InvalidImage, Platform,
    image_spec::{self, Document},
    manifest::{DocumentKind, ManifestHeader, inline_data, is_image_config},
    packed::Packed,
};

/// An image index or a Docker manifest list.
#[derive(Debug)]
pub struct Index {
    /// Without those whose platform is no node's, such as attestations.
    pub entries: Box<[IndexEntry]>,
    /// With those.
    pub length: usize,
    pub annotations: Box<[(String, String)]>,
    pub header: ManifestHeader,
    pub(super) raw: Packed,
}

/// One manifest or nested index that an index names.
#[derive(Clone, Debug)]
pub struct IndexEntry {
    /// A bad entry stops only the nodes that choose it.
    pub digest: Result<Digest, InvalidImage>,
    pub kind: DocumentKind,
    pub size: u32,
    pub platform: Option<Platform>,
    /// The manifest's bytes, where the entry holds them. They match its digest.
    pub data: Option<Arc<[u8]>>,
    /// It claims to be an attestation or artifact, which some tools believe and containerd does not.
    pub is_disguised: bool,
}

impl Index {
    pub(super) fn read(document: &Document, raw: &[u8], header: ManifestHeader) -> Self {
        let descriptors = document.manifests.0.as_deref().unwrap_or_default();
        let annotations = document.annotations.iter();
        Self {
            entries: descriptors.iter().filter_map(IndexEntry::read).collect(),
            length: descriptors.len(),
            annotations: annotations
                .map(|(key, value)| (key.to_string(), value.to_string()))
                .collect(),
            header,
            raw: Packed::new(raw, &[]),
        }
    }

    /// An index that no registry served, of images made by `Image::stated`.
    pub fn of(images: impl Iterator<Item = (Digest, Platform)>) -> Self {
        let entry = |(digest, platform)| IndexEntry {
            digest: Ok(digest),
            kind: DocumentKind::Manifest,
            size: 0,
            platform: Some(platform),
            data: None,
            is_disguised: false,
        };
        let entries: Box<[_]> = images.map(entry).collect();
        Self {
            length: entries.len(),
            entries,
            annotations: Box::default(),
            header: ManifestHeader::sound(DocumentKind::Index),
            raw: Packed::new(&[], &[]),
        }
    }

    pub(super) fn weight(&self) -> usize {
        let entries = self.entries.iter().map(|entry| {
            size_of_val(entry)
                + entry.platform.as_ref().map_or(0, Platform::weight)
                + entry.data.as_ref().map_or(0, |data| data.len())
        });
        let annotations = self.annotations.iter().map(|(key, value)| 64 + key.len() + value.len());
        16 + size_of::<Self>() + self.raw.weight() + entries.chain(annotations).sum::<usize>()
    }
}

impl IndexEntry {
    fn read(descriptor: &image_spec::Descriptor) -> Option<Self> {
        let platform = match &descriptor.platform {
            Some(stated) => Some(
                Platform::new(&stated.os, &stated.architecture, &stated.variant)
                    .filter(Platform::is_runnable)?
                    .with_os_version(&stated.os_version),
            ),
            None => None,
        };
        let (kind, data) = (DocumentKind::of(&descriptor.media_type), inline_data(descriptor));
        let is_attestation = descriptor.annotations.iter().any(|(key, value)| {
            key == "vnd.docker.reference.type" && value == "attestation-manifest"
        });
        let artifact_type = &*descriptor.artifact_type;
        Some(Self {
            digest: (kind.ok_or(InvalidImage::EntryMediaType).and(data))
                .and_then(|_| descriptor.digest.parse().map_err(|_| InvalidImage::Digest)),
            kind: kind.unwrap_or(DocumentKind::Manifest),
            size: descriptor.size.try_into().unwrap_or(u32::MAX),
            platform,
            data: data.ok().flatten().map(Arc::from),
            is_disguised: is_attestation
                || !(artifact_type.is_empty() || is_image_config(artifact_type)),
        })
    }
}
