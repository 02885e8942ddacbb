//! Secrets or ServiceAccounts as last read. Those that may not exist are asked for in turn.

use std::{sync::Arc, time::Duration};

use tokio::time::{timeout, timeout_at};

use super::{
    cache::{Patience, ReadCache, Wish},
    entries::{Held, Source},
    read::{READ_TIMEOUT, Read, ReadSettings},
    turns::Turns,
};
use crate::{credentials::CircuitBreaker, sync::SingleFlight};

const CAPACITY: u64 = 16 << 20;
/// A look-up that is about to fail reads its Secrets again, but no more often than this.
const REREAD_INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_QUEUE: Duration = Duration::from_secs(60);
const CROWDED: &str = "too many reads wait behind those of Secrets that do not exist";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reading {
    /// For what may be a hit.
    Reuse,
    /// A caller is about to be refused, or warming looks for a change.
    Again,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Need {
    pub reading: Reading,
    /// As against warming's.
    pub is_callers: bool,
}

impl Need {
    /// How long to wait for a turn to ask for a new name. What may be a hit goes on without it.
    fn first_queueing(self) -> Duration {
        match (self.reading, self.is_callers) {
            (Reading::Reuse, true) => Duration::from_millis(500),
            _ => READ_TIMEOUT,
        }
    }

    /// How long to wait for a new answer about what was absent.
    fn later_queueing(self) -> Option<Duration> {
        let wait = Duration::from_millis(if self.is_callers { 1500 } else { 250 });
        (self.reading == Reading::Again).then_some(wait)
    }
}

/// Keyed by `namespace/name`.
pub struct ObjectCache<T> {
    ttl: Duration,
    reads: Arc<ReadCache<String, T>>,
    turns: Arc<Turns>,
    first_reads: SingleFlight<(String, Need), Read<T>>,
    /// Apart by urgency, or a caller would join the long queue that warming is in.
    later_reads: SingleFlight<(String, bool), Read<T>>,
}

impl<T: Held> ObjectCache<T> {
    pub fn new(settings: ReadSettings, breaker: Arc<CircuitBreaker>, turns: Arc<Turns>) -> Self {
        let reads = ReadCache::new(settings, breaker, CAPACITY);
        let (first_reads, later_reads) = Default::default();
        Self { ttl: settings.ttl, reads, turns, first_reads, later_reads }
    }

    /// What `get` would give, if it had nothing to ask.
    pub fn at_hand(&self, namespace: &str, name: &str, need: Need) -> Option<Read<T>> {
        self.reads.at_hand(&qualified(namespace, name), self.wish(need))
    }

    /// `is_watched` says that `source` has the object without a request.
    pub async fn get(
        &self,
        namespace: &str,
        name: &str,
        need: Need,
        is_watched: bool,
        source: Source<T>,
    ) -> Read<T> {
        let (key, wish) = (qualified(namespace, name), self.wish(need));
        let (reads, turns, namespace) =
            (self.reads.clone(), self.turns.clone(), namespace.to_owned());
        let (last, flight) = (reads.last(&key), key.clone());
        let ask = async move { reads.get(key, wish, || source).await };
        match last {
            _ if is_watched => ask.await,
            Some(last) if last.is_present() => ask.await,
            Some(last) if last.is_younger_than(wish.max_age) => last,
            Some(last) if last.is_absent() => {
                let (is_urgent, unchanged) =
                    (need.is_callers && need.reading == Reading::Again, last.clone());
                let mut ticket = self.later_reads.join((flight, is_urgent), || async move {
                    let turn = turns.for_unlikely_name(&namespace, is_urgent);
                    let Ok(turn) = timeout(LONGEST_QUEUE, turn).await else { return unchanged };
                    turns.spend(turn, ask).await.unwrap_or(unchanged)
                });
                let Some(wait) = need.later_queueing() else { return last };
                let read = timeout_at(ticket.started + wait, ticket.wait()).await;
                read.ok().flatten().unwrap_or(last)
            }
            // Never read, or never answered.
            _ => {
                let mut ticket = self.first_reads.join((flight, need), || async move {
                    let turn = turns.for_new_name(&namespace, need.is_callers);
                    let Ok(turn) = timeout(need.first_queueing(), turn).await else {
                        return Read::outage(CROWDED);
                    };
                    turns.spend(turn, ask).await.unwrap_or_else(|| Read::outage(CROWDED))
                });
                ticket.wait().await.unwrap_or_else(|| Read::outage("the daemon is stopping"))
            }
        }
    }

    /// Makes the next `get` read again.
    pub fn forget(&self, namespace: &str, name: &str) {
        self.reads.forget(&qualified(namespace, name));
    }

    fn wish(&self, Need { reading, is_callers }: Need) -> Wish {
        let (max_age, patience) = match reading {
            Reading::Reuse => (self.ttl, Patience::Short),
            Reading::Again => (self.ttl.min(REREAD_INTERVAL), Patience::Long),
        };
        Wish { max_age, patience, is_callers }
    }
}

pub fn qualified(namespace: &str, name: &str) -> String {
    [namespace, "/", name].concat()
}
