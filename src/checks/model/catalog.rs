//! What has been pushed. Each image and artifact carries a marker that no other does.

use std::collections::{BTreeMap, HashMap};

use aws_lc_rs::digest::{SHA256, digest};
use bytes::Bytes;
use oci_client::manifest as oci;
use serde_json::{Value, json};

use super::settings::{ARCHITECTURES, BASIC, BEARER, Host};

pub type Repository = (Host, &'static str);

/// Two share a path and two a host, so that leaving either out of a key shows.
pub const REPOSITORIES: [Repository; 3] = [(BEARER, "app"), (BEARER, "lib"), (BASIC, "app")];
pub const TAGS: [&str; 2] = ["1.0.0", "2.0.0"];
/// Never read.
const LAYER: &str = "sha256:0000000000000000000000000000000000000000000000000000000000000000";

#[derive(Default)]
pub struct Catalog {
    /// Manifests and blobs by digest.
    objects: HashMap<(Repository, String), Bytes>,
    tags: BTreeMap<(Repository, &'static str), String>,
    /// From an image's digest to its signature's descriptor.
    signatures: HashMap<String, Value>,
    markers: HashMap<String, Markers>,
    pushes: HashMap<Repository, Vec<Push>>,
}

/// What lies behind a digest.
pub enum Markers {
    /// Of a lone image or an artifact, whichever platform is asked for.
    One(String),
    /// Of an index's images, by architecture.
    Index(HashMap<&'static str, String>),
}

#[derive(Clone)]
pub struct Push {
    pub image: String,
    pub signature: String,
}

impl Catalog {
    /// Points `tag` at a new signed image: an index of both platforms, in either order, an index
    /// of one, or a lone image.
    pub fn push(&mut self, repository: Repository, tag: &'static str) {
        let serial = self.markers.len() / 2;
        let [preferred, other] = ARCHITECTURES;
        let (image, markers) = match serial % 5 {
            0 => self.store_index(repository, serial, &[preferred, other]),
            2 => self.store_index(repository, serial, &[other, preferred]),
            4 => self.store_index(repository, serial, &[other]),
            _ => {
                let (image, marker) = self.store_image(repository, serial, preferred);
                (image, Markers::One(marker))
            }
        };
        let payload = json!(format!("signature-{serial}"));
        // Typed as an SBOM, so that `GetAttachment` finds it.
        let blob = self.store(repository, "application/spdx+json", &payload);
        let signature =
            self.store_manifest(repository, json!({ "config": blob, "layers": [blob] }));

        let push = Push { image: digest_in(&image), signature: digest_in(&signature) };
        self.markers.insert(push.image.clone(), markers);
        self.markers.insert(push.signature.clone(), Markers::One(payload.to_string()));
        self.signatures.insert(push.image.clone(), signature);
        self.tags.insert((repository, tag), push.image.clone());
        self.pushes.entry(repository).or_default().push(push);
    }

    pub fn untag(&mut self, repository: Repository, tag: &'static str) {
        self.tags.remove(&(repository, tag));
    }

    pub fn last_push(&self, repository: Repository) -> &Push {
        self.pushes[&repository].last().unwrap()
    }

    /// The digest and bytes that a tag or digest names.
    pub fn object(&self, repository: Repository, name: &str) -> Option<(String, Bytes)> {
        let tag = TAGS.into_iter().find(|tag| *tag == name);
        let digest =
            tag.map_or(Some(name), |tag| self.tags.get(&(repository, tag)).map(|d| &**d))?;
        Some((digest.into(), self.objects.get(&(repository, digest.into()))?.clone()))
    }

    pub fn tags(&self, repository: Repository) -> Vec<&'static str> {
        TAGS.into_iter().filter(|tag| self.tags.contains_key(&(repository, tag))).collect()
    }

    pub fn signature(&self, image: &str) -> Option<&Value> {
        self.signatures.get(image)
    }

    pub fn markers(&self, digest: &str) -> Option<&Markers> {
        self.markers.get(digest)
    }

    fn store_index(
        &mut self,
        repository: Repository,
        serial: usize,
        architectures: &[&'static str],
    ) -> (Value, Markers) {
        let mut manifests = Vec::new();
        let mut markers = HashMap::new();
        for &architecture in architectures {
            let (mut image, marker) = self.store_image(repository, serial, architecture);
            image["platform"] = json!({ "os": "linux", "architecture": architecture });
            manifests.push(image);
            markers.insert(architecture, marker);
        }
        (
            self.store_manifest(repository, json!({ "manifests": manifests })),
            Markers::Index(markers),
        )
    }

    /// Returns the descriptor and the marker.
    fn store_image(
        &mut self,
        repository: Repository,
        serial: usize,
        architecture: &str,
    ) -> (Value, String) {
        let marker = format!("image-{serial}-{architecture}");
        let config = json!({
            "os": "linux",
            "architecture": architecture,
            "created": format!("{}-01-01T00:00:00Z", 2000 + serial),
            "config": { "Cmd": [marker] },
            "rootfs": { "diff_ids": [LAYER] },
        });
        let config = self.store(repository, oci::IMAGE_CONFIG_MEDIA_TYPE, &config);
        let layer = json!({ "mediaType": oci::IMAGE_LAYER_MEDIA_TYPE, "digest": LAYER, "size": 1 });
        (self.store_manifest(repository, json!({ "config": config, "layers": [layer] })), marker)
    }

    fn store_manifest(&mut self, repository: Repository, mut document: Value) -> Value {
        let media_type = match document.get("manifests") {
            Some(_) => oci::OCI_IMAGE_INDEX_MEDIA_TYPE,
            None => oci::OCI_IMAGE_MEDIA_TYPE,
        };
        document["mediaType"] = media_type.into();
        self.store(repository, media_type, &document)
    }

    /// Returns the descriptor.
    fn store(&mut self, repository: Repository, media_type: &str, content: &Value) -> Value {
        let bytes = Bytes::from(content.to_string());
        let digest = format!("sha256:{}", hex::encode(digest(&SHA256, &bytes)));
        let descriptor = json!({ "mediaType": media_type, "digest": digest, "size": bytes.len() });
        self.objects.insert((repository, digest), bytes);
        descriptor
    }
}

pub fn digest_in(descriptor: &Value) -> String {
    descriptor["digest"].as_str().unwrap().to_owned()
}
