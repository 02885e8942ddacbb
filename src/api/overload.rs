//! Says so whenever the daemon turns someone away.

use std::{fmt::Display, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{
    metrics::{self, connections::TurnedAway},
    support::printable,
};

const LOG_INTERVAL: Duration = Duration::from_secs(10);

/// For each [`TurnedAway`], when it was last logged and how many have gone unlogged since.
static LOGGED: Mutex<[(Option<Instant>, u64); 3]> = Mutex::new([(None, 0); 3]);

/// Counts every one, and logs one of each kind now and then.
pub fn turned_away(what: TurnedAway, cause: impl Display) {
    metrics::connections::turned_away(what);
    let count = {
        let (last, count) = &mut LOGGED.lock()[what as usize];
        *count += 1;
        if last.is_some_and(|last| last.elapsed() < LOG_INTERVAL) {
            return;
        }
        *last = Some(Instant::now());
        std::mem::take(count)
    };
    let cause = cause.to_string();
    tracing::warn!(what = what.label(), count, cause = %printable(&cause), "turning callers away");
}
