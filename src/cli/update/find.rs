//! Finds the images in manifests, kustomizations, Helm values and HelmReleases.
//!
//! They are told by their shape and not by the file's name, since each can be nested in another:
//! a HelmRelease holds values, and may hold a kustomization's `images`.

use std::collections::BTreeMap;

use super::{
    shapes::{ChartRegistries, ValueShape},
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
    /// Where a comment may speak of it, the nearest first.
    pub lines: Vec<usize>,
    /// A key that describes the same image, and that no edit would move.
    pub left_behind: Option<String>,
}

/// A repository with no tag of its own, which takes the tag of the image that it stands in for.
pub struct Rename {
    pub origin: ImageOrigin,
    pub repository: String,
}

/// What sort of place an image was found in.
#[derive(Clone)]
pub enum ImageOrigin {
    /// A container or image volume, and the `imgmeta/` annotations around it, without that prefix.
    Container { name: String, annotations: BTreeMap<String, String> },
    /// An entry of a kustomization's `images`, which stands in for the images with this name.
    Override { name: String },
    /// Any other key that ends in `image`, which only convention makes one, by the keys that lead to it.
    Value { path: Vec<String> },
}

/// What an object tells of the images within it.
#[derive(Clone, Default)]
struct Surroundings {
    pod: PodIdentity,
    annotations: BTreeMap<String, String>,
    registries: ChartRegistries,
    /// In a built-in kind, a key such as a ConfigMap's `image` is only data.
    has_only_containers: bool,
}

/// The images are in the order of the file.
pub fn images(document: &YamlNode) -> (Vec<FoundImage>, Vec<Rename>) {
    let mut finder = Finder::default();
    finder.visit(document, &Surroundings::default());
    finder.found.sort_by_key(|found| found.spelling.scalar().line);
    (finder.found, finder.renames)
}

#[derive(Default)]
struct Finder {
    found: Vec<FoundImage>,
    renames: Vec<Rename>,
    /// The keys that lead to where it is.
    path: Vec<String>,
}

impl Finder {
    fn visit(&mut self, node: &YamlNode, outer: &Surroundings) {
        node.items().iter().for_each(|item| self.visit(item, outer));
        let own = outer.within(node);
        let around = own.as_ref().unwrap_or(outer);
        // An operation of a JSON patch.
        if node.value("op").is_some() && node.text(&["path"]).ends_with("/image") {
            self.add_container(
                node,
                node.value("value"),
                node.key_lines(&["value", "path", "op"]),
                around,
            );
        }
        for (key, value) in node.entries() {
            self.path.push(key.text.clone());
            self.entry(node, &key.text, value, around);
            self.path.pop();
        }
    }

    fn entry(&mut self, parent: &YamlNode, key: &str, value: &YamlNode, around: &Surroundings) {
        let lower = key.to_ascii_lowercase();
        let is_image_key = lower.ends_with("image") || lower.ends_with("imagename");
        match key {
            "annotations" | "labels" => {}
            // It often repeats an older template.
            "status" if parent.get("kind").is_some() => {}
            _ if CONTAINER_LISTS.contains(&key) && !value.items().is_empty() => {
                value.items().iter().for_each(|item| self.container(item, around));
            }
            "volumes" if parent.get("containers").is_some() => {
                for volume in value.items() {
                    let Some(image) = volume.get("image") else { continue };
                    let lines = volume.key_lines(&["image", "name"]);
                    self.add_container(volume, image.value("reference"), lines, around);
                }
            }
            _ if around.has_only_containers => self.visit(value, around),
            "images" => {
                self.images_by_role(value, around);
                value.items().iter().for_each(|item| self.list_entry(item, around));
            }
            _ if is_image_key => self.image_value(parent, key, value, around),
            _ => self.visit(value, around),
        }
    }

    fn container(&mut self, container: &YamlNode, around: &Surroundings) {
        let image = container.value("image");
        // A chart's values may give a container's image in parts.
        let is_in_parts = image.is_none() || container.value("tag").is_some();
        if is_in_parts && !around.has_only_containers {
            return self.visit(container, around);
        }
        self.add_container(container, image, container.key_lines(&["image", "name"]), around);
    }

    fn add_container(
        &mut self,
        owner: &YamlNode,
        image: Option<&Scalar>,
        lines: Vec<usize>,
        around: &Surroundings,
    ) {
        let Some(image) = image else { return };
        let name = owner.text(&["name"]).to_owned();
        let origin = ImageOrigin::Container { name, annotations: around.annotations.clone() };
        self.found.push(FoundImage::new(Spelling::Whole(image.clone()), origin, lines, around));
    }

    /// A chart's map of images. OpenStack's charts keep it one level down, under `tags`.
    fn images_by_role(&mut self, map: &YamlNode, around: &Surroundings) {
        for (role, image) in map.entries() {
            self.path.push(role.text.clone());
            match role.text.as_str() {
                "tags" => self.images_by_role(image, around),
                role => self.image_value(map, role, image, around),
            }
            self.path.pop();
        }
    }

    /// An entry of a kustomization's `images`, or Argo CD's `[NAME=]REFERENCE` for one.
    fn list_entry(&mut self, entry: &YamlNode, around: &Surroundings) {
        if let Some(scalar) = entry.scalar() {
            let image = scalar.after('=');
            if !split(&image.text).1.is_empty() {
                let origin = ImageOrigin::Value { path: self.path.clone() };
                self.found.push(FoundImage::new(
                    Spelling::Whole(image),
                    origin,
                    Vec::new(),
                    around,
                ));
            }
            return;
        }
        let Some(name) = entry.value("name") else { return self.visit(entry, around) };
        let origin = ImageOrigin::Override { name: split(&name.text).0.to_owned() };
        let new_name = entry.value("newName");
        let repository = split(&new_name.unwrap_or(name).text).0.to_owned();
        let digest = entry.value("digest").cloned();
        let spelling = match (entry.value("newTag"), new_name) {
            (Some(tag), _) => Spelling::Parts { repository, tag: tag.clone(), digest },
            (None, Some(_)) if digest.is_some() => return,
            (None, Some(whole)) if !split(&whole.text).1.is_empty() => {
                Spelling::Whole(whole.clone())
            }
            (None, Some(_)) => return self.renames.push(Rename { origin, repository }),
            (None, None) => return self.visit(entry, around),
        };
        let lines = entry.key_lines(&["newTag", "newName", "digest", "name"]);
        self.found.push(FoundImage::new(spelling, origin, lines, around));
    }

    fn image_value(
        &mut self,
        parent: &YamlNode,
        key: &str,
        value: &YamlNode,
        around: &Surroundings,
    ) {
        let origin = ImageOrigin::Value { path: self.path.clone() };
        match ValueShape::of(parent, key, value, &around.registries) {
            Some(ValueShape::Image { spelling, lines, left_behind }) => {
                let own = around.with_secrets(value.get("pullSecrets"));
                let found =
                    FoundImage::new(spelling, origin, lines, own.as_ref().unwrap_or(around));
                self.found.push(FoundImage { left_behind, ..found });
            }
            Some(ValueShape::Repository(repository)) => {
                self.renames.push(Rename { origin, repository });
                self.visit(value, around);
            }
            None => self.visit(value, around),
        }
    }
}

impl FoundImage {
    fn new(
        spelling: Spelling,
        origin: ImageOrigin,
        mut lines: Vec<usize>,
        around: &Surroundings,
    ) -> Self {
        // That of an alias's anchor, or of a value below its key.
        lines.push(spelling.scalar().line);
        Self { spelling, origin, pod: around.pod.clone(), lines, left_behind: None }
    }
}

impl Surroundings {
    /// Those of what is within `node`. `None` if it adds nothing.
    fn within(&self, node: &YamlNode) -> Option<Self> {
        const TELLING: [&str; 8] = [
            "kind",
            "metadata",
            "global",
            "containers",
            "images",
            "imagePullSecrets",
            "imageRegistry",
            "hub",
        ];
        if !TELLING.iter().any(|key| node.get(key).is_some()) {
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
        set(&mut own.registries.overriding, &[&["global", "imageRegistry"]]);
        set(
            &mut own.registries.default,
            &[
                &["imageRegistry"],
                &["hub"],
                &["global", "image", "registry"],
                &["global", "registry"],
                &["global", "hub"],
            ],
        );
        if node.get("containers").is_some() {
            set(&mut own.pod.service_account, &[&["serviceAccountName"], &["serviceAccount"]]);
        } else if node.get("images").is_some() {
            set(&mut own.pod.namespace, &[&["namespace"]]);
        }
        // As in the daemon, a workload's own annotation comes before its template's.
        let annotations = node.at(&["metadata", "annotations"]).map(YamlNode::entries);
        for (key, value) in annotations.unwrap_or_default() {
            if let Some(name) = key.text.strip_prefix("imgmeta/") {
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
