//! A Secret as the kubelet reads it.

use std::sync::Arc;

use super::{Dialect, DockerConfig, Fingerprinter, Origin, docker_config::MalformedConfig};
use crate::{
    support::{Key, Secret, excerpt},
    sync::budget::{Exhausted, Reservation},
};

/// A heavier Secret counts against the budget, since look-ups hold it after its cache has let go.
const LARGE_WEIGHT: usize = 64 << 10;

/// The two Secret types that the kubelet reads, each with its data key.
pub const PULL_SECRET_TYPES: [(&str, &str, Dialect); 2] = [
    ("kubernetes.io/dockerconfigjson", ".dockerconfigjson", Dialect::ConfigJson),
    ("kubernetes.io/dockercfg", ".dockercfg", Dialect::Dockercfg),
];

/// What is kept of a Secret before it is parsed.
#[derive(Clone, Debug)]
pub struct StoredSecret {
    pub type_name: String,
    /// The value under the key that its type calls for. Empty for any other type.
    pub data: Secret,
}

/// A parsed Secret.
pub struct PullSecret {
    /// Of its type and data, so that an unchanged Secret is not parsed again.
    version: Key,
    pub content: SecretContent,
    memory: Reservation,
}

/// What the kubelet would make of a Secret.
pub enum SecretContent {
    Config(Arc<DockerConfig>),
    Malformed(MalformedConfig),
    Ignored(String),
}

impl PullSecret {
    /// `name` is `namespace/name`, and `last` what was read under it before.
    pub fn new(
        stored: &StoredSecret,
        name: String,
        last: Option<Arc<Self>>,
        fingerprinter: &Fingerprinter,
        memory: Reservation,
    ) -> Result<Arc<Self>, Exhausted> {
        let version = Key::of(&[stored.type_name.as_bytes(), stored.data.expose()]);
        if let Some(last) = last.filter(|last| last.version == version) {
            return Ok(last);
        }
        let content = SecretContent::parse(stored, name, fingerprinter);
        let mut secret = Self { version, content, memory };
        let weight = secret.weight();
        if weight > LARGE_WEIGHT {
            secret.memory.try_grow(weight)?;
        }
        Ok(Arc::new(secret))
    }

    /// The bytes of memory that it holds.
    pub fn weight(&self) -> usize {
        match &self.content {
            SecretContent::Config(config) => config.weight,
            SecretContent::Malformed(_) | SecretContent::Ignored(_) => 512,
        }
    }
}

impl SecretContent {
    fn parse(stored: &StoredSecret, name: String, fingerprinter: &Fingerprinter) -> Self {
        let Some((_, key, dialect)) =
            PULL_SECRET_TYPES.iter().find(|(name, ..)| *name == stored.type_name)
        else {
            let (found, wanted) = (excerpt(&stored.type_name), PULL_SECRET_TYPES[0].0);
            return Self::Ignored(format!("its type is {found}, not {wanted}"));
        };
        if stored.data.expose().is_empty() {
            return Self::Ignored(format!("it has nothing under {key}"));
        }
        let origin = Origin { secret: name, ..Origin::of_kind("secret") };
        match DockerConfig::parse(stored.data.expose(), *dialect, &origin, fingerprinter) {
            Ok(config) => Self::Config(Arc::new(config)),
            Err(error) => Self::Malformed(error),
        }
    }
}
