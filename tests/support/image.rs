//! Builds images, indexes and artifacts in memory.

use std::io::Write;

use flate2::{Compression, write::GzEncoder};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

const OCI_MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const OCI_INDEX: &str = "application/vnd.oci.image.index.v1+json";
const DOCKER_MANIFEST: &str = "application/vnd.docker.distribution.manifest.v2+json";
const DOCKER_LIST: &str = "application/vnd.docker.distribution.manifest.list.v2+json";
const EMPTY_TAR: [u8; 1024] = [0; 1024];

pub fn sha256(bytes: impl AsRef<[u8]>) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(bytes)))
}

/// One platform's image, with one empty layer.
#[derive(Clone)]
pub struct Image {
    config: Value,
    platform: Value,
    raw_config: Option<Vec<u8>>,
    docker: bool,
}

impl Image {
    /// A `linux/amd64` image whose entrypoint is this one word.
    pub fn new(entrypoint: &str) -> Self {
        let config = json!({
            "config": {"Entrypoint": [entrypoint]},
            "rootfs": {"type": "layers", "diff_ids": [sha256(EMPTY_TAR)]},
        });
        Self { config, platform: Value::Null, raw_config: None, docker: false }
            .platform("linux/amd64")
    }

    pub fn platform(mut self, platform: &str) -> Self {
        let fields = ["os", "architecture", "variant"].into_iter().zip(platform.split('/'));
        self.platform = fields.collect();
        self
    }

    /// Sets a field of the runtime configuration, such as `Cmd` or `Env`.
    pub fn set(mut self, field: &str, value: Value) -> Self {
        self.config["config"][field] = value;
        self
    }

    pub fn created(mut self, timestamp: &str) -> Self {
        self.config["created"] = timestamp.into();
        self
    }

    /// Replaces the whole config blob. Unless that has `diff_ids`, the image then has no layer.
    pub fn raw_config(self, bytes: impl Into<Vec<u8>>) -> Self {
        Self { raw_config: Some(bytes.into()), ..self }
    }

    /// Uses Docker's media types in place of OCI's.
    pub fn docker(self) -> Self {
        Self { docker: true, ..self }
    }

    pub fn build(mut self) -> Manifest {
        self.config.as_object_mut().unwrap().extend(self.platform.as_object().unwrap().clone());
        let config = self.raw_config.unwrap_or_else(|| self.config.to_string().into());
        let mut layer = GzEncoder::new(Vec::new(), Compression::fast());
        layer.write_all(&EMPTY_TAR).unwrap();
        let layer = layer.finish().unwrap();

        let (manifest_type, config_type, layer_type) = if self.docker {
            let config = "application/vnd.docker.container.image.v1+json";
            (DOCKER_MANIFEST, config, "application/vnd.docker.image.rootfs.diff.tar.gzip")
        } else {
            let config = "application/vnd.oci.image.config.v1+json";
            (OCI_MANIFEST, config, "application/vnd.oci.image.layer.v1.tar+gzip")
        };
        let has_layer = String::from_utf8_lossy(&config).contains("diff_ids");
        let body = json!({
            "config": descriptor(config_type, &config),
            "layers": Vec::from_iter(has_layer.then(|| descriptor(layer_type, &layer))),
        });
        Manifest {
            blobs: vec![config, layer],
            listing: json!({"platform": self.platform}),
            ..Manifest::new(manifest_type, body)
        }
    }
}

/// A manifest or index with everything that it points at. The fields are open so that a test can
/// make it malformed; the digest follows `body`.
#[derive(Clone)]
pub struct Manifest {
    pub media_type: String,
    pub body: Value,
    pub children: Vec<Manifest>,
    /// The config, then the layers.
    pub blobs: Vec<Vec<u8>>,
    /// What an index adds to this manifest's descriptor, such as `platform`.
    pub listing: Value,
}

impl Manifest {
    pub fn new(media_type: &str, mut body: Value) -> Self {
        body["schemaVersion"] = 2.into();
        body["mediaType"] = media_type.into();
        let (children, blobs) = (Vec::new(), Vec::new());
        Self { media_type: media_type.into(), body, children, blobs, listing: json!({}) }
    }

    /// A `linux/amd64` image whose entrypoint is this one word.
    pub fn image(entrypoint: &str) -> Self {
        Image::new(entrypoint).build()
    }

    /// An index of `linux/amd64` and `linux/arm64` images with the same entrypoint.
    pub fn multi_platform(entrypoint: &str) -> Self {
        Self::index(
            ["linux/amd64", "linux/arm64"].map(|p| Image::new(entrypoint).platform(p).build()),
        )
    }

    /// A Docker manifest list if every child has Docker's media type, else an OCI index.
    pub fn index(children: impl Into<Vec<Self>>) -> Self {
        let children = children.into();
        let docker =
            !children.is_empty() && children.iter().all(|c| c.media_type == DOCKER_MANIFEST);
        let entries: Vec<_> = children.iter().map(Self::descriptor).collect();
        let media_type = if docker { DOCKER_LIST } else { OCI_INDEX };
        Self { children, ..Self::new(media_type, json!({"manifests": entries})) }
    }

    /// The index entry that BuildKit adds to describe how `image` was built.
    pub fn attestation(image: &Self) -> Self {
        let mut attestation = Image::new("/attestation").platform("unknown/unknown").build();
        attestation.listing["annotations"] = json!({
            "vnd.docker.reference.type": "attestation-manifest",
            "vnd.docker.reference.digest": image.digest(),
        });
        attestation
    }

    /// An OCI 1.1 artifact with one layer.
    pub fn artifact(artifact_type: &str, content: impl Into<Vec<u8>>) -> Self {
        let content = content.into();
        let body = json!({
            "artifactType": artifact_type,
            "config": descriptor("application/vnd.oci.empty.v1+json", b"{}"),
            "layers": [descriptor(artifact_type, &content)],
        });
        Self {
            blobs: vec![b"{}".into(), content],
            listing: json!({"artifactType": artifact_type}),
            ..Self::new(OCI_MANIFEST, body)
        }
    }

    /// Makes this a referrer of `subject`.
    pub fn attached_to(mut self, subject: &Self) -> Self {
        self.body["subject"] = descriptor(&subject.media_type, &subject.bytes());
        self
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.body.to_string().into()
    }

    pub fn digest(&self) -> String {
        sha256(self.bytes())
    }

    pub fn config(&self) -> &[u8] {
        &self.blobs[0]
    }

    /// This manifest's entry in an index.
    pub fn descriptor(&self) -> Value {
        let mut entry = descriptor(&self.media_type, &self.bytes());
        entry.as_object_mut().unwrap().extend(self.listing.as_object().unwrap().clone());
        entry
    }

    /// This manifest and all those below it.
    pub fn flatten(&self) -> Vec<&Self> {
        self.children.iter().flat_map(Self::flatten).chain([self]).collect()
    }
}

fn descriptor(media_type: &str, content: &[u8]) -> Value {
    json!({"mediaType": media_type, "digest": sha256(content), "size": content.len()})
}
