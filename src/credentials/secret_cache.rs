//! Secrets or ServiceAccounts as last read. Those that do not exist are asked for in turn.

use std::{sync::Arc, time::Duration};

use tokio::time::{sleep, timeout, timeout_at};

use super::{
    Silence, StoreError,
    read_cache::{Lifetimes, Patience, READ_TIMEOUT, Read, ReadCache},
    turns::Turns,
};
use crate::support::SingleFlight;

const CAPACITY: u64 = 16 << 20;
/// A look-up that is about to fail reads its Secrets again, but no more often than this.
const REREAD_INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_QUEUE: Duration = Duration::from_secs(60);

/// Why an object is wanted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Need {
    /// For what may be a hit.
    Routine,
    /// A caller is about to be refused.
    Urgent,
    /// Warming looks for a change.
    Background,
}

impl Need {
    fn patience(self) -> Patience {
        if self == Self::Routine { Patience::Short } else { Patience::Long }
    }

    /// How long to wait for a turn to ask again for what was absent.
    fn queueing(self) -> Duration {
        Duration::from_millis(match self {
            Self::Routine => 0,
            Self::Urgent => 1500,
            Self::Background => 250,
        })
    }
}

/// Keyed by `namespace/name`.
pub struct SecretCache<T> {
    ttl: Duration,
    reads: Arc<ReadCache<String, T>>,
    turns: Arc<Turns>,
    /// Apart by urgency, or a caller would join the long queue that warming is in.
    queued: SingleFlight<(String, bool), Read<T>>,
}

impl<T: Clone + Send + Sync + 'static> SecretCache<T> {
    pub fn new(
        lifetimes: Lifetimes,
        silence: Arc<Silence>,
        turns: Arc<Turns>,
        weigh: fn(&T) -> usize,
    ) -> Self {
        let reads = ReadCache::new(lifetimes, silence, CAPACITY, weigh);
        Self { ttl: lifetimes.ttl, reads, turns, queued: SingleFlight::default() }
    }

    /// What `get` would give, if it had nothing to ask.
    pub fn at_hand(&self, namespace: &str, name: &str, need: Need) -> Option<Read<T>> {
        self.reads.at_hand(&qualified(namespace, name), self.max_age(need))
    }

    /// `read` gets the last value.
    pub async fn get<F>(
        &self,
        namespace: &str,
        name: &str,
        need: Need,
        read: impl Fn(Option<T>) -> F + Send + Sync + 'static,
    ) -> Read<T>
    where
        F: Future<Output = Result<Option<T>, StoreError>> + Send + 'static,
    {
        let (key, max_age) = (qualified(namespace, name), self.max_age(need));
        let (last, is_urgent) = (self.reads.last(&key), need == Need::Urgent);
        let (reads, turns, namespace) =
            (self.reads.clone(), self.turns.clone(), namespace.to_owned());
        let flight = (key.clone(), is_urgent);
        let ask = async move { reads.get(key, max_age, need.patience(), read).await };
        match last {
            Some(last) if last.is_absent() && last.is_younger_than(max_age) => last,
            Some(last) if last.is_absent() => {
                let unchanged = last.clone();
                let mut ticket = self.queued.join(flight, || async move {
                    match timeout(LONGEST_QUEUE, turns.take(&namespace, is_urgent)).await {
                        Ok(()) => ask.await,
                        Err(_) => unchanged,
                    }
                });
                if need == Need::Routine {
                    return last;
                }
                let read = timeout_at(ticket.started + need.queueing(), ticket.wait()).await;
                read.ok().flatten().unwrap_or(last)
            }
            Some(_) => ask.await,
            None => {
                let first = || first_read(turns, namespace, is_urgent, ask);
                let read = self.queued.join(flight, first).wait().await;
                read.unwrap_or_else(|| Read::outage("the daemon is stopping"))
            }
        }
    }

    /// Makes the next `get` read again.
    pub fn forget(&self, namespace: &str, name: &str) {
        self.reads.forget(&qualified(namespace, name));
    }

    fn max_age(&self, need: Need) -> Duration {
        if need == Need::Routine { self.ttl } else { self.ttl.min(REREAD_INTERVAL) }
    }
}

async fn first_read<T>(
    turns: Arc<Turns>,
    namespace: String,
    is_urgent: bool,
    ask: impl Future<Output = Read<T>>,
) -> Read<T> {
    let allowance = turns.allowance(&namespace);
    let permit = tokio::select! {
        biased;
        permit = allowance.acquire() => permit.ok(),
        () = turns.take(&namespace, is_urgent) => None,
        () = sleep(READ_TIMEOUT) => {
            return Read::outage("too many reads wait behind Secrets of this namespace that do not exist");
        }
    };
    let read = ask.await;
    if let Some(permit) = permit.filter(|_| read.is_absent()) {
        permit.forget();
    }
    read
}

pub fn qualified(namespace: &str, name: &str) -> String {
    [namespace, "/", name].concat()
}
