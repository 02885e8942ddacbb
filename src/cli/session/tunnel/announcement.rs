//! Finding the cluster's daemon, by the ConfigMap that its chart puts in `kube-public`.
//!
//! Only an administrator writes there. A search of the whole cluster would let any tenant pose as
//! the daemon, and would need rights that tenants lack.

use serde::Deserialize;

use crate::{
    cluster::{ApiRefusal, UserClient},
    credentials::is_namespace_name,
};

const ANNOUNCEMENTS: &str =
    "/api/v1/namespaces/kube-public/configmaps?labelSelector=imgmeta%2Fkubectl-plugin";

/// Where one release of the chart runs, and how to know it.
#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Announcement {
    pub namespace: String,
    /// Of its pods.
    pub selector: String,
    pub port: String,
    /// In its certificate. Logins are made for this name too.
    pub server_name: String,
    /// PEM. Empty leaves it to the system's roots.
    #[serde(rename = "ca.crt")]
    pub ca: String,
    /// Those that it serves, joined by commas. Empty is all.
    namespaces: String,
    /// `watch` if it has an inventory.
    access: String,
}

/// What a command needs of a daemon.
pub struct Needs<'a> {
    /// Empty is all.
    pub namespace: &'a str,
    pub inventory: bool,
}

#[derive(Deserialize)]
struct ConfigMapList {
    items: Vec<ConfigMap>,
}

#[derive(Deserialize)]
struct ConfigMap {
    #[serde(default)]
    data: Announcement,
}

impl Announcement {
    /// The first that can serve the command, or why there is none.
    pub async fn find(client: &UserClient, needs: &Needs<'_>) -> Result<Self, String> {
        let reply = client.get::<ConfigMapList>(ANNOUNCEMENTS).await;
        let all =
            match reply.map_err(|cause| format!("no daemon could be sought: {cause}"))?.outcome {
                Ok(list) => list.items,
                Err(ApiRefusal { code: 403, .. }) => {
                    return Err("you may not look for a daemon (the chart's kubectlPlugin.users)"
                        .to_owned());
                }
                Err(refusal) => {
                    return Err(format!("no daemon could be sought: {}", refusal.message));
                }
            };
        let mut all = all.into_iter().map(|object| object.data).peekable();
        if all.peek().is_none() {
            return Err("the cluster has no daemon".to_owned());
        }
        all.find(|one| one.meets(needs)).ok_or_else(|| {
            let verb = if needs.inventory { "watches" } else { "serves" };
            match needs.namespace {
                "" => format!("no daemon {verb} every namespace"),
                namespace => format!("no daemon {verb} namespace {namespace}"),
            }
        })
    }

    fn meets(&self, needs: &Needs) -> bool {
        let serves = self.namespaces.is_empty()
            || self.namespaces.split(',').any(|served| served == needs.namespace);
        serves && is_namespace_name(&self.namespace) && (self.access == "watch" || !needs.inventory)
    }
}
