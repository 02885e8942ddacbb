//! Whose credentials a look-up uses.

use std::{fmt, sync::Arc};

use bytes::Bytes;

/// Whose credentials a look-up may use.
#[derive(Clone)]
pub enum Scope {
    /// No pull secrets.
    None,
    /// The content of a Docker config.
    Inline(Bytes),
    Pod(Arc<PodScope>),
}

/// Names only.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PodScope {
    pub namespace: String,
    pub service_account: String,
    pub pull_secrets: Vec<String>,
    /// Whether the ServiceAccount's pull secrets stand in for an empty list of the pod's own.
    pub inherits_pull_secrets: bool,
}

impl PodScope {
    pub fn new(namespace: String, service_account: String, pull_secrets: Vec<String>) -> Self {
        let service_account =
            if service_account.is_empty() { "default".to_owned() } else { service_account };
        // The ServiceAccount admission plugin copies the account's list only into a pod that has none.
        let inherits_pull_secrets = pull_secrets.is_empty();
        Self { namespace, service_account, pull_secrets, inherits_pull_secrets }
    }

    /// An account's pull secrets are copied when a pod is created, and never afterwards.
    pub fn for_existing_pod(self) -> Self {
        Self { inherits_pull_secrets: false, ..self }
    }
}

impl Scope {
    pub fn namespace(&self) -> Option<&str> {
        match self {
            Self::Pod(pod) => Some(&pod.namespace),
            Self::None | Self::Inline(_) => None,
        }
    }
}

impl fmt::Debug for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => f.write_str("None"),
            Self::Inline(_) => f.write_str("Inline([redacted])"),
            Self::Pod(pod) => pod.fmt(f),
        }
    }
}

/// Whether Kubernetes could have an object of this name. Nothing else may reach a URL path.
pub fn is_object_name(name: &str) -> bool {
    let is_word = |b: &u8| matches!(b, b'a'..=b'z' | b'0'..=b'9');
    let bytes = name.as_bytes();
    bytes.len() <= 253
        && bytes.first().is_some_and(is_word)
        && bytes.last().is_some_and(is_word)
        && bytes.iter().all(|b| is_word(b) || matches!(b, b'-' | b'.'))
}

pub fn is_namespace_name(name: &str) -> bool {
    name.len() <= 63 && !name.contains('.') && is_object_name(name)
}
