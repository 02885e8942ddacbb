//! The smallest Kubernetes objects that the API server accepts.

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};

/// An object with only a type and a name. An empty namespace means cluster-wide.
pub fn object(kind: &str, namespace: &str, name: &str) -> Value {
    let version = match kind {
        "Deployment" | "StatefulSet" | "DaemonSet" | "ReplicaSet" => "apps/v1",
        "Job" | "CronJob" => "batch/v1",
        _ if kind.contains("Role") => "rbac.authorization.k8s.io/v1",
        _ => "v1",
    };
    json!({"apiVersion": version, "kind": kind, "metadata": {"namespace": namespace, "name": name}})
}

pub fn secret(namespace: &str, name: &str, secret_type: &str, key: &str, content: &str) -> Value {
    let mut secret = object("Secret", namespace, name);
    secret["type"] = secret_type.into();
    secret["data"] = json!({key: STANDARD.encode(content)});
    secret
}

/// A pod spec whose containers are called `c0`, `c1` and so on.
pub fn pod_spec(images: &[&str], pull_secrets: &[&str]) -> Value {
    let container = |(i, image)| json!({"name": format!("c{i}"), "image": image});
    let containers: Value = images.iter().enumerate().map(container).collect();
    json!({"containers": containers, "imagePullSecrets": names(pull_secrets)})
}

/// A Pod, or a controller of any kind, that runs `pod_spec`.
pub fn workload(kind: &str, namespace: &str, name: &str, mut pod_spec: Value) -> Value {
    let labels = json!({"app": name});
    if kind.ends_with("Job") {
        pod_spec["restartPolicy"] = "Never".into();
    }
    let template = json!({"metadata": {"labels": labels}, "spec": pod_spec});
    let mut workload = object(kind, namespace, name);
    workload["spec"] = match kind {
        "Pod" => pod_spec,
        "Job" => json!({"template": template}),
        "CronJob" => json!({"schedule": "@daily", "jobTemplate": {"spec": {"template": template}}}),
        _ => json!({"selector": {"matchLabels": labels}, "template": template}),
    };
    workload
}

/// Makes `owner`, as the API server returned it, the controller of `object`.
pub fn owned_by(owner: &Value, mut object: Value) -> Value {
    object["metadata"]["ownerReferences"] = json!([{
        "apiVersion": owner["apiVersion"],
        "kind": owner["kind"],
        "name": owner["metadata"]["name"],
        "uid": owner["metadata"]["uid"],
        "controller": true,
    }]);
    object
}

pub fn names(names: &[&str]) -> Value {
    names.iter().map(|name| json!({"name": name})).collect()
}

/// Where the API serves `object`.
pub fn path(object: &Value) -> String {
    let text = |pointer| object.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
    let root = if text("/apiVersion") == "v1" { "api" } else { "apis" };
    let scope = match text("/metadata/namespace") {
        "" => String::new(),
        namespace => format!("/namespaces/{namespace}"),
    };
    let resource = text("/kind").to_lowercase() + "s";
    format!("/{root}/{}{scope}/{resource}/{}", text("/apiVersion"), text("/metadata/name"))
}
