//! Logs the jobs that fail, but not so many of one namespace's that they drown the rest.

use std::{
    cmp::Ordering,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use super::job::{JobKey, Task};
use crate::{cluster::Cluster, image::Failure, sync::budget::Tenant};

const LINES_PER_PERIOD: u32 = 100;
const PERIOD: Duration = Duration::from_secs(60);
const MAX_NAMESPACES: u64 = 10_000;

/// Counts each namespace's failures for a period from its first.
pub struct FailureLog(moka::sync::Cache<Tenant, Arc<AtomicU32>>);

impl FailureLog {
    pub fn new() -> Self {
        Self(moka::sync::Cache::builder().max_capacity(MAX_NAMESPACES).time_to_live(PERIOD).build())
    }

    pub fn note(&self, cluster: &Cluster, key: &JobKey, failure: &Failure) {
        let namespace = &key.scope.namespace;
        let earlier = self.0.get_with(Tenant::of(namespace), Arc::default).fetch_add(1, Relaxed);
        match earlier.cmp(&LINES_PER_PERIOD) {
            Ordering::Less => log(cluster, key, failure),
            Ordering::Equal => tracing::info!(
                namespace,
                "more images fail than are logged in a minute; imgmeta bindings lists them all"
            ),
            Ordering::Greater => {}
        }
    }
}

fn log(cluster: &Cluster, key: &JobKey, failure: &Failure) {
    let namespace = &key.scope.namespace;
    let reason = failure.reason.as_str();
    // What is no reference may hold a password.
    let image = key.image().map(|image| image.to_string());
    match &key.task {
        Task::Pull { placement, .. } => {
            let workload = cluster.workload_with(&key.scope, &key.image, Some(placement));
            tracing::info!(namespace, workload, image, reason, error = %failure, "cannot warm an image");
        }
        Task::Verify => {
            tracing::info!(namespace, image, reason, error = %failure, "cannot verify an image");
        }
        Task::Select { .. } => {
            let workload = cluster.workload_with(&key.scope, &key.image, None);
            tracing::info!(namespace, workload, image, reason, error = %failure, "cannot apply a tag policy");
        }
    }
}
