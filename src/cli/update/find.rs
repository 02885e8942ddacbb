//! Finds the images in manifests, kustomizations, Helm values and HelmReleases.
//!
//! They are told by their shape and not by the file's name, since each can be nested in another:
//! a HelmRelease holds values, and may hold a kustomization's `images`.

use std::collections::BTreeMap;

use super::{
    spelling::{Spelling, split},
    yaml::{Scalar, YamlNode},
};
use crate::{cli::manifest::BUILT_IN_GROUPS, proto::PodIdentity};

const CONTAINER_LISTS: [&str; 3] = ["initContainers", "containers", "ephemeralContainers"];

/// An image in a file.
#[derive(Clone)]
pub struct FoundImage {
    pub spelling: Spelling,
    pub origin: ImageOrigin,
    /// Whose pull secrets would pull it. The namespace is empty where the file names none.
    pub pod: PodIdentity,
}

/// What sort of place an image was found in.
#[derive(Clone)]
pub enum ImageOrigin {
    /// A container or image volume, and the `imgmeta/` annotations around it, without that prefix.
    Container { name: String, annotations: BTreeMap<String, String> },
    /// An entry of a kustomization's `images`, which stands in for the images with this name.
    Override { name: String },
    /// Any other key that ends in `image`, which only convention makes one.
    Value,
}

/// What an object tells of the images within it.
#[derive(Clone, Default)]
struct Surroundings {
    pod: PodIdentity,
    annotations: BTreeMap<String, String>,
    /// `global.imageRegistry`, which many charts put in place of each image's own.
    registry: String,
    /// In a built-in kind, a key such as a ConfigMap's `image` is only data.
    has_only_containers: bool,
}

/// In the order of the file.
pub fn images(document: &YamlNode) -> Vec<FoundImage> {
    let mut finder = Finder::default();
    finder.visit(document, &Surroundings::default());
    finder.found.sort_by_key(|found| found.spelling.scalar().line);
    finder.found
}

#[derive(Default)]
struct Finder {
    found: Vec<FoundImage>,
}

impl Finder {
    fn visit(&mut self, node: &YamlNode, outer: &Surroundings) {
        node.items().iter().for_each(|item| self.visit(item, outer));
        let own = outer.within(node);
        let around = own.as_ref().unwrap_or(outer);
        for (key, value) in node.entries() {
            let is_image_key = key.to_ascii_lowercase().ends_with("image");
            match key.as_str() {
                "annotations" | "labels" => {}
                // It often repeats an older template.
                "status" if node.get("kind").is_some() => {}
                key if CONTAINER_LISTS.contains(&key) && !value.items().is_empty() => {
                    value.items().iter().for_each(|item| self.container(item, around));
                }
                "volumes" if node.get("containers").is_some() => {
                    for volume in value.items() {
                        let image = volume.get("image").and_then(|image| image.value("reference"));
                        self.add_container(volume, image, around);
                    }
                }
                _ if around.has_only_containers => self.visit(value, around),
                "images" => self.image_list(value, around),
                _ if is_image_key && self.image_value(node, key, value, around) => {}
                _ => self.visit(value, around),
            }
        }
    }

    fn container(&mut self, container: &YamlNode, around: &Surroundings) {
        let image = container.value("image");
        // A chart's values may give a container's image in parts.
        let is_in_parts = image.is_none() || container.value("tag").is_some();
        if is_in_parts && !around.has_only_containers {
            return self.visit(container, around);
        }
        self.add_container(container, image, around);
    }

    fn add_container(&mut self, owner: &YamlNode, image: Option<&Scalar>, around: &Surroundings) {
        let name = owner.text(&["name"]).to_owned();
        let origin = ImageOrigin::Container { name, annotations: around.annotations.clone() };
        self.add(image.cloned().map(Spelling::Whole), origin, around);
    }

    /// A kustomization's list, or a chart's map of images by their role.
    fn image_list(&mut self, list: &YamlNode, around: &Surroundings) {
        for (role, image) in list.entries() {
            if !self.image_value(list, role, image, around) {
                self.visit(image, around);
            }
        }
        for entry in list.items() {
            let (Some(name), new_name) = (entry.value("name"), entry.value("newName")) else {
                self.visit(entry, around);
                continue;
            };
            let repository = split(&new_name.unwrap_or(name).text).0.to_owned();
            let spelling = match entry.value("newTag") {
                Some(tag) => {
                    let digest = entry.value("digest").cloned();
                    Some(Spelling::Parts { repository, tag: tag.clone(), digest })
                }
                None if entry.value("digest").is_some() => None,
                None => new_name
                    .filter(|name| !split(&name.text).1.is_empty())
                    .cloned()
                    .map(Spelling::Whole),
            };
            let name = split(&name.text).0.to_owned();
            self.add(spelling, ImageOrigin::Override { name }, around);
        }
    }

    /// False if `value`, which is under `key` in `parent`, has none of the usual shapes.
    fn image_value(
        &mut self,
        parent: &YamlNode,
        key: &str,
        value: &YamlNode,
        around: &Surroundings,
    ) -> bool {
        let spelling = match value.scalar() {
            Some(whole) if !split(&whole.text).1.is_empty() => Some(Spelling::Whole(whole.clone())),
            Some(name) => {
                let plain_tag = parent.value("tag").filter(|_| key == "image");
                let tag = parent.value(&format!("{key}Tag")).or(plain_tag);
                tag.map(|tag| in_parts(parent, &name.text, tag, around))
            }
            None => {
                let name = first_of(value, &["repository", "repo", "image", "name"]);
                match (name, first_of(value, &["tag", "version"])) {
                    (Some(name), Some(tag)) => Some(in_parts(value, &name.text, tag, around)),
                    (None, _) => value.value("tag").map(|tag| in_parts(value, "", tag, around)),
                    (Some(_), None) => None,
                }
            }
        };
        let is_found = spelling.is_some();
        let secrets = around.with_secrets(value.get("pullSecrets"));
        self.add(spelling, ImageOrigin::Value, secrets.as_ref().unwrap_or(around));
        is_found
    }

    fn add(&mut self, spelling: Option<Spelling>, origin: ImageOrigin, around: &Surroundings) {
        if let Some(spelling) = spelling {
            self.found.push(FoundImage { spelling, origin, pod: around.pod.clone() });
        }
    }
}

/// The image whose other parts are among `fields`.
fn in_parts(fields: &YamlNode, name: &str, tag: &Scalar, around: &Surroundings) -> Spelling {
    let registry = match fields.get("registry") {
        Some(_) if !around.registry.is_empty() => around.registry.as_str(),
        _ => fields.text(&["registry"]),
    };
    let repository = match registry.trim_end_matches('/') {
        registry if registry.is_empty() || name.is_empty() => name.to_owned(),
        registry => format!("{registry}/{name}"),
    };
    // Charts agree on the form of an empty `digest`, but not on that of an empty `sha`.
    let digest = first_of(fields, &["digest", "sha", "sha256"]);
    let digest = digest.or_else(|| fields.get("digest")?.scalar());
    Spelling::Parts { repository, tag: tag.clone(), digest: digest.cloned() }
}

fn first_of<'a>(node: &'a YamlNode, keys: &[&str]) -> Option<&'a Scalar> {
    keys.iter().find_map(|key| node.value(key))
}

impl Surroundings {
    /// Those of what is within `node`. `None` if it adds nothing.
    fn within(&self, node: &YamlNode) -> Option<Self> {
        const TELLING: [&str; 5] = ["kind", "metadata", "global", "containers", "imagePullSecrets"];
        if !TELLING.iter().any(|key| node.get(key).is_some()) && node.get("images").is_none() {
            return None;
        }
        let secrets = node.get("imagePullSecrets").or(node.at(&["global", "imagePullSecrets"]));
        let mut own = self.with_secrets(secrets).unwrap_or_else(|| self.clone());
        if let Some(version) = node.value("apiVersion") {
            let group = version.text.split_once('/').map_or("", |(group, _)| group);
            let holds_objects = matches!(node.text(&["kind"]), "List" | "Template");
            own.has_only_containers = BUILT_IN_GROUPS.contains(&group) && !holds_objects;
        }
        let set = |field: &mut String, paths: &[&[&str]]| {
            if let Some(text) =
                paths.iter().map(|path| node.text(path)).find(|text| !text.is_empty())
            {
                text.clone_into(field);
            }
        };
        set(&mut own.pod.namespace, &[&["spec", "targetNamespace"], &["metadata", "namespace"]]);
        set(&mut own.registry, &[&["global", "imageRegistry"]]);
        if node.get("containers").is_some() {
            set(&mut own.pod.service_account, &[&["serviceAccountName"], &["serviceAccount"]]);
        } else if node.get("images").is_some() {
            set(&mut own.pod.namespace, &[&["namespace"]]);
        }
        // As in the daemon, a workload's own annotation comes before its template's.
        let annotations = node.at(&["metadata", "annotations"]).map(YamlNode::entries);
        for (key, value) in annotations.unwrap_or_default() {
            if let Some(name) = key.strip_prefix("imgmeta/") {
                own.annotations
                    .entry(name.to_owned())
                    .or_insert_with(|| value.text(&[]).trim().to_owned());
            }
        }
        Some(own)
    }

    /// `list` holds names, or objects with a `name`. `None` if it has none.
    fn with_secrets(&self, list: Option<&YamlNode>) -> Option<Self> {
        let names = list?.items().iter().filter_map(|item| item.scalar().or(item.value("name")));
        let pull_secrets: Vec<_> = names.map(|name| name.text.clone()).collect();
        if pull_secrets.is_empty() {
            return None;
        }
        Some(Self { pod: PodIdentity { pull_secrets, ..self.pod.clone() }, ..self.clone() })
    }
}
