//! Coalescing: one run at a time per key, shared by all who ask meanwhile.

use std::{collections::HashMap, hash::Hash, sync::Arc};

use parking_lot::Mutex;
use tokio::{sync::watch, time::Instant};
use tracing::Instrument;

type Running<K, V> = Arc<Mutex<HashMap<K, (Instant, watch::Receiver<Option<V>>)>>>;

/// Runs work once for all who ask for the same key at the same time.
pub struct SingleFlight<K, V> {
    running: Running<K, V>,
}

/// One caller's claim on the result of a run.
pub struct Ticket<V> {
    pub started: Instant,
    /// Whether this caller's own work is what runs.
    pub leads: bool,
    result: watch::Receiver<Option<V>>,
}

impl<K, V> Default for SingleFlight<K, V> {
    fn default() -> Self {
        Self { running: Arc::default() }
    }
}

impl<K: Clone + Eq + Hash + Send + 'static, V: Clone + Send + Sync + 'static> SingleFlight<K, V> {
    pub fn is_running(&self, key: &K) -> bool {
        self.running.lock().contains_key(key)
    }

    /// Joins the run for `key`, or starts `work` in a task of its own, which no caller can cancel.
    /// `work` must bound its own time.
    pub fn join<F>(&self, key: K, work: impl FnOnce() -> F) -> Ticket<V>
    where
        F: Future<Output = V> + Send + 'static,
    {
        let mut running = self.running.lock();
        if let Some((started, result)) = running.get(&key) {
            return Ticket { started: *started, leads: false, result: result.clone() };
        }
        let (sender, result) = watch::channel(None);
        let started = Instant::now();
        running.insert(key.clone(), (started, result.clone()));
        drop(running);

        let slot = Flight { running: self.running.clone(), key };
        let work = Box::pin(work().in_current_span());
        tokio::spawn(async move {
            let value = work.await;
            // Free the key first: a waiter who needs a newer result must not rejoin this run.
            drop(slot);
            sender.send_replace(Some(value));
        });
        Ticket { started, leads: true, result }
    }
}

impl<V: Clone> Ticket<V> {
    /// `None` if the task was torn down, as at exit.
    pub async fn wait(&mut self) -> Option<V> {
        self.result.wait_for(Option::is_some).await.ok()?.clone()
    }
}

struct Flight<K: Eq + Hash, V> {
    running: Running<K, V>,
    key: K,
}

impl<K: Eq + Hash, V> Drop for Flight<K, V> {
    fn drop(&mut self) {
        self.running.lock().remove(&self.key);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_run_outlives_its_leader_and_frees_its_key() {
        let flights = SingleFlight::default();
        let slow = |value| async move {
            tokio::time::sleep(Duration::from_secs(1)).await;
            value
        };
        drop(flights.join("key", || slow(1)));
        assert_eq!(flights.join("key", || slow(2)).wait().await, Some(1));
        assert_eq!(flights.join("key", || slow(3)).wait().await, Some(3));
    }
}
