//! Tells a hit with a few loads that its grant has not been invalidated.
//!
//! Each invalidation raises one mark in a fixed table, and each grant points at the marks that
//! could cover it. Names share marks, so a raised one only means that the exact check is due.

use std::sync::atomic::{AtomicU64, Ordering};

use tokio::time::Instant;

/// Where in the table an invalidation is marked.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mark(u16);

impl Mark {
    /// For an invalidation that is wider than a repository. Every grant points at it.
    pub const WIDE: Self = Self(0);

    /// `key` is a hash.
    pub fn of(key: &[u8; 32]) -> Self {
        Self(u16::from_le_bytes([key[0], key[1]]))
    }
}

/// The time to which each mark was last raised.
pub struct Marks {
    /// In microseconds from `start`, rounded up. Zero is never.
    times: Box<[AtomicU64]>,
    start: Instant,
}

impl Default for Marks {
    fn default() -> Self {
        Self { times: (0..=u16::MAX).map(|_| AtomicU64::new(0)).collect(), start: Instant::now() }
    }
}

impl Marks {
    pub fn raise(&self, mark: Mark, to: Instant) {
        self.times[usize::from(mark.0)].fetch_max(self.micros(to), Ordering::SeqCst);
    }

    /// False only if none of `marks` has been raised to `time` or later.
    pub fn may_reach(&self, marks: &[Mark], time: Instant) -> bool {
        let time = self.micros(time);
        let reaches = |mark: &Mark| self.times[usize::from(mark.0)].load(Ordering::SeqCst) >= time;
        marks.iter().any(reaches) || reaches(&Mark::WIDE)
    }

    /// All that a tier tells of the time before `start` counts as one moment.
    fn micros(&self, time: Instant) -> u64 {
        time.saturating_duration_since(self.start).as_micros() as u64 + 1
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_mark_reaches_only_its_own_grants_and_the_wide_one_reaches_all() {
        let marks = Marks::default();
        let at = |seconds| marks.start + Duration::from_secs(seconds);
        let [own, other] = [1, 2].map(|byte| Mark::of(&[byte; 32]));
        assert!(!marks.may_reach(&[own], marks.start));
        marks.raise(own, at(5));
        assert!(marks.may_reach(&[other, own], at(5)));
        assert!(!marks.may_reach(&[own], at(6)) && !marks.may_reach(&[other], at(1)));
        marks.raise(Mark::WIDE, at(3));
        assert!(marks.may_reach(&[other], at(1)));
    }
}
