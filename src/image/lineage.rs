//! What an image was built on: the base that it states, and the layers that show it.

use bytes::Bytes;
use prost::Message;

use super::ImageView;
use crate::support::excerpt;

const BASE_NAME: &str = "org.opencontainers.image.base.name";
const BASE_DIGEST: &str = "org.opencontainers.image.base.digest";
/// Docker builds no image with more.
const MAX_LAYERS: usize = 128;

/// The ancestry of one platform's image. A part that the image does not state is empty.
#[derive(Default)]
pub struct Lineage {
    pub base_name: String,
    pub base_digest: String,
    /// Their digests, from the lowest.
    pub layers: Vec<String>,
}

/// The fields of `proto::ImageConfig` that tell it. No label is copied, since there may be megabytes.
#[derive(Message)]
struct LineageFields {
    #[prost(message, repeated, tag = "9")]
    labels: Vec<MapEntry>,
    #[prost(message, repeated, tag = "14")]
    annotations: Vec<MapEntry>,
    #[prost(message, repeated, tag = "15")]
    layers: Vec<LayerDigest>,
}

#[derive(Message)]
struct MapEntry {
    #[prost(bytes = "bytes", tag = "1")]
    key: Bytes,
    #[prost(bytes = "bytes", tag = "2")]
    value: Bytes,
}

#[derive(Message)]
struct LayerDigest {
    #[prost(string, tag = "2")]
    digest: String,
}

impl Lineage {
    /// Of the chosen image. Labels come last, because an image inherits those of its base.
    pub fn of(view: &ImageView) -> Self {
        // Only `Image` makes these bytes, so they always decode.
        let fields = LineageFields::decode(view.config.clone()).unwrap_or_default();
        let among = |entries: &[MapEntry], key: &str| {
            let entry = entries.iter().find(|entry| entry.key == key.as_bytes())?;
            Some(excerpt(&String::from_utf8_lossy(&entry.value)))
        };
        let of_index = |key: &str| {
            let (_, value) = view.index.as_ref()?.annotations.iter().find(|(own, _)| own == key)?;
            Some(excerpt(value))
        };
        let places = [
            [BASE_NAME, BASE_DIGEST].map(|key| among(&fields.annotations, key)),
            [BASE_NAME, BASE_DIGEST].map(of_index),
            [BASE_NAME, BASE_DIGEST].map(|key| among(&fields.labels, key)),
        ];
        let mut places = places.into_iter().map(|place| place.map(Option::unwrap_or_default));
        let stated = places.find(|place| place.iter().any(|part| !part.is_empty()));
        let [base_name, base_digest] = stated.unwrap_or_default();
        let layers = fields.layers.into_iter().take(MAX_LAYERS).map(|layer| layer.digest);
        Self { base_name, base_digest, layers: layers.collect() }
    }
}
