//! Image metadata, compressed for the cache.
//!
//! About half of it is digests, in which LZ4 finds nothing to save. So runs of hex become bytes first.

use std::{borrow::Cow, ops::Range};

use bytes::Bytes;
use lz4_flex::block::{compress_prepend_size_with_dict, decompress_size_prepended_with_dict};
use memchr::memchr;

/// Is followed by a count and that many bytes of a run, or by zero where it stands for itself.
const ESCAPE: u8 = 0xfe;
const SHORTEST_RUN: usize = 16;

/// Text that most images share. It is never stored, so it may change freely.
const DICTIONARY: &str = concat!(
    "{\n  \"schemaVersion\": 2,\n  \"mediaType\": \"application/vnd.oci.image.index.v1+json\",\n",
    "  \"manifests\": [\n    {\n      \"mediaType\": \"application/vnd.oci.image.manifest.v1+json\",\n",
    "      \"digest\": \"sha256:\",\n      \"size\": ,\n      \"platform\": {\n",
    "        \"architecture\": \"amd64\",\n        \"os\": \"linux\"\n      }\n    },\n",
    r#""annotations":{"vnd.docker.reference.digest":"vnd.docker.reference.type":"attestation-manifest"}"#,
    r#"{"schemaVersion":2,"mediaType":"application/vnd.docker.distribution.manifest.v2+json","#,
    r#""config":{"mediaType":"application/vnd.docker.container.image.v1+json","digest":"sha256:"#,
    r#""layers":[{"mediaType":"application/vnd.docker.image.rootfs.diff.tar.gzip","size":"#,
    r#""manifests":[{"platform":{"architecture":"arm64","os":"linux"}},"#,
    "application/vnd.oci.image.config.v1+json application/vnd.oci.image.layer.v1.tar+gzip",
    "org.opencontainers.image.created org.opencontainers.image.description ",
    "org.opencontainers.image.licenses org.opencontainers.image.revision ",
    "org.opencontainers.image.source org.opencontainers.image.version https://github.com/",
    "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin LANG=C.UTF-8 _VERSION=_SHA256=",
    "SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt docker-entrypoint.sh linux/amd64 linux/arm64",
);

/// Bytes that are kept compressed.
#[derive(Clone, Debug)]
pub struct Packed(Box<[u8]>);

impl Packed {
    /// `context` is data kept anyway that shares text with `raw`; unpacking needs the same.
    pub fn new(raw: &[u8], context: &[u8]) -> Self {
        Self(compress_prepend_size_with_dict(&squeeze(raw), &dictionary(context)).as_slice().into())
    }

    pub fn unpack(&self, context: &[u8]) -> Bytes {
        // Only `new` makes these bytes, so they always decode.
        let squeezed = decompress_size_prepended_with_dict(&self.0, &dictionary(context));
        expand(&squeezed.unwrap_or_default()).into()
    }

    pub fn weight(&self) -> usize {
        self.0.len()
    }
}

fn dictionary(context: &[u8]) -> Cow<'static, [u8]> {
    match context {
        [] => DICTIONARY.as_bytes().into(),
        _ => [DICTIONARY.as_bytes(), &squeeze(context)].concat().into(),
    }
}

fn squeeze(mut raw: &[u8]) -> Vec<u8> {
    let mut squeezed = Vec::with_capacity(raw.len());
    while let Some(run) = next_run(raw) {
        escape(&raw[..run.start], &mut squeezed);
        squeezed.extend([ESCAPE, (run.len() / 2) as u8]);
        let nibble = |digit: u8| (digit & 0xf) + 9 * (digit >> 6);
        let (pairs, _) = raw[run.clone()].as_chunks();
        squeezed.extend(pairs.iter().map(|[high, low]| nibble(*high) << 4 | nibble(*low)));
        raw = &raw[run.end..];
    }
    escape(raw, &mut squeezed);
    squeezed
}

/// Of an even length that one byte can count.
fn next_run(raw: &[u8]) -> Option<Range<usize>> {
    let is_digit = |byte: &u8| (byte.wrapping_sub(b'0') < 10) | (byte.wrapping_sub(b'a') < 6);
    let mut start = 0;
    // Backwards, so that most text is passed over unread.
    while let Some(other) =
        raw.get(start..start + SHORTEST_RUN)?.iter().rposition(|it| !is_digit(it))
    {
        start += other + 1;
    }
    let digits = raw[start..].iter().take(2 * usize::from(u8::MAX)).take_while(|it| is_digit(it));
    Some(start..start + (digits.count() & !1))
}

fn escape(mut text: &[u8], squeezed: &mut Vec<u8>) {
    while let Some(at) = memchr(ESCAPE, text) {
        squeezed.extend_from_slice(&text[..=at]);
        squeezed.push(0);
        text = &text[at + 1..];
    }
    squeezed.extend_from_slice(text);
}

fn expand(mut squeezed: &[u8]) -> Vec<u8> {
    let mut raw = Vec::with_capacity(squeezed.len() * 2);
    while let Some(at) = memchr(ESCAPE, squeezed) {
        raw.extend_from_slice(&squeezed[..at]);
        let run;
        (run, squeezed) = squeezed[at + 2..].split_at(squeezed[at + 1].into());
        if run.is_empty() {
            raw.push(ESCAPE);
        }
        let digit = |nibble: u8| nibble + if nibble < 10 { b'0' } else { b'a' - 10 };
        raw.extend(run.iter().flat_map(|byte| [digit(byte >> 4), digit(byte & 0xf)]));
    }
    raw.extend_from_slice(squeezed);
    raw
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn any_bytes_come_back(
            raw in prop::string::bytes_regex("(?-u)([0-9a-f]{0,600}|[\\xfe\\x00A:]{0,3}){0,8}").unwrap(),
            context: Vec<u8>,
        ) {
            prop_assert_eq!(Packed::new(&raw, &context).unpack(&context), raw);
        }
    }
}
