//! Secrets and ServiceAccounts for the keyrings: from a watch that is up, else by name.

use std::sync::Arc;

use futures::future::BoxFuture;
use serde::de::DeserializeOwned;
use tracing::Instrument;

use super::{
    Cluster, Kind,
    account::AccountObject,
    index::Item,
    object::{ControllerSpec, Object},
    reader::{
        ApiRead, ObjectReader, Overdue, Payload, ReadQuota, ReadSettings, RequestClass,
        outcome_label,
    },
};
use crate::{
    credentials::{
        Fingerprinter, PullSecret, Read, ReadPurpose, SecretStore, StoreError, StoredAccount,
        namespace_tenant,
    },
    metrics,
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
        let breaker = cluster.requests.breaker(RequestClass::Read);
        let quota = ReadQuota::new();
        let budget = cluster.budget.clone();
        Arc::new(Self {
            cluster: cluster.clone(),
            secrets: ObjectReader::new(settings, breaker.clone(), quota.clone(), budget.clone()),
            service_accounts: ObjectReader::new(settings, breaker, quota, budget),
            fingerprinter,
            annotation_keys: annotation_keys.into(),
        })
    }

    pub(super) fn annotation_keys(&self) -> &[String] {
        &self.annotation_keys
    }

    /// Makes the next use of a Secret or ServiceAccount read it again.
    pub(super) fn invalidate(&self, kind: Kind, namespace: &str, name: &str) {
        match kind {
            Kind::Secret => self.secrets.invalidate(namespace, name),
            Kind::ServiceAccount => self.service_accounts.invalidate(namespace, name),
            _ => {}
        }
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
        let query = ApiRead::new(namespace_tenant(namespace), move |last, overdue| {
            let read = location.clone().secret(last, fingerprinter.clone(), overdue);
            read.instrument(location.span())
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
        let query = ApiRead::new(namespace_tenant(namespace), move |_, overdue| {
            let read = location.clone().service_account(annotation_keys.clone(), overdue);
            read.instrument(location.span())
        });
        Box::pin(self.service_accounts.get(namespace, name, purpose, is_watched, query))
    }

    fn is_backlogged(&self) -> bool {
        self.cluster.requests.is_backlogged(RequestClass::Read)
    }
}

impl Payload for Arc<PullSecret> {
    fn weight(&self) -> usize {
        PullSecret::weight(self)
    }
}

impl Payload for Arc<StoredAccount> {
    fn weight(&self) -> usize {
        StoredAccount::weight(self)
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
        overdue: Overdue,
    ) -> Result<Option<Arc<PullSecret>>, StoreError> {
        let stored = match self.watched() {
            Some(Item::Secret(secret)) => Some(*secret),
            _ => self.get::<Object<ControllerSpec>>(&overdue).await?.map(|object| object.secret()),
        };
        let Some(stored) = stored else { return Ok(None) };
        let memory = self.cluster.budget.account(namespace_tenant(&self.namespace));
        match PullSecret::new(&stored, self.full_name(), last, &fingerprinter, memory) {
            Ok(secret) => Ok(Some(secret)),
            Err(exhausted) => Err(StoreError::Overloaded(exhausted.to_string())),
        }
    }

    async fn service_account(
        self,
        annotation_keys: Arc<[String]>,
        overdue: Overdue,
    ) -> Result<Option<Arc<StoredAccount>>, StoreError> {
        if let Some(Item::ServiceAccount(account)) = self.watched() {
            return Ok(Some(account.into()));
        }
        let account = self.get::<AccountObject>(&overdue).await?;
        Ok(account.map(|account| Arc::new(account.stored(&annotation_keys))))
    }

    fn watched(&self) -> Option<Item> {
        let item = self.cluster.watched_item(&self.namespace, self.kind, &self.name);
        item.filter(|item| !matches!(item, Item::Untracked(_)))
    }

    /// Whether a watch would have told of the object if it existed.
    fn is_known_absent(&self) -> bool {
        let Self { cluster, kind, namespace, name } = self;
        cluster.is_watch_up(namespace, *kind) && {
            let index = cluster.index.read();
            index.get(namespace, *kind, name).is_none() && !index.is_incomplete(namespace)
        }
    }

    /// Also asked for what a watch lacks: it may lag, and it never sees a Secret of the wrong type.
    async fn get<T: DeserializeOwned>(&self, overdue: &Overdue) -> Result<Option<T>, StoreError> {
        let Self { cluster, kind, namespace, name } = self;
        let path = format!("/api/v1/namespaces/{namespace}/{}/{name}", kind.resource().plural);
        let object = cluster.requests.get(namespace_tenant(namespace), &path, overdue).await;
        metrics::secret_read(kind.name(), outcome_label(&object));
        match object {
            Err(StoreError::Forbidden) if self.is_known_absent() => Ok(None),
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
