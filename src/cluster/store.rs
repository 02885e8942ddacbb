//! Secrets and ServiceAccounts: from a watch that is up, else by name. And the accounts' tokens.

mod reads;

use std::sync::Arc;

use k8s_openapi::api::{
    authentication::v1::{TokenRequest, TokenRequestSpec},
    core::v1::ServiceAccount,
};
pub use reads::Reads;
use serde::de::DeserializeOwned;

use super::{
    Cluster, Kind,
    index::Item,
    object::{ControllerSpec, Object},
};
use crate::{
    credentials::{CircuitBreaker, SecretStore, StoreError, Stored, StoredAccount, StoredSecret},
    metrics,
    support::Secret,
};

/// The least that the API server grants.
const TOKEN_SECONDS: i64 = 600;

impl SecretStore for Cluster {
    fn secret<'a>(&'a self, namespace: &'a str, name: &'a str) -> Stored<'a, StoredSecret> {
        Box::pin(async move {
            if let Some(Item::Secret(secret)) = self.watched_item(namespace, Kind::Secret, name) {
                return Ok(Some(*secret));
            }
            let secret = self.read::<Object<ControllerSpec>>(namespace, Kind::Secret, name).await?;
            Ok(secret.map(|object| object.secret()))
        })
    }

    fn service_account<'a>(
        &'a self,
        namespace: &'a str,
        name: &'a str,
    ) -> Stored<'a, StoredAccount> {
        Box::pin(async move {
            match self.watched_item(namespace, Kind::ServiceAccount, name) {
                Some(Item::ServiceAccount(account)) => Ok(Some(*account)),
                _ => Ok(self.read(namespace, Kind::ServiceAccount, name).await?.map(stored)),
            }
        })
    }

    fn token<'a>(
        &'a self,
        namespace: &'a str,
        name: &'a str,
        audience: &'a str,
    ) -> Stored<'a, Secret> {
        Box::pin(async move {
            let spec = TokenRequestSpec {
                audiences: vec![audience.to_owned()],
                expiration_seconds: Some(TOKEN_SECONDS),
                // At admission there is no pod to bind it to.
                bound_object_ref: None,
            };
            let path = path(namespace, Kind::ServiceAccount, name) + "/token";
            let request = TokenRequest { spec, ..Default::default() };
            let issued = self.reads.create(&self.client, &path, &request).await;
            metrics::token_request(label(&issued));
            Ok(issued?.and_then(|issued| Some(Secret::new(issued.status?.token))))
        })
    }

    fn watches_secret(&self, namespace: &str, name: &str) -> bool {
        self.watched_item(namespace, Kind::Secret, name).is_some()
    }

    fn watches_service_account(&self, namespace: &str, name: &str) -> bool {
        self.watched_item(namespace, Kind::ServiceAccount, name).is_some()
    }

    fn breaker(&self) -> Arc<CircuitBreaker> {
        self.reads.breaker.clone()
    }
}

impl Cluster {
    /// Also asked for what a watch lacks: it may lag, and it never sees a Secret of the wrong type.
    async fn read<T: DeserializeOwned>(
        &self,
        namespace: &str,
        kind: Kind,
        name: &str,
    ) -> Result<Option<T>, StoreError> {
        let object = self.reads.get(&self.client, namespace, &path(namespace, kind, name)).await;
        metrics::secret_read(kind.name(), label(&object));
        match object {
            Err(StoreError::Forbidden) if self.is_watch_up(namespace, kind) => Ok(None),
            object => object,
        }
    }
}

fn path(namespace: &str, kind: Kind, name: &str) -> String {
    format!("/api/v1/namespaces/{namespace}/{}/{name}", kind.resource().plural)
}

fn label<T>(answer: &Result<Option<T>, StoreError>) -> &'static str {
    match answer {
        Ok(Some(_)) => "ok",
        Ok(None) => "missing",
        Err(StoreError::Forbidden) => "forbidden",
        Err(StoreError::Unavailable(_)) => "error",
    }
}

fn stored(account: ServiceAccount) -> StoredAccount {
    let pull_secrets = account.image_pull_secrets.into_iter().flatten();
    StoredAccount {
        uid: account.metadata.uid.unwrap_or_default(),
        pull_secrets: pull_secrets.map(|secret| secret.name).collect(),
        annotations: account.metadata.annotations.unwrap_or_default(),
    }
}
