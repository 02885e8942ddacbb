//! Plugins and clouds that act as each pod's ServiceAccount, with tokens from a real API server.

#[cfg(all(feature = "aws", feature = "azure", feature = "google"))]
mod clouds;
mod plugins;

use serde_json::Value;

use crate::{
    stand_ins::{Internet, federation::Verifier},
    support::{
        api::*,
        cluster::{Account, objects, rbac},
        *,
    },
};

struct Scene {
    cluster: Cluster,
    internet: Internet,
    verifier: Verifier,
    team: String,
    other: String,
    /// Has the documented roles in both namespaces, and may request tokens in those given.
    account: Account,
}

impl Scene {
    async fn new() -> Option<Self> {
        let scene = Self::without_the_right_to_tokens().await?;
        for namespace in [&scene.team, &scene.other] {
            scene.cluster.grant(&scene.account.user(), namespace, &[rbac::REQUEST_TOKENS]).await;
        }
        Some(scene)
    }

    async fn without_the_right_to_tokens() -> Option<Self> {
        let cluster = Cluster::shared().await?;
        let (team, other) = (cluster.namespace("team").await, cluster.namespace("other").await);
        let account = cluster.account(&[&team, &other], &rbac::default_rules()).await;
        let (internet, verifier) = (Internet::start().await, Verifier::of(&cluster).await);
        Some(Self { cluster, internet, verifier, team, other, account })
    }

    fn daemon(&self) -> DaemonBuilder {
        let flags = ["--service-account-tokens", "--log-level=trace"];
        self.internet.attach(self.account.daemon()).args(&flags)
    }

    /// Creates a ServiceAccount or replaces its annotations, and returns its UID.
    async fn annotate(&self, namespace: &str, name: &str, annotations: Value) -> Value {
        let mut account = objects::object("ServiceAccount", namespace, name);
        account["metadata"]["annotations"] = annotations;
        self.cluster.apply(&account).await["metadata"]["uid"].take()
    }

    fn subject(&self, name: &str) -> String {
        format!("system:serviceaccount:{}:{name}", self.team)
    }

    fn token_requests(&self) -> usize {
        self.cluster.count(&self.account, "create", "serviceaccounts")
    }
}

fn as_account(namespace: &str, name: &str) -> Identity {
    let (namespace, service_account) = (namespace.into(), name.into());
    let pod = PodIdentity { namespace, service_account, ..Default::default() };
    Identity { source: Some(identity::Source::Pod(pod)) }
}

async fn explained(daemon: &Daemon, image: &str, identity: &Identity) -> String {
    let request =
        ExplainRequest { image: image.into(), identity: Some(identity.clone()), dry_run: true };
    daemon.client().explain(request).await.unwrap().into_inner().warnings.join("\n")
}
