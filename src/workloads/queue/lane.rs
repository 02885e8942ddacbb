//! The turns and the pace at one registry.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use tokio::time::Instant;

use super::{Class, GREED, Holdings, Later, Limits, MAX_IN_FLIGHT, Route, Spot, Ticket};
use crate::workloads::window::{Advice, Pace, Response, Window};

/// One part in this many of a registry's places is kept for renewals.
const RENEWAL_RESERVE: usize = 8;
/// After this many look-ups in a row that cost no request, as from a filled tier, the next are
/// expected to cost none. They run this many at once, and are charged only if they did cost one.
pub const FREE_RUN: usize = 16;
const ROTATION: [Class; 8] = {
    use Class::{Backlog, Changed, Renewal};
    [Renewal, Changed, Renewal, Changed, Renewal, Changed, Renewal, Backlog]
};

pub struct Lane<T> {
    pub is_in_turn: bool,
    /// By class.
    flows: [Flow<T>; 3],
    rotation: usize,
    held: Holdings,
    ceiling: Pace,
}

/// One class of work, of every namespace.
struct Flow<T> {
    lines: HashMap<Arc<str>, Line<T>>,
    /// The namespaces that may have something waiting, in turn.
    turns: VecDeque<Arc<str>>,
    /// It never holds back a renewal, which no other namespace's troubles may delay.
    window: Window,
    last_strained: Option<Arc<str>>,
    free_run: usize,
}

struct Line<T> {
    waiting: BTreeMap<(u32, u64), T>,
    is_in_turn: bool,
    window: Window,
}

impl<T> Lane<T> {
    pub fn new(now: Instant) -> Self {
        let flow = |_| Flow {
            lines: HashMap::new(),
            turns: VecDeque::new(),
            window: Window::new(now),
            last_strained: None,
            free_run: 0,
        };
        Self {
            is_in_turn: false,
            flows: std::array::from_fn(flow),
            rotation: 0,
            held: Holdings::default(),
            ceiling: Pace { next: now },
        }
    }

    pub fn push(&mut self, namespace: Arc<str>, spot: Spot, item: T, now: Instant) {
        let flow = &mut self.flows[spot.class as usize];
        let line = flow.lines.entry(namespace.clone()).or_insert_with(|| Line {
            waiting: BTreeMap::new(),
            is_in_turn: false,
            window: Window::new(now),
        });
        if !std::mem::replace(&mut line.is_in_turn, true) {
            flow.turns.push_back(namespace);
        }
        line.waiting.insert(spot.order, item);
    }

    pub fn remove(&mut self, namespace: Arc<str>, spot: Spot) {
        if let Some(line) = self.flows[spot.class as usize].lines.get_mut(&namespace) {
            line.waiting.remove(&spot.order);
        }
    }

    pub fn has_waiting(&self) -> bool {
        self.flows.iter().any(|flow| !flow.turns.is_empty())
    }

    /// Drops the lines that have started nothing since `time`, and says whether any is left.
    pub fn keep_busy(&mut self, time: Instant) -> bool {
        for flow in &mut self.flows {
            flow.lines.retain(|_, line| {
                line.is_in_turn || line.window.in_flight > 0 || line.window.pace.next > time
            });
        }
        self.is_in_turn || self.flows.iter().any(|flow| !flow.lines.is_empty())
    }

    pub fn start(
        &mut self,
        registry: &Arc<str>,
        limits: Limits,
        everywhere: &Holdings,
        now: Instant,
        later: &mut Later,
    ) -> Option<(T, Ticket)> {
        if self.held.total >= limits.places || !is_due(&self.ceiling, now, later) {
            return None;
        }
        let renewals = self.flows[Class::Renewal as usize].window.in_flight;
        let only_renews = self.held.total - renewals >= shared_places(limits);
        let mut is_ruled_out = [false, only_renews, only_renews];
        for position in self.rotation..self.rotation + ROTATION.len() {
            let class = ROTATION[position % ROTATION.len()];
            if std::mem::replace(&mut is_ruled_out[class as usize], true) {
                continue;
            }
            let admits = |namespace: &str| {
                self.held.admits(namespace, limits.places)
                    && everywhere.admits(namespace, MAX_IN_FLIGHT)
            };
            let flow = &mut self.flows[class as usize];
            let is_paid = !flow.expects_free();
            let Some((item, namespace)) = flow.pick(class, admits, now, later) else { continue };
            self.rotation = (position + 1) % ROTATION.len();
            self.held.add(&namespace);
            let route = Route { registry: registry.clone(), namespace };
            let ticket = Ticket { route, class, started: now, is_paid };
            if is_paid {
                self.each_pace(&ticket, limits, |pace, spacing| pace.charge(spacing, now));
            }
            return Some((item, ticket));
        }
        None
    }

    pub fn finish(&mut self, ticket: &Ticket, response: Response, limits: Limits, now: Instant) {
        self.held.release(&ticket.route.namespace);
        match (ticket.is_paid, response == Response::NotAsked) {
            (true, true) => self.each_pace(ticket, limits, Pace::refund),
            (false, false) => {
                self.each_pace(ticket, limits, |pace, spacing| pace.charge(spacing, now));
            }
            _ => {}
        }
        self.flows[ticket.class as usize].finish(ticket, response, limits, now);
    }

    fn each_pace(&mut self, ticket: &Ticket, limits: Limits, apply: impl Fn(&mut Pace, Duration)) {
        apply(&mut self.ceiling, limits.spacing);
        let flow = &mut self.flows[ticket.class as usize];
        let own = flow.lines.get_mut(&ticket.route.namespace).map(|line| &mut line.window);
        let shared = (ticket.class != Class::Renewal).then_some(&mut flow.window);
        for window in own.into_iter().chain(shared) {
            let spacing = window.spacing();
            apply(&mut window.pace, spacing);
        }
    }
}

impl<T> Flow<T> {
    /// Takes from the first line that may start a look-up, and sends that line to the back.
    fn pick(
        &mut self,
        class: Class,
        admits: impl Fn(&str) -> bool,
        now: Instant,
        later: &mut Later,
    ) -> Option<(T, Arc<str>)> {
        let least = if self.expects_free() { FREE_RUN } else { 0 };
        let room = self.window.size().max(least).saturating_sub(self.window.in_flight);
        let is_full = class == Class::Backlog && room == 0;
        if self.turns.is_empty() || is_full || !is_due(&self.window.pace, now, later) {
            return None;
        }
        for _ in 0..self.turns.len() {
            let namespace = self.turns.pop_front()?;
            let Some(line) = self.lines.get_mut(&namespace) else { continue };
            let own = line.window.in_flight;
            let has_room = match class {
                Class::Renewal => true,
                Class::Changed => own == 0 || own < room * GREED,
                Class::Backlog => own < room * GREED,
            };
            let may_start = has_room
                && own < line.window.size().max(least)
                && admits(&namespace)
                && is_due(&line.window.pace, now, later);
            let first = if may_start { line.waiting.pop_first() } else { None };
            line.is_in_turn = !line.waiting.is_empty();
            if line.is_in_turn {
                self.turns.push_back(namespace.clone());
            }
            if let Some((_, item)) = first {
                line.window.in_flight += 1;
                self.window.in_flight += 1;
                return Some((item, namespace));
            }
        }
        None
    }

    fn finish(&mut self, ticket: &Ticket, response: Response, limits: Limits, now: Instant) {
        let namespace = &ticket.route.namespace;
        if let Some(line) = self.lines.get_mut(namespace) {
            line.window.in_flight -= 1;
            match line.window.judge(response) {
                Advice::Grow if !line.waiting.is_empty() => line.window.grow(limits.places),
                Advice::Shrink(least) => line.window.shrink(least, ticket.started, now),
                Advice::Grow | Advice::Hold => {}
            }
            if let Response::Throttled { pause } = response {
                line.window.pace.next = line.window.pace.next.max(now + pause);
            }
        }
        self.window.in_flight -= 1;
        match self.window.judge(response) {
            Advice::Grow if !self.turns.is_empty() => self.window.grow(shared_places(limits)),
            Advice::Shrink(least) => {
                // It takes two namespaces to say that the registry itself is strained.
                let last = self.last_strained.replace(namespace.clone());
                if last.is_some_and(|last| last != *namespace) {
                    self.window.shrink(least, ticket.started, now);
                }
            }
            Advice::Grow | Advice::Hold => {}
        }
        let is_free = ticket.class == Class::Backlog && response == Response::NotAsked;
        self.free_run = if is_free { self.free_run + 1 } else { 0 };
    }

    fn expects_free(&self) -> bool {
        self.free_run >= FREE_RUN && self.window.in_flight < FREE_RUN
    }
}

fn shared_places(limits: Limits) -> usize {
    limits.places - limits.places / RENEWAL_RESERVE
}

/// Notes in `later` when it will be, if it is not.
fn is_due(pace: &Pace, now: Instant, later: &mut Later) -> bool {
    if pace.next > now {
        *later = Some(later.map_or(pace.next, |later| later.min(pace.next)));
    }
    pace.next <= now
}
