//! Says so whenever the daemon turns someone away.

use std::{fmt::Display, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{
    metrics::{self, connections::TurnedAway},
    support::printable,
};

const LOG_INTERVAL: Duration = Duration::from_secs(10);
const KINDS: usize = TurnedAway::ALL.len();

/// For each [`TurnedAway`].
static UNLOGGED: Mutex<[Unlogged; KINDS]> = Mutex::new([const { Unlogged::new() }; KINDS]);

/// What has been turned away since the last line about its kind.
struct Unlogged {
    logged_at: Option<Instant>,
    count: u64,
    latest_cause: String,
}

impl Unlogged {
    const fn new() -> Self {
        Self { logged_at: None, count: 0, latest_cause: String::new() }
    }
}

/// Counts every one, and logs each kind now and then.
pub fn turned_away(what: TurnedAway, cause: impl Display) {
    metrics::connections::turned_away(what);
    {
        let mut all = UNLOGGED.lock();
        all[what as usize].count += 1;
        all[what as usize].latest_cause = cause.to_string();
    }
    log_if_due(what);
}

/// Logs the end of an episode, which nothing else may come to do.
pub(super) fn log_remainders() {
    for what in TurnedAway::ALL {
        log_if_due(what);
    }
}

fn log_if_due(what: TurnedAway) {
    let Unlogged { count, latest_cause: cause, .. } = {
        let mut all = UNLOGGED.lock();
        let unlogged = &mut all[what as usize];
        if unlogged.count == 0 || unlogged.logged_at.is_some_and(|at| at.elapsed() < LOG_INTERVAL) {
            return;
        }
        std::mem::replace(unlogged, Unlogged { logged_at: Some(Instant::now()), ..Unlogged::new() })
    };
    tracing::warn!(what = what.label(), count, cause = %printable(&cause), "turning callers away");
}
