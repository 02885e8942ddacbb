//! Finds the pods in Kubernetes manifests.

use std::{
    fs,
    io::{self, Read},
    path::{Path, PathBuf},
};

use serde_json::{Value, json};

use super::{Error, files, output};
use crate::{
    cluster::Kind,
    credentials::is_namespace_name,
    image::{ImageRef, pod::Pod},
    support::documents,
};

/// Those that kubectl reads in a folder.
const EXTENSIONS: [&str; 3] = ["json", "yaml", "yml"];
/// Any other API group is a custom resource's.
pub const BUILT_IN_GROUPS: [&str; 3] = ["", "apps", "batch"];
const POD_SPECS: [&str; 4] =
    ["/spec", "/spec/template/spec", "/spec/jobTemplate/spec/template/spec", "/template/spec"];

/// A pod or pod template in a manifest.
pub struct FoundPod {
    /// `Kind/name`, and the template's path where the object has several.
    pub owner: String,
    pub namespace: Option<String>,
    pub pod: Value,
}

/// Files and objects that hold no pod, such as Services, are passed over, but finding none is an error.
pub fn pods(paths: &[PathBuf], recursive: bool) -> Result<Vec<FoundPod>, Error> {
    let (mut sources, mut found) = (Vec::new(), Vec::new());
    for path in paths {
        match path != Path::new("-") && path.is_dir() {
            true => list(path, recursive, &mut sources)?,
            false => sources.push(path.clone()),
        }
    }
    for path in sources {
        let mut bytes = Vec::new();
        match path.to_str() {
            Some("-") => _ = io::stdin().read_to_end(&mut bytes)?,
            _ => bytes = files::read("--filename", &path)?,
        }
        let in_file = |error| Error::Usage(format!("{}: {error}", path.display()));
        found.append(&mut parse(bytes).map_err(in_file)?);
    }
    if found.is_empty() {
        let names: Vec<_> = paths.iter().map(|path| path.display().to_string()).collect();
        let may_be_deeper = !recursive && paths.iter().any(|path| path.is_dir());
        return Err(Error::Usage(format!(
            "{}: found no Pod, and no workload with a pod template{}",
            names.join(", "),
            if may_be_deeper { "; -R reads the folders within" } else { "" }
        )));
    }
    Ok(found)
}

/// In order of name. As in kubectl, a link to a folder is not followed.
fn list(folder: &Path, recursive: bool, sources: &mut Vec<PathBuf>) -> Result<(), Error> {
    let paths: io::Result<Vec<_>> =
        fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths =
        paths.map_err(|error| Error::Usage(format!("--filename {}: {error}", folder.display())))?;
    paths.sort();
    // Hidden ones are editors' locks, macOS's resource forks and .git.
    let is_hidden = |name: &std::ffi::OsStr| name.as_encoded_bytes().starts_with(b".");
    for path in paths.into_iter().filter(|path| !path.file_name().is_some_and(is_hidden)) {
        let extension = path.extension().unwrap_or_default();
        if !path.is_dir() && EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known)) {
            sources.push(path);
        } else if recursive && path.is_dir() && !path.is_symlink() {
            list(&path, recursive, sources)?;
        }
    }
    Ok(())
}

fn parse(bytes: Vec<u8>) -> Result<Vec<FoundPod>, String> {
    let documents = documents::parse(bytes)?;
    let mut found = Vec::new();
    documents.iter().try_for_each(|document| collect(document, &mut found))?;
    Ok(found)
}

fn collect(object: &Value, found: &mut Vec<FoundPod>) -> Result<(), String> {
    if let Some(items) = object.as_array().or(object["items"].as_array()) {
        return items.iter().try_for_each(|item| collect(item, found));
    }
    let (kind, metadata) = (object["kind"].as_str().unwrap_or("Pod"), &object["metadata"]);
    let name = metadata["name"].as_str().or(metadata["generateName"].as_str()).unwrap_or("unnamed");
    let owner = format!("{kind}/{name}");
    let api_version = object["apiVersion"].as_str().unwrap_or_default();
    let group = api_version.split_once('/').map_or("", |(group, _)| group);
    let namespace = metadata["namespace"].as_str().filter(|name| !name.is_empty());
    let namespace = namespace.map(str::to_owned);
    if BUILT_IN_GROUPS.contains(&group) {
        let mut specs = POD_SPECS.iter().filter_map(|place| object.pointer(place));
        if let Some(spec) = specs.find(|spec| spec.get("containers").is_some()) {
            let pod = json!({ "spec": spec });
            found.push(FoundPod { owner, namespace, pod });
            return Ok(());
        }
        match object["kind"].as_str() {
            // A chart's values, for example.
            None => return Ok(()),
            Some(kind) if Kind::of_workload(kind).is_some() => {
                return Err(format!("{owner} has no containers; check its indentation"));
            }
            // An old OpenShift Template names no group.
            Some(_) => {}
        }
    }
    let mut specs = Vec::new();
    find_pod_specs(object, "", &mut specs);
    // A template's parameter, for example.
    if !specs.is_empty() && namespace.as_deref().is_some_and(|name| !is_namespace_name(name)) {
        output::note("warning", &format!("{owner} is passed over: its namespace is no valid name"));
        return Ok(());
    }
    let has_several = specs.len() > 1;
    for (path, spec) in specs {
        let owner = if has_several { format!("{owner} at {path}") } else { owner.clone() };
        if let Some(pod) = custom_pod(&owner, spec.clone()) {
            found.push(FoundPod { owner, namespace: namespace.clone(), pod });
        }
    }
    Ok(())
}

/// Each object within `value` that has a list of containers, with its path as jq writes it.
fn find_pod_specs<'a>(value: &'a Value, path: &str, specs: &mut Vec<(String, &'a Value)>) {
    if value["containers"].is_array() {
        specs.push((path.to_owned(), value));
    }
    match value {
        Value::Object(fields) => {
            // A status tells of pods that exist, and often repeats an older template.
            for (name, field) in fields.iter().filter(|(name, _)| *name != "status") {
                find_pod_specs(field, &format!("{path}.{name}"), specs);
            }
        }
        Value::Array(items) => {
            for (position, item) in items.iter().enumerate() {
                find_pod_specs(item, &format!("{path}[{position}]"), specs);
            }
        }
        _ => {}
    }
}

/// As much of a pod as a custom resource spells out. Its operator may fill in the rest: a
/// `Prometheus` lists containers with no image, only to add to their environment.
fn custom_pod(owner: &str, mut spec: Value) -> Option<Value> {
    for list in ["initContainers", "containers", "ephemeralContainers"] {
        if let Some(Value::Array(containers)) = spec.get_mut(list) {
            containers.retain(|container| names_an_image(owner, container));
        }
    }
    if spec["containers"] == json!([]) {
        return None;
    }
    let pod = json!({ "spec": spec });
    if let Err(failure) = Pod::parse(pod.to_string().as_bytes()) {
        output::note("warning", &format!("{owner} is passed over: {failure}"));
        return None;
    }
    Some(pod)
}

fn names_an_image(owner: &str, container: &Value) -> bool {
    let image = container["image"].as_str().unwrap_or_default();
    let is_reference = image.parse::<ImageRef>().is_ok();
    if !is_reference && !image.trim().is_empty() {
        let name = container["name"].as_str().unwrap_or_default();
        let text = format!("{owner}, container {name}, is passed over: its image is no reference");
        output::note("warning", &text);
    }
    is_reference
}
