//! Fetches each bound image with its own workload's credentials, ahead of admission, and tells what
//! has become of each binding.

mod agenda;
mod attempt;
mod export;
mod filter;
mod inventory;
mod policy;
mod progress;
mod queue;
mod roster;
mod runnable;
mod shared;
mod target;
#[cfg(test)]
#[cfg(target_os = "linux")]
mod tests;
pub mod thread;
mod triggers;
mod window;

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use agenda::Agenda;
pub use filter::Filter;
pub use inventory::{Entry, Status};
use parking_lot::RwLock;
use queue::Queue;
use roster::Roster;
pub use shared::SharedList;
use target::{Goal, Held};
use tokio::{
    sync::{OnceCell, watch},
    task::JoinSet,
    time::Instant,
};

use crate::{
    cache::{Cache, tier::Turn},
    cluster::Cluster,
    credentials::{Authority, PodScope, Principal, Scope},
    image::ImageRef,
    resolver::{Request, Resolver},
    sync::WeakMap,
};

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub ttl: Duration,
    /// The most look-ups a second at one registry, whatever it would allow.
    pub ceiling: Option<u32>,
}

pub struct Warmer {
    settings: Settings,
    authority: Authority,
    cluster: Arc<Cluster>,
    resolver: Arc<Resolver>,
    cache: Arc<Cache>,
    rosters: RwLock<HashMap<Arc<str>, Arc<Roster>>>,
    agenda: Agenda,
    /// This replica's turn at an image, so that only the first replica pays for the pull.
    turns: WeakMap<ImageRef, OnceCell<Option<Turn>>>,
    /// By namespace and revision.
    lists: WeakMap<(Arc<str>, u64), SharedList>,
    news: watch::Sender<()>,
    is_running: AtomicBool,
    /// Whether each binding of the first lists has its target.
    is_reconciled: AtomicBool,
    started: Instant,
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
            agenda: Agenda::new(Queue::new(resolver.warming_concurrency(), settings.ceiling)),
            settings,
            authority,
            cluster,
            resolver,
            cache,
            rosters: RwLock::default(),
            turns: WeakMap::default(),
            lists: WeakMap::default(),
            news: watch::Sender::new(()),
            is_running: AtomicBool::new(false),
            is_reconciled: AtomicBool::new(false),
            started: Instant::now(),
        })
    }

    /// Keeps the cluster's bindings warm, for as long as it is polled.
    pub async fn run(self: Arc<Self>) {
        self.is_running.store(true, Ordering::Release);
        self.cluster.listed().await;
        tokio::join!(
            self.follow_bindings(),
            self.follow_invalidations(),
            self.follow_platforms(),
            self.dispatch(),
            self.log_progress()
        );
    }

    /// Changes whenever a look-up finds something new, in any namespace.
    pub fn news(&self) -> watch::Receiver<()> {
        self.news.subscribe()
    }

    /// Changes whenever one does in this namespace.
    pub fn news_of(&self, namespace: &str) -> u64 {
        self.roster(namespace).map_or(0, |roster| roster.news())
    }

    async fn dispatch(self: &Arc<Self>) {
        let mut attempts = JoinSet::new();
        loop {
            tokio::select! {
                (target, ticket) = self.agenda.next() => {
                    attempts.spawn(self.clone().attempt(target, ticket));
                }
                Some(ended) = attempts.join_next() => {
                    // Its place in the queue would be lost for good.
                    if let Err(Ok(panic)) = ended.map_err(|error| error.try_into_panic()) {
                        std::panic::resume_unwind(panic);
                    }
                }
            }
        }
    }

    fn roster(&self, namespace: &str) -> Option<Arc<Roster>> {
        self.rosters.read().get(namespace).cloned()
    }

    fn all_rosters(&self) -> Vec<Arc<Roster>> {
        self.rosters.read().values().cloned().collect()
    }

    fn request(&self, scope: &Arc<PodScope>) -> Request {
        self.resolver
            .request(self.authority.authorize(Principal::Warmer, Scope::Pod(scope.clone())))
    }

    /// With the credentials that it was read with. Asks nobody, and leaves no trace in the cache.
    fn would_hit(&self, goal: &Goal, held: &Held) -> bool {
        match held {
            Held::Static => true,
            Held::Cached { proved, grant_handle } => {
                proved.elapsed() < self.settings.ttl
                    && self.cache.holds(grant_handle)
                    && !self.is_invalidated(goal, *proved)
            }
            Held::Lost => false,
        }
    }

    fn is_invalidated(&self, goal: &Goal, since: Instant) -> bool {
        let may_be = self.cache.invalidations().borrow().is_some_and(|latest| latest >= since);
        may_be
            && goal.image().is_some_and(|image| {
                self.cache.is_invalidated(image.repository(), &goal.subject(&image), since)
            })
    }
}
