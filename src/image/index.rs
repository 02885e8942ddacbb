//! OCI indexes and Docker manifest lists.

use std::sync::Arc;

use oci_client::manifest::IMAGE_MANIFEST_LIST_MEDIA_TYPE;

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
    /// A Windows entry's whole `os.version`.
    pub os_version: Option<Box<str>>,
    /// It names `os.features` that no ordinary node has.
    pub needs_os_features: bool,
    /// `platform` is just what the entry says, with no case folded and no default filled in.
    pub is_literal: bool,
    /// It is annotated as the zstd copy of another entry.
    pub is_zstd: bool,
}

impl Index {
    pub(super) fn read(document: &Document, raw: &[u8], header: ManifestHeader) -> Self {
        let descriptors = document.manifests.0.as_deref().unwrap_or_default();
        let annotations = document.annotations.iter();
        let is_docker_list = &*document.media_type == IMAGE_MANIFEST_LIST_MEDIA_TYPE;
        let entries = descriptors.iter().filter_map(|one| IndexEntry::read(one, is_docker_list));
        Self {
            entries: entries.collect(),
            length: descriptors.len(),
            annotations: annotations
                .map(|(key, value)| (key.to_string(), value.to_string()))
                .collect(),
            header,
            raw: Packed::new(raw, &[]),
        }
    }

    /// The digest and media type of every entry, those that no node would run too.
    pub fn descriptors(&self) -> Result<Vec<(Digest, String)>, InvalidImage> {
        let raw = self.raw.unpack(&[]);
        // These bytes have been decoded once already.
        let document = crate::support::go_json::from_slice::<Document>(&raw).unwrap_or_default();
        let listed = document.manifests.0.as_deref().unwrap_or_default().iter();
        let read = |one: &image_spec::Descriptor| {
            Ok((one.digest.parse().map_err(|_| InvalidImage::Digest)?, one.media_type.to_string()))
        };
        listed.map(read).collect()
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
            os_version: None,
            needs_os_features: false,
            is_literal: true,
            is_zstd: false,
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
                + entry.os_version.as_ref().map_or(0, |version| version.len())
                + entry.data.as_ref().map_or(0, |data| data.len())
        });
        let annotations = self.annotations.iter().map(|(key, value)| 64 + key.len() + value.len());
        16 + size_of::<Self>() + self.raw.weight() + entries.chain(annotations).sum::<usize>()
    }
}

impl IndexEntry {
    /// In a Docker list, annotations mean nothing and an absent platform is an empty one.
    fn read(descriptor: &image_spec::Descriptor, is_docker_list: bool) -> Option<Self> {
        let platform = match &descriptor.platform {
            Some(stated) => Some(
                Platform::new(&stated.os, &stated.architecture, &stated.variant)
                    .filter(Platform::is_runnable)?
                    .with_os_version(&stated.os_version),
            ),
            None => None,
        };
        let (kind, data) = (DocumentKind::of(&descriptor.media_type), inline_data(descriptor));
        let is_annotated = |name: &str, wanted: &str| {
            descriptor.annotations.iter().any(|(key, value)| key == name && value == wanted)
        };
        let is_attestation = is_annotated("vnd.docker.reference.type", "attestation-manifest");
        let (mut os_version, mut needs_os_features, mut is_literal) =
            (None, false, !is_docker_list);
        if let Some((stated, read)) = descriptor.platform.as_ref().zip(platform.as_ref()) {
            if read.is_windows() && !stated.os_version.is_empty() {
                os_version = Some(Box::from(&*stated.os_version));
            }
            let is_usual = |feature: &str| read.is_windows() && feature == "win32k";
            needs_os_features = stated.os_features.iter().any(|feature| !is_usual(feature));
            let mut parts = read.as_str().split('/');
            is_literal = [&*stated.os, &*stated.architecture, &*stated.variant]
                .into_iter()
                .all(|part| part == parts.next().unwrap_or_default());
        }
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
            os_version,
            needs_os_features,
            is_literal,
            is_zstd: !is_docker_list
                && is_annotated("io.github.containers.compression.zstd", "true"),
        })
    }
}
