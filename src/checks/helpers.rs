//! Helpers for unit tests.

use std::{sync::Arc, time::Duration};

use crate::{
    cluster::{Cluster, ClusterStore},
    credentials::*,
    image::Endpoint,
    support::Secret,
};

/// With none of the operator's sources.
pub fn keyrings(
    settings: ReadSettings,
    cluster: Option<&Arc<Cluster>>,
    key: &Secret,
) -> (Arc<Keyrings>, Authority) {
    let fingerprinter = Fingerprinter::new(key);
    let sources = Sources::new(Vec::new(), Duration::ZERO, Default::default(), &fingerprinter);
    let store = cluster.map(|cluster| {
        ClusterStore::new(cluster, settings, fingerprinter.clone(), Vec::new())
            as Arc<dyn SecretStore>
    });
    (Keyrings::new(store, sources, fingerprinter), Authorities::for_tests().callers)
}

/// What an inline Docker config may try at `endpoint`.
pub async fn candidates(
    config: String,
    key: &Secret,
    endpoint: Endpoint,
    repository: &str,
    subject: &Subject,
) -> Candidates {
    let (keyrings, authority) = keyrings(ReadSettings::default(), None, key);
    let scope = authority.authorize(Principal::Local, Scope::Inline(config.into()));
    let keyring = keyrings.of(&scope, Reading::Reuse).await.unwrap();
    Candidates::new(
        keyring,
        &[Arc::new(endpoint)],
        &repository.parse().unwrap(),
        subject,
        &Step::Resolve,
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
