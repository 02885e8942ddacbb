//! Lists and watches that feed the index.

use std::{pin::pin, sync::Arc, time::Duration};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use futures::{Stream, StreamExt, TryStreamExt};
use http::StatusCode;
use kube::api::WatchEvent;
use parking_lot::Mutex;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, sleep_until, timeout},
};

pub use super::list_watch::WATCH_SECONDS;
use super::{
    Cluster, ClusterStore, DepartureLog, Kind, Settings,
    account::AccountObject,
    index::{IndexedObject, Item, Stamp},
    list_watch::{LARGE_OBJECTS, ListWatch, ListedObject, NextEvent, WatchError, ends_list},
    nodes::{NodeObject, RuntimeClass},
    object::{ControllerSpec, Object, Watched, names},
    untracked::Untracked,
    workload::Workload,
};
use crate::{
    credentials::{DenialGrace, PULL_SECRET_TYPES},
    image::pod::PodSpec,
    metrics,
    support::jittered,
    sync::FairQueue,
};

const FIRST_RETRY: Duration = Duration::from_millis(500);
const SLOWEST_RETRY: Duration = Duration::from_secs(8);
const SLOWEST_FORBIDDEN_RETRY: Duration = Duration::from_secs(15);
/// It has no jitter of its own, since each delay is first capped by the kind of error.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(FIRST_RETRY)
    .with_max_delay(SLOWEST_FORBIDDEN_RETRY)
    .without_max_times();
const SLOWEST_RELIST: Duration = Duration::from_secs(300);
/// A proxy that drops the request for a streaming list leaves a plain watch, which just falls silent.
const STREAM_IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// An API server that has just started refuses everyone until it has read its RBAC rules.
const DENIAL_GRACE: DenialGrace = DenialGrace::new(Duration::from_secs(20));
/// A watch that stayed open this long was sound, however it ended.
const SOUND_WATCH: Duration = Duration::from_secs(10);
/// The least time between two log lines about one watch's untracked objects.
const UNTRACKED_LOG_INTERVAL: Duration = Duration::from_secs(60);

/// One kind of object to list and watch, in one namespace or all.
pub struct Watch {
    pub kind: Kind,
    /// `None` is every namespace.
    pub namespace: Option<String>,
    selector: Option<String>,
}

/// How far what a watch has delivered can be relied on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WatchHealth {
    NeverListed,
    Up,
    /// Listed once, and what was seen then is still used.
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
        let mut watches: Vec<_> = kinds.flat_map(in_each).collect();
        if settings.watch_nodes {
            let kinds = [Kind::Node, Kind::RuntimeClass];
            watches.extend(kinds.map(|kind| Self { kind, namespace: None, selector: None }));
        }
        watches
    }

    pub fn covers(&self, namespace: &str) -> bool {
        self.namespace.as_deref().is_none_or(|watched| watched == namespace)
    }
}

/// Runs every watch of `cluster`, or only its first list.
pub(super) async fn follow(cluster: Arc<Cluster>, store: Arc<ClusterStore>, lists_once: bool) {
    let mut tasks = JoinSet::new();
    let large_objects = Arc::new(FairQueue::new(LARGE_OBJECTS));
    for (id, Watch { kind, namespace, selector }) in cluster.watches.iter().enumerate() {
        let reflector = Reflector {
            list_watch: ListWatch::new(
                cluster.client.clone(),
                *kind,
                namespace.as_deref(),
                selector.clone(),
                large_objects.clone(),
            ),
            cluster: cluster.clone(),
            store: store.clone(),
            kind: *kind,
            stamp: Stamp { watch: id as u32, list: 0 },
            position: Checkpoint::Listing(None),
            backoff: BACKOFF.build(),
            grace: DENIAL_GRACE,
            has_warned: false,
            paging_time: None,
            expired_lists: 0,
            untracked_logged_at: Mutex::default(),
        };
        match kind {
            Kind::Pod => tasks.spawn(reflector.run::<Object<PodSpec>>(lists_once)),
            Kind::Node => tasks.spawn(reflector.run::<NodeObject>(lists_once)),
            Kind::RuntimeClass => tasks.spawn(reflector.run::<RuntimeClass>(lists_once)),
            Kind::ServiceAccount => tasks.spawn(reflector.run::<AccountObject>(lists_once)),
            _ => tasks.spawn(reflector.run::<Object<ControllerSpec>>(lists_once)),
        };
    }
    tasks.join_all().await;
}

/// Where to go on from, also after an error.
#[derive(Clone)]
enum Checkpoint {
    /// With the token of the next page, after the first.
    Listing(Option<String>),
    /// With the last resource version seen.
    Watching(String),
    /// The role may list but not watch. Nothing is listed again until a watch is let in.
    WatchForbidden(String),
}

struct Reflector {
    cluster: Arc<Cluster>,
    store: Arc<ClusterStore>,
    list_watch: ListWatch,
    kind: Kind,
    stamp: Stamp,
    position: Checkpoint,
    backoff: ExponentialBackoff,
    /// Runs while every answer is 403.
    grace: DenialGrace,
    has_warned: bool,
    /// What the last paged list took, until the watch that follows it has proved sound.
    paging_time: Option<Duration>,
    /// Paged lists in a row that took longer than the API server keeps its history.
    expired_lists: usize,
    untracked_logged_at: Mutex<Option<Instant>>,
}

impl Reflector {
    async fn run<O: Watched>(mut self, lists_once: bool) {
        while !lists_once || self.health() == WatchHealth::NeverListed {
            let result = match self.position.clone() {
                // A streaming list takes the right to watch.
                Checkpoint::Listing(None) if !lists_once => self.stream_or_list::<O>().await,
                Checkpoint::Listing(token) => self.list::<O>(token).await,
                Checkpoint::Watching(version) => self.watch::<O>(&version).await,
                Checkpoint::WatchForbidden(version) => {
                    let events = self.list_watch.events::<O>(&version).await;
                    events.map(|_| self.position = Checkpoint::Listing(None))
                }
            };
            let Err(error) = result else { continue };
            let slowest = match error.status() {
                Some(StatusCode::FORBIDDEN) => self.meet_denial(),
                _ => self.meet_outage(&error),
            };
            let delay = self.backoff.next().unwrap_or(slowest).min(slowest);
            let delay = jittered(delay, 0.5, 1.0).max(self.relist_delay(&error));
            sleep(delay.max(error.retry_after().unwrap_or_default())).await;
        }
    }

    /// The watch after a streaming list cannot have expired, since the two are one request. An API
    /// server refuses one if it or its etcd is too old, each in its own way, so any failure but
    /// a request to slow down leads to a paged list.
    async fn stream_or_list<O: Watched>(&mut self) -> Result<(), WatchError> {
        let error = match self.streaming_list::<O>().await {
            Ok(events) => {
                let renewal = sleep(Duration::from_secs(WATCH_SECONDS.into()));
                return self.apply_events(events.take_until(renewal)).await;
            }
            Err(error) => error,
        };
        if error.status() == Some(StatusCode::TOO_MANY_REQUESTS) {
            return Err(error);
        }
        tracing::debug!(kind = self.kind.name(), %error, "no streaming list; listing in pages");
        self.list::<O>(None).await
    }

    /// Applies the whole list, and gives the events that follow it.
    async fn streaming_list<O: Watched>(
        &mut self,
    ) -> Result<impl Stream<Item = NextEvent<O>> + use<O>, WatchError> {
        self.stamp.list += 1;
        let mut events = Box::pin(self.list_watch.streaming_list::<O>().await?);
        while let Ok(Some(event)) = timeout(STREAM_IDLE_TIMEOUT, events.next()).await {
            let event = event?;
            let is_last = matches!(&event, WatchEvent::Bookmark(mark) if ends_list(mark));
            let version = self.apply_event(event)?;
            self.cluster.list_errors.lock().remove(&self.stamp.watch);
            if is_last {
                self.paging_time = None;
                self.finish_list(version.unwrap_or_default());
                return Ok(events);
            }
        }
        Err(WatchError::Broken("the streaming list broke off".to_owned()))
    }

    async fn list<O: Watched>(&mut self, token: Option<String>) -> Result<(), WatchError> {
        if token.is_none() {
            self.stamp.list += 1;
            self.paging_time = None;
        }
        let began = Instant::now();
        let page = self.list_watch.page::<O>(token, |object| self.apply(&object)).await?;
        self.grace = DENIAL_GRACE;
        self.cluster.list_errors.lock().remove(&self.stamp.watch);
        *self.paging_time.get_or_insert_default() += began.elapsed();
        if let Some(token) = page.r#continue.filter(|token| !token.is_empty()) {
            self.position = Checkpoint::Listing(Some(token));
            self.backoff = BACKOFF.build();
        } else {
            self.finish_list(page.resource_version);
        }
        Ok(())
    }

    fn finish_list(&mut self, version: String) {
        self.position = Checkpoint::Watching(version);
        // A list does not show the pods that came and went since the watch was lost.
        if let Some(log) = self.departures() {
            log.note_gap();
        }
        self.sweep();
        self.set_health(WatchHealth::Up);
    }

    async fn watch<O: Watched>(&mut self, version: &str) -> Result<(), WatchError> {
        let events = self.list_watch.events::<O>(version).await?;
        self.apply_events(events).await
    }

    async fn apply_events<O: Watched>(
        &mut self,
        events: impl Stream<Item = NextEvent<O>>,
    ) -> Result<(), WatchError> {
        let began = Instant::now();
        let mut events = pin!(events);
        self.grace = DENIAL_GRACE;
        self.set_health(WatchHealth::Up);
        let result = loop {
            let applied = match events.try_next().await {
                Ok(Some(event)) => self.apply_event(event),
                Ok(None) => break Ok(()),
                Err(error) => Err(error),
            };
            match applied {
                Ok(Some(version)) => self.position = Checkpoint::Watching(version),
                Ok(None) => {}
                Err(error) => break Err(error),
            }
        };
        if began.elapsed() > SOUND_WATCH {
            self.backoff = BACKOFF.build();
            self.has_warned = false;
            self.paging_time = None;
            self.expired_lists = 0;
        }
        if result.is_ok() {
            // A proxy that ends each watch at once must not set off a spin.
            sleep_until(began + FIRST_RETRY).await;
        }
        result
    }

    /// Gives the event's resource version.
    fn apply_event<O: Watched>(
        &self,
        event: WatchEvent<ListedObject<O>>,
    ) -> Result<Option<String>, WatchError> {
        match event {
            WatchEvent::Added(object) | WatchEvent::Modified(object) => {
                self.apply(&object);
                Ok(object.meta().resource_version.clone())
            }
            WatchEvent::Deleted(object) => {
                let (namespace, name) = names(object.meta());
                if let Some((log, pod)) = self.pod_to_replace(namespace, name) {
                    log.note(name, &pod, None);
                }
                self.cluster.index.write().delete(namespace, self.kind, name, self.stamp.watch);
                self.changed(namespace, name);
                Ok(object.meta().resource_version.clone())
            }
            WatchEvent::Bookmark(mark) => Ok(Some(mark.metadata.resource_version)),
            WatchEvent::Error(status) => Err(WatchError::reported(&status)),
        }
    }

    /// A list that expired before it could be watched is likely to do so again. The next one waits
    /// as long as that one took, and twice as long each further time.
    fn relist_delay(&mut self, error: &WatchError) -> Duration {
        let has_expired = error.status() == Some(StatusCode::GONE);
        let Some(took) = self.paging_time.take_if(|_| has_expired) else { return Duration::ZERO };
        let backoff = BACKOFF.with_min_delay(took.max(FIRST_RETRY)).with_max_delay(SLOWEST_RELIST);
        let delay = backoff.build().nth(self.expired_lists).unwrap_or(SLOWEST_RELIST);
        self.expired_lists += 1;
        tracing::warn!(
            kind = self.kind.name(),
            namespace = self.namespace().unwrap_or("all namespaces"),
            list_seconds = took.as_secs(),
            retry_seconds = delay.as_secs(),
            "the list expired before it could be watched; changes are missed until the next one"
        );
        delay
    }

    /// Forgets what was listed if the denial lasts. Gives the longest wait before the next try.
    fn meet_denial(&mut self) -> Duration {
        let kind = self.kind.name();
        metrics::watch_error(kind, "forbidden");
        self.grace.note_403();
        match self.health() {
            WatchHealth::Up | WatchHealth::Down if !self.grace.is_over() => {
                self.set_health(WatchHealth::Down);
                return SLOWEST_RETRY;
            }
            WatchHealth::Forbidden => {}
            WatchHealth::NeverListed | WatchHealth::Up | WatchHealth::Down => {
                let namespace = self.namespace().unwrap_or("all namespaces");
                let needs = format!("list and watch on {}", self.kind.resource().plural);
                tracing::warn!(
                    kind,
                    namespace,
                    needs,
                    "RBAC forbids this watch; going on without it"
                );
            }
        }
        self.position = match &self.position {
            Checkpoint::Listing(_) => Checkpoint::Listing(None),
            Checkpoint::Watching(version) | Checkpoint::WatchForbidden(version) => {
                Checkpoint::WatchForbidden(version.clone())
            }
        };
        self.stamp.list += 1;
        self.sweep();
        self.set_health(WatchHealth::Forbidden);
        SLOWEST_FORBIDDEN_RETRY
    }

    /// Keeps what was listed. Gives the longest wait before the next try.
    fn meet_outage(&mut self, error: &WatchError) -> Duration {
        let (kind, status) = (self.kind.name(), error.status());
        metrics::watch_error(kind, "error");
        self.grace = DENIAL_GRACE;
        // 410 says that the token or version has expired, and 504 may say that it lies in the future.
        let is_lost = match (&self.position, error) {
            _ if status == Some(StatusCode::GONE) => true,
            (Checkpoint::Listing(_), _) => status == Some(StatusCode::BAD_REQUEST),
            (_, WatchError::Undecodable) => true,
            _ => status == Some(StatusCode::GATEWAY_TIMEOUT),
        };
        if is_lost {
            self.position = Checkpoint::Listing(None);
        }
        if !matches!(status, Some(StatusCode::GONE | StatusCode::TOO_MANY_REQUESTS)) {
            self.cluster.list_errors.lock().insert(self.stamp.watch, error.to_string());
            // Wakes whoever waits for a first list.
            self.cluster.health.send_modify(|_| {});
            if !std::mem::replace(&mut self.has_warned, true) {
                let namespace = self.namespace().unwrap_or("all namespaces");
                tracing::warn!(kind, namespace, error = %error, "watch failed; retrying");
            }
        }
        if self.health() == WatchHealth::Up {
            self.set_health(WatchHealth::Down);
        }
        SLOWEST_RETRY
    }

    fn apply<O: Watched>(&self, object: &ListedObject<O>) {
        let (namespace, name) = names(object.meta());
        let created = object.meta().creation_timestamp.as_ref();
        let entry = IndexedObject {
            item: match object {
                ListedObject::Whole(object) => {
                    object.project(self.kind, self.store.annotation_keys())
                }
                ListedObject::Untracked(_, why) => Item::Untracked(*why),
            },
            stamp: self.stamp,
            created: created.and_then(|time| time.0.as_second().try_into().ok()).unwrap_or(0),
        };
        if let Some((log, before)) = self.pod_to_replace(namespace, name) {
            // A short pod's first status with a digest may be its last.
            let finished = match object {
                ListedObject::Whole(object) => object.finished_pod(self.kind),
                ListedObject::Untracked(..) => None,
            };
            let now = if let Item::Workload(pod) = &entry.item { Some(&**pod) } else { None };
            log.note(name, &before, finished.as_ref().or(now));
            if let Some(finished) = &finished {
                log.note(name, finished, None);
            }
        }
        let applied = self.cluster.index.write().apply(namespace, self.kind, name, entry);
        if applied.has_changed {
            self.changed(namespace, name);
        }
        if let Some(why) = applied.untracked {
            // The index cannot tell whether such a Secret has changed.
            self.store.invalidate(self.kind, namespace, name);
            self.report_untracked(namespace, name, why);
        }
    }

    /// `None` unless this watches pods, and somebody reads the log.
    fn departures(&self) -> Option<Arc<DepartureLog>> {
        if self.kind == Kind::Pod { self.cluster.departures.lock().upgrade() } else { None }
    }

    /// The log, with the pod that the index has under this name, unless that has ended already.
    fn pod_to_replace(
        &self,
        namespace: &str,
        name: &str,
    ) -> Option<(Arc<DepartureLog>, Arc<Workload>)> {
        let log = self.departures()?;
        let index = self.cluster.index.read();
        match &index.get(namespace, self.kind, name)?.item {
            Item::Workload(pod) if !pod.template.slots.is_empty() => Some((log, pod.clone())),
            _ => None,
        }
    }

    fn report_untracked(&self, namespace: &str, name: &str, why: Untracked) {
        let kind = self.kind.name();
        metrics::untracked_object(kind, why.label());
        let mut logged_at = self.untracked_logged_at.lock();
        if logged_at.is_none_or(|at| at.elapsed() >= UNTRACKED_LOG_INTERVAL) {
            *logged_at = Some(Instant::now());
            let cause = why.failure(&format!("{kind} {name}")).message;
            tracing::warn!(namespace, cause, "going on without an object");
        }
    }

    fn sweep(&self) {
        let vanished = self.cluster.index.write().sweep(self.namespace(), self.kind, self.stamp);
        for (namespace, name) in vanished {
            self.changed(&namespace, &name);
        }
    }

    fn changed(&self, namespace: &str, name: &str) {
        self.store.invalidate(self.kind, namespace, name);
        self.cluster.changes.send_replace(());
    }

    fn namespace(&self) -> Option<&str> {
        self.cluster.watches[self.stamp.watch as usize].namespace.as_deref()
    }

    fn health(&self) -> WatchHealth {
        self.cluster.health.borrow()[self.stamp.watch as usize]
    }

    fn set_health(&self, new: WatchHealth) {
        self.cluster.health.send_if_modified(|health| {
            std::mem::replace(&mut health[self.stamp.watch as usize], new) != new
        });
    }
}
