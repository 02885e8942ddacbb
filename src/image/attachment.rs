//! What each thing that is attached to an image is, as far as its manifest says.

use super::{Descriptor, Digest, Discovery, Index, Manifest, Referrer, image_spec::Document};
use crate::support::go_json;

/// The annotation in which a Sigstore bundle's manifest names its statement's type.
pub const BUNDLE_PREDICATE_TYPE: &str = "dev.sigstore.bundle.predicateType";
/// The annotation that says when a referrer was attached.
pub const CREATED: &str = "org.opencontainers.image.created";

const BUNDLE_TYPE_PREFIX: &str = "application/vnd.dev.sigstore.bundle";
const BUILDKIT_TYPE: &str = "application/vnd.docker.attestation.manifest.v1+json";
/// cosign's, BuildKit's and a bundle's.
const PREDICATE_TYPE_ANNOTATIONS: [&str; 3] =
    ["predicateType", "in-toto.io/predicate-type", BUNDLE_PREDICATE_TYPE];

const SPDX: &str = "https://spdx.dev/Document";
const CYCLONEDX: &str = "https://cyclonedx.org/bom";
const SYFT: &str = "https://syft.dev/bom";
const SLSA_PROVENANCE: &str = "https://slsa.dev/provenance";
const COSIGN_SIGNATURE: &str = "https://sigstore.dev/cosign/sign";

/// cosign's short names for predicate types.
const SHORT_NAMES: [(&str, &str); 10] = [
    ("spdx", SPDX),
    ("spdxjson", SPDX),
    ("cyclonedx", CYCLONEDX),
    ("slsaprovenance", "https://slsa.dev/provenance/v0.2"),
    ("slsaprovenance02", "https://slsa.dev/provenance/v0.2"),
    ("slsaprovenance1", "https://slsa.dev/provenance/v1"),
    ("vuln", "https://cosign.sigstore.dev/attestation/vuln/v1"),
    ("openvex", "https://openvex.dev/ns"),
    ("link", "https://in-toto.io/Link/v1"),
    ("custom", "https://cosign.sigstore.dev/attestation/v1"),
];

/// What an attachment is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum AttachmentKind {
    Signature,
    Sbom,
    Provenance,
    /// A statement of another type, or of one that its manifest does not give.
    Attestation,
}

impl AttachmentKind {
    pub fn of_predicate(predicate_type: &str) -> Self {
        let is = |family| is_version_of(predicate_type, family);
        if [SPDX, CYCLONEDX, SYFT].into_iter().any(is) {
            Self::Sbom
        } else if is(SLSA_PROVENANCE) {
            Self::Provenance
        } else if is(COSIGN_SIGNATURE) {
            Self::Signature
        } else {
            Self::Attestation
        }
    }
}

/// The URI for a URI, or for one of cosign's short names.
pub fn predicate_type(name: &str) -> Result<&str, String> {
    match SHORT_NAMES.iter().find(|(short, _)| *short == name) {
        Some((_, uri)) => Ok(uri),
        None if name.contains(':') => Ok(name),
        None => {
            let names = SHORT_NAMES.map(|(short, _)| short).join(", ");
            Err(format!("a predicate type is a URI, or one of {names}"))
        }
    }
}

/// `https://spdx.dev/Document/v2.3` is a version of `https://spdx.dev/Document`, as is that itself.
pub fn is_version_of(predicate_type: &str, family: &str) -> bool {
    predicate_type.strip_prefix(family).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

pub fn is_bundle(media_type: &str) -> bool {
    media_type.starts_with(BUNDLE_TYPE_PREFIX)
}

/// How a layer holds what it says.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Wrapping {
    /// It is the document itself.
    Plain,
    /// An in-toto statement: bare, in a DSSE envelope or in a Sigstore bundle.
    Statement,
    /// The payload of one of cosign's older signatures, which is in the layer's annotations.
    SimpleSigning,
}

/// One signature, statement or SBOM in an attachment's manifest.
#[derive(Clone, Debug)]
pub struct AttachedLayer {
    pub descriptor: Descriptor,
    pub wrapping: Wrapping,
    /// For a statement this is what an annotation claims. It only says which are worth reading.
    pub predicate_type: Option<String>,
}

impl AttachedLayer {
    /// Those of a known form, in the manifest's order. A runnable image has none.
    pub fn all_of(manifest: &Manifest) -> Vec<Self> {
        if manifest.has_file_system() {
            return Vec::new();
        }
        let layers = manifest.layers.iter();
        layers.filter_map(|layer| Self::of(manifest, layer)).collect()
    }

    /// oras gives a layer the type of a tar file unless it is told otherwise, so the artifact's counts too.
    fn of(manifest: &Manifest, layer: &Descriptor) -> Option<Self> {
        if layer.media_type == "application/vnd.oci.empty.v1+json" {
            return None;
        }
        let types = [&layer.media_type, &manifest.artifact_type];
        let (wrapping, implied) = types.into_iter().find_map(|media_type| form_of(media_type))?;
        let annotated = [&layer.annotations.0, &manifest.annotations]
            .into_iter()
            .flat_map(|map| PREDICATE_TYPE_ANNOTATIONS.map(|name| map.get(name)))
            .find_map(|value| value.filter(|value| !value.is_empty()));
        let predicate_type = implied.map(str::to_owned).or_else(|| annotated.cloned());
        Some(Self { descriptor: layer.clone(), wrapping, predicate_type })
    }

    pub fn kind(&self) -> AttachmentKind {
        AttachmentKind::of_predicate(self.predicate_type.as_deref().unwrap_or_default())
    }
}

/// The wrapping that a media type stands for, and the predicate type if it implies one.
fn form_of(media_type: &str) -> Option<(Wrapping, Option<&'static str>)> {
    let plain = |predicate_type| Some((Wrapping::Plain, Some(predicate_type)));
    match media_type {
        "application/vnd.dev.cosign.simplesigning.v1+json" => {
            Some((Wrapping::SimpleSigning, Some(COSIGN_SIGNATURE)))
        }
        "application/vnd.dsse.envelope.v1+json" => Some((Wrapping::Statement, None)),
        _ if is_bundle(media_type) || media_type.starts_with("application/vnd.in-toto") => {
            Some((Wrapping::Statement, None))
        }
        _ if media_type.contains("spdx") => plain(SPDX),
        _ if media_type.contains("cyclonedx") => plain(CYCLONEDX),
        _ if media_type.contains("syft") => plain(SYFT),
        _ => None,
    }
}

/// What a referrer's entry in a list says of its content.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Listed {
    Known(AttachmentKind),
    /// It holds statements, whose types only its manifest gives.
    Statements,
    /// None of the forms that imgmeta knows.
    Other,
}

impl Referrer {
    pub fn listed_as(&self) -> Listed {
        let entry = &self.manifest;
        match entry.artifact_type.as_str() {
            "application/vnd.dev.cosign.artifact.sig.v1+json"
            | "application/vnd.cncf.notary.signature" => Listed::Known(AttachmentKind::Signature),
            "application/vnd.dev.cosign.artifact.sbom.v1+json" => {
                Listed::Known(AttachmentKind::Sbom)
            }
            "application/vnd.dev.cosign.artifact.att.v1+json" | BUILDKIT_TYPE => Listed::Statements,
            other => match form_of(other) {
                Some((_, Some(implied))) => Listed::Known(AttachmentKind::of_predicate(implied)),
                Some((_, None)) => match entry.annotations.0.get(BUNDLE_PREDICATE_TYPE) {
                    Some(stated) => Listed::Known(AttachmentKind::of_predicate(stated)),
                    None => Listed::Statements,
                },
                None => Listed::Other,
            },
        }
    }

    /// The tag that holds it or lists it, which must stay for it to be found.
    pub fn tag(&self, subject: &Digest) -> Option<String> {
        match self.discovery {
            Discovery::Api | Discovery::BuildKit => None,
            Discovery::FallbackTag => Some(attachment_tag(subject)),
            Discovery::CosignTag => {
                let suffix = self.manifest.artifact_type.rsplit('.').nth(1)?;
                Some(format!("{}.{suffix}", attachment_tag(subject)))
            }
        }
    }
}

/// The tag of the referrers of `subject`, on a registry without the API. cosign's tags add a suffix.
pub fn attachment_tag(subject: &Digest) -> String {
    format!("{}-{}", subject.algorithm(), &hex::encode(subject.hash())[..64])
}

impl Index {
    /// BuildKit's attestations, each with the digest of the platform's manifest that it describes.
    pub fn attestations(&self) -> Vec<(Digest, Referrer)> {
        let raw = self.raw.unpack(&[]);
        let document: Document = go_json::from_slice(&raw).unwrap_or_default();
        let entries = document.manifests.0.as_deref().unwrap_or_default();
        let attestations = entries.iter().filter_map(|entry| {
            let mut manifest = Descriptor::read(entry).ok()?;
            let annotations = &manifest.annotations.0;
            if annotations.get("vnd.docker.reference.type")? != "attestation-manifest" {
                return None;
            }
            let subject: Digest = annotations.get("vnd.docker.reference.digest")?.parse().ok()?;
            manifest.artifact_type = BUILDKIT_TYPE.to_owned();
            Some((subject, Referrer { manifest, discovery: Discovery::BuildKit }))
        });
        attestations.collect()
    }
}

impl Manifest {
    /// Whether it names a subject, and that is not `digest`.
    pub fn refers_to_other_than(&self, digest: &Digest) -> bool {
        let document: Document = go_json::from_slice(&self.raw).unwrap_or_default();
        document.subject.is_some_and(|subject| *subject.digest != digest.to_string())
    }
}
