//! Whose look-up starts next, and when.
//!
//! Each registry has a lane, and in it each namespace has a line for each class of work. Lines take
//! turns. A line has a window of its own, so its slow or throttled images slow no other.

mod lane;
#[cfg(test)]
mod tests;

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use lane::Lane;
use tokio::time::Instant;

use super::window::Response;

/// Over all registries, whose number tenants choose.
const MAX_IN_FLIGHT: usize = 256;
/// A namespace holds at most this many times the places that are still free, so some always are.
const GREED: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Class {
    /// Keeps a hit.
    Renewal,
    /// A new or changed workload, credential or tag: likely to be admitted soon.
    Changed,
    /// What was there at the start, and retries.
    Backlog,
}

/// Names a line, given a class.
#[derive(Clone)]
pub struct Route {
    pub registry: Arc<str>,
    pub namespace: Arc<str>,
}

/// A place in a line.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Spot {
    pub class: Class,
    order: (u32, u64),
}

/// A look-up that is under way. It must be handed to [`Queue::finish`].
pub struct Ticket {
    route: Route,
    pub class: Class,
    pub started: Instant,
    is_paid: bool,
}

#[derive(Clone, Copy)]
struct Limits {
    /// For each registry.
    places: usize,
    /// Between starts at each registry. Zero without a ceiling.
    spacing: Duration,
}

pub struct Queue<T> {
    limits: Limits,
    lanes: HashMap<Arc<str>, Lane<T>>,
    /// The lanes that may have something waiting, in turn.
    turns: VecDeque<Arc<str>>,
    held: Holdings,
    serial: u64,
}

/// Look-ups under way, by namespace.
#[derive(Default)]
struct Holdings {
    total: usize,
    by_namespace: HashMap<Arc<str>, usize>,
}

/// When to ask again, if sooner than the next push or finish.
pub type Later = Option<Instant>;

impl<T> Queue<T> {
    /// `places` and `ceiling`, which is in starts a second, hold for each registry.
    pub fn new(places: usize, ceiling: Option<u32>) -> Self {
        let spacing = ceiling.map_or(Duration::ZERO, |rate| Duration::from_secs(1) / rate.max(1));
        Self {
            limits: Limits { places: places.max(1), spacing },
            lanes: HashMap::new(),
            turns: VecDeque::new(),
            held: Holdings::default(),
            serial: 0,
        }
    }

    pub fn in_flight(&self) -> usize {
        self.held.total
    }

    /// The lowest `rank` in a line goes first. Of equals it is the oldest, or the latest change.
    pub fn push(&mut self, route: Route, class: Class, rank: u32, item: T) -> Spot {
        let (Route { registry, namespace }, now) = (route, Instant::now());
        self.serial += 1;
        let order = (rank, if class == Class::Changed { !self.serial } else { self.serial });
        let lane = self.lanes.entry(registry.clone()).or_insert_with(|| Lane::new(now));
        if !std::mem::replace(&mut lane.is_in_turn, true) {
            self.turns.push_back(registry);
        }
        let spot = Spot { class, order };
        lane.push(namespace, spot, item, now);
        spot
    }

    pub fn remove(&mut self, route: Route, spot: Spot) {
        if let Some(lane) = self.lanes.get_mut(&route.registry) {
            lane.remove(route.namespace, spot);
        }
    }

    pub fn start(&mut self, now: Instant) -> Result<(T, Ticket), Later> {
        let mut later = None;
        for _ in 0..self.turns.len() {
            let Some(registry) = self.turns.pop_front() else { break };
            let Some(lane) = self.lanes.get_mut(&registry) else { continue };
            let started = lane.start(&registry, self.limits, &self.held, now, &mut later);
            lane.is_in_turn = lane.has_waiting();
            if lane.is_in_turn {
                self.turns.push_back(registry);
            }
            if let Some((item, ticket)) = started {
                self.held.add(&ticket.route.namespace);
                return Ok((item, ticket));
            }
        }
        Err(later)
    }

    pub fn finish(&mut self, ticket: &Ticket, response: Response) {
        self.held.release(&ticket.route.namespace);
        if let Some(lane) = self.lanes.get_mut(&ticket.route.registry) {
            lane.finish(ticket, response, self.limits, Instant::now());
        }
    }

    /// Forgets the lines, and with them the lanes, that have started nothing since `time`.
    pub fn forget_idle(&mut self, time: Instant) {
        self.lanes.retain(|_, lane| lane.keep_busy(time));
    }
}

impl Holdings {
    fn admits(&self, namespace: &str, places: usize) -> bool {
        let held = self.by_namespace.get(namespace).copied().unwrap_or(0);
        held < places.saturating_sub(self.total) * GREED
    }

    fn add(&mut self, namespace: &Arc<str>) {
        self.total += 1;
        *self.by_namespace.entry(namespace.clone()).or_default() += 1;
    }

    fn release(&mut self, namespace: &str) {
        self.total -= 1;
        match self.by_namespace.get_mut(namespace) {
            Some(held @ 2..) => *held -= 1,
            _ => drop(self.by_namespace.remove(namespace)),
        }
    }
}
