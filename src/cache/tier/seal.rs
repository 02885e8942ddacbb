//! The stored format, version 1. Whatever is changed here needs a new version beside this one.
//!
//! A name is `imgmeta:1:` and the hex HMAC of a key. A value is `1`, the time of proof as sixteen
//! decimal digits of microseconds, a nonce, and an AES-256-GCM-SIV ciphertext that authenticates
//! the name and the time with it. The time is in the clear so that Valkey can keep the newer of two.
//!
//! On disk the payload is compressed with LZ4 first, and the cipher's key derives from the entry's
//! own key too: for a grant that takes the credential, and for content the digest.

use aws_lc_rs::{
    aead::{AES_256_GCM_SIV, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey},
    hmac,
};

use crate::support::{Key, Secret};

const VERSION: &str = "1";
const HEADER_LEN: usize = 17;

/// The keys that hide a tier's names and encrypt its values.
pub struct Seal {
    names: hmac::Key,
    values: LessSafeKey,
}

impl Seal {
    pub fn new(key: &Secret) -> Option<Self> {
        let master = hmac::Key::new(hmac::HMAC_SHA256, key.expose());
        let derive = |purpose: &str| hmac::sign(&master, purpose.as_bytes());
        Some(Self {
            names: hmac::Key::new(hmac::HMAC_SHA256, derive("imgmeta 1 names").as_ref()),
            values: LessSafeKey::new(
                UnboundKey::new(&AES_256_GCM_SIV, derive("imgmeta 1 values").as_ref()).ok()?,
            ),
        })
    }

    pub fn name(&self, key: Key) -> String {
        format!("imgmeta:{VERSION}:{}", hex::encode(hmac::sign(&self.names, &key.0)))
    }

    pub fn close(&self, name: &str, micros: u64, mut payload: Vec<u8>) -> Option<Vec<u8>> {
        let header = format!("{VERSION}{micros:016}");
        let mut nonce = [0; NONCE_LEN];
        aws_lc_rs::rand::fill(&mut nonce).ok()?;
        let bound = Aad::from([header.as_bytes(), name.as_bytes()].concat());
        self.values
            .seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), bound, &mut payload)
            .ok()?;
        Some([header.as_bytes(), &nonce, &payload].concat())
    }

    pub fn close_for(&self, key: Key, micros: u64, payload: Vec<u8>) -> Option<Vec<u8>> {
        self.for_entry(key)?.close("", micros, payload)
    }

    pub fn open_for(&self, key: Key, value: &[u8]) -> Option<(u64, Vec<u8>)> {
        self.for_entry(key)?.open("", value)
    }

    fn for_entry(&self, key: Key) -> Option<Self> {
        Self::new(&Secret::new(hmac::sign(&self.names, &[&b"entry"[..], &key.0].concat()).as_ref()))
    }

    /// The time and payload, if `value` was closed under this name with this key.
    pub fn open(&self, name: &str, value: &[u8]) -> Option<(u64, Vec<u8>)> {
        let (header, rest) = value.split_at_checked(HEADER_LEN)?;
        let (nonce, sealed) = rest.split_first_chunk::<NONCE_LEN>()?;
        let micros = time_of(value)?;
        let mut payload = sealed.to_vec();
        let bound = Aad::from([header, name.as_bytes()].concat());
        let length = self
            .values
            .open_in_place(Nonce::assume_unique_for_key(*nonce), bound, &mut payload)
            .ok()?
            .len();
        payload.truncate(length);
        Some((micros, payload))
    }
}

/// What a value claims, which only opening it can prove.
pub fn time_of(value: &[u8]) -> Option<u64> {
    str::from_utf8(value.get(..HEADER_LEN)?).ok()?.strip_prefix(VERSION)?.parse().ok()
}
