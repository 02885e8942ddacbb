//! Secrets and ServiceAccounts for the keyrings: from a watch that is up, else by name.

use std::sync::Arc;

use futures::future::BoxFuture;
use k8s_openapi::api::core::v1::ServiceAccount;
use serde::de::DeserializeOwned;
use tracing::Instrument;

use super::{
    Cluster, Kind,
    index::Item,
    object::{ControllerSpec, Object, stored_account},
    reader::{ApiRead, ObjectReader, Payload, ReadQuota, outcome_label},
};
use crate::{
    credentials::{
        Fingerprinter, PullSecret, Read, ReadPurpose, ReadSettings, SecretStore, StoreError,
        StoredAccount,
    },
    metrics,
    sync::budget::Tenant,
};

/// The cluster's pull secrets and ServiceAccounts, each parsed once and reused for the TTL.
pub struct ClusterStore {
    cluster: Arc<Cluster>,
    secrets: ObjectReader<Arc<PullSecret>>,
    service_accounts: ObjectReader<Arc<StoredAccount>>,
    fingerprinter: Fingerprinter,
    /// The annotations of a ServiceAccount that a provider reads. No others are kept.
    annotation_keys: Arc<[String]>,
}

impl ClusterStore {
    pub fn new(
        cluster: &Arc<Cluster>,
        settings: ReadSettings,
        fingerprinter: Fingerprinter,
        annotation_keys: Vec<String>,
    ) -> Arc<Self> {
        let breaker = &cluster.requests.breaker;
        let quota = ReadQuota::new();
        Arc::new(Self {
            cluster: cluster.clone(),
            secrets: ObjectReader::new(settings, breaker.clone(), quota.clone()),
            service_accounts: ObjectReader::new(settings, breaker.clone(), quota),
            fingerprinter,
            annotation_keys: annotation_keys.into(),
        })
    }

    fn locate(&self, kind: Kind, namespace: &str, name: &str) -> ObjectLocation {
        let cluster = self.cluster.clone();
        ObjectLocation { cluster, kind, namespace: namespace.to_owned(), name: name.to_owned() }
    }
}

impl SecretStore for ClusterStore {
    fn cached_secret(
        &self,
        namespace: &str,
        name: &str,
        purpose: ReadPurpose,
    ) -> Option<Read<Arc<PullSecret>>> {
        self.secrets.cached(namespace, name, purpose)
    }

    fn secret<'a>(
        &'a self,
        namespace: &'a str,
        name: &'a str,
        purpose: ReadPurpose,
    ) -> BoxFuture<'a, Read<Arc<PullSecret>>> {
        let location = self.locate(Kind::Secret, namespace, name);
        let is_watched = location.watched().is_some();
        let fingerprinter = self.fingerprinter.clone();
        let query = ApiRead::new(Tenant::of(namespace), move |last| {
            location.clone().secret(last, fingerprinter.clone()).instrument(location.span())
        });
        Box::pin(self.secrets.get(namespace, name, purpose, is_watched, query))
    }

    fn cached_service_account(
        &self,
        namespace: &str,
        name: &str,
        purpose: ReadPurpose,
    ) -> Option<Read<Arc<StoredAccount>>> {
        self.service_accounts.cached(namespace, name, purpose)
    }

    fn service_account<'a>(
        &'a self,
        namespace: &'a str,
        name: &'a str,
        purpose: ReadPurpose,
    ) -> BoxFuture<'a, Read<Arc<StoredAccount>>> {
        let location = self.locate(Kind::ServiceAccount, namespace, name);
        let is_watched = location.watched().is_some();
        let annotation_keys = self.annotation_keys.clone();
        let query = ApiRead::new(Tenant::of(namespace), move |_| {
            location.clone().service_account(annotation_keys.clone()).instrument(location.span())
        });
        Box::pin(self.service_accounts.get(namespace, name, purpose, is_watched, query))
    }

    fn invalidate_secret(&self, namespace: &str, name: &str) {
        self.secrets.invalidate(namespace, name);
    }

    fn invalidate_service_account(&self, namespace: &str, name: &str) {
        self.service_accounts.invalidate(namespace, name);
    }
}

impl Payload for Arc<PullSecret> {
    fn weight(&self) -> usize {
        PullSecret::weight(self)
    }
}

impl Payload for Arc<StoredAccount> {
    fn weight(&self) -> usize {
        let texts = self.pull_secrets.iter().chain(self.annotations.values());
        128 + texts.map(|text| 96 + text.len()).sum::<usize>()
    }
}

/// Where one Secret or ServiceAccount is read from.
#[derive(Clone)]
struct ObjectLocation {
    cluster: Arc<Cluster>,
    kind: Kind,
    namespace: String,
    name: String,
}

impl ObjectLocation {
    async fn secret(
        self,
        last: Option<Arc<PullSecret>>,
        fingerprinter: Fingerprinter,
    ) -> Result<Option<Arc<PullSecret>>, StoreError> {
        let stored = match self.watched() {
            Some(Item::Secret(secret)) => Some(*secret),
            _ => self.get::<Object<ControllerSpec>>().await?.map(|object| object.secret()),
        };
        Ok(stored.map(|stored| PullSecret::new(&stored, self.full_name(), last, &fingerprinter)))
    }

    async fn service_account(
        self,
        annotation_keys: Arc<[String]>,
    ) -> Result<Option<Arc<StoredAccount>>, StoreError> {
        if let Some(Item::ServiceAccount(account)) = self.watched() {
            return Ok(Some(account.into()));
        }
        let account = self.get::<ServiceAccount>().await?;
        Ok(account.map(|account| Arc::new(stored_account(&account, &annotation_keys))))
    }

    fn watched(&self) -> Option<Item> {
        self.cluster.watched_item(&self.namespace, self.kind, &self.name)
    }

    /// Also asked for what a watch lacks: it may lag, and it never sees a Secret of the wrong type.
    async fn get<T: DeserializeOwned>(&self) -> Result<Option<T>, StoreError> {
        let Self { cluster, kind, namespace, name } = self;
        let path = format!("/api/v1/namespaces/{namespace}/{}/{name}", kind.resource().plural);
        let object = cluster.requests.get(namespace, &path).await;
        metrics::secret_read(kind.name(), outcome_label(&object));
        match object {
            Err(StoreError::Forbidden) if cluster.is_watch_up(namespace, *kind) => Ok(None),
            object => object,
        }
    }

    fn full_name(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    fn span(&self) -> tracing::Span {
        tracing::debug_span!("secret", name = self.full_name())
    }
}
