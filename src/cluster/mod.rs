//! Secrets, watched workloads and caller review: the only user of `kube`.

mod connect;
mod index;
mod kind;
mod object;
mod review;
mod store;
#[cfg(test)]
mod tests;
mod watch;

use std::{sync::Arc, time::Duration};

pub use connect::*;
pub use index::{Binding, Revision};
use index::{Index, Item};
pub use kind::Kind;
use parking_lot::RwLock;
pub use review::{Permission, Reviewer, User};
use tokio::sync::{Semaphore, watch as channel};
use watch::{Health, Watch};

use crate::{
    credentials::PodScope,
    model::{Failure, Reason},
    support::excerpt,
};

const READ_CONCURRENCY: usize = 64;
/// How long a call waits for the first lists, which take a moment after each start.
const FIRST_LIST_PATIENCE: Duration = Duration::from_secs(5);
/// How long it waits for a workload that was created just now to come down the watch.
const WATCH_LAG_PATIENCE: Duration = Duration::from_millis(250);

#[derive(Clone, Debug)]
pub struct Settings {
    /// Empty is all.
    pub namespaces: Vec<String>,
    pub watch_workloads: bool,
    pub watch_secrets: bool,
}

pub struct Cluster {
    client: kube::Client,
    read_slots: Semaphore,
    reads: store::Reads,
    /// Those of one kind are adjacent.
    watches: Vec<Watch>,
    /// Of each of `watches`.
    health: channel::Sender<Vec<Health>>,
    index: RwLock<Index>,
    changes: channel::Sender<()>,
}

impl Cluster {
    pub fn new(client: kube::Client, settings: &Settings) -> Arc<Self> {
        let watches = Watch::all(settings);
        Arc::new(Self {
            client,
            read_slots: Semaphore::new(READ_CONCURRENCY),
            reads: store::Reads::default(),
            health: channel::Sender::new(vec![Health::NeverListed; watches.len()]),
            watches,
            index: RwLock::default(),
            changes: channel::Sender::new(()),
        })
    }

    /// Completes once every watch has been listed or forbidden, after which the index can be trusted.
    pub async fn listed(&self) {
        _ = self.health.subscribe().wait_for(|health| !health.contains(&Health::NeverListed)).await;
    }

    pub async fn check_listed(&self) -> Result<(), Failure> {
        if !self.watches.iter().any(|watch| watch.kind == Kind::Pod) {
            return Err(Reason::NoCluster.because("workloads are not watched (--no-watch)"));
        }
        let listed = tokio::time::timeout(FIRST_LIST_PATIENCE, self.listed()).await;
        listed.map_err(|_| Reason::ClusterUnavailable.because("workloads have not been listed yet"))
    }

    pub async fn scope_of(
        &self,
        namespace: &str,
        kind: Kind,
        name: &str,
    ) -> Result<Arc<PodScope>, Failure> {
        let find = || match self.index.read().get(namespace, kind, name) {
            Some((_, Item::Workload(workload))) => Some(workload.template.scope.clone()),
            _ => None,
        };
        if let Some(scope) = find() {
            return Ok(scope);
        }
        self.check_listed().await?;
        let mut changes = self.changes();
        _ = tokio::time::timeout(WATCH_LAG_PATIENCE, changes.wait_for(|()| find().is_some())).await;
        let workload = format!("{} {namespace}/{}", kind.name(), excerpt(name));
        find().ok_or_else(|| match self.health_of(namespace, kind) {
            Some(Health::Forbidden) => Reason::WorkloadNotFound.because(format!(
                "{workload} cannot be seen: the daemon's RBAC needs list and watch on {}",
                kind.resource().plural
            )),
            Some(Health::Down) => Reason::ClusterUnavailable
                .because(format!("{workload} is not known, and the API server is unavailable")),
            _ => Reason::WorkloadNotFound.because(format!("{workload} was not found")),
        })
    }

    /// Every namespace with anything in it, in order.
    pub fn revisions(&self) -> Vec<(Arc<str>, Revision)> {
        self.index.read().revisions()
    }

    pub fn bindings(&self, namespace: &str) -> Vec<Binding> {
        self.index.read().bindings(namespace)
    }

    pub fn changes(&self) -> channel::Receiver<()> {
        self.changes.subscribe()
    }

    /// An object as its watch last reported it, while that watch is up.
    fn watched_item(&self, namespace: &str, kind: Kind, name: &str) -> Option<Item> {
        let (stamp, item) = self.index.read().get(namespace, kind, name)?.clone();
        (self.health.borrow()[stamp.watch as usize] == Health::Up).then_some(item)
    }

    fn is_watch_up(&self, namespace: &str, kind: Kind) -> bool {
        self.health_of(namespace, kind) == Some(Health::Up)
    }

    fn health_of(&self, namespace: &str, kind: Kind) -> Option<Health> {
        let id =
            self.watches.iter().position(|watch| watch.kind == kind && watch.covers(namespace))?;
        Some(self.health.borrow()[id])
    }
}
