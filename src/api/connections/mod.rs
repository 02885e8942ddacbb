//! Who holds the daemon's connections, and what each holds before the budget answers for it.
//!
//! A connection starts in its port's small pool of unproven ones. Its first authorised call moves it
//! to the pool that callers share. In a full pool, whoever holds most gives way: an address among the
//! unproven, and a caller among the proven. So a stranger can cost only other strangers.
//!
//! The pools reserve nothing. The budget learns their size as it does the cache's, and they are sized
//! to the memory that is left.

mod grace;
mod peer;
mod table;

use std::{net::IpAddr, sync::Arc, time::Duration};

pub use peer::{Arrival, Peer};
pub use table::Port;
use table::{Capacities, ConnectionTable};
use tokio::time::{sleep, timeout};

use super::overload::log_remainders;
use crate::{metrics, sync::budget::Budget};

const BUDGET_PART: &str = "connections";
const UPKEEP_INTERVAL: Duration = Duration::from_millis(250);
/// What a port's unproven connections may hold, at the least and at the most.
const UNPROVEN_BYTES: [u64; 2] = [4 << 20, 16 << 20];
/// The same for callers' connections. The most is some thousands of them.
const PROVEN_BYTES: [u64; 2] = [8 << 20, 256 << 20];

/// Every open connection of every listener.
pub struct Connections {
    table: Arc<ConnectionTable>,
    budget: Arc<Budget>,
}

impl Connections {
    pub(super) fn new(budget: Arc<Budget>) -> Arc<Self> {
        Arc::new(Self { table: Arc::new(ConnectionTable::new(capacities(&budget, 0, 0))), budget })
    }

    /// Waits until the port's pool has room for a connection from `source`.
    pub async fn admit(&self, port: Port, source: Option<IpAddr>) -> Peer {
        loop {
            let freed = self.table.freed.notified();
            match self.table.try_insert(port, source) {
                Ok(handle) => return Peer::new(self.table.clone(), handle),
                Err(wait) => _ = timeout(wait, freed).await,
            }
        }
    }

    /// Tells the budget what connections hold, and fits them to what the cache leaves.
    pub async fn keep_up(self: Arc<Self>) {
        loop {
            sleep(UPKEEP_INTERVAL).await;
            let (bytes, unproven) = (self.table.bytes(), self.table.unproven_bytes());
            self.table.resize(capacities(&self.budget, unproven, bytes.saturating_sub(unproven)));
            self.budget.set_long_lived(BUDGET_PART, bytes as u64);
            log_remainders();
        }
    }

    pub(super) fn report_metrics(&self) {
        let (unproven, proven) = self.table.counts();
        metrics::connections::open(unproven, proven);
    }
}

/// Connections come at once and reserve nothing, so all their pools must fit beside what is resident.
fn capacities(budget: &Budget, unproven_bytes: usize, proven_bytes: usize) -> Capacities {
    let without_strangers = budget.unused().saturating_add(unproven_bytes as u64);
    let share = budget.usage().limit.unwrap_or(u64::MAX) / 16;
    let for_callers = budget.unused().saturating_add(proven_bytes as u64).saturating_sub(share / 2);
    let within = |bytes: u64, [least, most]: [u64; 2]| bytes.clamp(least, most) as usize;
    Capacities {
        unproven: within(share.min(without_strangers / 4), UNPROVEN_BYTES),
        proven: within((budget.left_for(BUDGET_PART) / 2).min(for_callers), PROVEN_BYTES),
    }
}

#[cfg(test)]
impl Peer {
    /// A trusted connection with a pool to itself.
    pub async fn alone() -> Self {
        Connections::new(Budget::new(None)).admit(Port::Local, None).await
    }
}

#[cfg(test)]
mod tests;
