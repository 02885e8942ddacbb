//! Finds the pods in Kubernetes manifests.

use serde_json::{Value, json};

use super::text::to_utf8;

/// As for JSON.
const MAX_DEPTH: usize = 128;

pub struct FoundPod {
    /// `Kind/name`.
    pub owner: String,
    pub namespace: Option<String>,
    pub pod: Value,
}

/// Objects that hold no pod, such as Services, are passed over.
pub fn pods(bytes: Vec<u8>) -> Result<Vec<FoundPod>, String> {
    let bytes = to_utf8(bytes);
    let text =
        String::from_utf8(bytes).map_err(|_| "it is not UTF-8 or UTF-16; save it as UTF-8")?;
    // Joining files leaves a byte-order mark at the start of each part.
    let text = text.replace("\n\u{feff}", "\n");
    let as_json: Result<Vec<Value>, _> =
        serde_json::Deserializer::from_str(&text).into_iter().collect();
    let documents = match as_json {
        Ok(documents) => documents,
        Err(json_error) => {
            from_yaml(&text).map_err(|yaml_error| match text.trim_start().starts_with('{') {
                true => format!("invalid JSON: {json_error}"),
                false => format!("invalid YAML: {yaml_error}"),
            })?
        }
    };
    let mut found = Vec::new();
    documents.iter().try_for_each(|document| collect(document, &mut found))?;
    if found.is_empty() {
        return Err("it holds no Pod, and no workload with a pod template".to_owned());
    }
    Ok(found)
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
