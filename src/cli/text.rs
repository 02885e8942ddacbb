//! Files as people save them.

use crate::support::without_bom;

/// Drops a byte-order mark, and converts the UTF-16 that PowerShell's `>` writes.
pub fn to_utf8(bytes: Vec<u8>) -> Vec<u8> {
    let (units, decode): (_, fn([u8; 2]) -> u16) = match bytes.as_slice() {
        [0xff, 0xfe, rest @ ..] => (rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => (rest, u16::from_be_bytes),
        bytes => return without_bom(bytes).to_vec(),
    };
    let units: Vec<_> = units.as_chunks().0.iter().copied().map(decode).collect();
    String::from_utf16_lossy(&units).into_bytes()
}
