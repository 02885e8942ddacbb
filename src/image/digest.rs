//! Content digests.

use std::{fmt, str::FromStr, sync::Arc};

use sha2::{Digest as _, Sha256, Sha384, Sha512};

/// The hash that names content in a registry.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Digest {
    Sha256([u8; 32]),
    Sha384(Arc<[u8; 48]>),
    Sha512(Arc<[u8; 64]>),
}

/// The text is not a known algorithm followed by its hash in lower-case hex.
#[derive(Clone, Debug, thiserror::Error)]
#[error("a digest is sha256:, sha384: or sha512: and that many bits in lower-case hex")]
pub struct InvalidDigest;

impl Digest {
    pub fn sha256(content: &[u8]) -> Self {
        Self::Sha256(Sha256::digest(content).into())
    }

    /// Whether `content` hashes to this digest.
    pub fn names(&self, content: &[u8]) -> bool {
        match self {
            Self::Sha256(hash) => Sha256::digest(content)[..] == hash[..],
            Self::Sha384(hash) => Sha384::digest(content)[..] == hash[..],
            Self::Sha512(hash) => Sha512::digest(content)[..] == hash[..],
        }
    }

    pub fn algorithm(&self) -> &'static str {
        match self {
            Self::Sha256(_) => "sha256",
            Self::Sha384(_) => "sha384",
            Self::Sha512(_) => "sha512",
        }
    }

    pub fn hash(&self) -> &[u8] {
        match self {
            Self::Sha256(hash) => hash,
            Self::Sha384(hash) => &hash[..],
            Self::Sha512(hash) => &hash[..],
        }
    }
}

impl FromStr for Digest {
    type Err = InvalidDigest;

    fn from_str(text: &str) -> Result<Self, InvalidDigest> {
        match text.split_once(':') {
            Some(("sha256", hex)) => decode(hex).map(Self::Sha256),
            Some(("sha384", hex)) => decode(hex).map(Arc::new).map(Self::Sha384),
            Some(("sha512", hex)) => decode(hex).map(Arc::new).map(Self::Sha512),
            _ => Err(InvalidDigest),
        }
    }
}

fn decode<const N: usize>(hex: &str) -> Result<[u8; N], InvalidDigest> {
    let mut hash = [0; N];
    if hex.bytes().any(|b| b.is_ascii_uppercase()) {
        return Err(InvalidDigest);
    }
    hex::decode_to_slice(hex, &mut hash).map_err(|_| InvalidDigest)?;
    Ok(hash)
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // One write, so that `to_string` allocates once.
        let (mut buffer, name) = ([b':'; "sha512:".len() + 128], self.algorithm().as_bytes());
        let text = &mut buffer[..name.len() + 1 + self.hash().len() * 2];
        text[..name.len()].copy_from_slice(name);
        hex::encode_to_slice(self.hash(), &mut text[name.len() + 1..]).map_err(|_| fmt::Error)?;
        f.write_str(str::from_utf8(text).map_err(|_| fmt::Error)?)
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl serde::Serialize for Digest {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> serde::Deserialize<'de> for Digest {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}
