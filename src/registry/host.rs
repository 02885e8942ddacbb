//! What is known about one registry host, whoever asks: its challenge, its scheme, whether it is up.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::timeout_at;
use url::Url;

use super::{
    Client, Error,
    challenge::Challenge,
    error::TlsFault,
    exchange::{Call, Reply},
    guard, limits,
    transport::host_of,
};
use crate::{
    credentials::Access,
    flight::{Flights, Ticket},
};

/// How long after a probe begins that callers wait for it, rather than failing at once.
const PROBE_PATIENCE: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Host {
    challenge: Mutex<Option<Challenge>>,
    /// Set by the daemon's own probe alone, so that no tenant's slow repository can shut out the rest.
    outage: Mutex<Option<Error>>,
    probes: Flights<(), ()>,
    speaks_plain_http: AtomicBool,
}

impl Host {
    pub fn challenge(&self) -> Option<Challenge> {
        self.challenge.lock().clone()
    }

    pub fn remember(&self, challenge: Challenge) {
        *self.challenge.lock() = Some(challenge);
    }

    /// Fails fast while the host is down. Each caller keeps a probe going, so its return shows at once.
    pub async fn check(
        self: &Arc<Self>,
        client: &Arc<Client>,
        access: &Access,
    ) -> Result<(), Error> {
        if self.outage.lock().is_none() {
            return Ok(());
        }
        let mut probe = self.probe(client, access);
        _ = timeout_at(probe.started + PROBE_PATIENCE, probe.wait()).await;
        self.outage.lock().clone().map_or(Ok(()), Err)
    }

    /// Finds out whether a failed request means that the whole host is down.
    pub fn suspect(self: &Arc<Self>, client: &Arc<Client>, access: &Access) {
        self.probe(client, access);
    }

    fn probe(self: &Arc<Self>, client: &Arc<Client>, access: &Access) -> Ticket<()> {
        self.probes.join((), || {
            let (host, client, access) = (self.clone(), client.clone(), access.clone());
            async move {
                let Ok(mut url) = client.url(&access, "") else { return };
                host.apply_scheme(&mut url);
                let result = client.exchange_once(&access, &Call::get(url, limits::TOKEN)).await;
                let outage = result.err().filter(Error::is_outage);
                match (std::mem::replace(&mut *host.outage.lock(), outage.clone()), outage) {
                    (None, Some(error)) => {
                        tracing::warn!(host = access.host(), %error, "registry is down")
                    }
                    (Some(_), None) => tracing::info!(host = access.host(), "registry is back"),
                    _ => {}
                }
            }
        })
    }

    pub fn apply_scheme(&self, url: &mut Url) {
        if self.speaks_plain_http.load(Ordering::Relaxed) {
            _ = url.set_scheme("http");
        }
    }

    /// Sends `call`, falling back to plain HTTP where Docker would: on loopback, if that is enabled.
    pub async fn exchange(
        &self,
        client: &Client,
        access: &Access,
        call: &mut Call,
    ) -> Result<Reply, Error> {
        let mut result = client.exchange(access, call).await;
        if !(client.settings.loopback_http && guard::is_loopback(&call.url)) {
            return result;
        }
        if matches!(&result, Err(Error::Tls { fault: TlsFault::NotTls, host, .. }) if *host == host_of(&call.url))
        {
            _ = call.url.set_scheme("http");
            result = client.exchange(access, call).await;
        }
        // Should it turn to TLS, it will answer plain HTTP with 400 or not at all.
        let is_answered =
            result.as_ref().is_ok_and(|reply| reply.status != http::StatusCode::BAD_REQUEST);
        self.speaks_plain_http.store(is_answered && call.url.scheme() == "http", Ordering::Relaxed);
        result
    }
}
