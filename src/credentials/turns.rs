//! The pace of reads that are likely to find nothing, shared out among namespaces.

use std::{sync::Arc, time::Duration};

use moka::sync::Cache;
use tokio::{
    sync::{Mutex, Semaphore},
    time::{Instant, sleep_until},
};

use crate::support::{WeakMap, bounded_cache};

/// No second holds more than nine turns.
const SPACING: Duration = Duration::from_millis(125);
/// Nobody can tell whether a new name exists, so a namespace may try this many in vain without a turn.
const ALLOWANCE: usize = 256;
const ALLOWANCE_PERIOD: Duration = Duration::from_secs(3600);

/// Each lock is a queue, first come first served, and lets one waiter on to the next. So callers
/// alternate with background work, and within each the namespaces take turns.
pub struct Turns {
    namespaces: WeakMap<(String, bool), Mutex<()>>,
    urgencies: [Mutex<()>; 2],
    next: Mutex<Instant>,
    allowances: Cache<String, Arc<Semaphore>>,
}

impl Turns {
    pub fn new() -> Self {
        Self {
            namespaces: WeakMap::default(),
            urgencies: Default::default(),
            next: Mutex::new(Instant::now()),
            allowances: bounded_cache(4 << 20, |_| 128).time_to_live(ALLOWANCE_PERIOD).build(),
        }
    }

    pub async fn take(&self, namespace: &str, is_urgent: bool) {
        let namespace = self.namespaces.get((namespace.to_owned(), is_urgent), Mutex::default);
        let _first_of_namespace = namespace.lock().await;
        let _first_of_urgency = self.urgencies[usize::from(is_urgent)].lock().await;
        let mut next = self.next.lock().await;
        sleep_until(*next).await;
        *next = Instant::now() + SPACING;
    }

    /// A permit for each first read under way. One that finds nothing keeps its permit.
    pub fn allowance(&self, namespace: &str) -> Arc<Semaphore> {
        self.allowances.get_with_by_ref(namespace, || Arc::new(Semaphore::new(ALLOWANCE)))
    }
}
