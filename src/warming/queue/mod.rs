//! Whose look-up starts next, and when. This is the one place where warming is paced.
//!
//! Each registry has a queue with an adaptive limit. Loads from the disk or Valkey ask no registry,
//! so they have a queue apart.

mod counts;
mod rate_limit;
mod registry;
#[cfg(test)]
mod tests;

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use counts::Counts;
use registry::RegistryQueue;
use tokio::time::Instant;

use crate::sync::{Position, Sample, TenantQueues};

/// Over all registries, whose number tenants choose.
const MAX_RUNNING: usize = 256;
const MAX_LOADS: usize = 32;
/// A load reads Secrets, so one namespace's may all hang.
const MAX_LOADS_PER_NAMESPACE: usize = 16;

/// Why a look-up is wanted, which sets its priority.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Keeps a hit.
    Renewal,
    /// A new or changed workload, credential or tag: likely to be admitted soon.
    Changed,
    /// What was there at the start, and retries.
    Backlog,
    /// What was there at the start, to be read from the cache's tiers alone.
    Load,
}

/// The registry that a look-up goes to, and the namespace that it is for.
#[derive(Clone)]
pub struct Route {
    pub registry: Arc<str>,
    pub namespace: Arc<str>,
}

/// Where on its route a look-up waits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Queued {
    pub class: Class,
    position: Position,
}

/// A look-up that has started. It must be handed to [`JobQueue::finish`].
pub struct Run {
    route: Route,
    pub class: Class,
    pub started: Instant,
}

/// What a finished look-up has shown of its registry.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Feedback {
    /// `None` if a cache answered.
    pub sample: Option<Sample>,
    /// How long a namespace that was throttled should wait.
    pub pause: Duration,
}

/// Nothing may start now.
#[derive(Default)]
pub struct NotYet {
    /// When to ask again, unless a push or a finish comes first.
    pub retry_at: Option<Instant>,
}

/// The look-ups that are due, of all registries and namespaces.
pub struct JobQueue<T> {
    concurrency: usize,
    rate: Option<u32>,
    loads: TenantQueues<Arc<str>, T>,
    registries: HashMap<Arc<str>, RegistryQueue<T>>,
    /// The registries that may have something waiting, in turn.
    rotation: VecDeque<Arc<str>>,
    /// At all registries together.
    running: Counts,
}

impl<T> JobQueue<T> {
    /// `concurrency` and `rate`, which is in starts a second, are the most for each registry.
    pub fn new(concurrency: usize, rate: Option<u32>) -> Self {
        Self {
            concurrency,
            rate,
            loads: TenantQueues::default(),
            registries: HashMap::new(),
            rotation: VecDeque::new(),
            running: Counts::default(),
        }
    }

    pub fn running(&self) -> usize {
        self.running.total() + self.loads.running()
    }

    pub fn has_waiting_loads(&self) -> bool {
        self.loads.has_waiting()
    }

    /// Within a namespace the latest change goes first. In other classes it is the lowest `rank`.
    pub fn push(&mut self, route: &Route, class: Class, rank: u32, item: T) -> Queued {
        if class == Class::Load {
            return Queued { class, position: self.loads.push(&route.namespace, rank, item) };
        }
        let new = || RegistryQueue::new(self.concurrency, self.rate);
        let registry = self.registries.entry(route.registry.clone()).or_insert_with(new);
        if !std::mem::replace(&mut registry.is_in_rotation, true) {
            self.rotation.push_back(route.registry.clone());
        }
        Queued { class, position: registry.push(&route.namespace, class, rank, item) }
    }

    pub fn remove(&mut self, route: &Route, queued: Queued) {
        if queued.class == Class::Load {
            self.loads.remove(&route.namespace, queued.position);
        } else if let Some(registry) = self.registries.get_mut(&route.registry) {
            registry.remove(&route.namespace, queued);
        }
    }

    pub fn start(&mut self, now: Instant) -> Result<(T, Run), NotYet> {
        if self.loads.running() < MAX_LOADS
            && let Some((namespace, item)) = self.loads.pop(MAX_LOADS_PER_NAMESPACE, |_| true)
        {
            let route = Route { registry: Arc::default(), namespace };
            return Ok((item, Run { route, class: Class::Load, started: now }));
        }
        let mut not_yet = NotYet::default();
        for _ in 0..self.rotation.len() {
            let Some(name) = self.rotation.pop_front() else { break };
            let Some(registry) = self.registries.get_mut(&name) else { continue };
            let may_start = |namespace: &str| self.running.allows(namespace, MAX_RUNNING);
            let started = registry.start(now, may_start, &mut not_yet);
            registry.is_in_rotation = registry.has_waiting();
            if registry.is_in_rotation {
                self.rotation.push_back(name.clone());
            }
            if let Some((class, namespace, item)) = started {
                self.running.add(&namespace);
                let route = Route { registry: name, namespace };
                return Ok((item, Run { route, class, started: now }));
            }
        }
        Err(not_yet)
    }

    pub fn finish(&mut self, run: &Run, feedback: Feedback) {
        if run.class == Class::Load {
            self.loads.finish(&run.route.namespace);
        } else if let Some(registry) = self.registries.get_mut(&run.route.registry) {
            self.running.remove(&run.route.namespace);
            registry.finish(run, feedback);
        }
    }

    /// Forgets the limits of the registries that have had no work since `time`.
    pub fn forget_idle(&mut self, time: Instant) {
        self.registries.retain(|_, registry| !registry.is_idle_since(time));
    }
}

impl NotYet {
    /// Brings the retry forward to `time`, if that is sooner.
    pub fn retry_by(&mut self, time: Instant) {
        self.retry_at = Some(self.retry_at.map_or(time, |earlier| earlier.min(time)));
    }
}
