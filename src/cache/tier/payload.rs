//! What goes inside a seal. Part of the stored format.

use std::sync::Arc;

use bytes::{Buf, Bytes};
use serde::{Deserialize, Serialize};

use crate::{
    cache::{ContentAddress, StoredRecord, invalidation::Invalidation},
    image::{Content, Image},
    registry::{Granted, Refusal},
    support::Moment,
};

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
enum Outcome {
    Grant(Granted),
    Refusal(Refusal),
}

/// An entry of the stream that replicas follow.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Notice {
    Refusal {
        key: [u8; 32],
        refusal: Refusal,
    },
    #[serde(rename = "floor")]
    Invalidation(Invalidation),
}

pub fn encode_entry(entry: &StoredRecord) -> Vec<u8> {
    json(&match &entry.outcome {
        Ok(granted) => Outcome::Grant(granted.clone()),
        Err(refusal) => Outcome::Refusal(Refusal::clone(refusal)),
    })
}

pub fn decode_entry(payload: &[u8], at: Moment) -> Option<StoredRecord> {
    Some(match serde_json::from_slice(payload).ok()? {
        Outcome::Grant(granted) => StoredRecord { outcome: Ok(granted), at },
        Outcome::Refusal(refusal) => StoredRecord::refusal(refusal, at),
    })
}

pub fn json(value: &impl Serialize) -> Vec<u8> {
    // These types have only string keys, so they always serialise.
    serde_json::to_vec(value).unwrap_or_default()
}

/// The registry's own bytes, so that a later release may read more out of them: a big-endian
/// length, the manifest or blob, and then an image's config.
pub fn encode_content(content: &Content) -> Vec<u8> {
    let raw = content.raw();
    let config =
        if let Content::Image(image) = content { image.raw_config() } else { Bytes::new() };
    [&(raw.len() as u32).to_be_bytes()[..], &raw, &config].concat()
}

pub fn decode_content(payload: Vec<u8>, address: &ContentAddress) -> Option<Content> {
    let mut payload = Bytes::from(payload);
    let length = payload.try_get_u32().ok()? as usize;
    let raw = (length <= payload.len())
        .then(|| payload.split_to(length))
        .filter(|raw| address.digest().names(raw))?;
    let ContentAddress::Manifest(digest) = address else { return Some(Content::Blob(raw)) };
    match Content::parse(digest.clone(), raw).ok()? {
        Content::Manifest(manifest)
            if manifest.config.digest.names(&payload) && !payload.is_empty() =>
        {
            Some(Content::Image(Arc::new(Image::parse(&manifest, &payload).ok()?)))
        }
        content => Some(content),
    }
}

pub fn compress(payload: &[u8]) -> Vec<u8> {
    lz4_flex::compress_prepend_size(payload)
}

/// `fits` is first told how long the payload will be.
pub fn expand(packed: Vec<u8>, fits: impl FnOnce(usize) -> bool) -> Option<Vec<u8>> {
    let (length, block) = lz4_flex::block::uncompressed_size(&packed).ok()?;
    fits(length).then(|| lz4_flex::decompress(block, length).ok())?
}
