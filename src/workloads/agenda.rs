//! Where each target is: asleep until it is due, queued, or being looked up. A task for each would
//! outweigh the rest of what is kept.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, timeout_at},
};

use super::{
    queue::{Class, Later, Queue, Ticket},
    target::{Place, Record, State, Target},
    window::Response,
};

/// How long a registry's pace is remembered without use.
const PACE_MEMORY: Duration = Duration::from_secs(600);

pub struct Agenda {
    /// Locked before any target's record.
    places: Mutex<Places>,
    changed: Notify,
}

struct Places {
    /// By when each is due, and its address.
    asleep: BTreeMap<(Instant, usize), Arc<Target>>,
    queue: Queue<Arc<Target>>,
    tidied_at: Instant,
}

impl Agenda {
    pub fn new(queue: Queue<Arc<Target>>) -> Self {
        let places = Places { asleep: BTreeMap::new(), queue, tidied_at: Instant::now() };
        Self { places: Mutex::new(places), changed: Notify::new() }
    }

    pub fn add(&self, target: &Arc<Target>, class: Class, rank: u32) {
        self.update(target, |places, record| places.enqueue(target, record, class, rank));
    }

    /// Has it looked up soon, by a look-up that begins after now.
    pub fn hasten(&self, target: &Arc<Target>) {
        self.update(target, |places, record| match record.place {
            Place::Nowhere => {}
            Place::Running { .. } => record.place = Place::Running { again: true },
            Place::Queued(spot) if spot.class != Class::Backlog => {}
            Place::Asleep(_) | Place::Queued(_) => {
                places.withdraw(target, record);
                places.enqueue(target, record, Class::Changed, 0);
            }
        });
    }

    pub fn remove(&self, target: &Arc<Target>) {
        self.update(target, |places, record| places.withdraw(target, record));
    }

    /// Waits until a look-up may start. Safe to cancel.
    pub async fn next(&self) -> (Arc<Target>, Ticket) {
        loop {
            let started = self.places.lock().start();
            match started {
                Ok(started) => return started,
                Err(Some(later)) => _ = timeout_at(later, self.changed.notified()).await,
                Err(None) => self.changed.notified().await,
            }
        }
    }

    pub fn finish(&self, target: &Arc<Target>, ticket: &Ticket, response: Response, due: Instant) {
        self.update(target, |places, record| {
            places.queue.finish(ticket, response);
            match record.place {
                Place::Running { again: true } => places.enqueue(target, record, Class::Changed, 0),
                Place::Running { again: false } => {
                    record.place = Place::Asleep(due);
                    places.asleep.insert((due, Arc::as_ptr(target).addr()), target.clone());
                }
                Place::Asleep(_) | Place::Queued(_) | Place::Nowhere => {}
            }
        });
    }

    pub fn in_flight(&self) -> usize {
        self.places.lock().queue.in_flight()
    }

    fn update(&self, target: &Target, change: impl FnOnce(&mut Places, &mut Record)) {
        change(&mut self.places.lock(), &mut target.record.lock());
        self.changed.notify_one();
    }
}

impl Places {
    fn enqueue(&mut self, target: &Arc<Target>, record: &mut Record, class: Class, rank: u32) {
        record.place =
            Place::Queued(self.queue.push(target.goal.route(), class, rank, target.clone()));
    }

    fn withdraw(&mut self, target: &Arc<Target>, record: &mut Record) {
        match std::mem::take(&mut record.place) {
            Place::Asleep(due) => drop(self.asleep.remove(&(due, Arc::as_ptr(target).addr()))),
            Place::Queued(spot) => self.queue.remove(target.goal.route(), spot),
            Place::Running { .. } | Place::Nowhere => {}
        }
    }

    fn start(&mut self) -> Result<(Arc<Target>, Ticket), Later> {
        let now = Instant::now();
        if now - self.tidied_at > PACE_MEMORY {
            self.queue.forget_idle(std::mem::replace(&mut self.tidied_at, now));
        }
        while let Some(first) = self.asleep.first_entry().filter(|first| first.key().0 <= now) {
            let target = first.remove();
            let record = &mut *target.record.lock();
            let is_ready = matches!(record.state, State::Ready { .. });
            let class = if is_ready { Class::Renewal } else { Class::Backlog };
            self.enqueue(&target, record, class, u32::MAX);
        }
        let next_due = self.asleep.first_key_value().map(|((due, _), _)| *due);
        let (target, ticket) =
            self.queue.start(now).map_err(|later| later.into_iter().chain(next_due).min())?;
        let mut record = target.record.lock();
        (record.place, record.tried_at) = (Place::Running { again: false }, Some(now));
        drop(record);
        Ok((target, ticket))
    }
}
