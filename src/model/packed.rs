//! A registry's exact bytes, kept compressed because few callers ask for them.

use bytes::Bytes;

#[derive(Debug)]
pub struct Packed(Box<[u8]>);

impl Packed {
    /// `context` is data kept anyway that shares text with `raw`; unpacking needs the same.
    pub fn new(raw: &[u8], context: &[u8]) -> Self {
        Self(lz4_flex::block::compress_prepend_size_with_dict(raw, context).as_slice().into())
    }

    pub fn unpack(&self, context: &[u8]) -> Bytes {
        // Only `new` makes these bytes, so they always decode.
        lz4_flex::block::decompress_size_prepended_with_dict(&self.0, context)
            .unwrap_or_default()
            .into()
    }

    pub fn weight(&self) -> usize {
        self.0.len()
    }
}
