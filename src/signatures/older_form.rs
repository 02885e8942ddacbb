//! Turns the annotations of cosign's `.sig` and `.att` layers into the parts of a bundle.

use base64::{Engine, engine::general_purpose::STANDARD};
use serde::Deserialize;
use serde_json::{Value, json};
use sigstore_verify::types::{DerCertificate, MediaType, SignatureBytes, VerificationMaterial};

use crate::{image::Descriptor, support::excerpt};

const SIGNATURE: &str = "dev.cosignproject.cosign/signature";
const CERTIFICATE: &str = "dev.sigstore.cosign/certificate";
const LOG_ENTRY: &str = "dev.sigstore.cosign/bundle";
const TIMESTAMP: &str = "dev.sigstore.cosign/rfc3161timestamp";

/// Rekor's promise to include an entry.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct PromisedEntry {
    signed_entry_timestamp: String,
    payload: LogEntry,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct LogEntry {
    body: String,
    integrated_time: i64,
    log_index: i64,
    #[serde(rename = "logID")]
    log_id: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct EntryKind {
    kind: String,
    api_version: String,
}

#[derive(Deserialize)]
struct SignedTimestamp {
    #[serde(rename = "SignedRFC3161Timestamp")]
    response: String,
}

pub fn signature(layer: &Descriptor) -> Result<SignatureBytes, String> {
    let signature = annotation(layer, SIGNATURE).and_then(|text| STANDARD.decode(text).ok());
    signature.map(SignatureBytes::new).ok_or_else(|| malformed(SIGNATURE))
}

/// The verification material, and the version of bundle that it suits. Only the first version
/// does without an inclusion proof, and it needs a promise.
pub fn material(
    layer: &Descriptor,
    is_keyless: bool,
) -> Result<(MediaType, VerificationMaterial), String> {
    let mut material = json!({"publicKey": {}});
    if is_keyless && let Some(pem) = annotation(layer, CERTIFICATE) {
        let certificate = DerCertificate::from_pem(pem).map_err(|_| malformed(CERTIFICATE))?;
        material = json!({"certificate": {"rawBytes": certificate.to_base64()}});
    }
    let mut media_type = MediaType::Bundle0_3;
    if let Some(entry) = annotation(layer, LOG_ENTRY) {
        material["tlogEntries"] = json!([log_entry(entry).ok_or_else(|| malformed(LOG_ENTRY))?]);
        media_type = MediaType::Bundle0_1;
    }
    if let Some(timestamp) = annotation(layer, TIMESTAMP) {
        let timestamp: SignedTimestamp =
            serde_json::from_str(timestamp).map_err(|_| malformed(TIMESTAMP))?;
        material["timestampVerificationData"] =
            json!({"rfc3161Timestamps": [{"signedTimestamp": timestamp.response}]});
    }
    let unusable = |error: serde_json::Error| excerpt(&format!("it cannot be checked: {error}"));
    Ok((media_type, serde_json::from_value(material).map_err(unusable)?))
}

fn log_entry(annotation: &str) -> Option<Value> {
    let PromisedEntry { signed_entry_timestamp, payload } =
        serde_json::from_str(annotation).ok()?;
    let body: EntryKind = serde_json::from_slice(&STANDARD.decode(&payload.body).ok()?).ok()?;
    Some(json!({
        "logIndex": payload.log_index.to_string(),
        "logId": {"keyId": STANDARD.encode(hex::decode(&payload.log_id).ok()?)},
        "kindVersion": {"kind": body.kind, "version": body.api_version},
        "integratedTime": payload.integrated_time.to_string(),
        "inclusionPromise": {"signedEntryTimestamp": signed_entry_timestamp},
        "canonicalizedBody": payload.body,
    }))
}

fn annotation<'a>(layer: &'a Descriptor, name: &str) -> Option<&'a str> {
    layer.annotations.0.get(name).map(String::as_str).filter(|value| !value.is_empty())
}

fn malformed(annotation: &str) -> String {
    format!("its annotation {annotation} is missing or malformed")
}
