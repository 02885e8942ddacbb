//! In-toto statements, out of their DSSE envelopes and Sigstore bundles.
//!
//! Each is decoded once, here. A verifier is given these same bytes, so no second parser can find
//! another payload in an envelope than the one that is returned.

use base64::{
    Engine, alphabet,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig},
};
use bytes::Bytes;

use super::Digest;
use crate::{
    support::go_json::{self, List, Present, Raw, Text, go_structs},
    sync::budget::{Exhausted, Reservation},
};

const MAX_SIGNATURES: usize = 16;
/// A certificate, log entries and timestamps take a few kilobytes.
const MAX_MATERIAL_BYTES: usize = 256 << 10;

/// A statement about some artifacts, which nothing has verified yet.
pub struct Statement {
    pub predicate_type: String,
    /// `None` for a bare statement.
    pub envelope: Option<Envelope>,
    subjects: Bytes,
    predicate: Bytes,
}

/// A DSSE envelope, decoded.
#[cfg_attr(not(feature = "signatures"), allow(dead_code, reason = "only a verifier reads them"))]
pub struct Envelope {
    pub payload_type: String,
    pub payload: Bytes,
    pub signatures: Vec<Vec<u8>>,
    /// The media type and verification material of the bundle that it came in.
    pub bundle: Option<(String, Vec<u8>)>,
}

go_structs! {
    /// The members of a bundle, and of an envelope.
    pub struct WrapperJson<'a> {
        "mediaType" => media_type: Text<'a>,
        "verificationMaterial" => material: Raw<'a>,
        "dsseEnvelope" => envelope: Present<Raw<'a>>,
        "payloadType" => payload_type: Text<'a>,
        "payload" => payload: Text<'a>,
        "signatures" => signatures: List<SignatureJson<'a>, MAX_SIGNATURES>,
    }

    pub struct SignatureJson<'a> {
        "sig" => sig: Text<'a>,
    }

    pub struct StatementJson<'a> {
        "predicateType" => predicate_type: Text<'a>,
        "subject" => subjects: Present<Raw<'a>>,
        "predicate" => predicate: Present<Raw<'a>>,
    }

    pub struct SubjectJson<'a> {
        "digest" => digest: DigestSetJson<'a>,
    }

    pub struct DigestSetJson<'a> {
        "sha256" => sha256: Text<'a>,
        "sha512" => sha512: Text<'a>,
    }

    /// What one of cosign's older signatures signs.
    pub struct SimpleSigningJson<'a> {
        "critical" => critical: CriticalJson<'a>,
    }

    pub struct CriticalJson<'a> {
        "image" => image: SignedImageJson<'a>,
    }

    pub struct SignedImageJson<'a> {
        "docker-manifest-digest" => digest: Text<'a>,
    }
}

impl Statement {
    /// `None` if `blob` holds no statement. `memory` grows by what is decoded.
    pub fn open(blob: &Bytes, memory: &mut Reservation) -> Result<Option<Self>, Exhausted> {
        let Ok(mut wrapper) = go_json::from_slice::<WrapperJson>(blob) else { return Ok(None) };
        let mut bundle = None;
        if let Some(envelope) = wrapper.envelope.0 {
            let material = wrapper.material.as_bytes();
            if material.len() > MAX_MATERIAL_BYTES {
                return Ok(None);
            }
            bundle = Some((wrapper.media_type.to_string(), material.to_vec()));
            let Ok(inner) = envelope.parse() else { return Ok(None) };
            wrapper = inner;
        }
        if wrapper.payload.is_empty() {
            return Ok(Self::parse(blob));
        }
        memory.try_grow(wrapper.payload.len() / 4 * 3)?;
        let Some(payload) = decode_base64(&wrapper.payload).map(Bytes::from) else {
            return Ok(None);
        };
        let statement = Self::parse(&payload);
        let signatures = wrapper.signatures.iter().filter_map(|one| decode_base64(&one.sig));
        let envelope = Envelope {
            payload_type: wrapper.payload_type.to_string(),
            payload,
            signatures: signatures.collect(),
            bundle,
        };
        Ok(statement.map(|statement| Self { envelope: Some(envelope), ..statement }))
    }

    fn parse(json: &Bytes) -> Option<Self> {
        let statement: StatementJson = go_json::from_slice(json).ok()?;
        if statement.predicate_type.is_empty() {
            return None;
        }
        let part = |raw: Option<Raw>| match raw.map(Raw::as_bytes) {
            None | Some(b"null") => Bytes::from_static(b"null"),
            Some(bytes) => json.slice_ref(bytes),
        };
        Some(Self {
            predicate_type: statement.predicate_type.to_string(),
            envelope: None,
            subjects: part(statement.subjects.0),
            predicate: part(statement.predicate.0),
        })
    }

    pub fn is_about(&self, digest: &Digest) -> bool {
        let hash = hex::encode(digest.hash());
        self.has_subject(|subject| match digest {
            Digest::Sha256(_) => subject.sha256 == hash,
            Digest::Sha512(_) => subject.sha512 == hash,
            Digest::Sha384(_) => false,
        })
    }

    /// BuildKit names no subject for an image that was built without a name.
    pub fn is_about_nothing(&self) -> bool {
        !self.has_subject(|_| true)
    }

    /// The document that it wraps. One that is not JSON, such as SPDX's tag-value form, is a string there.
    pub fn into_document(self, memory: &mut Reservation) -> Result<Bytes, Exhausted> {
        if !self.predicate.starts_with(b"\"") {
            return Ok(self.predicate);
        }
        memory.try_grow(self.predicate.len())?;
        let text: Text = go_json::from_slice(&self.predicate).unwrap_or_default();
        Ok(text.into_owned().into())
    }

    fn has_subject(&self, is_wanted: impl Fn(&DigestSetJson) -> bool) -> bool {
        let mut is_found = false;
        let subjects: Raw = go_json::from_slice(&self.subjects).unwrap_or_default();
        let read = subjects.for_each(|subject: SubjectJson| {
            is_found |= is_wanted(&subject.digest);
            Ok(())
        });
        read.is_ok() && is_found
    }
}

/// The digest that the payload of one of cosign's older signatures names.
pub fn simply_signed_digest(payload: &[u8]) -> Option<Digest> {
    go_json::from_slice::<SimpleSigningJson>(payload).ok()?.critical.image.digest.parse().ok()
}

/// DSSE allows either alphabet.
fn decode_base64(text: &str) -> Option<Vec<u8>> {
    let config =
        GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent);
    let is_url_safe = memchr::memchr2(b'-', b'_', text.as_bytes()).is_some();
    let alphabet = if is_url_safe { &alphabet::URL_SAFE } else { &alphabet::STANDARD };
    GeneralPurpose::new(alphabet, config).decode(text).ok()
}

#[cfg(test)]
mod tests {
    use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
    use serde_json::json;

    use super::*;
    use crate::sync::budget::{Budget, Tenant};

    fn open(json: String) -> Option<Statement> {
        Statement::open(&json.into(), &mut Budget::new(None).account(Tenant::of("a"))).unwrap()
    }

    fn about(image: &[u8]) -> String {
        let subject = json!([{"digest": {"sha256": hex::encode(Digest::sha256(image).hash())}}]);
        json!({"predicateType": "a:b", "subject": subject, "predicate": "???>>>"}).to_string()
    }

    #[test]
    fn a_statement_is_the_same_in_each_wrapping() {
        let envelope = |payload: String| json!({"payload": payload, "signatures": [{"sig": "AA"}]});
        let bare = about(b"image");
        let wrapped = [
            envelope(STANDARD.encode(&bare)),
            envelope(URL_SAFE_NO_PAD.encode(&bare)),
            json!({"dsseEnvelope": envelope(STANDARD.encode(&bare))}),
        ];
        for json in wrapped.iter().map(ToString::to_string).chain([bare.clone()]) {
            let statement = open(json).unwrap();
            assert!(statement.is_about(&Digest::sha256(b"image")));
            assert!(!statement.is_about(&Digest::sha256(b"other")));
            let memory = &mut Budget::new(None).account(Tenant::of("a"));
            assert_eq!(statement.into_document(memory).unwrap(), "???>>>");
        }
    }

    #[test]
    fn of_two_payloads_the_one_that_is_read_is_the_one_to_verify() {
        let [first, second] = [b"first", b"later"].map(|image| STANDARD.encode(about(image)));
        let statement =
            open(format!(r#"{{"payload": "{first}", "Payload": "{second}"}}"#)).unwrap();
        assert!(statement.is_about(&Digest::sha256(b"later")));
        assert_eq!(statement.envelope.unwrap().payload, about(b"later"));
    }
}
