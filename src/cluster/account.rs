//! A ServiceAccount as it comes off the wire.

use std::collections::{BTreeMap, HashSet};

use kube::api::ObjectMeta;
use serde::{Deserialize, Deserializer};

use super::{Kind, index::Item, object::Watched};
use crate::{
    credentials::{MAX_PULL_SECRETS, StoredAccount},
    image::pod::{Named, lenient},
};

/// One more than any Secret's name has, so that a name which is cut stays invalid.
const MAX_NAME_CHARS: usize = 254;

/// A ServiceAccount's names, annotations and pull secrets.
pub struct AccountObject {
    metadata: ObjectMeta,
    pull_secrets: Vec<Named>,
}

lenient! {
    struct AccountJson {
        metadata: Metadata,
        image_pull_secrets: Vec<Named>,
    }

    struct Metadata {
        name: String,
        namespace: String,
        uid: String,
        resource_version: String,
        annotations: BTreeMap<String, String>,
    }
}

impl<'de> Deserialize<'de> for AccountObject {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let AccountJson { metadata, image_pull_secrets } = AccountJson::deserialize(deserializer)?;
        let metadata = ObjectMeta {
            name: Some(metadata.name),
            namespace: Some(metadata.namespace),
            uid: Some(metadata.uid),
            resource_version: Some(metadata.resource_version),
            annotations: Some(metadata.annotations),
            ..ObjectMeta::default()
        };
        Ok(Self { metadata, pull_secrets: image_pull_secrets })
    }
}

impl AccountObject {
    /// What is kept of it, with only the annotations that are named.
    pub fn stored(&self, annotation_keys: &[String]) -> StoredAccount {
        let annotations = self.metadata.annotations.iter().flatten();
        let annotations = annotations.filter(|(key, _)| annotation_keys.contains(key));
        let mut names = Vec::from_iter(self.pull_secrets.iter().map(|secret| &*secret.name));
        if names.len() > MAX_PULL_SECRETS {
            // Enough for a keyring to come out the same, or to find that there are too many.
            let mut seen = HashSet::new();
            names.retain(|name| {
                seen.len() <= MAX_PULL_SECRETS && !name.is_empty() && seen.insert(*name)
            });
        }
        let cut = |name: &str| name.chars().take(MAX_NAME_CHARS).collect();
        StoredAccount {
            uid: self.metadata.uid.clone().unwrap_or_default(),
            pull_secrets: names.into_iter().map(cut).collect(),
            annotations: annotations.map(|(key, value)| (key.clone(), value.clone())).collect(),
        }
    }
}

impl Watched for AccountObject {
    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn project(&self, _: Kind, annotation_keys: &[String]) -> Item {
        Item::ServiceAccount(Box::new(self.stored(annotation_keys)))
    }
}
