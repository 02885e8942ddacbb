//! What a digest names.

use std::sync::Arc;

use bytes::Bytes;

use super::{
    Descriptor, Digest, DocumentKind, Image, Index, InvalidContent, InvalidImage, Manifest,
    ManifestHeader, check_density, image_spec::Document, manifest::map_weight,
};
use crate::support::go_json::{self, Decoded};

/// What a digest names, once verified.
#[derive(Clone, Debug)]
pub enum Content {
    Index(Arc<Index>),
    /// An artifact, or an image whose config has not been read.
    Manifest(Arc<Manifest>),
    Image(Arc<Image>),
    Blob(Bytes),
}

impl Content {
    /// Tells the kind by the fields present. `digest` names `raw`.
    pub fn parse(digest: Digest, raw: Bytes) -> Result<Self, InvalidContent> {
        Self::read(digest, raw, Some)
    }

    /// The same, noting what the registry called it, since a node goes by that.
    pub fn parse_served(
        digest: Digest,
        raw: Bytes,
        media_type: &str,
    ) -> Result<Self, InvalidContent> {
        Self::read(digest, raw, |_| DocumentKind::of(media_type))
    }

    fn read(
        digest: Digest,
        raw: Bytes,
        served_as: impl FnOnce(DocumentKind) -> Option<DocumentKind>,
    ) -> Result<Self, InvalidContent> {
        check_density(&raw)?;
        let Decoded { value: document, is_ambiguous } =
            go_json::decode::<Document>(&raw).map_err(|error| match error {
                go_json::Error::TooLong("manifests") => InvalidContent::TooManyEntries,
                error => InvalidContent::Manifest(error),
            })?;
        if document.schema_one_layers.0.is_some() {
            return Err(InvalidContent::SchemaOne);
        }
        let kind = if document.manifests.0.is_some() {
            DocumentKind::Index
        } else {
            DocumentKind::Manifest
        };
        let has_image = document.config.0.is_some() || document.layers.0.is_some();
        let defect = match DocumentKind::of(&document.media_type) {
            _ if kind == DocumentKind::Index && has_image => Some(InvalidImage::BothKinds),
            Some(stated) if stated != kind => Some(InvalidImage::OppositeMediaType),
            _ => None,
        };
        let size = raw.len().try_into().unwrap_or(u32::MAX);
        let header =
            ManifestHeader { kind, served_as: served_as(kind), size, defect, is_ambiguous };
        match (kind, &document.config.0) {
            (DocumentKind::Index, _) => {
                Ok(Self::Index(Arc::new(Index::read(&document, &raw, header))))
            }
            (DocumentKind::Manifest, Some(config)) => {
                Manifest::read(digest, &document, config, raw.clone(), header)
                    .map(|manifest| Self::Manifest(Arc::new(manifest)))
                    .map_err(InvalidContent::Manifest)
            }
            (DocumentKind::Manifest, None) => Err(InvalidContent::Unknown),
        }
    }

    /// The bytes that its digest names.
    pub fn raw(&self) -> Bytes {
        match self {
            Self::Index(index) => index.raw.unpack(&[]),
            Self::Manifest(manifest) => manifest.raw.clone(),
            Self::Image(image) => image.raw_manifest(),
            Self::Blob(blob) => blob.clone(),
        }
    }

    /// `None` for an index or a blob. An image's is read again from its bytes.
    pub fn manifest(&self) -> Option<Arc<Manifest>> {
        match self {
            Self::Manifest(manifest) => Some(manifest.clone()),
            Self::Image(_) => {
                let raw = self.raw();
                Self::parse(Digest::sha256(&raw), raw).ok()?.manifest()
            }
            Self::Index(_) | Self::Blob(_) => None,
        }
    }

    /// `None` for a blob.
    pub fn header(&self) -> Option<&ManifestHeader> {
        match self {
            Self::Index(index) => Some(&index.header),
            Self::Manifest(manifest) => Some(&manifest.header),
            Self::Image(image) => Some(&image.header),
            Self::Blob(_) => None,
        }
    }

    /// Without an image's raw config, which is mostly build history that few callers ask for.
    pub fn slimmed(self) -> Self {
        match self {
            Self::Image(image) if image.is_whole() => Self::Image(Arc::new(image.slimmed())),
            content => content,
        }
    }

    /// Whether the bytes that it holds are enough to build it again.
    pub fn is_shareable(&self) -> bool {
        self.header().is_none_or(|header| header.served_as == Some(header.kind))
            && !matches!(self, Self::Image(image) if !image.is_whole())
    }

    /// Roughly the bytes of memory it holds.
    pub fn weight(&self) -> usize {
        match self {
            Self::Index(index) => index.weight(),
            Self::Manifest(manifest) => {
                let layers = manifest.layers.iter().map(Descriptor::weight).sum::<usize>();
                size_of::<Manifest>()
                    + manifest.raw.len()
                    + manifest.inline_config.as_ref().map_or(0, Bytes::len)
                    + manifest.config.weight()
                    + layers
                    + map_weight(&manifest.annotations)
            }
            Self::Image(image) => image.weight(),
            Self::Blob(blob) => blob.len(),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::image::MANIFEST_MEDIA_TYPES;

    /// 30,000 of these, with their grants, must fit in half of 256 MiB.
    #[test]
    fn a_two_platform_image_of_eight_layers_is_cached_in_about_three_kilobytes() {
        let noise = || Digest::sha256(&fastrand::u64(..).to_le_bytes()).to_string();
        let describe = |media_type: &str, raw: &[u8]| json!({"mediaType": media_type, "digest": Digest::sha256(raw), "size": raw.len()});
        let parse = |document: &Value| {
            let raw = Bytes::from(serde_json::to_vec_pretty(document).unwrap());
            Content::parse(Digest::sha256(&raw), raw).unwrap()
        };
        let image = |architecture: &str| {
            let config = json!({
                "os": "linux", "architecture": architecture, "created": "2025-06-01T12:00:00Z",
                "rootfs": {"type": "layers", "diff_ids": ([(); 8].map(|()| noise()))},
                "history": ([(); 20].map(|()| json!({"created_by": format!("RUN fetch {}", noise())}))),
                "config": {
                    "User": "65532", "WorkingDir": "/srv", "Entrypoint": ["/usr/local/bin/server"],
                    "Env": ["PATH=/usr/local/bin:/usr/bin:/bin", format!("RUNTIME_SHA256={}", noise())],
                    "Labels": {
                        "org.opencontainers.image.source": "https://git.example.com/team/app",
                        "org.opencontainers.image.revision": noise(),
                    },
                },
            });
            let config = config.to_string().into_bytes();
            let layer_type = "application/vnd.oci.image.layer.v1.tar+gzip";
            let layer =
                |()| json!({"mediaType": layer_type, "digest": noise(), "size": fastrand::u32(..)});
            let Content::Manifest(manifest) = parse(&json!({
                "config": describe("application/vnd.oci.image.config.v1+json", &config),
                "layers": ([(); 8].map(layer)),
            })) else {
                unreachable!()
            };
            let mut entry = describe(MANIFEST_MEDIA_TYPES[2], &manifest.raw);
            entry["platform"] = json!({"os": "linux", "architecture": architecture});
            let slim = Content::Image(Image::parse(&manifest, &config).unwrap().into()).slimmed();
            assert!(slim.raw() == manifest.raw && !slim.is_shareable());
            (entry, slim.weight())
        };
        let (amd64, arm64) = (image("amd64"), image("arm64"));
        let weight = amd64.1 + arm64.1 + parse(&json!({"manifests": [amd64.0, arm64.0]})).weight();
        println!("{weight} bytes");
        assert!(weight < 3300, "{weight} bytes");
    }
}
