//! Fetches each bound image with its own workload's credentials, ahead of admission.

mod pace;
mod status;
mod target;
pub mod thread;

use std::{collections::HashMap, sync::Arc, time::Duration};

use pace::Pace;
use parking_lot::RwLock;
pub use status::Status;
use target::{State, Target};
use tokio::sync::{Semaphore, watch};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    cache::Cache,
    cluster::{Binding, Cluster, Revision},
    credentials::{Authority, PodScope},
    metrics,
    model::ImageRef,
    resolver::Resolver,
    support::WeakMap,
};

/// A rollout's many events are taken together.
const SETTLE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub ttl: Duration,
    /// Per second and registry.
    pub rate: u32,
}

pub struct Warmer {
    settings: Settings,
    authority: Authority,
    cluster: Arc<Cluster>,
    resolver: Arc<Resolver>,
    cache: Arc<Cache>,
    namespaces: RwLock<HashMap<Arc<str>, Namespace>>,
    paces: WeakMap<String, Pace>,
    shares: WeakMap<(String, String), Semaphore>,
    turns: WeakMap<ImageRef, tokio::sync::Mutex<()>>,
    progress: watch::Sender<()>,
}

#[derive(Default)]
struct Namespace {
    revision: Revision,
    targets: HashMap<(Arc<PodScope>, Arc<str>), Running>,
    /// Bindings whose image is no valid reference.
    invalid: usize,
}

/// Dropping it stops the warming.
struct Running {
    target: Arc<Target>,
    bindings: usize,
    _task: AbortOnDropHandle<()>,
}

impl Warmer {
    pub fn new(
        settings: Settings,
        authority: Authority,
        cluster: Arc<Cluster>,
        resolver: Arc<Resolver>,
        cache: Arc<Cache>,
    ) -> Arc<Self> {
        Arc::new(Self {
            settings,
            authority,
            cluster,
            resolver,
            cache,
            namespaces: RwLock::default(),
            paces: WeakMap::default(),
            shares: WeakMap::default(),
            turns: WeakMap::default(),
            progress: watch::Sender::new(()),
        })
    }

    /// Follows the cluster's bindings, for as long as it is polled.
    pub async fn run(self: Arc<Self>) {
        self.cluster.listed().await;
        let mut changes = self.cluster.changes();
        loop {
            let revisions = self.cluster.revisions();
            self.namespaces
                .write()
                .retain(|name, _| revisions.binary_search_by(|(other, _)| other.cmp(name)).is_ok());
            for (name, revision) in revisions {
                self.reconcile(name, revision);
                tokio::task::consume_budget().await;
            }
            if changes.changed().await.is_err() {
                return;
            }
            tokio::time::sleep(SETTLE).await;
            changes.mark_unchanged();
        }
    }

    /// Changes whenever an image has been tried.
    pub fn progress(&self) -> watch::Receiver<()> {
        self.progress.subscribe()
    }

    pub fn report_metrics(&self) {
        let (mut ready, mut pending, mut failing) = (0, 0, 0);
        for namespace in self.namespaces.read().values() {
            failing += namespace.invalid;
            for running in namespace.targets.values() {
                *match *running.target.state.lock() {
                    State::Ready | State::Stale => &mut ready,
                    State::Pending => &mut pending,
                    State::Failing(_) => &mut failing,
                } += running.bindings;
            }
        }
        for (state, count) in [("ready", ready), ("pending", pending), ("failing", failing)] {
            metrics::bindings(state, count);
        }
    }

    fn reconcile(self: &Arc<Self>, name: Arc<str>, revision: Revision) {
        let mut namespaces = self.namespaces.write();
        let namespace = namespaces.entry(name.clone()).or_default();
        let before = std::mem::replace(&mut namespace.revision, revision);
        if before.credentials != revision.credentials {
            namespace.targets.values().for_each(|running| running.target.nudge.notify_one());
        }
        if before.workloads == revision.workloads {
            return;
        }
        namespace.invalid = 0;
        namespace.targets.values_mut().for_each(|running| running.bindings = 0);
        for Binding { scope, image, .. } in self.cluster.bindings(&name) {
            let key = (scope, image);
            if let Some(running) = namespace.targets.get_mut(&key) {
                running.bindings += 1;
            } else if let Ok(image) = key.1.parse() {
                let running = self.start(key.0.clone(), image);
                namespace.targets.insert(key, running);
            } else {
                namespace.invalid += 1;
            }
        }
        namespace.targets.retain(|_, running| running.bindings > 0);
    }

    fn start(self: &Arc<Self>, scope: Arc<PodScope>, image: ImageRef) -> Running {
        let registry = image.repository().registry().to_ascii_lowercase();
        let target = Arc::new(Target {
            share: self.shares.get((scope.namespace.clone(), registry.clone()), || {
                Semaphore::new(pace::CONCURRENCY)
            }),
            pace: self.paces.get(registry, || Pace::new(self.settings.rate)),
            turn: self.turns.get(image.clone(), Default::default),
            scope,
            image,
            state: Default::default(),
            nudge: Default::default(),
        });
        let task = tokio::spawn(self.clone().keep_warm(target.clone()));
        Running { target, bindings: 1, _task: AbortOnDropHandle::new(task) }
    }

    fn target(&self, binding: &Binding) -> Option<Arc<Target>> {
        let namespaces = self.namespaces.read();
        let targets = &namespaces.get(binding.scope.namespace.as_str())?.targets;
        Some(targets.get(&(binding.scope.clone(), binding.image.clone()))?.target.clone())
    }
}
