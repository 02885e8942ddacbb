//! Which of the OCI image specification's own labels an image has.

use std::collections::BTreeMap;

use prost::Message;

use super::Pick;

const PREFIX: &str = "org.opencontainers.image.";
const NAMES: [&str; 14] = [
    "authors",
    "base.digest",
    "base.name",
    "created",
    "description",
    "documentation",
    "licenses",
    "ref.name",
    "revision",
    "source",
    "title",
    "url",
    "vendor",
    "version",
];

/// The field of `proto::ImageConfig` that holds them.
#[derive(Message)]
struct Labelled {
    #[prost(btree_map = "string, string", tag = "9")]
    labels: BTreeMap<String, String>,
}

/// Those that every one of `picks` gives a value, without their prefix.
pub fn standard_labels<'a>(picks: impl Iterator<Item = &'a Pick>) -> Vec<&'static str> {
    let mut names = NAMES.to_vec();
    for pick in picks {
        // Only `Image` makes these bytes, so they always decode.
        let Labelled { labels } = Labelled::decode(pick.encode()).unwrap_or_default();
        let is_set = |name| labels.get(&format!("{PREFIX}{name}")).is_some_and(|it| !it.is_empty());
        names.retain(|name| is_set(*name));
    }
    names
}
