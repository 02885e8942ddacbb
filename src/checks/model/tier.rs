//! A tier that does all the harm it can: it fails, replays old values and swaps them.

use std::collections::BTreeMap;

use futures::{FutureExt, future::ready};
use parking_lot::Mutex;

use super::world::SharedWorld;
use crate::cache::tier::{Pending, Tier, Unavailable};

/// Holds every value that each name ever had.
pub struct HostileTier(pub SharedWorld, pub Mutex<BTreeMap<String, Vec<Vec<u8>>>>);

impl Tier for HostileTier {
    fn get<'a>(&'a self, name: &'a str) -> Pending<'a, Option<Vec<u8>>> {
        let (mut world, all) = (self.0.lock(), self.1.lock());
        let mut luck = world.luck_of(name);
        let Some(own) = all.get(name) else { return ready(Ok(None)).boxed() };
        let (event, value) = match luck.u32(..10) {
            0 => return ready(Err(Unavailable)).boxed(),
            1 => ("tier swapped a value", luck.choice(all.values()).and_then(|other| other.last())),
            2 | 3 => ("tier replayed a value", luck.choice(own)),
            _ => ("tier gave a value", own.last()),
        };
        world.ledger.count(event);
        ready(Ok(value.cloned())).boxed()
    }

    fn put<'a>(&'a self, name: &'a str, value: Vec<u8>) -> Pending<'a, ()> {
        self.1.lock().entry(name.to_owned()).or_default().push(value);
        ready(Ok(())).boxed()
    }

    fn extend<'a>(&'a self, name: &'a str) -> Pending<'a, bool> {
        ready(Ok(self.1.lock().contains_key(name))).boxed()
    }

    fn remove<'a>(&'a self, _: &'a str) -> Pending<'a, ()> {
        ready(Err(Unavailable)).boxed()
    }
}
