//! How far warming has come, for the log and the gauges.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{job::Outcome, jobs::Jobs, reader::WorkloadReader};
use crate::metrics;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const LOG_INTERVAL: Duration = Duration::from_secs(10);

/// A count of jobs: images, once for each set of credentials, and tag policies.
#[derive(Default)]
struct JobCount {
    total: usize,
    /// Not yet tried.
    left: usize,
}

impl JobCount {
    fn of(jobs: &Jobs) -> Self {
        let mut progress = Self::default();
        for job in jobs.namespaces().iter().flat_map(|namespace| namespace.all()) {
            progress.total += 1;
            progress.left += usize::from(matches!(job.state.lock().outcome, Outcome::Pending));
        }
        progress
    }
}

/// Sets the gauges of bindings by state, and of look-ups that are left and `running`.
pub fn report_metrics(jobs: &Jobs, reader: &WorkloadReader, running: usize) {
    let [mut ready, mut stale, mut pending, mut failing] = [0; 4];
    for job in jobs.namespaces().iter().flat_map(|namespace| namespace.all()) {
        let state = job.state.lock();
        let count = match &state.outcome {
            Outcome::Ready { location, .. } if reader.would_hit(&job.key, location) => &mut ready,
            Outcome::Ready { .. }
            | Outcome::Pending
            | Outcome::Selected(_)
            | Outcome::Judged(_) => &mut pending,
            Outcome::Stale => &mut stale,
            Outcome::Failing { .. } => &mut failing,
        };
        *count += state.bindings as usize;
    }
    metrics::bindings("ready", ready);
    metrics::bindings("stale", stale);
    metrics::bindings("pending", pending);
    metrics::bindings("failing", failing);
    metrics::warming(JobCount::of(jobs).left, running);
}

/// Logs until the first warming is over.
pub async fn log(jobs: &Jobs) {
    let began = Instant::now();
    let mut logged_at: Option<Instant> = None;
    loop {
        sleep(CHECK_INTERVAL).await;
        if !jobs.is_complete() {
            continue;
        }
        let JobCount { total, left } = JobCount::of(jobs);
        if left == 0 {
            if total > 0 {
                let seconds = began.elapsed().as_secs();
                tracing::info!(total, seconds, "every image has been tried");
            }
            return;
        }
        if logged_at.is_none_or(|logged_at| logged_at.elapsed() >= LOG_INTERVAL) {
            tracing::info!(total, left, "warming");
            logged_at = Some(Instant::now());
        }
    }
}
