//! A concurrency limit that follows a server: low at first, and higher while it answers promptly.

use std::time::Duration;

use tokio::time::Instant;

/// What each prompt answer adds. The first doubles the limit each round, until the first decrease.
const SLOW_START_INCREASE: f64 = 1.;
const STEADY_INCREASE: f64 = 0.02;
/// An answer is slow past this many times the usual latency, plus a margin for a new connection.
const SLOW_FACTOR: u32 = 3;
const SLOW_MARGIN: Duration = Duration::from_millis(100);
const SLOW_IN_A_ROW: u8 = 3;

/// How a server took one piece of work. A latency is given where it says something of its load.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sample {
    Served(Option<Duration>),
    /// A definite no. It may show that the server is slow, but not that it could take more.
    Refused(Option<Duration>),
    Unavailable,
    /// The server asked for less.
    Throttled,
}

/// What the latest samples say of a server's load.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Load {
    Light,
    Unknown,
    /// It is slow or down, which need not be our doing.
    Heavy,
    /// It has said so itself.
    Excessive,
}

/// Additive increase and multiplicative decrease, after a slow start, as in TCP.
///
/// Its owner passes each sample to [`Self::assess`], and the result to [`Self::adjust`] unless it
/// knows better, as when there is no demand for a higher limit.
pub struct AdaptiveLimit {
    limit: f64,
    initial: f64,
    max: f64,
    /// `None` during the slow start.
    decreased_at: Option<Instant>,
    usual_latency: Option<Duration>,
    slow_in_a_row: u8,
}

impl AdaptiveLimit {
    pub fn new(initial: usize, max: usize) -> Self {
        Self {
            limit: initial as f64,
            initial: initial as f64,
            max: max.max(initial) as f64,
            decreased_at: None,
            usual_latency: None,
            slow_in_a_row: 0,
        }
    }

    /// How much may run at once. It is at least one.
    pub fn get(&self) -> usize {
        self.limit as usize
    }

    /// The time between starts, if each permit may be used once in `period`.
    pub fn interval(&self, period: Duration) -> Duration {
        period.div_f64(self.limit)
    }

    pub fn is_in_slow_start(&self) -> bool {
        self.decreased_at.is_none()
    }

    /// Goes back to the slow start, when the decreases so far turn out to have been needless.
    pub fn restart(&mut self) {
        self.limit = self.limit.max(self.initial);
        self.decreased_at = None;
    }

    pub fn assess(&mut self, sample: Sample) -> Load {
        let is_slow = match sample {
            Sample::Throttled => return Load::Excessive,
            Sample::Refused(None) => return Load::Unknown,
            Sample::Unavailable => true,
            Sample::Served(None) => false,
            Sample::Served(Some(latency)) => {
                self.learn(latency);
                self.is_slow(latency)
            }
            Sample::Refused(Some(latency)) => self.is_slow(latency),
        };
        self.slow_in_a_row = if is_slow { self.slow_in_a_row.saturating_add(1) } else { 0 };
        match (self.slow_in_a_row, sample) {
            (SLOW_IN_A_ROW.., _) => Load::Heavy,
            (0, Sample::Served(_)) => Load::Light,
            _ => Load::Unknown,
        }
    }

    /// `started` is when the work began that showed this load.
    pub fn adjust(&mut self, load: Load, started: Instant) {
        match load {
            Load::Light => {
                let step =
                    if self.is_in_slow_start() { SLOW_START_INCREASE } else { STEADY_INCREASE };
                self.limit = (self.limit + step).min(self.max);
            }
            Load::Unknown => {}
            // Only the server's own word takes the limit below where it began.
            Load::Heavy => self.halve(self.initial.min(self.limit), started),
            Load::Excessive => self.halve(1., started),
        }
    }

    /// Once for all the work that was running together.
    fn halve(&mut self, floor: f64, started: Instant) {
        if self.decreased_at.is_none_or(|decreased_at| started >= decreased_at) {
            self.limit = (self.limit / 2.).max(floor);
            self.decreased_at = Some(Instant::now());
        }
    }

    /// The usual latency drifts down, and goes up only once the limit is back where it began:
    /// whatever slows the server then is not this work.
    fn learn(&mut self, latency: Duration) {
        let is_at_floor = !self.is_in_slow_start() && self.limit <= self.initial;
        self.usual_latency = match self.usual_latency {
            Some(usual) if !is_at_floor => Some(usual - usual.saturating_sub(latency) / 8),
            _ => Some(latency),
        };
    }

    fn is_slow(&self, latency: Duration) -> bool {
        self.usual_latency.is_some_and(|usual| latency > usual * SLOW_FACTOR + SLOW_MARGIN)
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    const PROMPT: Sample = Sample::Served(Some(Duration::from_millis(50)));
    const SLOW: Sample = Sample::Served(Some(Duration::from_secs(1)));

    /// Records `count` samples of work that ran together, and gives the limit after them.
    async fn round(limit: &mut AdaptiveLimit, sample: Sample, count: usize) -> usize {
        let started = Instant::now();
        advance(Duration::from_secs(1)).await;
        for _ in 0..count {
            let load = limit.assess(sample);
            limit.adjust(load, started);
        }
        limit.get()
    }

    #[tokio::test(start_paused = true)]
    async fn it_doubles_each_round_up_to_its_maximum() {
        let mut limit = AdaptiveLimit::new(4, 20);
        assert_eq!(round(&mut limit, Sample::Refused(None), 4).await, 4);
        assert_eq!(round(&mut limit, PROMPT, 4).await, 8);
        assert_eq!(round(&mut limit, PROMPT, 8).await, 16);
        assert_eq!(round(&mut limit, PROMPT, 16).await, 20);
    }

    #[tokio::test(start_paused = true)]
    async fn throttling_halves_it_once_a_round_and_it_then_grows_slowly() {
        let mut limit = AdaptiveLimit::new(4, 20);
        for expected in [2, 1, 1] {
            assert_eq!(round(&mut limit, Sample::Throttled, 4).await, expected);
        }
        assert_eq!(round(&mut limit, PROMPT, 60).await, 2);
        limit.restart();
        assert_eq!(round(&mut limit, PROMPT, 4).await, 8);
    }

    #[tokio::test(start_paused = true)]
    async fn three_slow_answers_in_a_row_halve_it_but_not_below_its_start() {
        for trouble in [SLOW, Sample::Unavailable] {
            let mut limit = AdaptiveLimit::new(4, 12);
            round(&mut limit, PROMPT, 8).await;
            assert_eq!(round(&mut limit, trouble, 2).await, 12);
            for expected in [6, 4, 4] {
                assert_eq!(round(&mut limit, trouble, 1).await, expected);
            }
        }
    }
}
