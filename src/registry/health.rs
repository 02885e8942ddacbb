//! Whether a whole host is down. Only the daemon's own probe says so, so that no tenant's slow
//! repository can shut out the rest.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use super::{Error, exchange::Exchange};
use crate::sync::{SingleFlight, Ticket};

/// How long after a probe begins that callers wait for it, where the last one hung.
const SHORT_PROBE_TIMEOUT: Duration = Duration::from_millis(250);
/// The same, for a caller who has nothing else to try, or where the last probe is not recent.
const LONG_PROBE_TIMEOUT: Duration = Duration::from_secs(2);
const RECENT: Duration = Duration::from_secs(2);

/// The circuit breaker of one registry host, which probes its API root.
pub struct HostHealth {
    last_probe: Mutex<Probe>,
    /// One for each second, since a probe that hangs says nothing of a host that is back.
    probes: SingleFlight<u64, ()>,
    known_since: Instant,
}

/// A probe that has ended.
struct Probe {
    began: Instant,
    took: Duration,
    outage: Option<Error>,
}

impl Default for HostHealth {
    fn default() -> Self {
        let now = Instant::now();
        Self {
            last_probe: Mutex::new(Probe { began: now, took: Duration::ZERO, outage: None }),
            probes: SingleFlight::default(),
            known_since: now,
        }
    }
}

impl HostHealth {
    /// Fails if the last probe found the host down.
    pub fn status(&self) -> Result<(), Error> {
        self.last_probe.lock().outage.clone().map_or(Ok(()), Err)
    }

    /// Fails fast while the host is down. Each caller keeps a probe going, so its return shows at once.
    pub async fn check(self: &Arc<Self>, exchange: &Arc<Exchange>) -> Result<(), Error> {
        self.await_probe(exchange, SHORT_PROBE_TIMEOUT).await;
        self.status()
    }

    /// Gives a host that hung a little longer to show that it is back.
    pub async fn await_return(self: &Arc<Self>, exchange: &Arc<Exchange>) {
        self.await_probe(exchange, LONG_PROBE_TIMEOUT).await;
    }

    /// Starts to find out whether a failed request means that the whole host is down.
    pub fn suspect_outage(self: &Arc<Self>, exchange: &Arc<Exchange>) {
        self.join_probe(exchange);
    }

    async fn await_probe(self: &Arc<Self>, exchange: &Arc<Exchange>, timeout: Duration) {
        let timeout = match &*self.last_probe.lock() {
            Probe { outage: None, .. } => return,
            // A host that refused promptly will again, unless it is back.
            Probe { outage: Some(Error::Unreachable { .. }), took, .. }
                if *took < LONG_PROBE_TIMEOUT =>
            {
                exchange.timeout()
            }
            Probe { began, took, .. } if began.elapsed() > *took + RECENT => LONG_PROBE_TIMEOUT,
            Probe { .. } => timeout,
        };
        let mut probe = self.join_probe(exchange);
        _ = timeout_at(probe.started + timeout, probe.wait()).await;
    }

    fn join_probe(self: &Arc<Self>, exchange: &Arc<Exchange>) -> Ticket<()> {
        let second = self.known_since.elapsed().as_secs();
        self.probes.join(second, || self.clone().probe(exchange.clone()))
    }

    async fn probe(self: Arc<Self>, exchange: Arc<Exchange>) {
        let Ok(mut call) = exchange.root_call() else { return };
        call.retries = 0;
        let began = Instant::now();
        let outage = exchange.send_in_any_scheme(&mut call).await.err().filter(Error::is_outage);
        let mut last_probe = self.last_probe.lock();
        if began < last_probe.began {
            return;
        }
        let host = exchange.access().host();
        match (&last_probe.outage, &outage) {
            (None, Some(error)) => tracing::warn!(host, %error, "registry is down"),
            (Some(_), None) => tracing::info!(host, "registry is back"),
            _ => {}
        }
        *last_probe = Probe { began, took: began.elapsed(), outage };
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;
    use crate::registry::for_tests::{Fixture, connection_refused, respond};

    async fn suspected(fixture: &Fixture) -> Arc<HostHealth> {
        let health = Arc::<HostHealth>::default();
        health.suspect_outage(&fixture.exchange);
        sleep(Duration::from_secs(1)).await;
        health
    }

    #[tokio::test(start_paused = true)]
    async fn a_host_is_down_until_a_probe_is_answered() {
        let mut answers =
            [connection_refused(), connection_refused(), respond(401, &[], "")].into_iter();
        let fixture = Fixture::new(move |_| answers.next().unwrap()).await;
        let health = suspected(&fixture).await;
        assert!(health.status().is_err());
        assert!(health.check(&fixture.exchange).await.is_err());
        assert!(health.check(&fixture.exchange).await.is_ok());
    }

    #[tokio::test(start_paused = true)]
    async fn a_host_that_answers_at_all_is_up_and_is_not_probed_again() {
        let fixture = Fixture::new(|_| respond(500, &[], "")).await;
        let health = suspected(&fixture).await;
        assert!(health.check(&fixture.exchange).await.is_ok());
        assert_eq!(fixture.take_requests(), ["GET /v2/"]);
    }
}
