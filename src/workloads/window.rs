//! How hard a registry is pressed: gently at first, harder while it answers promptly.

use std::time::Duration;

use tokio::time::Instant;

const FIRST_SIZE: f64 = 4.;
/// Each place in a window starts a look-up this often at most, however fast the registry is.
const PLACE_INTERVAL: Duration = Duration::from_millis(100);
/// For each prompt answer. The first doubles a window each round; the second follows a setback.
const FAST_GROWTH: f64 = 1.;
const CAREFUL_GROWTH: f64 = 0.02;
/// An answer is slow past this many times the usual latency, plus a margin for a new connection.
const SLOW_FACTOR: u32 = 3;
const SLOW_MARGIN: Duration = Duration::from_millis(100);
const SLOW_IN_A_ROW: u8 = 3;
/// Starts may catch up by this much, since timers are coarser than the fastest pace.
const CATCH_UP: Duration = Duration::from_millis(20);

/// How the registry took one look-up.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Response {
    /// A cache answered.
    NotAsked,
    /// With the mean time of its requests, where that says anything about the registry.
    Served(Option<Duration>),
    Refused(Option<Duration>),
    Outage,
    /// By 429, `Retry-After` or a low quota.
    Throttled {
        pause: Duration,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Advice {
    Grow,
    Hold,
    /// To no less than this size.
    Shrink(f64),
}

/// Keeps starts apart.
pub struct Pace {
    pub next: Instant,
}

impl Pace {
    pub fn charge(&mut self, spacing: Duration, now: Instant) {
        self.next = self.next.max(now - CATCH_UP) + spacing;
    }

    pub fn refund(&mut self, spacing: Duration) {
        self.next -= spacing;
    }
}

/// How many look-ups may be under way, and with that how often one may start.
pub struct Window {
    pub in_flight: usize,
    pub pace: Pace,
    size: f64,
    shrunk_at: Option<Instant>,
    usual_latency: Option<Duration>,
    slow_in_a_row: u8,
}

impl Window {
    pub fn new(now: Instant) -> Self {
        Self {
            in_flight: 0,
            pace: Pace { next: now },
            size: FIRST_SIZE,
            shrunk_at: None,
            usual_latency: None,
            slow_in_a_row: 0,
        }
    }

    pub fn size(&self) -> usize {
        self.size as usize
    }

    pub fn spacing(&self) -> Duration {
        PLACE_INTERVAL.div_f64(self.size)
    }

    pub fn judge(&mut self, response: Response) -> Advice {
        let is_slow = match response {
            Response::NotAsked | Response::Refused(None) => return Advice::Hold,
            Response::Throttled { .. } => return Advice::Shrink(1.),
            Response::Outage => true,
            Response::Served(None) => false,
            Response::Served(Some(latency)) => {
                let usual = self.usual_latency.unwrap_or(latency);
                // At the gentlest pace, whatever slows the registry is not warming.
                let is_gentle = self.shrunk_at.is_some() && self.size <= FIRST_SIZE;
                self.usual_latency = Some(if is_gentle {
                    latency
                } else {
                    usual - usual.saturating_sub(latency) / 8
                });
                self.is_slow(latency)
            }
            Response::Refused(Some(latency)) => self.is_slow(latency),
        };
        self.slow_in_a_row = if is_slow { self.slow_in_a_row.saturating_add(1) } else { 0 };
        match (self.slow_in_a_row, response) {
            // Only the registry's own word takes warming below the pace that it starts at.
            (SLOW_IN_A_ROW.., _) => Advice::Shrink(FIRST_SIZE),
            (0, Response::Served(_)) => Advice::Grow,
            _ => Advice::Hold,
        }
    }

    pub fn grow(&mut self, limit: usize) {
        let growth = if self.shrunk_at.is_none() { FAST_GROWTH } else { CAREFUL_GROWTH };
        self.size = (self.size + growth).min(limit as f64);
    }

    /// Once for all the look-ups that were under way together.
    pub fn shrink(&mut self, least: f64, started: Instant, now: Instant) {
        if self.shrunk_at.is_none_or(|shrunk_at| started >= shrunk_at) {
            (self.size, self.shrunk_at) = ((self.size / 2.).max(least.min(self.size)), Some(now));
        }
    }

    fn is_slow(&self, latency: Duration) -> bool {
        self.usual_latency.is_some_and(|usual| latency > usual * SLOW_FACTOR + SLOW_MARGIN)
    }
}
