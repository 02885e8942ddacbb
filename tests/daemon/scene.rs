//! The setting of most cluster tests: two namespaces, a registry and the daemon's account.

use serde_json::Value;

use crate::support::{
    api::Binding,
    cluster::{Account, objects, rbac},
    *,
};

pub struct Scene {
    pub cluster: Cluster,
    pub registry: Registry,
    pub team: String,
    pub other: String,
    /// Holds the documented roles in the two namespaces, and nothing else.
    pub account: Account,
}

impl Scene {
    pub async fn new() -> Option<Self> {
        Some(Self::on(Cluster::shared().await?).await)
    }

    pub async fn on(cluster: Cluster) -> Self {
        let (team, other) = (cluster.namespace("team").await, cluster.namespace("other").await);
        let account = cluster.account(&[&team, &other], &rbac::default_rules()).await;
        Self { cluster, registry: Registry::start(Auth::Bearer), team, other, account }
    }

    pub async fn daemon(&self, flags: &[&str]) -> Daemon {
        self.account.daemon().args(&["--plain-http", &self.registry.host]).args(flags).start().await
    }

    /// Pushes a multi-platform image that `user` may read, whose entrypoint is `/NAME`.
    pub fn push(&self, user: &str, name: &str) -> String {
        self.registry.push_for(&[user], name, &Manifest::multi_platform(&format!("/{name}")))
    }

    /// Stores `user`'s login as a pull secret.
    pub async fn login(&self, namespace: &str, secret: &str, user: &str) {
        self.cluster.pull_secret(namespace, secret, &self.registry.docker_config(user)).await;
    }

    pub async fn deploy(
        &self,
        namespace: &str,
        name: &str,
        images: &[&str],
        pull_secrets: &[&str],
    ) -> Value {
        let spec = objects::pod_spec(images, pull_secrets);
        self.cluster.apply(&objects::workload("Deployment", namespace, name, spec)).await
    }

    /// Waits until there are exactly `count` bindings and each has been warmed or has failed.
    pub async fn settled(&self, daemon: &Daemon, namespace: &str, count: usize) -> Vec<Binding> {
        eventually(&format!("{count} settled bindings"), async || {
            let bindings = daemon.bindings(namespace).await.ok()?;
            let tried = bindings.iter().all(|b| !b.digest.is_empty() || b.failure.is_some());
            let pending = daemon.metric("imgmeta_bindings", &[("state", "pending")]).await;
            (bindings.len() == count && tried && pending == 0.).then_some(bindings)
        })
        .await
    }
}

/// Each binding as `Kind/name/container`, sorted.
pub fn names(bindings: &[Binding]) -> Vec<String> {
    let name = |binding: &Binding| {
        let workload = binding.workload.as_ref().unwrap();
        format!("{}/{}/{}", workload.kind, workload.name, binding.container)
    };
    let mut names: Vec<_> = bindings.iter().map(name).collect();
    names.sort();
    names
}

/// Waits until the bindings of `namespace` are exactly `expected`, in the form of [`names`].
pub async fn bound(daemon: &Daemon, namespace: &str, expected: &[&str]) {
    let mut last = None;
    let matches = async || {
        let now = daemon.bindings(namespace).await.map(|bindings| names(&bindings)).ok();
        if now != last {
            println!("bindings: {now:?}");
            last = now;
        }
        last.as_ref().is_some_and(|names| names == expected)
    };
    until(&format!("the bindings {expected:?}"), matches).await;
}
