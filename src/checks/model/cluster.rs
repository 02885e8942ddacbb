//! An API server that remembers what every Secret, ServiceAccount, Deployment and role ever held.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use base64::{
    Engine,
    prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD},
};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{
    catalog::Repository,
    settings::{Login, ROLE_ANNOTATION, docker_config},
};
use crate::checks::api_server::{ApiServer, Fate, named, workload};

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

    pub fn current(&self) -> &T {
        &self.0.last().unwrap().1
    }
}

#[derive(Clone, Default)]
pub struct Account {
    pub uid: usize,
    /// Its annotation.
    pub role: Option<usize>,
    pub secrets: Vec<String>,
}

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    ServerError,
    Silent,
    /// As while it restarts.
    Forbidding,
    Overloaded,
    ProxyPage,
}

#[derive(Default)]
pub struct Cluster {
    /// By namespace and name. `None` while deleted.
    pub secrets: HashMap<(String, String), Timeline<Option<Vec<Login>>>>,
    /// Each namespace's ServiceAccount.
    pub accounts: HashMap<String, Timeline<Account>>,
    /// Whether a caller may name a namespace.
    pub roles: HashMap<(&'static str, &'static str), Timeline<bool>>,
    /// Every version of each namespace's Deployment, by its container's name.
    pub templates: HashMap<String, (Repository, &'static str, Vec<String>)>,
    /// That name, or `None` while it is deleted.
    pub deployments: HashMap<&'static str, Timeline<Option<String>>>,
    pub server: ApiServer,
    outage: Option<(Fault, Instant)>,
    /// The path of each request, with its time.
    pub requests: Vec<(Instant, String)>,
    /// Until when the daemon could take it to be down.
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

    pub fn set_account(&mut self, namespace: &str, account: Account) {
        let annotations = HashMap::<_, _>::from_iter(
            account.role.map(|role| (ROLE_ANNOTATION, role.to_string())),
        );
        let metadata = json!({
            "namespace": namespace,
            "name": "default",
            "uid": account.uid.to_string(),
            "annotations": annotations,
        });
        let names = named(&account.secrets);
        self.server.apply(
            json!({ "kind": "ServiceAccount", "metadata": metadata, "imagePullSecrets": names }),
        );
        self.accounts.entry(namespace.into()).or_default().set(account);
    }

    pub fn fail(&mut self, fault: Fault, until: Instant) {
        self.outage = Some((fault, until));
        self.server.end_watches();
    }

    pub fn is_down(&self) -> bool {
        self.outage.is_some_and(|(_, until)| Instant::now() < until)
    }

    pub fn serve(&mut self, path: &str, request: &Value, latency: Duration) -> Fate {
        let now = Instant::now();
        self.requests.push((now, path.to_owned()));
        let Some((fault, _)) = self.outage.filter(|_| self.is_down()) else {
            return (
                latency,
                self.token(path).or_else(|| self.review(request)).map(|made| (201, made)),
            );
        };
        let status = |code| Some((code, json!({ "status": "Failure", "code": code })));
        let is_single = path.contains("/namespaces/") || path.ends_with("reviews");
        // With how long afterwards the daemon may still go by it.
        let (fate, aftermath) = match fault {
            Fault::Silent if is_single => ((Duration::from_secs(3600), status(503)), 10),
            Fault::Forbidding if is_single => ((latency, status(403)), 0),
            Fault::Overloaded if is_single => {
                ((latency, Some((429, json!({ "details": { "retryAfterSeconds": 2 } })))), 3)
            }
            Fault::ProxyPage if is_single => ((latency, Some((404, "<html>".into()))), 0),
            _ => ((latency, status(503)), 0),
        };
        self.last_outage =
            Some(now + latency + Duration::from_secs(aftermath)).max(self.last_outage);
        fate
    }

    /// The answer to a request for a token, if `path` is one's.
    fn token(&self, path: &str) -> Option<Value> {
        let namespace = path.strip_suffix("/serviceaccounts/default/token")?.rsplit('/').next()?;
        let account = json!({ "uid": self.accounts[namespace].current().uid.to_string() });
        let claims =
            json!({ "iat": 0, "exp": 600, "kubernetes.io": { "serviceaccount": account } });
        let token = format!("e30.{}.", BASE64_URL_SAFE_NO_PAD.encode(claims.to_string()));
        Some(json!({ "status": { "token": token, "expirationTimestamp": "2999-01-01T00:00:00Z" } }))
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
    fn review(&self, request: &Value) -> Option<Value> {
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
        let accounts = || self.accounts[namespace].since(start);
        let inherited =
            accounts().flat_map(|account| &account.secrets).filter(|_| names.is_empty());
        let own =
            accounts().filter_map(|account| Some(Login::of_account(account.uid, account.role?)));
        let versions = names
            .iter()
            .chain(inherited)
            .flat_map(|name| self.secrets[&(namespace.to_owned(), name.clone())].since(start));
        versions.flatten().flatten().copied().chain(own).collect()
    }

    /// Whether nothing in `namespace` has changed since `start`.
    pub fn is_settled(&self, namespace: &str, start: Instant) -> bool {
        let secret = |name: &str| &self.secrets[&(namespace.to_owned(), name.to_owned())];
        self.accounts[namespace].since(start).count() == 1
            && SECRETS.iter().all(|name| secret(name).since(start).count() == 1)
    }
}
