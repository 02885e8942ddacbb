//! How long a full pool keeps new connections waiting before it evicts for them.
//!
//! A flood and a slow burst of callers look alike until the callers make their calls. Waiting loses
//! no call, but holds up every address, since the kernel's queue has one order. So it is rationed.

use std::time::Duration;

use tokio::time::Instant;

use crate::sync::budget::Tenant;

/// For an address that no caller is connected from.
pub const STRANGER_GRACE: Duration = Duration::from_secs(2);
/// For one that a caller is connected from. It is half of a webhook's usual timeout.
pub const CALLER_GRACE: Duration = Duration::from_secs(5);
/// A burst that makes a call this often is waited for to its end.
const EARNED_BY_A_CALL: Duration = Duration::from_millis(20);
/// What was waited is forgotten in this many times as long. So is a lasting flood's part of the time.
const RECOVERY_FACTOR: u32 = 10;

/// A leaky bucket of the time that a listener has waited.
#[derive(Default)]
pub struct Grace {
    used: Duration,
    updated_at: Option<Instant>,
    is_running: bool,
    /// The address that filled the pool last.
    given_to: Option<Tenant>,
}

impl Grace {
    /// Ends a wait, if one is under way.
    pub fn pause(&mut self) {
        let now = Instant::now();
        let elapsed = self.updated_at.replace(now).map_or(Duration::ZERO, |then| now - then);
        if std::mem::take(&mut self.is_running) {
            self.used += elapsed;
        } else {
            self.used = self.used.saturating_sub(elapsed / RECOVERY_FACTOR);
        }
    }

    /// Begins a wait for `address`, and says how long it may be. `None` once `limit` is used up.
    pub fn resume(&mut self, address: Tenant, limit: Duration) -> Option<Duration> {
        self.pause();
        self.given_to = Some(address);
        self.is_running = self.used < limit;
        if self.is_running { Some(limit - self.used) } else { None }
    }

    /// A connection from `address` has made an authorised call. Nobody earns time for another's flood.
    pub fn note_call(&mut self, address: Tenant) {
        self.pause();
        if self.given_to == Some(address) {
            self.used = self.used.saturating_sub(EARNED_BY_A_CALL);
        }
    }
}
