//! Registry logins.

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::json;

/// The password that test registries expect of `user`.
pub fn password(user: &str) -> String {
    format!("{user}-password")
}

/// A Docker config as `docker login` writes it.
pub fn docker_config(key: &str, user: &str, password: &str) -> String {
    json!({"auths": {key: {"auth": STANDARD.encode(format!("{user}:{password}"))}}}).to_string()
}
