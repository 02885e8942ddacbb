//! An API server that remembers what every Secret, ServiceAccount, Deployment and role ever held.

use std::collections::{HashMap, HashSet};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{
    catalog::Repository,
    settings::{Login, docker_config},
};
use crate::checks::api_server::{ApiServer, named, workload};

pub const NAMESPACES: [&str; 3] = ["red", "green", "blue"];
/// Every namespace uses the same names.
pub const SECRETS: [&str; 2] = ["first", "second"];

/// Remote callers, whose tokens are their names. The API server knows none by the name `FORGER`.
pub const CALLERS: [&str; 3] = ["scanner", "webhook", FORGER];
pub const FORGER: &str = "forger";

/// Each value with the time it was set, oldest first.
pub struct Timeline<T>(Vec<(Instant, T)>);

impl<T> Default for Timeline<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Timeline<T> {
    pub fn set(&mut self, value: T) {
        self.0.push((Instant::now(), value));
    }

    /// Every value that was in force at some time from `start` until now.
    pub fn since(&self, start: Instant) -> impl Iterator<Item = &T> {
        let first = self.0.partition_point(|(at, _)| *at < start).saturating_sub(1);
        self.0[first..].iter().map(|(_, value)| value)
    }

    fn current(&self) -> &T {
        &self.0.last().unwrap().1
    }
}

#[derive(Default)]
pub struct Cluster {
    /// By namespace and name. `None` while deleted.
    pub secrets: HashMap<(String, String), Timeline<Option<Vec<Login>>>>,
    /// The pull secrets of each namespace's ServiceAccount.
    pub accounts: HashMap<String, Timeline<Vec<String>>>,
    /// Whether a caller may name a namespace.
    pub roles: HashMap<(&'static str, &'static str), Timeline<bool>>,
    /// Every version of each namespace's Deployment, by its container's name.
    pub templates: HashMap<String, (Repository, &'static str, Vec<String>)>,
    /// That name, or `None` while it is deleted.
    pub deployments: HashMap<&'static str, Timeline<Option<String>>>,
    pub server: ApiServer,
    pub down_until: Option<Instant>,
    pub last_outage: Option<Instant>,
}

impl Cluster {
    pub fn set_secret(&mut self, namespace: &str, name: &str, logins: Option<Vec<Login>>) {
        let config = BASE64_STANDARD.encode(docker_config(logins.as_deref().unwrap_or_default()));
        let secret = json!({
            "kind": "Secret",
            "metadata": { "namespace": namespace, "name": name },
            "type": "kubernetes.io/dockerconfigjson",
            "data": { ".dockerconfigjson": config },
        });
        if logins.is_some() {
            self.server.apply(secret)
        } else {
            self.server.delete(secret)
        }
        self.secrets.entry((namespace.into(), name.into())).or_default().set(logins);
    }

    pub fn set_account(&mut self, namespace: &str, secrets: Vec<String>) {
        let (metadata, names) =
            (json!({ "namespace": namespace, "name": "default" }), named(&secrets));
        self.server.apply(
            json!({ "kind": "ServiceAccount", "metadata": metadata, "imagePullSecrets": names }),
        );
        self.accounts.entry(namespace.into()).or_default().set(secrets);
    }

    pub fn deploy(
        &mut self,
        namespace: &'static str,
        template: (Repository, &'static str, Vec<String>),
        deletes: bool,
    ) {
        let (name, ((host, path), tag, secrets)) =
            (format!("v{}", self.templates.len()), &template);
        let object = workload(
            "Deployment",
            [namespace, "app"],
            &[[&name, &format!("{host}/{path}:{tag}")]],
            secrets,
        );
        if deletes {
            self.server.delete(object)
        } else {
            self.server.apply(object)
        }
        self.deployments.entry(namespace).or_default().set((!deletes).then(|| name.clone()));
        self.templates.insert(name, template);
    }

    /// The answer to a review of a token or of access, if `request` is one.
    pub fn review(&self, request: &Value) -> Option<Value> {
        let spec = &request["spec"];
        let status = if let Some(token) = spec["token"].as_str() {
            json!({ "authenticated": token != FORGER, "audiences": spec["audiences"], "user": { "username": token } })
        } else {
            let asked = (
                spec["user"].as_str()?,
                spec["resourceAttributes"]["namespace"].as_str().unwrap_or(""),
            );
            json!({ "allowed": self.roles.iter().any(|(role, held)| *role == asked && *held.current()) })
        };
        Some(json!({ "spec": spec, "status": status }))
    }

    /// The logins that a pod had at some time since `start`.
    pub fn ever_held(&self, namespace: &str, names: &[String], start: Instant) -> HashSet<Login> {
        let inherited =
            self.accounts[namespace].since(start).flatten().filter(|_| names.is_empty());
        let versions = names
            .iter()
            .chain(inherited)
            .flat_map(|name| self.secrets[&(namespace.to_owned(), name.clone())].since(start));
        versions.flatten().flatten().copied().collect()
    }

    /// Whether nothing in `namespace` has changed since `start`.
    pub fn is_settled(&self, namespace: &str, start: Instant) -> bool {
        let secret = |name: &str| &self.secrets[&(namespace.to_owned(), name.to_owned())];
        self.accounts[namespace].since(start).count() == 1
            && SECRETS.iter().all(|name| secret(name).since(start).count() == 1)
    }
}
