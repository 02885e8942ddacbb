//! Secrets, watched workloads and caller review: the only user of `kube`.

mod account;
mod annotations;
mod binding;
mod connect;
mod departures;
mod history;
mod index;
mod interner;
mod kind;
mod list_watch;
mod nodes;
mod object;
mod openshift;
mod platforms;
mod plugin_login;
mod reader;
mod review;
mod split;
mod store;
#[cfg(test)]
mod tests;
mod untracked;
mod watch;
mod workload;

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
    time::Duration,
};

pub use annotations::PolicyText;
pub use binding::Binding;
pub use connect::*;
pub use departures::{DepartureLog, LogPosition};
pub use index::Revision;
use index::{Item, ObjectIndex};
pub use kind::Kind;
use parking_lot::{Mutex, RwLock};
pub use platforms::UNKNOWN_NODES;
pub use plugin_login::{PLUGIN_LOGIN_LIFETIME, PluginLogin, SIGNING_REQUESTS};
pub use reader::ReadSettings;
use reader::Requests;
pub use review::{Permission, Reviewer, User};
pub use store::ClusterStore;
use tokio::sync::watch as channel;
use watch::{Watch, WatchHealth};

use crate::{
    credentials::{PodScope, TokenSource},
    image::{
        Failure, Reason,
        pod::{EarlierPods, Placement, RevisionKey},
    },
    metrics,
    support::{Moment, excerpt},
    sync::budget::{Budget, Tenant},
};

/// How long a call waits for the first lists, which take a moment after each start.
const FIRST_LIST_TIMEOUT: Duration = Duration::from_secs(5);
/// How long admission waits for them, which must leave it time for the registry.
const ADMISSION_LIST_TIMEOUT: Duration = Duration::from_secs(2);
/// An API server that hangs must not keep a daemon that can answer other calls out of service.
const MAX_UNREADY: Duration = Duration::from_secs(60);
/// How long a call waits for a workload that was created just now to come down the watch.
const WATCH_LAG_TIMEOUT: Duration = Duration::from_millis(250);

/// What is watched, and in which namespaces.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Empty is all.
    pub namespaces: Vec<String>,
    pub watch_workloads: bool,
    pub watch_secrets: bool,
    pub watch_nodes: bool,
}

/// The API server, and an index of what is watched there.
pub struct Cluster {
    client: kube::Client,
    requests: Arc<Requests>,
    budget: Arc<Budget>,
    /// Those of one kind are adjacent.
    watches: Vec<Watch>,
    /// Of each of `watches`.
    health: channel::Sender<Vec<WatchHealth>>,
    /// Why the last request of each of `watches` failed, until a page is listed.
    list_errors: Mutex<BTreeMap<u32, String>>,
    index: RwLock<ObjectIndex>,
    departures: Mutex<Weak<DepartureLog>>,
    changes: channel::Sender<()>,
    /// In Unix seconds.
    started: u64,
}

impl Cluster {
    pub fn new(client: kube::Client, settings: &Settings, budget: Arc<Budget>) -> Arc<Self> {
        let watches = Watch::all(settings);
        Arc::new(Self {
            requests: Requests::new(client.clone()),
            client,
            health: channel::Sender::new(vec![WatchHealth::NeverListed; watches.len()]),
            watches,
            list_errors: Mutex::default(),
            departures: Mutex::default(),
            index: RwLock::new(ObjectIndex::new(budget.usage().limit)),
            budget,
            changes: channel::Sender::new(()),
            started: Moment::now().micros() / 1_000_000,
        })
    }

    pub fn token_source(&self) -> Arc<dyn TokenSource> {
        self.requests.clone()
    }

    /// Whether the first lists are under way and going well, so that another replica would answer better.
    pub fn is_listing(&self) -> bool {
        self.health.borrow().contains(&WatchHealth::NeverListed)
            && self.list_errors.lock().is_empty()
            && Moment::now().micros() / 1_000_000 < self.started + MAX_UNREADY.as_secs()
    }

    /// Completes once every watch has been listed or forbidden, after which the index can be trusted.
    pub async fn listed(&self) {
        _ = self
            .health
            .subscribe()
            .wait_for(|health| !health.contains(&WatchHealth::NeverListed))
            .await;
    }

    pub async fn check_listed(&self) -> Result<(), Failure> {
        if !self.watches.iter().any(|watch| watch.kind == Kind::Pod) {
            return Err(Reason::NoCluster.because("workloads are not watched (--no-watch)"));
        }
        let listed = tokio::time::timeout(FIRST_LIST_TIMEOUT, self.listed()).await;
        let because = |message: &str| Reason::ClusterUnavailable.because(message);
        listed.map_err(|_| match self.list_errors.lock().values().next() {
            Some(error) => because(&format!("workloads cannot be listed: {error}")),
            None => Failure {
                retry_after: Some(Duration::from_secs(1)),
                ..because("workloads have not been listed yet")
            },
        })
    }

    /// Why the bindings of the wanted namespaces may be incomplete.
    pub fn blind_spots(&self, is_wanted: impl Fn(&str) -> bool) -> Vec<String> {
        let left_out = |namespace: &str| {
            format!("{namespace} has so many untracked objects that some of them have no binding")
        };
        let incomplete = Vec::from_iter(
            self.index.read().incomplete().filter(|namespace| is_wanted(namespace)).map(left_out),
        );
        let health = self.health.borrow();
        let watches = self.watches.iter().zip(health.iter()).filter(|(watch, _)| {
            Kind::WORKLOADS.contains(&watch.kind)
                && watch.namespace.as_deref().is_none_or(&is_wanted)
        });
        let describe = |(watch, health): (&Watch, &WatchHealth)| {
            let what = || match &watch.namespace {
                Some(namespace) => format!("{} in {namespace}", watch.kind.resource().plural),
                None => watch.kind.resource().plural,
            };
            match health {
                WatchHealth::Forbidden => Some(format!("RBAC forbids list or watch on {}", what())),
                WatchHealth::Down => {
                    Some(format!("the watch on {} is down, so changes are missing", what()))
                }
                WatchHealth::NeverListed | WatchHealth::Up => None,
            }
        };
        watches.filter_map(describe).chain(incomplete).collect()
    }

    /// Whether there is no such namespace. Each has a `default` ServiceAccount, so this takes no
    /// right to read Namespaces.
    pub fn lacks_namespace(&self, namespace: &str) -> bool {
        self.is_watch_up(namespace, Kind::ServiceAccount)
            && self.index.read().namespace(namespace).is_none()
    }

    pub async fn scope_of(
        &self,
        namespace: &str,
        kind: Kind,
        name: &str,
    ) -> Result<Arc<PodScope>, Failure> {
        let workload = || format!("{} {namespace}/{}", kind.name(), excerpt(name));
        let find = || match &self.index.read().get(namespace, kind, name)?.item {
            Item::Workload(workload) => Some(Ok(workload.template.scope.clone())),
            Item::Untracked(why) => Some(Err(why.failure(&workload()))),
            _ => None,
        };
        if let Some(found) = find() {
            return found;
        }
        self.check_listed().await?;
        let mut changes = self.changes();
        _ = tokio::time::timeout(WATCH_LAG_TIMEOUT, changes.wait_for(|()| find().is_some())).await;
        if let Some(found) = find() {
            return found;
        }
        let workload = workload();
        if self.index.read().is_incomplete(namespace) {
            return Err(Reason::Overloaded.because(format!(
                "{workload} is not known, and its namespace has more objects than are tracked"
            )));
        }
        Err(match self.health_of(namespace, kind) {
            Some(WatchHealth::Forbidden) => Reason::WorkloadNotFound.because(format!(
                "{workload} cannot be seen: the daemon's RBAC needs list and watch on {}",
                kind.resource().plural
            )),
            Some(WatchHealth::Down) => Reason::ClusterUnavailable
                .because(format!("{workload} is not known, and the API server is unavailable")),
            _ => Reason::WorkloadNotFound.because(format!("{workload} was not found")),
        })
    }

    /// Every namespace with anything in it, in order.
    pub fn revisions(&self) -> Vec<(Arc<str>, Revision)> {
        self.index.read().revisions()
    }

    pub fn revision(&self, namespace: &str) -> Revision {
        self.index.read().namespace(namespace).map(|content| content.revision).unwrap_or_default()
    }

    /// In order of position.
    pub fn bindings(&self, namespace: &str) -> Vec<Binding> {
        let index = self.index.read();
        index.namespace(namespace).map(|found| binding::of(namespace, found)).unwrap_or_default()
    }

    /// The log of pods that end, which is written for as long as anyone holds it.
    pub fn departures(&self) -> Arc<DepartureLog> {
        let mut held = self.departures.lock();
        held.upgrade().unwrap_or_else(|| {
            let log = Arc::new(DepartureLog::new(self.budget.account(Tenant::of("departures"))));
            *held = Arc::downgrade(&log);
            log
        })
    }

    /// `Kind/name` of a workload that has `image` with this scope and placement, for a log line.
    pub fn workload_with(
        &self,
        scope: &PodScope,
        image: &str,
        placement: Option<&Placement>,
    ) -> Option<String> {
        let index = self.index.read();
        let namespace = index.namespace(&scope.namespace)?;
        let mut matching = namespace.entries().filter(|(.., entry)| {
            let Item::Workload(workload) = &entry.item else { return false };
            let template = &workload.template;
            template.slots.binary_search_by(|slot| (*slot.image).cmp(image)).is_ok()
                && *template.scope == *scope
                && placement.is_none_or(|placement| template.placement == *placement)
        });
        matching.next().map(|(kind, name, _)| format!("{}/{name}", kind.name()))
    }

    /// What is known of the pods that `revision` has had. Nothing is, where pods are not watched.
    pub async fn earlier_pods(&self, namespace: &str, revision: RevisionKey) -> EarlierPods {
        let is_listing = |kind| self.health_of(namespace, kind) == Some(WatchHealth::NeverListed);
        if is_listing(Kind::Pod) || is_listing(Kind::StatefulSet) {
            _ = tokio::time::timeout(ADMISSION_LIST_TIMEOUT, self.listed()).await;
        }
        let is_blind = matches!(
            self.health_of(namespace, Kind::Pod),
            Some(WatchHealth::NeverListed | WatchHealth::Down)
        );
        let index = self.index.read();
        let content = index.namespace(namespace);
        let images = content.map(|content| content.earlier_images(revision)).unwrap_or_default();
        // A StatefulSet has no pod between one and the next, and this daemon may have started then.
        let is_older_set = || {
            let mut sets = content.into_iter().flat_map(|it| it.workloads(Kind::StatefulSet));
            sets.any(|(set, created)| {
                set.revision == Some(revision) && u64::from(created) < self.started
            })
        };
        let may_have_run_unseen = images.is_empty() && (is_blind || is_older_set());
        EarlierPods { images, may_have_run_unseen }
    }

    /// Roughly the bytes of memory that the index holds.
    pub fn weight(&self) -> usize {
        self.index.read().weight()
    }

    /// Runs every watch, for as long as it is polled.
    pub async fn watch(self: Arc<Self>, store: Arc<ClusterStore>) {
        watch::follow(self, store, false).await;
    }

    /// Fills the index and leaves it at that, which takes no right to watch.
    pub async fn list_once(self: Arc<Self>, store: Arc<ClusterStore>) {
        watch::follow(self, store, true).await;
    }

    pub fn report_metrics(&self) {
        let health = self.health.borrow();
        let watches: Vec<_> = self.watches.iter().zip(health.iter()).collect();
        for of_kind in watches.chunk_by(|a, b| a.0.kind == b.0.kind) {
            metrics::watch_state(
                of_kind[0].0.kind.name(),
                of_kind.iter().all(|(_, health)| **health == WatchHealth::Up),
            );
        }
    }

    pub fn changes(&self) -> channel::Receiver<()> {
        self.changes.subscribe()
    }

    /// An object as its watch last reported it, while that watch is up.
    fn watched_item(&self, namespace: &str, kind: Kind, name: &str) -> Option<Item> {
        let index = self.index.read();
        let entry = index.get(namespace, kind, name)?;
        (self.health.borrow()[entry.stamp.watch as usize] == WatchHealth::Up)
            .then(|| entry.item.clone())
    }

    fn is_watch_up(&self, namespace: &str, kind: Kind) -> bool {
        self.health_of(namespace, kind) == Some(WatchHealth::Up)
    }

    fn health_of(&self, namespace: &str, kind: Kind) -> Option<WatchHealth> {
        let id =
            self.watches.iter().position(|watch| watch.kind == kind && watch.covers(namespace))?;
        Some(self.health.borrow()[id])
    }
}
