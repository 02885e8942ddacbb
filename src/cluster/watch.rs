//! Lists and watches that feed the index.

use std::{pin::pin, sync::Arc, time::Duration};

use futures::StreamExt;
use kube::{
    Api,
    runtime::watcher::{self, Event, watcher},
};
use tokio::task::JoinSet;

use super::{
    Cluster, Kind, Settings,
    index::Stamp,
    object::{ControllerSpec, Object, Spec},
};
use crate::{
    credentials::{Keyrings, PULL_SECRET_TYPES},
    metrics,
    model::pod::PodSpec,
    support::{jittered, root_cause},
};

pub const WATCH_SECONDS: u32 = 60;
/// A page is held whole while it is parsed, and a real Pod is some 10 KiB.
const PAGE_SIZE: u32 = 250;
const FIRST_RETRY: Duration = Duration::from_millis(500);
const SLOWEST_RETRY: Duration = Duration::from_secs(8);
const FORBIDDEN_RETRY: Duration = Duration::from_secs(15);

pub struct Watch {
    pub kind: Kind,
    /// `None` is every namespace.
    pub namespace: Option<String>,
    selector: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Health {
    NeverListed,
    Up,
    /// Listed once, and what was seen then still stands.
    Down,
    Forbidden,
}

impl Watch {
    pub fn all(settings: &Settings) -> Vec<Self> {
        let workloads =
            Kind::WORKLOADS.into_iter().chain([Kind::ServiceAccount]).map(|kind| (kind, None));
        let secrets =
            PULL_SECRET_TYPES.iter().map(|(name, ..)| (Kind::Secret, Some(format!("type={name}"))));
        let kinds = workloads
            .filter(|_| settings.watch_workloads)
            .chain(secrets.filter(|_| settings.watch_secrets));
        let mut namespaces: Vec<_> = settings.namespaces.iter().cloned().map(Some).collect();
        namespaces.sort();
        namespaces.dedup();
        namespaces.resize(namespaces.len().max(1), None);
        let in_each = |(kind, selector): (Kind, Option<String>)| {
            namespaces.iter().map(move |namespace| Self {
                kind,
                namespace: namespace.clone(),
                selector: selector.clone(),
            })
        };
        kinds.flat_map(in_each).collect()
    }

    pub fn covers(&self, namespace: &str) -> bool {
        self.namespace.as_deref().is_none_or(|watched| watched == namespace)
    }
}

impl Cluster {
    /// Runs every watch, for as long as it is polled.
    pub async fn watch(self: Arc<Self>, keyrings: Arc<Keyrings>) {
        let mut tasks = JoinSet::new();
        for (id, watch) in self.watches.iter().enumerate() {
            let follower = Follower {
                cluster: self.clone(),
                keyrings: keyrings.clone(),
                kind: watch.kind,
                id,
            };
            match watch.kind {
                Kind::Pod => tasks.spawn(follower.run::<PodSpec>()),
                _ => tasks.spawn(follower.run::<ControllerSpec>()),
            };
        }
        tasks.join_all().await;
    }

    pub fn report_metrics(&self) {
        let health = self.health.borrow();
        let watches: Vec<_> = self.watches.iter().zip(health.iter()).collect();
        for of_kind in watches.chunk_by(|a, b| a.0.kind == b.0.kind) {
            metrics::watch_state(
                of_kind[0].0.kind.name(),
                of_kind.iter().all(|(_, health)| **health == Health::Up),
            );
        }
    }
}

struct Follower {
    cluster: Arc<Cluster>,
    keyrings: Arc<Keyrings>,
    kind: Kind,
    id: usize,
}

impl Follower {
    /// Lists anew after any error. The watcher could resume, but would not say when it had.
    async fn run<S: Spec>(self) {
        let watch = &self.cluster.watches[self.id];
        let (client, resource) = (self.cluster.client.clone(), self.kind.resource());
        let api: Api<Object<S>> = match &watch.namespace {
            Some(namespace) => Api::namespaced_with(client, namespace, &resource),
            None => Api::all_with(client, &resource),
        };
        let mut config = watcher::Config::default().timeout(WATCH_SECONDS).page_size(PAGE_SIZE);
        config.field_selector.clone_from(&watch.selector);
        let mut stamp = Stamp { watch: self.id as u32, list: 0 };
        let (mut retry, mut warned_of) = (FIRST_RETRY, None);
        loop {
            let began = tokio::time::Instant::now();
            let error = self.follow(watcher(api.clone(), config.clone()), &mut stamp).await;
            // A role with list but not watch fails straight after each list, and that is no recovery.
            if began.elapsed() > FORBIDDEN_RETRY
                || error.as_ref().is_none_or(|error| code(error) == Some(410))
            {
                (retry, warned_of) = (FIRST_RETRY, None);
            }
            let is_forbidden = error.as_ref().and_then(code) == Some(403);
            let is_news = warned_of.replace(is_forbidden) != Some(is_forbidden);
            let (kind, namespace) =
                (self.kind.name(), watch.namespace.as_deref().unwrap_or("all namespaces"));
            metrics::watch_error(kind, if is_forbidden { "forbidden" } else { "error" });
            if is_forbidden {
                if is_news {
                    let needs = format!("list and watch on {}", resource.plural);
                    tracing::warn!(
                        kind,
                        namespace,
                        needs,
                        "RBAC forbids this watch; going on without it"
                    );
                }
                stamp.list += 1;
                self.sweep(stamp);
                self.set_health(|_| Health::Forbidden);
            } else {
                if let Some(error) = error.filter(|error| is_news && code(error) != Some(410)) {
                    tracing::warn!(
                        kind,
                        namespace,
                        error = root_cause(&error),
                        "watch failed; retrying"
                    );
                }
                self.set_health(|health| if health == Health::Up { Health::Down } else { health });
            }
            tokio::time::sleep(jittered(
                if is_forbidden { FORBIDDEN_RETRY } else { retry },
                0.5,
                1.0,
            ))
            .await;
            retry = SLOWEST_RETRY.min(retry * 2);
        }
    }

    async fn follow<S: Spec>(
        &self,
        events: impl futures::Stream<Item = Result<Event<Object<S>>, watcher::Error>>,
        stamp: &mut Stamp,
    ) -> Option<watcher::Error> {
        let mut events = pin!(events);
        loop {
            match events.next().await? {
                Ok(Event::Init) => stamp.list += 1,
                Ok(Event::InitApply(object) | Event::Apply(object)) => {
                    let item = object.project(self.kind);
                    if self.cluster.index.write().apply(
                        object.namespace(),
                        self.kind,
                        object.name(),
                        *stamp,
                        item,
                    ) {
                        self.changed(object.namespace(), object.name());
                    }
                }
                Ok(Event::Delete(object)) => {
                    self.cluster.index.write().delete(
                        object.namespace(),
                        self.kind,
                        object.name(),
                        stamp.watch,
                    );
                    self.changed(object.namespace(), object.name());
                }
                Ok(Event::InitDone) => {
                    self.sweep(*stamp);
                    self.set_health(|_| Health::Up);
                }
                Err(error) => return Some(error),
            }
        }
    }

    fn sweep(&self, latest: Stamp) {
        let vanished = self.cluster.index.write().sweep(latest);
        for (namespace, name) in vanished {
            self.changed(&namespace, &name);
        }
    }

    fn changed(&self, namespace: &str, name: &str) {
        match self.kind {
            Kind::Secret => self.keyrings.forget_secret(namespace, name),
            Kind::ServiceAccount => self.keyrings.forget_service_account(namespace, name),
            _ => {}
        }
        self.cluster.changes.send_replace(());
    }

    fn set_health(&self, update: impl FnOnce(Health) -> Health) {
        self.cluster.health.send_modify(|health| health[self.id] = update(health[self.id]));
    }
}

fn code(error: &watcher::Error) -> Option<u16> {
    use watcher::Error::{InitialListFailed, WatchError, WatchFailed, WatchStartFailed};
    match error {
        InitialListFailed(kube::Error::Api(status))
        | WatchStartFailed(kube::Error::Api(status))
        | WatchFailed(kube::Error::Api(status))
        | WatchError(status) => Some(status.code),
        _ => None,
    }
}
