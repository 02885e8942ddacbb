//! The order and the pace of look-ups at one registry.
//!
//! One adaptive limit paces the fetches, which are all look-ups but renewals. No namespace can turn
//! it against the others: it holds at most three quarters of it, and its trouble alone lowers it
//! only while nobody else is there.

use std::{collections::HashMap, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{Class, Feedback, NotYet, Queued, Run, counts::Counts, rate_limit::RateLimit};
use crate::sync::{AdaptiveLimit, Load, Position, Sample, TenantQueues};

const INITIAL_LIMIT: usize = 4;
/// Each permit of the adaptive limit is used this often at most, however fast the registry is.
const PERMIT_PERIOD: Duration = Duration::from_millis(100);
/// One part in this many of a registry's concurrency is kept for renewals.
const RENEWAL_RESERVE: usize = 8;
/// A namespace may renew this many at once however low the limit is, or its hits would lapse.
const MIN_RENEWALS: usize = 16;
const ROTATION: [Class; 8] = {
    use Class::{Backlog, Changed, Renewal};
    [Renewal, Changed, Renewal, Changed, Renewal, Changed, Renewal, Backlog]
};

/// The look-ups that wait for one registry, and its limits.
pub struct RegistryQueue<T> {
    pub is_in_rotation: bool,
    /// By class. Loads never come here.
    classes: [ClassQueue<T>; 3],
    /// Where in [`ROTATION`] the next start begins to look.
    next_class: usize,
    /// The most look-ups at once, of all classes.
    concurrency: usize,
    running: Counts,
    fetching: Counts,
    /// The operator's rate limit, as the time between starts. Zero if there is none.
    interval: Duration,
    rate: RateLimit,
    limit: AdaptiveLimit,
    /// The rate that follows from `limit`.
    fetch_rate: RateLimit,
    last_in_trouble: Option<Arc<str>>,
    /// Set while one namespace's trouble is all that has lowered `limit`.
    lowered_by: Option<Arc<str>>,
}

struct ClassQueue<T> {
    namespaces: TenantQueues<Arc<str>, T>,
    /// The namespaces that were throttled, and when each may go on.
    paused: HashMap<Arc<str>, Instant>,
}

impl<T> RegistryQueue<T> {
    pub fn new(concurrency: usize, rate: Option<u32>) -> Self {
        let class = |_| ClassQueue { namespaces: TenantQueues::default(), paused: HashMap::new() };
        Self {
            is_in_rotation: false,
            classes: std::array::from_fn(class),
            next_class: 0,
            concurrency,
            running: Counts::default(),
            fetching: Counts::default(),
            interval: rate.map_or(Duration::ZERO, |rate| Duration::from_secs(1) / rate.max(1)),
            rate: RateLimit::new(),
            limit: AdaptiveLimit::new(INITIAL_LIMIT, max_fetches(concurrency)),
            fetch_rate: RateLimit::new(),
            last_in_trouble: None,
            lowered_by: None,
        }
    }

    pub fn push(&mut self, namespace: &Arc<str>, class: Class, rank: u32, item: T) -> Position {
        let namespaces = &mut self.classes[class as usize].namespaces;
        if class == Class::Changed {
            namespaces.push_front(namespace, item)
        } else {
            namespaces.push(namespace, rank, item)
        }
    }

    pub fn remove(&mut self, namespace: &Arc<str>, queued: Queued) {
        self.classes[queued.class as usize].namespaces.remove(namespace, queued.position);
    }

    pub fn has_waiting(&self) -> bool {
        self.classes.iter().any(|class| class.namespaces.has_waiting())
    }

    pub fn is_idle_since(&self, time: Instant) -> bool {
        !self.is_in_rotation && self.running.total() == 0 && self.rate.next_start() <= time
    }

    /// Starts the next look-up of a namespace that `may_start`, or notes when to try again.
    pub fn start(
        &mut self,
        now: Instant,
        may_start: impl Fn(&str) -> bool,
        not_yet: &mut NotYet,
    ) -> Option<(Class, Arc<str>, T)> {
        if self.running.total() >= self.concurrency || !is_due(&self.rate, now, not_yet) {
            return None;
        }
        let mut was_tried = [false; 3];
        for index in self.next_class..self.next_class + ROTATION.len() {
            let class = ROTATION[index % ROTATION.len()];
            if std::mem::replace(&mut was_tried[class as usize], true) {
                continue;
            }
            let Some((namespace, item)) = self.pop(class, now, &may_start, not_yet) else {
                continue;
            };
            self.next_class = (index + 1) % ROTATION.len();
            self.running.add(&namespace);
            self.rate.charge(self.interval, now);
            if class != Class::Renewal {
                self.fetching.add(&namespace);
                self.fetch_rate.charge(self.limit.interval(PERMIT_PERIOD), now);
            }
            return Some((class, namespace, item));
        }
        None
    }

    fn pop(
        &mut self,
        class: Class,
        now: Instant,
        may_start: impl Fn(&str) -> bool,
        not_yet: &mut NotYet,
    ) -> Option<(Arc<str>, T)> {
        if !self.classes[class as usize].namespaces.has_waiting() {
            return None;
        }
        let limit = self.limit.get();
        let fetch_share = (limit * 3 / 4).max(1);
        // A namespace's hanging look-ups may outlast a higher limit. They count as its share of this.
        let excess = self.fetching.largest().saturating_sub(limit * 3 / 4);
        let is_full = self.fetching.total() - excess >= limit;
        let per_namespace = match class {
            Class::Renewal => limit.max(MIN_RENEWALS),
            _ if self.fetching.total() >= max_fetches(self.concurrency) => return None,
            _ if !is_due(&self.fetch_rate, now, not_yet) => return None,
            // Each namespace's first change may go beyond the limit.
            Class::Changed if is_full => 1,
            _ if is_full => return None,
            _ => fetch_share,
        };
        // A change does not wait for its own namespace's backlog.
        let has_share = |namespace: &str| match class {
            Class::Renewal => true,
            Class::Changed => self.fetching.of(namespace) <= fetch_share,
            _ => self.fetching.of(namespace) < fetch_share,
        };

        let ClassQueue { namespaces, paused } = &mut self.classes[class as usize];
        paused.retain(|_, until| *until > now);
        paused.values().for_each(|until| not_yet.retry_by(*until));
        namespaces.pop(per_namespace, |namespace| {
            !paused.contains_key(namespace)
                && self.running.allows(namespace, self.concurrency)
                && may_start(namespace)
                && has_share(namespace)
        })
    }

    pub fn finish(&mut self, run: &Run, feedback: Feedback) {
        let namespace = &run.route.namespace;
        let is_fetch = run.class != Class::Renewal;
        let class = &mut self.classes[run.class as usize];
        class.namespaces.finish(namespace);
        self.running.remove(namespace);
        if is_fetch {
            self.fetching.remove(namespace);
        }
        let Some(sample) = feedback.sample else {
            self.rate.refund(self.interval);
            if is_fetch {
                self.fetch_rate.refund(self.limit.interval(PERMIT_PERIOD));
            }
            return;
        };
        if sample == Sample::Throttled {
            let until = Instant::now() + feedback.pause.max(PERMIT_PERIOD);
            let paused_until = class.paused.entry(namespace.clone()).or_insert(until);
            *paused_until = until.max(*paused_until);
        }
        match self.limit.assess(sample) {
            Load::Light => self.raise_limit(run),
            Load::Unknown => {}
            load @ (Load::Heavy | Load::Excessive) => self.lower_limit(load, run),
        }
    }

    fn raise_limit(&mut self, run: &Run) {
        // Another namespace is served well, so the trouble was not the registry's.
        if self.lowered_by.take_if(|namespace| *namespace != run.route.namespace).is_some() {
            self.limit.restart();
        }
        if self.has_waiting() {
            self.limit.adjust(Load::Light, run.started);
        }
    }

    /// It takes two namespaces in trouble to show that the registry is, unless only one uses it.
    fn lower_limit(&mut self, load: Load, run: &Run) {
        let namespace = &run.route.namespace;
        let previous = self.last_in_trouble.replace(namespace.clone());
        if previous.is_some_and(|previous| previous != *namespace) {
            self.lowered_by = None;
        } else if self.has_others_than(namespace) {
            return;
        } else if self.limit.is_in_slow_start() {
            self.lowered_by = Some(namespace.clone());
        }
        self.limit.adjust(load, run.started);
    }

    fn has_others_than(&self, namespace: &Arc<str>) -> bool {
        let mut present = self.classes.iter().flat_map(|class| class.namespaces.tenants());
        present.any(|other| other != namespace)
    }
}

fn max_fetches(concurrency: usize) -> usize {
    concurrency - concurrency / RENEWAL_RESERVE
}

/// Notes in `not_yet` when it will be, if it is not.
fn is_due(rate: &RateLimit, now: Instant, not_yet: &mut NotYet) -> bool {
    let is_due = rate.next_start() <= now;
    if !is_due {
        not_yet.retry_by(rate.next_start());
    }
    is_due
}
