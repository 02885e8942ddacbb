//! The pace of reads that may find nothing, shared out among namespaces.
//!
//! Such a read needs one of ten places. If it finds nothing, it keeps its place for a second more.
//! So no second holds more than ten of those, while reads that do find something are not paced.

use std::{pin::pin, sync::Arc, time::Duration};

use tokio::{
    sync::{Mutex, OwnedSemaphorePermit, Semaphore},
    time::{sleep, timeout},
};

use super::read::{READ_TIMEOUT, Read};
use crate::sync::WeakMap;

const PLACES: usize = 10;
/// Of those. The rest are for a caller's first read within its namespace's allowance.
const COMMON_PLACES: usize = 8;
/// Of those, for a name that was absent before or is past the allowance.
const UNLIKELY_PLACES: usize = 5;
const PLACE_HOLD: Duration = Duration::from_secs(1);
/// How many new names of a namespace are taken to exist. One that does not counts for a minute.
const ALLOWANCE: usize = 4;
const ALLOWANCE_HOLD: Duration = Duration::from_secs(60);
/// Or the first caller after an outage would wait for the reads that hang in it.
const LONGEST_READ: Duration = Duration::from_secs(2);

/// Each lock is a queue, first come first served, and lets one waiter on to the next. So callers
/// alternate with background work, and within each the namespaces take turns.
pub struct Turns {
    allowances: WeakMap<String, Semaphore>,
    namespaces: WeakMap<(String, bool), Mutex<()>>,
    urgencies: [Mutex<()>; 2],
    likelihoods: [Mutex<()>; 2],
    unlikely_places: Arc<Semaphore>,
    common_places: Arc<Semaphore>,
    places: Arc<Semaphore>,
}

/// The right to queue for a place.
pub struct Turn {
    is_urgent: bool,
    allowance: Option<OwnedSemaphorePermit>,
    places: Vec<OwnedSemaphorePermit>,
}

impl Turns {
    pub fn new() -> Self {
        Self {
            allowances: WeakMap::default(),
            namespaces: WeakMap::default(),
            urgencies: Default::default(),
            likelihoods: Default::default(),
            unlikely_places: Arc::new(Semaphore::new(UNLIKELY_PLACES)),
            common_places: Arc::new(Semaphore::new(COMMON_PLACES)),
            places: Arc::new(Semaphore::new(PLACES)),
        }
    }

    pub(super) async fn for_new_name(&self, namespace: &str, is_urgent: bool) -> Turn {
        let allowance = self.allowances.get(namespace.to_owned(), || Semaphore::new(ALLOWANCE));
        tokio::select! {
            biased;
            allowance = allowance.acquire_owned() => {
                Turn { is_urgent, allowance: allowance.ok(), places: Vec::new() }
            }
            turn = self.for_unlikely_name(namespace, is_urgent) => turn,
        }
    }

    pub(super) async fn for_unlikely_name(&self, namespace: &str, is_urgent: bool) -> Turn {
        let namespace = self.namespaces.get((namespace.to_owned(), is_urgent), Mutex::default);
        let _first_of_namespace = namespace.lock().await;
        let _first_of_urgency = self.urgencies[usize::from(is_urgent)].lock().await;
        let place = self.unlikely_places.clone().acquire_owned().await;
        Turn { is_urgent, allowance: None, places: Vec::from_iter(place) }
    }

    /// Runs `read` as soon as there is a place for it. `None` if there is none in time.
    pub(super) async fn spend<T>(
        &self,
        turn: Turn,
        read: impl Future<Output = Read<T>>,
    ) -> Option<Read<T>> {
        let Turn { is_urgent, allowance, mut places } = turn;
        let queue = async {
            if !(is_urgent && allowance.is_some()) {
                let _first = self.likelihoods[usize::from(allowance.is_some())].lock().await;
                places.extend(self.common_places.clone().acquire_owned().await);
            }
            places.extend(self.places.clone().acquire_owned().await);
        };
        timeout(READ_TIMEOUT, queue).await.ok()?;

        let mut read = pin!(read);
        let Ok(answer) = timeout(LONGEST_READ, &mut read).await else {
            drop((places, allowance));
            return Some(read.await);
        };
        if answer.is_absent() {
            hold(places, PLACE_HOLD);
            allowance.into_iter().for_each(|allowance| hold(allowance, ALLOWANCE_HOLD));
        }
        Some(answer)
    }
}

fn hold(permits: impl Send + 'static, time: Duration) {
    tokio::spawn(async move {
        sleep(time).await;
        drop(permits);
    });
}
