//! Checks one signature with the Sigstore project's verifier, against a trusted root that is at hand.

use regex::bytes::{Regex, RegexBuilder};
use sigstore_verify::{
    Error, PublicKeyVerificationPolicy, VerificationPolicy, Verifier,
    crypto::{KeyAlgorithm, verify_signature},
    trust_root::{SIGSTORE_PRODUCTION_TRUSTED_ROOT, TrustedRoot},
    types::{
        Artifact, ArtifactDigest, Bundle, DerPublicKey, DigestBytes, DsseEnvelope, DsseSignature,
        HashAlgorithm, KeyId, MediaType, MessageDigest, MessageSignature, PayloadBytes,
        SignatureBytes, SignatureContent, VerificationMaterial, VerificationMaterialContent, pae,
    },
};

use super::{
    older_form,
    signer::{Expected, PEM_START, Signed, SignedBy, Signer, SignerKind},
};
use crate::{
    image::{Digest, policy::go_regex},
    support::excerpt,
};

const IN_TOTO: &str = "application/vnd.in-toto+json";
const MAX_REGEXP_BYTES: usize = 2 << 10;
const MAX_COMPILED_BYTES: usize = 256 << 10;
const MAX_ROOT_BYTES: usize = 256 << 10;
/// Of log entries, and of timestamps. Each takes a signature check or several.
const MAX_PROOFS: usize = 8;
const WRONG_KEY: &str = "it was made with another key, or has been altered";

/// Knows some signers, any one of whom will do.
pub struct SignatureChecker {
    verifier: Verifier,
    signers: Vec<ParsedSigner>,
}

enum ParsedSigner {
    Key { key: DerPublicKey, algorithm: KeyAlgorithm, ignores_tlog: bool },
    Keyless { identity: ParsedExpected, issuer: ParsedExpected, policy: VerificationPolicy },
}

enum ParsedExpected {
    Exactly(String),
    Matching(Regex),
}

impl SignatureChecker {
    /// Without a `trusted_root`, it takes that of Sigstore's public instance, which is compiled in.
    pub fn new(signers: &[Signer], trusted_root: Option<&str>) -> Result<Self, String> {
        let json = trusted_root.unwrap_or(SIGSTORE_PRODUCTION_TRUSTED_ROOT);
        if json.len() > MAX_ROOT_BYTES {
            return Err("the trusted root exceeds the limit of 256 KiB".to_owned());
        }
        let invalid = |cause: String| format!("the trusted root is invalid: {}", excerpt(&cause));
        let root = TrustedRoot::from_json(json).map_err(|error| invalid(error.to_string()))?;
        Ok(Self {
            verifier: Verifier::new(&root).map_err(|error| invalid(error.to_string()))?,
            signers: signers.iter().map(ParsedSigner::new).collect::<Result<_, _>>()?,
        })
    }

    /// The error says why it is none of the signers'.
    pub fn check(&self, signed: &Signed) -> Result<SignedBy, String> {
        let signatures = match signed {
            Signed::Payload { layer, .. } => vec![older_form::signature(layer)?],
            Signed::Statement { envelope, .. } if envelope.payload_type != IN_TOTO => {
                return Err("its envelope holds no in-toto statement".to_owned());
            }
            Signed::Statement { envelope, .. } => {
                envelope.signatures.iter().cloned().map(SignatureBytes::new).collect()
            }
        };
        let mut faults = Vec::new();
        for signature in &signatures {
            for signer in &self.signers {
                match self.check_one(signed, signature, signer) {
                    Ok(signed_by) => return Ok(signed_by),
                    Err(fault) if !faults.contains(&fault) => faults.push(fault),
                    Err(_) => {}
                }
            }
        }
        if faults.is_empty() {
            return Err("its envelope has no signature".to_owned());
        }
        Err(faults.join(", and "))
    }

    fn check_one(
        &self,
        signed: &Signed,
        signature: &SignatureBytes,
        signer: &ParsedSigner,
    ) -> Result<SignedBy, String> {
        match signer {
            ParsedSigner::Key { key, algorithm, ignores_tlog } => {
                // The verifier refuses a bundle with no log entry, even if it is told to skip the log.
                check_key(signed, signature, key, *algorithm)?;
                if !ignores_tlog {
                    let bundle = bundle_of(signed, signature, false)?;
                    let policy = PublicKeyVerificationPolicy::new(key.clone());
                    require_log_entry(&bundle)?;
                    self.verifier.verify(artifact(signed)?, &bundle, &policy).map_err(describe)?;
                }
                let signer = Digest::sha256(key.as_bytes()).to_string();
                Ok(SignedBy { signer, issuer: String::new() })
            }
            ParsedSigner::Keyless { identity, issuer, policy } => {
                let bundle = bundle_of(signed, signature, true)?;
                if policy.verifies_tlog() {
                    require_log_entry(&bundle)?;
                }
                let verified =
                    self.verifier.verify(artifact(signed)?, &bundle, policy).map_err(describe)?;
                let (Some(name), Some(issued_by)) = (verified.identity(), verified.issuer()) else {
                    return Err("its certificate names no identity or no issuer".to_owned());
                };
                let name = name.as_str();
                if !identity.matches(name) || !issuer.matches(issued_by) {
                    let who = format!("{} of {}", excerpt(name), excerpt(issued_by));
                    return Err(format!("it was made by another identity, {who}"));
                }
                Ok(SignedBy { signer: name.to_owned(), issuer: issued_by.to_owned() })
            }
        }
    }
}

impl ParsedSigner {
    fn new(signer: &Signer) -> Result<Self, String> {
        match &signer.kind {
            SignerKind::Key(pem) if pem.matches(PEM_START).count() > 1 => {
                Err("the key holds several PEM blocks; only a trust policy takes several"
                    .to_owned())
            }
            SignerKind::Key(pem) => {
                // The parser's own error could quote a private key.
                let key = DerPublicKey::from_pem(pem)
                    .map_err(|_| "the key is not a PEM block of the type PUBLIC KEY")?;
                let algorithm = KeyAlgorithm::from_spki(&key)
                    .map_err(|error| format!("the key cannot be used: {error}"))?;
                Ok(Self::Key { key, algorithm, ignores_tlog: signer.ignores_tlog })
            }
            SignerKind::Keyless { identity, issuer } => {
                // The verifier has no regular expressions, so `check_one` compares both.
                let mut policy = VerificationPolicy::any_identity();
                if signer.ignores_tlog {
                    policy = policy.skip_tlog_unsafe();
                }
                if signer.ignores_sct {
                    policy = policy.skip_sct();
                }
                let identity = ParsedExpected::new("identity", identity)?;
                let issuer = ParsedExpected::new("issuer", issuer)?;
                Ok(Self::Keyless { identity, issuer, policy })
            }
        }
    }
}

impl ParsedExpected {
    fn new(what: &str, expected: &Expected) -> Result<Self, String> {
        let pattern = match expected {
            Expected::Exactly(text) => return Ok(Self::Exactly(text.clone())),
            Expected::Matching(pattern) => pattern,
        };
        let invalid = |cause: &str| format!("the {what}'s regular expression is invalid: {cause}");
        if pattern.len() > MAX_REGEXP_BYTES {
            return Err(invalid("it exceeds the limit of 2 KiB"));
        }
        let translation = go_regex::translate(pattern).map_err(|cause| invalid(&cause))?;
        let regex = RegexBuilder::new(&translation.pattern)
            .unicode(false)
            .size_limit(MAX_COMPILED_BYTES)
            .build();
        // The lines before the last quote the translation.
        let explain = |error: regex::Error| {
            let text = error.to_string();
            invalid(text.lines().last().unwrap_or_default().trim_start_matches("error: "))
        };
        regex.map(Self::Matching).map_err(explain)
    }

    fn matches(&self, text: &str) -> bool {
        match self {
            Self::Exactly(expected) => expected == text,
            Self::Matching(regex) => regex.is_match(text.as_bytes()),
        }
    }
}

/// Checks the signature alone.
fn check_key(
    signed: &Signed,
    signature: &SignatureBytes,
    key: &DerPublicKey,
    algorithm: KeyAlgorithm,
) -> Result<(), String> {
    let encoded;
    let message: &[u8] = match signed {
        Signed::Payload { payload, .. } => payload,
        Signed::Statement { envelope, .. } => {
            encoded = pae(&envelope.payload_type, &envelope.payload);
            &encoded
        }
    };
    // cosign 2 hashes with SHA-256 for every kind of key.
    let with_sha256 = algorithm.resolve_signing_scheme(HashAlgorithm::Sha2256).ok();
    let own = algorithm.default_signing_scheme();
    let mut schemes = [own].into_iter().chain(with_sha256.filter(|scheme| *scheme != own));
    if schemes.any(|scheme| verify_signature(key, message, signature, scheme).is_ok()) {
        return Ok(());
    }
    Err(WRONG_KEY.to_owned())
}

/// A bundle of the very bytes that `signed` holds, with this one signature.
fn bundle_of(
    signed: &Signed,
    signature: &SignatureBytes,
    is_keyless: bool,
) -> Result<Bundle, String> {
    let (media_type, mut material) = match signed {
        Signed::Statement { envelope, layer, .. } => match &envelope.bundle {
            Some((media_type, material)) => parse_material(media_type, material)?,
            None => older_form::material(layer, is_keyless)?,
        },
        Signed::Payload { layer, .. } => older_form::material(layer, is_keyless)?,
    };
    if is_keyless && matches!(material.content, VerificationMaterialContent::PublicKey(_)) {
        return Err("it was made with a key, and has no certificate".to_owned());
    }
    let has_log_time = material.tlog_entries.iter().any(|entry| entry.inclusion_promise.is_some());
    let timestamps = &mut material.timestamp_verification_data.rfc3161_timestamps;
    // As for cosign, a timestamp that is not needed may be of an authority that the root lacks.
    if has_log_time || !is_keyless {
        timestamps.clear();
    }
    if timestamps.len().max(material.tlog_entries.len()) > MAX_PROOFS {
        return Err(format!("it has more than {MAX_PROOFS} log entries or timestamps"));
    }
    let content = match signed {
        Signed::Payload { payload, .. } => {
            let hash = DigestBytes::new(Digest::sha256(payload).hash().to_vec());
            let digest = MessageDigest::new(HashAlgorithm::Sha2256, hash);
            let message = MessageSignature::new(signature.clone()).with_message_digest(digest);
            SignatureContent::MessageSignature(message)
        }
        Signed::Statement { envelope, .. } => SignatureContent::DsseEnvelope(DsseEnvelope::new(
            envelope.payload_type.as_str(),
            PayloadBytes::from_bytes(&envelope.payload),
            DsseSignature::new(signature.clone(), KeyId::default()),
        )),
    };
    Ok(Bundle::new(media_type, material, content))
}

fn parse_material(
    media_type: &str,
    json: &[u8],
) -> Result<(MediaType, VerificationMaterial), String> {
    let malformed = |cause: String| format!("its bundle is malformed: {}", excerpt(&cause));
    Ok((
        media_type.parse::<MediaType>().map_err(|error| malformed(error.to_string()))?,
        serde_json::from_slice(json).map_err(|error| malformed(error.to_string()))?,
    ))
}

fn artifact<'a>(signed: &Signed<'a>) -> Result<Artifact<'a>, String> {
    match *signed {
        Signed::Payload { payload, .. } => Ok(Artifact::from_blob(payload)),
        Signed::Statement { subject, .. } => {
            let algorithm = match subject {
                Digest::Sha256(_) => HashAlgorithm::Sha2256,
                Digest::Sha384(_) => HashAlgorithm::Sha2384,
                Digest::Sha512(_) => HashAlgorithm::Sha2512,
            };
            let digest = ArtifactDigest::new(algorithm, DigestBytes::new(subject.hash().to_vec()));
            digest.map(Artifact::from_digest).map_err(|error| error.to_string())
        }
    }
}

fn require_log_entry(bundle: &Bundle) -> Result<(), String> {
    if bundle.verification_material.tlog_entries.is_empty() {
        return Err("it has no entry of a transparency log, which only --insecure-ignore-tlog or \
                    a signer's insecureIgnoreTlog allows"
            .to_owned());
    }
    Ok(())
}

fn describe(error: Error) -> String {
    match error {
        Error::SignatureInvalid { .. } => {
            "it does not match its certificate's key, or has been altered".to_owned()
        }
        error => excerpt(&error.to_string()),
    }
}
