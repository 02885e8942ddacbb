//! Fetches each bound image with its own workload's credentials, ahead of admission.
//!
//! `triggers` turns the cluster's bindings into `jobs`. The `scheduler` holds each until it is due
//! and its registry's `queue` lets it start. The `worker` then looks it up, and hands it back.

mod failure_log;
mod job;
mod jobs;
mod policy;
mod progress;
mod queue;
mod reader;
mod runnable;
mod scheduler;
#[cfg(test)]
#[cfg(target_os = "linux")]
mod tests;
pub mod thread;
mod timing;
mod triggers;
mod worker;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

pub use job::{JobKey, Outcome, PolicyChoice};
pub use jobs::Jobs;
use queue::{Class, JobQueue};
pub use reader::WorkloadReader;
pub use runnable::{check_runnable, platform_names};
use scheduler::Scheduler;
use tokio::time::sleep;
use triggers::Triggers;
use worker::Worker;

use crate::{cache::Cache, cluster::Cluster, credentials::Authority, resolver::Resolver};

/// Bytes of memory for a job, with its entries in its namespace and in the scheduler.
const JOB_WEIGHT: usize = 450;
const ACCOUNTING_INTERVAL: Duration = Duration::from_secs(1);
/// The share of a grant's life for which renewals may wait for the loads after a restart.
const MAX_DEFERRAL: f64 = 0.1;

/// The flags that warming follows.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub ttl: Duration,
    /// The most look-ups a second at one registry, whatever it would allow.
    pub rate: Option<u32>,
    /// Whether a disk or Valkey may hold what an earlier run has read.
    pub has_tiers: bool,
}

/// Puts the parts of warming together.
pub struct Warmer {
    cluster: Arc<Cluster>,
    reader: Arc<WorkloadReader>,
    jobs: Arc<Jobs>,
    scheduler: Arc<Scheduler>,
    has_tiers: bool,
    is_running: AtomicBool,
}

impl Warmer {
    pub fn new(
        settings: Settings,
        authority: Authority,
        cluster: Arc<Cluster>,
        resolver: Arc<Resolver>,
        cache: Arc<Cache>,
    ) -> Arc<Self> {
        let queue = JobQueue::new(resolver.warming_concurrency(), settings.rate);
        Arc::new(Self {
            cluster,
            reader: Arc::new(WorkloadReader::new(authority, resolver, cache, settings.ttl)),
            jobs: Arc::default(),
            scheduler: Arc::new(Scheduler::new(queue, settings.ttl.mul_f64(MAX_DEFERRAL))),
            has_tiers: settings.has_tiers,
            is_running: AtomicBool::new(false),
        })
    }

    /// Keeps the cluster's bindings warm, for as long as it is polled.
    pub async fn run(self: Arc<Self>) {
        self.is_running.store(true, Ordering::Release);
        self.cluster.listed().await;
        let triggers = Triggers {
            cluster: self.cluster.clone(),
            reader: self.reader.clone(),
            jobs: self.jobs.clone(),
            scheduler: self.scheduler.clone(),
        };
        let worker = Worker::new(
            self.cluster.clone(),
            self.reader.clone(),
            self.jobs.clone(),
            self.scheduler.clone(),
        );
        let first_class = if self.has_tiers { Class::Load } else { Class::Backlog };
        tokio::join!(triggers.run(first_class), worker.run(), progress::log(&self.jobs));
    }

    /// False under `--no-warm`.
    pub fn is_running(&self) -> bool {
        self.is_running.load(Ordering::Acquire)
    }

    pub fn jobs(&self) -> &Jobs {
        &self.jobs
    }

    pub fn reader(&self) -> &WorkloadReader {
        &self.reader
    }

    pub fn report_metrics(&self) {
        progress::report_metrics(&self.jobs, &self.reader, self.scheduler.running());
    }

    /// Tells the budget what the cluster's index and the jobs hold, for as long as it is polled.
    pub async fn account_for_memory(self: Arc<Self>) {
        let mut changes = self.cluster.changes();
        changes.mark_changed();
        while changes.changed().await.is_ok() {
            sleep(ACCOUNTING_INTERVAL).await;
            let jobs: usize = self.jobs.namespaces().iter().map(|jobs| jobs.count()).sum();
            let bytes = self.cluster.weight() + jobs * JOB_WEIGHT;
            self.reader.cache.budget().set_long_lived("workloads", bytes as u64);
        }
    }
}
