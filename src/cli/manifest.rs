//! Finds the pods in Kubernetes manifests.

use serde_json::{Value, json};

use super::text::to_utf8;

pub struct FoundPod {
    /// `Kind/name`.
    pub owner: String,
    pub namespace: Option<String>,
    pub pod: Value,
}

/// Objects that hold no pod, such as Services, are passed over.
pub fn pods(bytes: Vec<u8>) -> Result<Vec<FoundPod>, String> {
    let bytes = to_utf8(bytes);
    // Joining files leaves a byte-order mark at the start of each part.
    let text = String::from_utf8_lossy(&bytes).replace("\n\u{feff}", "\n");
    let as_json: Result<Vec<Value>, _> =
        serde_json::Deserializer::from_str(&text).into_iter().collect();
    let documents = match as_json {
        Ok(documents) => documents,
        Err(json_error) => {
            serde_saphyr::from_str_multiple::<Value, Vec<_>>(&text).map_err(|yaml_error| {
                match text.trim_start().starts_with('{') {
                    true => format!("invalid JSON: {json_error}"),
                    // The lines after the first quote the file, which may hold a Secret.
                    false => format!(
                        "invalid YAML: {}",
                        yaml_error
                            .to_string()
                            .lines()
                            .next()
                            .unwrap_or_default()
                            .trim_start_matches("error: ")
                    ),
                }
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
