//! Finds the pods in Kubernetes manifests.

use std::{
    fs,
    io::{self, Read},
    path::{Path, PathBuf},
};

use serde_json::{Value, json};

use super::{Error, files};

/// As for JSON.
const MAX_DEPTH: usize = 128;
/// Those that kubectl reads in a folder.
const EXTENSIONS: [&str; 3] = ["json", "yaml", "yml"];

pub struct FoundPod {
    /// `Kind/name`.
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
    let bytes = files::to_utf8(bytes);
    let text =
        String::from_utf8(bytes).map_err(|_| "it is not UTF-8 or UTF-16; save it as UTF-8")?;
    // Joining files leaves a byte-order mark at the start of each part.
    let text = text.replace("\n\u{feff}", "\n");
    let as_json: Result<Vec<Value>, _> =
        serde_json::Deserializer::from_str(&text).into_iter().collect();
    let documents = match as_json {
        Ok(documents) => documents,
        Err(json_error) => {
            from_yaml(&text).map_err(|yaml_error| fault(&text, &json_error, &yaml_error))?
        }
    };
    let mut found = Vec::new();
    documents.iter().try_for_each(|document| collect(document, &mut found))?;
    Ok(found)
}

fn fault(text: &str, json_error: &serde_json::Error, yaml_error: &serde_saphyr::Error) -> String {
    let fault = match text.trim_start() {
        start if start.starts_with("//") => "invalid JSON: it cannot have comments".to_owned(),
        start if start.starts_with('{') => format!("invalid JSON: {json_error}"),
        _ => format!("invalid YAML: {yaml_error}"),
    };
    // Text pasted from a web page has them, and no editor shows them.
    match text.lines().position(|line| line.contains('\u{a0}')) {
        Some(index) => format!("{fault}; line {} has a no-break space", index + 1),
        None => fault,
    }
}

fn from_yaml(text: &str) -> Result<Vec<Value>, serde_saphyr::Error> {
    // A rendered chart with CRDs is far past the default budget, and often repeats a label.
    let mut budget = serde_saphyr::Budget::default();
    (budget.max_documents, budget.max_nodes, budget.max_events) =
        (usize::MAX, usize::MAX, usize::MAX);
    budget.max_depth = MAX_DEPTH;
    let mut options = serde_saphyr::Options::default();
    options.budget = Some(budget);
    options.duplicate_keys = serde_saphyr::DuplicateKeyPolicy::LastWins;
    // A snippet would quote the file, which may hold a Secret.
    options.with_snippet = false;
    serde_saphyr::from_str_multiple_with_options(text, options)
}

fn collect(object: &Value, found: &mut Vec<FoundPod>) -> Result<(), String> {
    if let Some(items) = object.as_array().or(object["items"].as_array()) {
        return items.iter().try_for_each(|item| collect(item, found));
    }
    let (kind, metadata) = (object["kind"].as_str().unwrap_or("Pod"), &object["metadata"]);
    let name = metadata["name"].as_str().or(metadata["generateName"].as_str()).unwrap_or("unnamed");
    let places =
        ["/spec", "/spec/template/spec", "/spec/jobTemplate/spec/template/spec", "/template/spec"];
    match places
        .iter()
        .filter_map(|place| object.pointer(place))
        .find(|spec| spec.get("containers").is_some())
    {
        Some(spec) => found.push(FoundPod {
            owner: format!("{kind}/{name}"),
            namespace: metadata["namespace"]
                .as_str()
                .filter(|name| !name.is_empty())
                .map(str::to_owned),
            pod: json!({ "spec": spec }),
        }),
        None if object["kind"].as_str().and_then(crate::cluster::Kind::of_workload).is_some() => {
            return Err(format!("{kind}/{name} has no containers; check its indentation"));
        }
        None => {}
    }
    Ok(())
}
