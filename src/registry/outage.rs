//! Whether a whole host is down. Only the daemon's own probe says so, so that no tenant's slow
//! repository can shut out the rest.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use super::{Error, Session};
use crate::sync::{SingleFlight, Ticket};

/// How long after a probe begins that callers wait for it, where the last one hung.
const SHORT_PROBE_TIMEOUT: Duration = Duration::from_millis(250);
/// The same, for a caller who has nothing else to try, or where the news is not recent.
const LONG_PROBE_TIMEOUT: Duration = Duration::from_secs(2);
const RECENT: Duration = Duration::from_secs(2);

pub struct Health {
    news: Mutex<News>,
    /// One for each second, since a probe that hangs says nothing of a host that is back.
    probes: SingleFlight<u64, ()>,
    known_since: Instant,
}

/// From the latest probe that has ended.
struct News {
    as_of: Instant,
    outage: Option<Error>,
    took: Duration,
}

impl Default for Health {
    fn default() -> Self {
        let now = Instant::now();
        let news = Mutex::new(News { as_of: now, outage: None, took: Duration::ZERO });
        Self { news, probes: SingleFlight::default(), known_since: now }
    }
}

impl Health {
    pub fn outage(&self) -> Option<Error> {
        self.news.lock().outage.clone()
    }
}

impl Session {
    /// Fails fast while the host is down. Each caller keeps a probe going, so its return shows at once.
    pub(super) async fn check_outage(&self) -> Result<(), Error> {
        self.await_probe(SHORT_PROBE_TIMEOUT).await;
        self.host.health.outage().map_or(Ok(()), Err)
    }

    /// Gives a host that hung a little longer to show that it is back.
    pub async fn await_return(&self) {
        self.await_probe(LONG_PROBE_TIMEOUT).await;
    }

    /// Finds out whether a failed request means that the whole host is down.
    pub(super) fn suspect_outage(&self) {
        self.probe();
    }

    async fn await_probe(&self, limit: Duration) {
        let limit = match &*self.host.health.news.lock() {
            News { outage: None, .. } => return,
            // A host that refused promptly will again, unless it is back.
            News { outage: Some(Error::Unreachable { .. }), took, .. }
                if *took < LONG_PROBE_TIMEOUT =>
            {
                self.client.settings.timeout
            }
            News { as_of, took, .. } if as_of.elapsed() > *took + RECENT => LONG_PROBE_TIMEOUT,
            News { .. } => limit,
        };
        let mut probe = self.probe();
        _ = timeout_at(probe.started + limit, probe.wait()).await;
    }

    fn probe(&self) -> Ticket<()> {
        let health = &self.host.health;
        health.probes.join(health.known_since.elapsed().as_secs(), || self.clone().take_news())
    }

    async fn take_news(self) {
        let (Ok(call), as_of) = (self.root_call(), Instant::now()) else { return };
        let outage = self.exchange_once(&call).await.err().filter(Error::is_outage);
        let (host, mut news) = (self.access.host(), self.host.health.news.lock());
        if as_of < news.as_of {
            return;
        }
        match (&news.outage, &outage) {
            (None, Some(error)) => tracing::warn!(host, %error, "registry is down"),
            (Some(_), None) => tracing::info!(host, "registry is back"),
            _ => {}
        }
        *news = News { as_of, outage, took: as_of.elapsed() };
    }
}
