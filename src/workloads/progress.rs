//! How far warming has come: for the log, the gauges and the memory budget.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use tokio::time::{Instant, sleep};

use super::{Warmer, target::State};
use crate::metrics;

const LOOK_INTERVAL: Duration = Duration::from_secs(1);
const LOG_INTERVAL: Duration = Duration::from_secs(10);
/// Bytes of memory for a target, with its places in a roster and on the agenda.
pub const TARGET_WEIGHT: usize = 450;

/// In images, counted once for each set of credentials, and tag policies.
#[derive(Clone, Copy, Debug, Default)]
struct Progress {
    total: usize,
    /// Not yet tried.
    left: usize,
}

impl Warmer {
    /// `None` until the first lists are in.
    fn progress(&self) -> Option<Progress> {
        let mut progress = self.is_reconciled.load(Ordering::Acquire).then(Progress::default)?;
        for roster in self.all_rosters() {
            for target in roster.targets.read().values() {
                progress.total += 1;
                progress.left += usize::from(matches!(target.record.lock().state, State::Pending));
            }
        }
        Some(progress)
    }

    pub fn report_metrics(&self) {
        let (mut ready, mut stale, mut pending, mut failing, mut left) = (0, 0, 0, 0, 0);
        for roster in self.all_rosters() {
            for target in roster.targets.read().values() {
                let record = target.record.lock();
                left += usize::from(matches!(record.state, State::Pending));
                *match &record.state {
                    State::Ready { held, .. } if self.would_hit(&target.goal, held) => &mut ready,
                    State::Ready { .. } | State::Pending | State::Selected(_) => &mut pending,
                    State::Stale => &mut stale,
                    State::Failing { .. } => &mut failing,
                } += record.bindings as usize;
            }
        }
        for (state, count) in
            [("ready", ready), ("stale", stale), ("pending", pending), ("failing", failing)]
        {
            metrics::bindings(state, count);
        }
        metrics::warming(left, self.agenda.in_flight());
    }

    /// Tells the budget what the index and the targets hold, for as long as it is polled.
    pub async fn account_for_memory(self: Arc<Self>) {
        let mut changes = self.cluster.changes();
        changes.mark_changed();
        while changes.changed().await.is_ok() {
            sleep(LOOK_INTERVAL).await;
            let targets: usize =
                self.all_rosters().iter().map(|one| one.targets.read().len()).sum();
            let bytes = self.cluster.weight() + targets * TARGET_WEIGHT;
            self.cache.budget().set_long_lived("workloads", bytes as u64);
        }
    }

    /// Until the first warming is over.
    pub(super) async fn log_progress(&self) {
        let (began, mut logged_at) = (Instant::now(), None::<Instant>);
        loop {
            sleep(LOOK_INTERVAL).await;
            let Some(Progress { total, left }) = self.progress() else { continue };
            if left == 0 {
                if total > 0 {
                    tracing::info!(
                        total,
                        seconds = began.elapsed().as_secs(),
                        "every image has been tried"
                    );
                }
                return;
            }
            if logged_at.is_none_or(|logged_at| logged_at.elapsed() >= LOG_INTERVAL) {
                tracing::info!(total, left, "warming");
                logged_at = Some(Instant::now());
            }
        }
    }
}
