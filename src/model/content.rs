//! What a digest names.

use std::sync::Arc;

use bytes::Bytes;

use super::{
    Descriptor, Digest, Image, Index, IndexEntry, InvalidContent, Manifest, check_density,
    manifest::map_weight,
};
use crate::support::json::Object;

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
    /// Tells the kind by the fields present, since registries mislabel it. `digest` names `raw`.
    pub fn parse(digest: Digest, raw: Bytes) -> Result<Self, InvalidContent> {
        check_density(&raw)?;
        let object = Object::parse(&raw).map_err(InvalidContent::Manifest)?;
        let config = object.optional("config").map_err(InvalidContent::Manifest)?;
        match config {
            _ if object.has("fsLayers") => Err(InvalidContent::SchemaOne),
            // A document that is both could be one image here and another on the node.
            Some(_) if object.has("manifests") => Err(InvalidContent::Unknown),
            Some(config) => Manifest::read(digest, config, &object, raw.clone())
                .map(|manifest| Self::Manifest(Arc::new(manifest)))
                .map_err(InvalidContent::Manifest),
            None if object.has("manifests") => {
                Ok(Self::Index(Arc::new(Index::read(&object, &raw)?)))
            }
            None => Err(InvalidContent::Unknown),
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

    /// Roughly the bytes of memory it holds.
    pub fn weight(&self) -> usize {
        match self {
            Self::Index(index) => {
                64 + index.entries.len() * (size_of::<IndexEntry>() + 48) + index.raw.weight()
            }
            Self::Manifest(manifest) => {
                let layers = manifest.layers.iter().map(Descriptor::weight).sum::<usize>();
                size_of::<Manifest>()
                    + manifest.raw.len()
                    + layers
                    + map_weight(&manifest.annotations)
            }
            Self::Image(image) => image.weight(),
            Self::Blob(blob) => blob.len(),
        }
    }
}
