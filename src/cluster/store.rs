//! Secrets and ServiceAccounts: from a watch that is up, else by name.

use kube::Api;

use super::{
    Cluster, Kind,
    index::Item,
    object::{ControllerSpec, Object},
    watch::Health,
};
use crate::{
    credentials::{SecretStore, StoreError, Stored, StoredSecret},
    metrics,
    support::root_cause,
};

impl SecretStore for Cluster {
    fn secret<'a>(&'a self, namespace: &'a str, name: &'a str) -> Stored<'a, StoredSecret> {
        Box::pin(async move {
            match self.watched(namespace, Kind::Secret, name) {
                Some(Item::Secret(secret)) => Ok(Some(*secret)),
                _ => {
                    Ok(self.get(namespace, Kind::Secret, name).await?.map(|object| object.secret()))
                }
            }
        })
    }

    fn service_account<'a>(&'a self, namespace: &'a str, name: &'a str) -> Stored<'a, Vec<String>> {
        Box::pin(async move {
            match self.watched(namespace, Kind::ServiceAccount, name) {
                Some(Item::ServiceAccount(names)) => Ok(Some(names)),
                _ => Ok(self
                    .get(namespace, Kind::ServiceAccount, name)
                    .await?
                    .map(|object| object.pull_secrets())),
            }
        })
    }
}

impl Cluster {
    fn watched(&self, namespace: &str, kind: Kind, name: &str) -> Option<Item> {
        let (stamp, item) = self.index.read().get(namespace, kind, name)?.clone();
        (self.health.borrow()[stamp.watch as usize] == Health::Up).then_some(item)
    }

    /// Also asked for what a watch lacks: it may lag, and it never sees a Secret of the wrong type.
    async fn get(
        &self,
        namespace: &str,
        kind: Kind,
        name: &str,
    ) -> Result<Option<Object<ControllerSpec>>, StoreError> {
        let _slot = self.read_slots.acquire().await;
        let api = Api::namespaced_with(self.client.clone(), namespace, &kind.resource());
        let (result, label) = match api.get_opt(name).await {
            Ok(Some(object)) => (Ok(Some(object)), "ok"),
            Ok(None) => (Ok(None), "missing"),
            Err(kube::Error::Api(status)) if status.code == 403 => {
                let is_watched =
                    self.health_of(namespace, kind).is_some_and(|health| health == Health::Up);
                (if is_watched { Ok(None) } else { Err(StoreError::Forbidden) }, "forbidden")
            }
            Err(error) => (Err(StoreError::Unavailable(describe(&error))), "error"),
        };
        metrics::secret_read(kind.name(), label);
        result
    }
}

pub fn describe(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) => {
            format!("it answered {} {}", status.code, crate::support::excerpt(&status.reason))
        }
        // The decoder's message may quote a Secret.
        kube::Error::SerdeError(_) => "its reply could not be decoded".to_owned(),
        other => root_cause(other),
    }
}

/// What all single requests to the API server share.
#[derive(Default)]
pub struct Reads {}
