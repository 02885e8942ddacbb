//! Helpers for unit tests.

use std::{sync::Arc, time::Duration};

use crate::{
    cluster::{Cluster, ClusterStore, ReadSettings},
    credentials::*,
    image::Endpoint,
    support::Secret,
};

/// With none of the operator's sources.
pub fn keyrings(store: Option<Arc<ClusterStore>>, key: &Secret) -> (Arc<Keyrings>, Authority) {
    let fingerprinter = Fingerprinter::new(key);
    let sources = Sources::new(Vec::new(), Duration::ZERO, Default::default(), &fingerprinter);
    let store = store.map(|store| store as Arc<dyn SecretStore>);
    (Keyrings::new(store, sources, fingerprinter), Authorities::for_tests().callers)
}

/// It keeps no annotation of a ServiceAccount.
pub fn store(cluster: &Arc<Cluster>, settings: ReadSettings) -> Arc<ClusterStore> {
    ClusterStore::new(cluster, settings, Fingerprinter::new(&Secret::default()), Vec::new())
}

/// What an inline Docker config may try at `endpoint`.
pub async fn candidates(
    config: String,
    key: &Secret,
    endpoint: Endpoint,
    repository: &str,
    subject: &Subject,
) -> Candidates {
    let (keyrings, authority) = keyrings(None, key);
    let scope = authority.authorize(Principal::Local, Scope::Inline(config.into()));
    let keyring = keyrings.of(&scope, Reading::Reuse).await.unwrap();
    Candidates::new(
        keyring,
        &[Arc::new(endpoint)],
        &repository.parse().unwrap(),
        subject,
        &Step::Resolve { failed_pulls: 0 },
    )
    .unwrap()
}

/// The rows of `tests/cases/NAME.jsonl`: inputs with a reference implementation's answers.
pub fn cases(name: &str) -> Vec<serde_json::Value> {
    let path = format!("{}/tests/cases/{name}.jsonl", env!("CARGO_MANIFEST_DIR"));
    let text = std::fs::read_to_string(path).unwrap();
    let rows: Vec<_> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(!rows.is_empty(), "{name} has no cases");
    rows
}
