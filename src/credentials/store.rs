//! Where Secrets and ServiceAccounts come from.

use futures::future::BoxFuture;

use super::Dialect;
use crate::support::Secret;

/// The two Secret types that the kubelet reads, each with its data key.
pub const PULL_SECRET_TYPES: [(&str, &str, Dialect); 2] = [
    ("kubernetes.io/dockerconfigjson", ".dockerconfigjson", Dialect::ConfigJson),
    ("kubernetes.io/dockercfg", ".dockercfg", Dialect::Dockercfg),
];

/// `Ok(None)` means that there is no such object.
pub type Stored<'a, T> = BoxFuture<'a, Result<Option<T>, StoreError>>;

pub trait SecretStore: Send + Sync + 'static {
    fn secret<'a>(&'a self, namespace: &'a str, name: &'a str) -> Stored<'a, StoredSecret>;

    /// The names in the account's `imagePullSecrets`.
    fn service_account<'a>(&'a self, namespace: &'a str, name: &'a str) -> Stored<'a, Vec<String>>;
}

#[derive(Clone, Debug)]
pub struct StoredSecret {
    pub type_name: String,
    /// The value under the key that its type calls for. Empty for any other type.
    pub data: Secret,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum StoreError {
    #[error("forbidden")]
    Forbidden,
    #[error("{0}")]
    Unavailable(String),
}
