//! The images of all files, and how one file bears on another's.
//!
//! What is deployed is a base under its kustomizations, or a chart's `values.yaml` under further
//! values. An edit that is right for one of those files alone can be wrong for the whole.

use std::{
    collections::{HashMap, HashSet},
    path::{Path, PathBuf},
};

use super::{
    directive::{self, PolicySettings},
    find::{self, FoundImage, ImageOrigin, Rename},
    spelling::Spelling,
    tree::SourceFile,
    yaml::YamlFile,
};

const KUSTOMIZATIONS: [&str; 3] = ["kustomization.yaml", "kustomization.yml", "Kustomization"];

/// An image, with what its own file and the others say of it.
pub struct CatalogedImage {
    /// The position of its file.
    pub file: usize,
    pub found: FoundImage,
    pub settings: Result<PolicySettings, String>,
    /// The repositories in which an overlay uses its tag.
    pub other_names: Vec<String>,
    /// A kustomization gives it another tag.
    pub is_overridden: bool,
    /// One layer of its values has a field for a digest and another has none, so their pins would mix.
    pub has_mixed_layers: bool,
}

/// What has been found in some files.
pub struct ImageCatalog<'a> {
    files: &'a [SourceFile],
    images: Vec<CatalogedImage>,
    renames: Vec<(usize, Rename)>,
    /// What each kustomization lists.
    resources: HashMap<usize, Vec<PathBuf>>,
    /// Each `imgmeta:` comment that is beside no image, as `FILE:LINE`.
    pub stray_comments: Vec<String>,
}

impl<'a> ImageCatalog<'a> {
    pub fn new(files: &'a [SourceFile]) -> Self {
        Self {
            files,
            images: Vec::new(),
            renames: Vec::new(),
            resources: HashMap::new(),
            stray_comments: Vec::new(),
        }
    }

    /// The error says why the file at `position` cannot be searched.
    pub fn search(&mut self, position: usize) -> Result<(), String> {
        let file = &self.files[position];
        let yaml = YamlFile::parse(&file.text)?;
        let mut heeded = HashSet::new();
        for document in &yaml.documents {
            // A folder has much JSON that is no manifest, such as lock files and dashboards.
            if file.is_incidental_json() && document.get("kind").is_none() {
                continue;
            }
            let (images, renames) = find::images(document);
            if !images.is_empty() && document.at(&["sops", "mac"]).is_some() {
                return Err("SOPS has sealed it, and an edit would break the seal".to_owned());
            }
            self.renames.extend(renames.into_iter().map(|rename| (position, rename)));
            for found in images {
                let comments: Vec<_> =
                    found.lines.iter().flat_map(|line| yaml.comments_beside(*line)).collect();
                heeded.extend(comments.iter().map(|(line, _)| *line));
                let texts: Vec<_> = comments.iter().map(|(_, text)| *text).collect();
                self.images.push(CatalogedImage {
                    file: position,
                    settings: directive::settings(&found, &texts),
                    found,
                    other_names: Vec::new(),
                    is_overridden: false,
                    has_mixed_layers: false,
                });
            }
            let lists = ["resources", "bases", "components"]
                .into_iter()
                .filter_map(|key| document.get(key));
            for entry in lists.flat_map(|list| list.items()).filter_map(|item| item.scalar()) {
                self.resources.entry(position).or_default().push(folder_of(file).join(&entry.text));
            }
        }
        let is_stray =
            |(line, text): &(usize, &str)| !heeded.contains(line) && directive::is_directive(text);
        let mut stray: Vec<_> = yaml.comments().filter(is_stray).map(|(line, _)| line).collect();
        stray.sort_unstable();
        self.stray_comments.extend(stray.into_iter().map(|line| format!("{}:{line}", file.name)));
        Ok(())
    }

    /// The images, in the order of their files.
    pub fn link(mut self) -> Vec<CatalogedImage> {
        self.link_kustomizations();
        self.link_values();
        self.images
    }

    fn link_kustomizations(&mut self) {
        let mut by_name: HashMap<String, Vec<usize>> = HashMap::new();
        for (at, image) in self.images.iter().enumerate() {
            if !matches!(image.found.origin, ImageOrigin::Value { .. }) {
                by_name.entry(image.found.spelling.name().to_owned()).or_default().push(at);
            }
        }
        let files = self.files;
        let by_path: HashMap<_, _> =
            files.iter().enumerate().map(|(at, file)| (file.path.as_path(), at)).collect();
        let mut reaches = HashMap::new();
        // The images that an entry for `name`, in this file, applies to.
        let mut beneath = |images: &[CatalogedImage], file: usize, name: &str| -> Vec<usize> {
            let reach =
                reaches.entry(file).or_insert_with(|| included(file, &self.resources, &by_path));
            let is_reached = |at: &usize| {
                let other = images[*at].file;
                other != file && reach.as_ref().is_none_or(|reach| reach.contains(&other))
            };
            by_name.get(name).into_iter().flatten().copied().filter(is_reached).collect()
        };
        for (file, Rename { origin, repository }) in &self.renames {
            let ImageOrigin::Override { name } = origin else { continue };
            for at in beneath(&self.images, *file, name) {
                self.images[at].other_names.push(repository.clone());
            }
        }
        for entry in 0..self.images.len() {
            let ImageOrigin::Override { name } = &self.images[entry].found.origin else { continue };
            let mut containers = beneath(&self.images, self.images[entry].file, name);
            containers.retain(|at| {
                matches!(self.images[*at].found.origin, ImageOrigin::Container { .. })
            });
            containers.iter().for_each(|at| self.images[*at].is_overridden = true);
            let has_settings =
                |at: &&usize| self.images[**at].settings != Ok(PolicySettings::new());
            if let Some(&at) = containers.iter().find(has_settings).or(containers.first()) {
                let mut pod = self.images[at].found.pod.clone();
                let settings = self.images[at].settings.clone();
                let entry = &mut self.images[entry];
                if !entry.found.pod.namespace.is_empty() {
                    pod.namespace.clone_from(&entry.found.pod.namespace);
                }
                entry.found.pod = pod;
                entry.inherit(settings);
            }
        }
    }

    /// Takes other values in the folder of a `values.yaml` to be layers over it.
    fn link_values(&mut self) {
        let files = self.files;
        let place = |file: usize, origin: &ImageOrigin| match origin {
            ImageOrigin::Value { path } => Some((folder_of(&files[file]), path.clone())),
            _ => None,
        };
        let is_base =
            |file: usize| files[file].path.file_stem().is_some_and(|stem| stem == "values");
        let mut bases = HashMap::new();
        let mut repositories = HashMap::new();
        for (at, image) in self.images.iter().enumerate().filter(|(_, image)| is_base(image.file)) {
            let Some(place) = place(image.file, &image.found.origin) else { continue };
            repositories.insert(place.clone(), image.found.spelling.name().to_owned());
            bases.insert(place, at);
        }
        for (file, rename) in &self.renames {
            let Some(place) = place(*file, &rename.origin) else { continue };
            if is_base(*file) {
                repositories.insert(place, rename.repository.clone());
            } else if let Some(&base) = bases.get(&place) {
                self.images[base].other_names.push(rename.repository.clone());
            }
        }
        for at in 0..self.images.len() {
            let layer = &mut self.images[at];
            let Some(place) = place(layer.file, &layer.found.origin) else { continue };
            let Spelling::Parts { repository, digest, .. } = &mut layer.found.spelling else {
                continue;
            };
            let has_field = digest.is_some();
            let has_only_tag = repository.is_empty();
            if has_only_tag && let Some(inherited) = repositories.get(&place) {
                repository.clone_from(inherited);
            }
            let Some(&base) = bases.get(&place) else { continue };
            let Spelling::Parts { digest: Some(field), .. } = &self.images[base].found.spelling
            else {
                continue;
            };
            if has_field {
                continue;
            }
            if has_only_tag && !field.text.is_empty() {
                self.images[at].found.left_behind = Some("digest in values.yaml".to_owned());
            }
            self.images[at].has_mixed_layers = true;
            self.images[base].has_mixed_layers = true;
        }
    }
}

impl CatalogedImage {
    /// Its own settings come first.
    fn inherit(&mut self, settings: Result<PolicySettings, String>) {
        let Ok(own) = &mut self.settings else { return };
        match settings {
            Ok(mut settings) => {
                directive::overlay(&mut settings, std::mem::take(own));
                *own = settings;
            }
            Err(fault) if own.is_empty() => self.settings = Err(fault),
            Err(_) => {}
        }
    }
}

fn folder_of(file: &SourceFile) -> &Path {
    file.path.parent().unwrap_or(Path::new("/"))
}

/// The files that a kustomization includes, at any depth. `None` if it lists none, as a component
/// or Flux's `Kustomization` does, and so may apply to any.
fn included(
    file: usize,
    resources: &HashMap<usize, Vec<PathBuf>>,
    by_path: &HashMap<&Path, usize>,
) -> Option<HashSet<usize>> {
    let mut pending: Vec<_> = resources.get(&file)?.iter().collect();
    let mut reached = HashSet::new();
    while let Some(resource) = pending.pop() {
        // A remote base is no path.
        let Ok(path) = resource.canonicalize() else { continue };
        let within =
            KUSTOMIZATIONS.iter().find_map(|name| by_path.get(path.join(name).as_path()).copied());
        if let Some(next) = within.or(by_path.get(path.as_path()).copied())
            && reached.insert(next)
        {
            pending.extend(resources.get(&next).into_iter().flatten());
        }
    }
    Some(reached)
}
