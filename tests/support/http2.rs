//! HTTP/2 by hand, for clients that no library would let misbehave.

pub const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
pub const DATA: u8 = 0;
pub const HEADERS: u8 = 1;
pub const RESET: u8 = 3;
pub const SETTINGS: u8 = 4;
pub const PING: u8 = 6;
pub const GOAWAY: u8 = 7;

pub const END_STREAM: u8 = 1;
pub const END_HEADERS: u8 = 4;

pub fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    let length = (payload.len() as u32).to_be_bytes();
    [&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

/// What a client sends before its first request.
pub fn opening() -> Vec<u8> {
    [PREFACE, &frame(SETTINGS, 0, 0, b"")].concat()
}

/// A POST's head, in HPACK.
pub fn post_head(path: &str, headers: &[(&str, &str)]) -> Vec<u8> {
    let literal = |(name, value): &(&str, &str)| [vec![0], text(name), text(value)].concat();
    [vec![0x83, 0x86, 0x04], text(path), headers.iter().flat_map(literal).collect()].concat()
}

fn text(text: &str) -> Vec<u8> {
    let mut encoded = vec![text.len().min(127) as u8];
    if let Some(rest) = text.len().checked_sub(127) {
        prost::encoding::encode_varint(rest as u64, &mut encoded);
    }
    encoded.extend(text.as_bytes());
    encoded
}
