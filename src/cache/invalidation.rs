//! Invalidation. A floor is a time before which no record of a tag or repository counts, so it also
//! catches a fetch that was under way, and needs no index from images to credentials.

use std::time::Duration;

use moka::sync::Cache;
use tokio::{sync::watch, time::Instant};

use crate::{
    credentials::Subject,
    model::{Repository, Selector},
    support::{Key, bounded_cache},
};

const CAPACITY: u64 = 8 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Floor {
    /// From a caller who proved that the registry is up. Older records are gone.
    Invalidated,
    /// From a push event, which proves nothing. Older grants still serve in an outage.
    Hinted,
}

pub const ANY: &[Floor] = &[Floor::Invalidated, Floor::Hinted];

pub struct Invalidations {
    floors: Cache<Key, Instant>,
    /// The highest of all, which spares most hits a look at the rest.
    highest: watch::Sender<Option<Instant>>,
}

impl Invalidations {
    pub fn new(retention: Duration) -> Self {
        let floors = bounded_cache(CAPACITY, |_| 0).time_to_live(retention).build();
        Self { floors, highest: watch::Sender::new(None) }
    }

    pub fn raise(&self, key: Key, to: Instant) {
        self.floors
            .entry(key)
            .and_upsert_with(|floor| floor.map_or(to, |floor| to.max(floor.into_value())));
        self.highest.send_modify(|highest| *highest = Some(to).max(*highest));
    }

    /// Whether what was learnt of `subject` at `time` has been invalidated since.
    pub fn voids(
        &self,
        floors: &[Floor],
        repository: &Repository,
        subject: &Subject,
        time: Instant,
    ) -> bool {
        self.highest.borrow().is_some_and(|highest| highest >= time)
            && keys_over(floors, repository, subject)
                .iter()
                .any(|key| self.floors.get(key).is_some_and(|floor| floor >= time))
    }

    pub fn subscribe(&self) -> watch::Receiver<Option<Instant>> {
        self.highest.subscribe()
    }
}

/// The floors that apply to `subject`. What a digest names cannot change, so it has none.
pub fn keys_over(floors: &[Floor], repository: &Repository, subject: &Subject) -> Vec<Key> {
    let narrow = match subject {
        Subject::Manifest(Selector::Digest(_)) => return Vec::new(),
        Subject::Manifest(Selector::Tag(tag)) => Some(&**tag),
        Subject::Tags => Some(TAG_LIST),
        Subject::Referrers(_) => None,
    };
    let parts = narrow.into_iter().chain([WHOLE]);
    parts.flat_map(|part| floors.iter().map(move |floor| key(*floor, repository, part))).collect()
}

/// The floors that announcing a push raises.
pub fn keys_for(floor: Floor, repository: &Repository, tag: Option<&str>) -> Vec<Key> {
    match tag {
        Some(tag) => vec![key(floor, repository, tag), key(floor, repository, TAG_LIST)],
        None => vec![key(floor, repository, WHOLE)],
    }
}

// Neither is a valid tag.
const WHOLE: &str = "*";
const TAG_LIST: &str = "/tags";

fn key(floor: Floor, repository: &Repository, part: &str) -> Key {
    let kind: &[u8] = if floor == Floor::Hinted { b"hinted floor" } else { b"floor" };
    Key::of(&[kind, repository.as_str().as_bytes(), part.as_bytes()])
}
