//! Secrets or ServiceAccounts as last read. Those that may not exist are read within a quota.

use std::{sync::Arc, time::Duration};

use smallvec::SmallVec;
use tokio::time::{timeout, timeout_at};

use super::{
    answer::{ApiRead, Payload, ReadSettings, read_of_answer, unanswered},
    breaker::CircuitBreaker,
    cache::Reader,
    queue::READ_TIMEOUT,
    quota::ReadQuota,
};
use crate::{
    credentials::{Read, ReadPurpose, Reading},
    sync::{
        Priority, SingleFlight, Stopping,
        budget::{Budget, Reservation},
    },
};

const CAPACITY: u64 = 16 << 20;
/// The tasks and futures of a read that waits. A pod may name dozens of objects.
const WAITING_BYTES: usize = 4 << 10;
/// How long another read of an absent object may wait for the quota.
const REREAD_QUEUE_TIMEOUT: Duration = Duration::from_secs(60);
const OVER_QUOTA: &str =
    "its namespace names so many Secrets that do not exist that its reads are paced";

/// `namespace/name`.
type ObjectKey = Vec<u8>;

/// A [`Reader`] of objects that tenants name, and that may therefore not exist.
pub struct ObjectReader<T: Payload> {
    reader: Arc<Reader<ObjectKey, T>>,
    quota: Arc<ReadQuota>,
    budget: Arc<Budget>,
    first_reads: SingleFlight<(ObjectKey, ReadPurpose), Read<T>>,
    /// Apart by priority, or a caller would join the long queue that warming is in.
    rereads: SingleFlight<(ObjectKey, Priority), Read<T>>,
}

impl<T: Payload> ObjectReader<T> {
    pub fn new(
        settings: ReadSettings,
        breaker: Arc<CircuitBreaker>,
        quota: Arc<ReadQuota>,
        budget: Arc<Budget>,
    ) -> Self {
        Self {
            reader: Reader::new(settings, settings.ttl, CAPACITY, breaker),
            quota,
            budget,
            first_reads: SingleFlight::default(),
            rereads: SingleFlight::default(),
        }
    }

    /// What `get` would give, if that needs no wait.
    pub fn cached(&self, namespace: &str, name: &str, purpose: ReadPurpose) -> Option<Read<T>> {
        self.reader.cached(key_of(namespace, name).as_slice(), purpose)
    }

    /// `is_watched` says that `query` has the object without a request.
    pub async fn get(
        &self,
        namespace: &str,
        name: &str,
        purpose: ReadPurpose,
        is_watched: bool,
        query: ApiRead<T>,
    ) -> Read<T> {
        if let Some(read) = self.cached(namespace, name, purpose) {
            return read;
        }
        let mut memory = self.budget.account(query.tenant);
        if let Err(exhausted) = memory.try_grow(WAITING_BYTES) {
            return unanswered(exhausted);
        }
        // Shared with a read that outlasts its caller.
        let memory = Arc::new(memory);
        let key = key_of(namespace, name).to_vec();
        match self.reader.last(&key).and_then(|last| last.loaded().map(read_of_answer)) {
            Some(Read { value: Ok(Some(_)), .. }) => self.reader.get(&key, purpose, || query).await,
            _ if is_watched => self.reader.get(&key, purpose, || query).await,
            Some(absent) => self.reread(key, purpose, query, absent, memory.clone()).await,
            None => self.first_read(key, purpose, query, memory.clone()).await,
        }
    }

    /// Makes the next `get` read again.
    pub fn invalidate(&self, namespace: &str, name: &str) {
        self.reader.invalidate(&key_of(namespace, name).to_vec());
    }

    /// For a name that was never read, or never answered.
    async fn first_read(
        &self,
        key: ObjectKey,
        purpose: ReadPurpose,
        query: ApiRead<T>,
        memory: Arc<Reservation>,
    ) -> Read<T> {
        let paced_timeout = match (purpose.reading, purpose.priority) {
            // What may be a hit goes on without the object.
            (Reading::Reuse, Priority::Foreground) => Duration::from_millis(500),
            _ => READ_TIMEOUT,
        };
        let reader = self.reader.clone();
        let quota = self.quota.clone();
        let mut ticket = self.first_reads.join((key.clone(), purpose), || async move {
            let _memory = memory;
            let mut permit = quota.unpaced(query.tenant, purpose.priority).await;
            if permit.is_none() {
                let queueing = quota.paced(query.tenant, purpose.priority);
                permit = timeout(paced_timeout, queueing).await.ok();
            }
            match permit {
                Some(permit) => quota.spend(permit, reader.get(&key, purpose, || query)).await,
                None => unanswered(OVER_QUOTA),
            }
        });
        ticket.wait().await.unwrap_or_else(|| unanswered(Stopping))
    }

    /// For a name that was absent. Only a look-up that is about to fail waits for the answer.
    async fn reread(
        &self,
        key: ObjectKey,
        purpose: ReadPurpose,
        query: ApiRead<T>,
        absent: Read<T>,
        memory: Arc<Reservation>,
    ) -> Read<T> {
        let priority = match purpose.reading {
            Reading::Reuse => Priority::Background,
            Reading::Again => purpose.priority,
        };
        let reader = self.reader.clone();
        let quota = self.quota.clone();
        let unchanged = absent.clone();
        let mut ticket = self.rereads.join((key.clone(), priority), || async move {
            let _memory = memory;
            let queueing = quota.paced(query.tenant, priority);
            let Ok(permit) = timeout(REREAD_QUEUE_TIMEOUT, queueing).await else {
                return unchanged;
            };
            quota.spend(permit, reader.get(&key, purpose, || query)).await
        });
        let wait = match (purpose.reading, purpose.priority) {
            (Reading::Reuse, _) => return absent,
            (Reading::Again, Priority::Foreground) => Duration::from_millis(1500),
            (Reading::Again, Priority::Background) => Duration::from_millis(250),
        };
        let read = timeout_at(ticket.started + wait, ticket.wait()).await;
        read.ok().flatten().unwrap_or(absent)
    }
}

/// On the stack for names of the usual length, so that a hit allocates nothing.
fn key_of(namespace: &str, name: &str) -> SmallVec<[u8; 128]> {
    let mut key = SmallVec::from_slice(namespace.as_bytes());
    key.push(b'/');
    key.extend_from_slice(name.as_bytes());
    key
}
