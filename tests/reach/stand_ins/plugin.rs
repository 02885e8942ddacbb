//! A node's folder of credential plugins, which are shell scripts here.

use std::fs;

use serde_json::{Value, json};

use crate::support::{DaemonBuilder, Folder, password};

pub const API_VERSION: &str = "credentialprovider.kubelet.k8s.io/v1";

pub struct Plugins {
    pub folder: Folder,
    entries: Vec<Value>,
}

/// A response that gives `user`'s password for `key`.
pub fn answer(key: &str, user: &str) -> Value {
    json!({
        "apiVersion": API_VERSION,
        "kind": "CredentialProviderResponse",
        "cacheKeyType": "Registry",
        "auth": {key: {"username": user, "password": password(user)}},
    })
}

impl Plugins {
    pub fn new() -> Self {
        Self { folder: Folder::new(), entries: Vec::new() }
    }

    /// Adds a plugin that logs its request and then runs `script`. Returns its entry in the config.
    pub fn script(&mut self, name: &str, pattern: &str, script: &str) -> &mut Value {
        self.folder.script(name, &format!("cat >> \"$0.requests\"\n{script}"));
        self.entries.push(json!({
            "name": name,
            "apiVersion": API_VERSION,
            "matchImages": [pattern],
            "defaultCacheDuration": "1h",
        }));
        self.entries.last_mut().unwrap()
    }

    pub fn add(&mut self, name: &str, pattern: &str, answer: &Value) -> &mut Value {
        self.set_answer(name, answer);
        self.script(name, pattern, "cat \"$0.answer\"")
    }

    pub fn set_answer(&self, name: &str, answer: &Value) {
        self.folder.write(&format!("{name}.answer"), answer.to_string());
    }

    pub fn requests(&self, name: &str) -> Vec<Value> {
        let log = fs::read_to_string(self.folder.path(&format!("{name}.requests")));
        log.unwrap_or_default().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub fn attach(&self, daemon: DaemonBuilder) -> DaemonBuilder {
        let config = json!({
            "apiVersion": "kubelet.config.k8s.io/v1",
            "kind": "CredentialProviderConfig",
            "providers": self.entries,
        });
        self.attach_with(&self.folder.write("config.json", config.to_string()), daemon)
    }

    pub fn attach_with(&self, config: &str, daemon: DaemonBuilder) -> DaemonBuilder {
        daemon
            .args(&["--image-credential-provider-config", config])
            .args(&["--image-credential-provider-bin-dir", self.folder.root()])
    }
}
