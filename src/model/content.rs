//! What a digest names.

use std::sync::Arc;

use bytes::Bytes;

use super::{
    Descriptor, Digest, Envelope, Flaw, Image, Index, InvalidContent, Kind, Manifest,
    check_density, image_spec::Document, manifest::map_weight,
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
        Self::read(digest, raw, |_| Kind::of(media_type))
    }

    fn read(
        digest: Digest,
        raw: Bytes,
        served_as: impl FnOnce(Kind) -> Option<Kind>,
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
        let kind = if document.manifests.0.is_some() { Kind::Index } else { Kind::Manifest };
        let has_image = document.config.0.is_some() || document.layers.0.is_some();
        let flaw = match Kind::of(&document.media_type) {
            _ if kind == Kind::Index && has_image => Some(Flaw::BothKinds),
            Some(stated) if stated != kind => Some(Flaw::OppositeMediaType),
            _ => None,
        };
        let size = raw.len().try_into().unwrap_or(u32::MAX);
        let envelope = Envelope { kind, served_as: served_as(kind), size, flaw, is_ambiguous };
        match (kind, &document.config.0) {
            (Kind::Index, _) => Ok(Self::Index(Arc::new(Index::read(&document, &raw, envelope)))),
            (Kind::Manifest, Some(config)) => {
                Manifest::read(digest, &document, config, raw.clone(), envelope)
                    .map(|manifest| Self::Manifest(Arc::new(manifest)))
                    .map_err(InvalidContent::Manifest)
            }
            (Kind::Manifest, None) => Err(InvalidContent::Unknown),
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

    /// `None` for a blob.
    pub fn envelope(&self) -> Option<&Envelope> {
        match self {
            Self::Index(index) => Some(&index.envelope),
            Self::Manifest(manifest) => Some(&manifest.envelope),
            Self::Image(image) => Some(&image.envelope),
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
        self.envelope().is_none_or(|envelope| envelope.served_as == Some(envelope.kind))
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
