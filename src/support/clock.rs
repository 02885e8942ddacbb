//! Points in time that can be both aged and reported.

use std::time::{Duration, SystemTime};

use futures::FutureExt;
use tokio::time::{Instant, timeout_at};

/// Ages come from the monotonic clock, so that a step of the wall clock extends no grant.
#[derive(Clone, Copy, Debug)]
pub struct Moment {
    pub instant: Instant,
    pub wall: SystemTime,
}

impl Moment {
    pub fn now() -> Self {
        let (instant, wall) = (Instant::now(), wall_clock());
        // Whole microseconds, as the shared tier stores them.
        Self {
            instant,
            wall: SystemTime::UNIX_EPOCH + Duration::from_micros(Self { instant, wall }.micros()),
        }
    }

    /// Since the Unix epoch.
    pub fn micros(&self) -> u64 {
        self.wall.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_micros() as u64
    }

    /// Another replica's moment. `None` if it lies further ahead than clocks plausibly differ.
    pub fn from_micros(micros: u64) -> Option<Self> {
        const MAX_SKEW: Duration = Duration::from_secs(5);
        let wall = SystemTime::UNIX_EPOCH.checked_add(Duration::from_micros(micros))?;
        let now = Self::now();
        let age = match now.wall.duration_since(wall) {
            Ok(age) => age,
            Err(ahead) if ahead.duration() <= MAX_SKEW => Duration::ZERO,
            Err(_) => return None,
        };
        Some(Self { instant: now.instant.checked_sub(age)?, wall })
    }

    /// Whether this was less than `age` before `time`, or after it.
    pub fn is_within(&self, age: Duration, time: Instant) -> bool {
        self.instant > time || time - self.instant < age
    }
}

fn wall_clock() -> SystemTime {
    // Tests pause the monotonic clock, and this one must keep step with it.
    thread_local!(static START: (Instant, SystemTime) = (Instant::now(), SystemTime::now()));
    if cfg!(test) {
        START.with(|(instant, wall)| *wall + instant.elapsed())
    } else {
        SystemTime::now()
    }
}

/// Between `low` and `high` times `duration`, so that work begun together drifts apart.
pub fn jittered(duration: Duration, low: f64, high: f64) -> Duration {
    duration.mul_f64(low + fastrand::f64() * (high - low))
}

/// `None` if the deadline came first.
pub fn by<T>(
    deadline: Option<Instant>,
    work: impl Future<Output = T>,
) -> impl Future<Output = Option<T>> {
    match deadline {
        Some(deadline) => timeout_at(deadline, work).map(Result::ok).left_future(),
        None => work.map(Some).right_future(),
    }
}
