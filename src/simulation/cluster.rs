//! An API server that remembers what every Secret and ServiceAccount ever held.

use std::collections::{HashMap, HashSet};

use tokio::time::{Instant, sleep};

use super::world::{Login, SharedWorld, docker_config, latency};
use crate::{
    credentials::{SecretStore, StoreError, Stored, StoredSecret},
    secret::Secret,
};

pub const NAMESPACES: [&str; 3] = ["red", "green", "blue"];
/// Every namespace uses the same names.
pub const SECRETS: [&str; 2] = ["first", "second"];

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
    pub down_until: Option<Instant>,
    pub last_outage: Option<Instant>,
}

impl Cluster {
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

pub struct ApiServer(pub SharedWorld);

impl ApiServer {
    /// Reads first and delivers later, so that what arrives may be out of date.
    fn get<T: Send + 'static>(
        &self,
        object: [&str; 2],
        read: impl FnOnce(&Cluster) -> Option<T>,
    ) -> Stored<'_, T> {
        let mut world = self.0.lock();
        let (now, latency) = (Instant::now(), latency(&mut world.luck_of(object)));
        let result = if world.cluster.down_until.is_some_and(|end| now < end) {
            world.cluster.last_outage = Some(now + latency).max(world.cluster.last_outage);
            Err(StoreError::Unavailable("connection refused".into()))
        } else {
            Ok(read(&world.cluster))
        };
        Box::pin(async move {
            sleep(latency).await;
            result
        })
    }
}

impl SecretStore for ApiServer {
    fn secret<'a>(&'a self, namespace: &'a str, name: &'a str) -> Stored<'a, StoredSecret> {
        self.get([namespace, name], |cluster| {
            let logins = cluster.secrets[&(namespace.into(), name.into())].current().as_ref()?;
            let type_name = "kubernetes.io/dockerconfigjson".into();
            Some(StoredSecret { type_name, data: Secret::new(docker_config(logins)) })
        })
    }

    fn service_account<'a>(&'a self, namespace: &'a str, _: &'a str) -> Stored<'a, Vec<String>> {
        self.get([namespace, ""], |cluster| Some(cluster.accounts[namespace].current().clone()))
    }
}
