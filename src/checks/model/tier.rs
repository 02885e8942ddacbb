//! Tiers in memory. An honest one keeps its contract. A hostile one does all the harm it can: it
//! fails, replays old values, swaps them, and loses or repeats the log's entries.

use std::time::Duration;

use futures::{FutureExt, future::ready};
use tokio::time::Instant;

use super::{
    process::ProcessId,
    settings::MAX_STALE,
    store::{Place, Store},
    world::{SharedWorld, World},
};
use crate::cache::tier::{Tier, TierFuture, Unavailable};

const CLAIM_LENGTH: Duration = Duration::from_secs(15);
const LOG_PAGE: usize = 100;
/// A sealed value begins with its version and its time, which sort as text.
const HEADER_LENGTH: usize = 17;

/// One daemon's connection to a tier.
pub struct Connection {
    pub world: SharedWorld,
    pub process: ProcessId,
    pub place: Place,
}

impl Connection {
    fn run<T: Send + 'static>(
        &self,
        operation: impl FnOnce(&mut World, &mut Store) -> Result<T, Unavailable>,
    ) -> TierFuture<'_, T> {
        let mut world = self.world.lock();
        if world.processes[self.process].killed.is_some() {
            return ready(Err(Unavailable)).boxed();
        }
        let mut store = world.tiers.remove(&self.place).unwrap_or_default();
        let result = operation(&mut world, &mut store);
        world.tiers.insert(self.place, store);
        ready(result).boxed()
    }
}

impl Tier for Connection {
    fn get<'a>(&'a self, name: &'a str) -> TierFuture<'a, Option<Vec<u8>>> {
        self.run(|world, store| {
            let Some(own) = store.values.get(name) else { return Ok(None) };
            let mut luck = world.luck_of((self.place, name));
            let harm = if world.setup.has_hostile_tiers { Some(luck.u32(..10)) } else { None };
            let (event, value) = match (harm, self.place) {
                (Some(0), _) => return Err(Unavailable),
                (Some(1), _) => {
                    let other = luck.choice(store.values.values());
                    ("tier swapped a value", other.and_then(|other| other.last()))
                }
                (Some(2 | 3), _) => ("tier replayed a value", luck.choice(own)),
                (_, Place::Private { .. }) => ("private tier gave a value", own.last()),
                (_, Place::Shared) => ("shared tier gave a value", own.last()),
            };
            world.ledger.count(event);
            Ok(value.cloned())
        })
    }

    fn put<'a>(&'a self, name: &'a str, value: Vec<u8>) -> TierFuture<'a, ()> {
        self.run(|world, store| {
            let own = store.values.entry(name.to_owned()).or_default();
            let is_later = |held: &Vec<u8>| held[..HEADER_LENGTH] > value[..HEADER_LENGTH];
            if world.setup.has_hostile_tiers || !own.last().is_some_and(is_later) {
                own.push(value);
            }
            Ok(())
        })
    }

    fn extend<'a>(&'a self, name: &'a str) -> TierFuture<'a, bool> {
        self.run(|_, store| Ok(store.values.contains_key(name)))
    }

    fn remove<'a>(&'a self, name: &'a str) -> TierFuture<'a, ()> {
        self.run(|world, store| {
            store.claims.remove(name);
            if world.setup.has_hostile_tiers {
                return Err(Unavailable);
            }
            store.values.remove(name);
            Ok(())
        })
    }

    fn claim<'a>(&'a self, name: &'a str) -> TierFuture<'a, bool> {
        self.run(|_, store| {
            let is_free = store.claims.get(name).is_none_or(|at| at.elapsed() > CLAIM_LENGTH);
            if is_free {
                store.claims.insert(name.to_owned(), Instant::now());
            }
            Ok(is_free)
        })
    }

    fn append<'a>(&'a self, log: &'a str, mut value: Vec<u8>) -> TierFuture<'a, ()> {
        self.run(|world, store| {
            let mut luck = world.luck_of((log, store.log.len()));
            if world.setup.has_hostile_tiers
                && luck.u32(..3) == 0
                && let Some((_, earlier)) = luck.choice(&store.log)
            {
                world.ledger.count("log replayed an entry");
                value.clone_from(earlier);
            }
            store.log.push((Instant::now(), value));
            Ok(())
        })
    }

    fn read_log<'a>(&'a self, _: &'a str, from: &'a str) -> TierFuture<'a, Vec<(String, Vec<u8>)>> {
        self.run(|_, store| {
            let oldest_kept = || store.log.partition_point(|(at, _)| at.elapsed() > MAX_STALE);
            let first = from.parse().unwrap_or_else(|_| oldest_kept());
            let page = (first..).zip(&store.log[first..]).take(LOG_PAGE);
            Ok(page.map(|(position, (_, value))| (position.to_string(), value.clone())).collect())
        })
    }
}
