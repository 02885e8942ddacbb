//! The shapes in which charts and custom resources give an image. Only convention fixes them.

use super::{
    spelling::{Spelling, split},
    yaml::{Scalar, YamlNode},
};

const NAME_KEYS: [&str; 4] = ["repository", "repo", "image", "name"];
const TAG_KEYS: [&str; 3] = ["tag", "version", "release"];

/// The registries that values name for all their images.
#[derive(Clone, Default)]
pub struct ChartRegistries {
    /// `global.imageRegistry`, which many charts put in place of each image's own.
    pub overriding: String,
    /// For an image that names none.
    pub default: String,
}

/// What a key says of an image.
pub enum ValueShape {
    Image {
        spelling: Spelling,
        /// Those of its keys.
        lines: Vec<usize>,
        /// A key beside it that describes the same image, and that no edit would move.
        left_behind: Option<String>,
    },
    /// Its tag is in other values, or in the chart.
    Repository(String),
}

impl ValueShape {
    /// `None` if `value`, which is under `key` in `parent`, has none of the usual shapes.
    pub fn of(
        parent: &YamlNode,
        key: &str,
        value: &YamlNode,
        registries: &ChartRegistries,
    ) -> Option<Self> {
        match value.scalar() {
            Some(name) if name.text.is_empty() => None,
            Some(name) => Self::among_siblings(parent, key, name, registries),
            None => Self::of_map(value, parent.key_lines(&[key]), registries),
        }
    }

    /// `image: NAME:TAG`, or `image: NAME` beside `imageTag` or `tag`.
    fn among_siblings(
        parent: &YamlNode,
        key: &str,
        name: &Scalar,
        registries: &ChartRegistries,
    ) -> Option<Self> {
        let tag_key = format!("{key}Tag");
        let digest_key = format!("{key}Digest");
        let own_tag = split(&name.text).1;
        if !own_tag.is_empty() {
            let has_version = key == "image" && parent.text(&["version"]) == own_tag;
            let left_behind = match parent.value(&digest_key) {
                Some(_) => Some(digest_key),
                None if has_version => Some("version".to_owned()),
                None => None,
            };
            let spelling = Spelling::Whole(name.clone());
            return Some(Self::Image { spelling, lines: parent.key_lines(&[key]), left_behind });
        }
        let repository = registries.qualify(parent, &name.text);
        let (tag_key, digest_keys) = match parent.value(&tag_key) {
            None if key == "image" => ("tag", vec![digest_key.as_str(), "digest", "sha", "sha256"]),
            _ => (tag_key.as_str(), vec![digest_key.as_str()]),
        };
        let tag = parent.value(tag_key)?.clone();
        let digest = digest_field(parent, &digest_keys);
        let spelling = Spelling::Parts { repository, tag, digest };
        Some(Self::Image { spelling, lines: parent.key_lines(&[tag_key, key]), left_behind: None })
    }

    /// `image: {repository: NAME, tag: TAG}`.
    fn of_map(
        fields: &YamlNode,
        own_lines: Vec<usize>,
        registries: &ChartRegistries,
    ) -> Option<Self> {
        let name = first_of(fields, &NAME_KEYS).map(|name| registries.qualify(fields, &name.text));
        let tag = if name.is_some() { first_of(fields, &TAG_KEYS) } else { fields.value("tag") };
        let Some(tag) = tag else { return name.map(Self::Repository) };
        let digest = digest_field(fields, &["digest", "sha", "sha256"]);
        let is_other_digest = |value: &Scalar| {
            value.text.starts_with("sha256:")
                && value.span != tag.span
                && digest.as_ref().is_none_or(|own| own.span != value.span)
        };
        let other =
            fields.entries().iter().find(|(_, value)| value.scalar().is_some_and(is_other_digest));
        let left_behind = other.map(|(key, _)| key.text.clone());
        let lines = [fields.key_lines(&TAG_KEYS), fields.key_lines(&NAME_KEYS), own_lines].concat();
        let spelling =
            Spelling::Parts { repository: name.unwrap_or_default(), tag: tag.clone(), digest };
        Some(Self::Image { spelling, lines, left_behind })
    }
}

impl ChartRegistries {
    /// `name` in the registry that `fields`, or else the values around them, give it.
    fn qualify(&self, fields: &YamlNode, name: &str) -> String {
        let own = first_of(fields, &["registry", "hub"]).map_or("", |own| own.text.as_str());
        let has_host = name
            .split_once('/')
            .is_some_and(|(first, _)| first.contains(['.', ':']) || first == "localhost");
        let overriding =
            if fields.get("registry").is_some() { self.overriding.as_str() } else { "" };
        let mut registries = vec![overriding, own];
        if !has_host {
            registries.extend([
                self.default.as_str(),
                self.overriding.as_str(),
                fields.text(&["defaultRegistry"]),
            ]);
        }
        match registries.into_iter().find(|registry| !registry.is_empty()) {
            Some(registry) => format!("{}/{name}", registry.trim_end_matches('/')),
            None => name.to_owned(),
        }
    }
}

/// Charts agree on the form of an empty `digest`, but not on that of an empty `sha`.
fn digest_field(fields: &YamlNode, keys: &[&str]) -> Option<Scalar> {
    let mut fillable = keys.iter().filter(|key| key.ends_with("igest"));
    first_of(fields, keys).or_else(|| fillable.find_map(|key| fields.get(key)?.scalar())).cloned()
}

fn first_of<'a>(node: &'a YamlNode, keys: &[&str]) -> Option<&'a Scalar> {
    keys.iter().find_map(|key| node.value(key))
}
