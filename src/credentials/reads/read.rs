//! One answer of the API server, and how long it holds.

use std::time::Duration;

use tokio::time::Instant;

use crate::credentials::StoreError;

pub const READ_TIMEOUT: Duration = Duration::from_secs(5);
/// A restarting API server forbids everything until it has loaded its roles. A 403 is a denial only
/// once it has lasted this long.
const LASTING_DENIAL: Duration = Duration::from_secs(10);
/// The share of an answer's life after which it is renewed behind the caller's back.
const RENEW_AT: f64 = 0.8;
/// The pause after a failed read, where an earlier answer stands in.
const RELAXED_RETRY: Duration = Duration::from_secs(1);
const SHORTEST_MEMORY: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug, Default)]
pub struct ReadSettings {
    pub ttl: Duration,
    /// How long an answer stands while the API server gives no other.
    pub max_stale: Duration,
    /// How many answers a second may be renewed with nobody asking for them.
    pub renewal_rate: u32,
}

impl ReadSettings {
    pub(super) fn renewal_period(&self) -> Duration {
        self.ttl.mul_f64(RENEW_AT)
    }

    /// How long an answer that nobody uses is held.
    pub(super) fn memory(&self) -> Duration {
        self.ttl.max(self.max_stale).max(SHORTEST_MEMORY)
    }
}

#[derive(Clone)]
pub struct Read<T> {
    pub value: Result<Option<T>, StoreError>,
    /// When the API server was asked for `value`.
    pub read_at: Instant,
    /// Why `value` could not be renewed, so that it may be out of date.
    pub doubt: Option<StoreError>,
    pub(super) failed_at: Option<Instant>,
    pub(super) denied_since: Option<Instant>,
}

impl<T> Read<T> {
    pub(super) fn new(value: Result<Option<T>, StoreError>, read_at: Instant) -> Self {
        Self { value, read_at, doubt: None, failed_at: None, denied_since: None }
    }

    pub(super) fn outage(cause: impl Into<String>) -> Self {
        let now = Instant::now();
        Self { failed_at: Some(now), ..Self::new(Err(StoreError::Unavailable(cause.into())), now) }
    }

    /// What holds once a read that was meant to replace `last` has failed.
    pub(super) fn after_failure(
        last: Option<Self>,
        error: StoreError,
        asked_at: Instant,
        settings: &ReadSettings,
    ) -> Self {
        let now = Instant::now();
        let denied_since = last.as_ref().and_then(|last| last.denied_since);
        let (is_kept, denied_since) = match (&error, &last) {
            (_, None) => (false, None),
            (StoreError::Unavailable(_), Some(last)) => {
                (last.may_stand_in(settings) || last.is_absent(), denied_since)
            }
            (StoreError::Forbidden, Some(last)) => {
                let since = denied_since.unwrap_or(now);
                (last.may_stand_in(settings) && now - since < LASTING_DENIAL, Some(since))
            }
        };
        match (last.filter(|_| is_kept), error) {
            (Some(last), error) => {
                Self { doubt: Some(error), failed_at: Some(now), denied_since, ..last }
            }
            (None, StoreError::Unavailable(cause)) => Self::outage(cause),
            (None, StoreError::Forbidden) => Self::new(Err(StoreError::Forbidden), asked_at),
        }
    }

    pub(super) fn is_present(&self) -> bool {
        matches!(self.value, Ok(Some(_)))
    }

    pub(super) fn is_absent(&self) -> bool {
        matches!(self.value, Ok(None) | Err(StoreError::Forbidden))
    }

    pub(super) fn is_younger_than(&self, age: Duration) -> bool {
        (self.is_present() || self.is_absent()) && self.read_at.elapsed() < age
    }

    pub(super) fn may_stand_in(&self, settings: &ReadSettings) -> bool {
        self.is_present() && self.is_younger_than(settings.max_stale.max(settings.ttl))
    }

    pub(super) fn is_due(&self, settings: &ReadSettings) -> bool {
        let is_ageing = self.read_at.elapsed() >= settings.renewal_period();
        is_ageing && self.is_present() && !self.has_just_failed()
    }

    pub(super) fn has_just_failed(&self) -> bool {
        self.failed_at.is_some_and(|at| at.elapsed() < RELAXED_RETRY)
    }

    /// A failure is believed for as long as an answer would be, but a 403 only until it is a denial.
    pub(super) fn is_failing(&self, settings: &ReadSettings) -> bool {
        self.failed_at.is_some_and(|at| at.elapsed() < settings.ttl)
            && self.denied_since.is_none_or(|since| since.elapsed() < LASTING_DENIAL)
    }
}
