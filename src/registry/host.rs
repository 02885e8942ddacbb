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
    token::pull_scope,
    transport::host_of,
};
use crate::{
    credentials::{Access, Login},
    support::{SingleFlight, Ticket},
};

/// How long after a probe begins that callers wait for it, rather than failing at once.
const PROBE_PATIENCE: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Host {
    /// What the API root asks for, once it has been asked.
    root_challenge: Mutex<Option<Option<Challenge>>>,
    greetings: SingleFlight<(), Result<(), Error>>,
    /// The last that any repository named.
    last_challenge: Mutex<Option<Challenge>>,
    /// Set by the daemon's own probe alone, so that no tenant's slow repository can shut out the rest.
    outage: Mutex<Option<Error>>,
    probes: SingleFlight<(), ()>,
    speaks_plain_http: AtomicBool,
}

impl Host {
    /// The challenge to expect. A realm that one repository named never gets a login meant for another:
    /// on a host routed by path, a tenant may control what its own repository answers.
    pub async fn challenge(
        self: &Arc<Self>,
        client: &Arc<Client>,
        access: &Access,
        login: &Login,
    ) -> Result<Option<Challenge>, Error> {
        if let Some(own) = client.challenges.get(&access.place_key()) {
            return Ok(Some(own));
        }
        if let Some(root) = self.root_challenge.lock().clone() {
            return Ok(root);
        }
        if matches!(login, Login::Anonymous | Login::RegistryToken(_)) {
            return Ok(self.last_challenge.lock().clone());
        }
        let mut greeting =
            self.greetings.join((), || self.clone().greet(client.clone(), access.clone()));
        greeting.wait().await.transpose()?;
        Ok(self.root_challenge.lock().clone().flatten())
    }

    /// Notes what the repository of `access` named, in place of what was expected.
    pub fn remember(&self, client: &Client, access: &Access, named: &Challenge) {
        client.challenges.insert(access.place_key(), named.clone());
        *self.last_challenge.lock() = Some(named.for_host());
        // The whole host may have moved its realm.
        self.root_challenge
            .lock()
            .take_if(|root| root.as_ref().is_some_and(|root| *root != named.for_host()));
    }

    async fn greet(self: Arc<Self>, client: Arc<Client>, access: Access) -> Result<(), Error> {
        if self.root_challenge.lock().is_some() {
            return Ok(());
        }
        let mut call = self.root_call(&client, &access)?;
        let reply = self.exchange(&client, &access, &mut call).await?;
        if reply.status.is_server_error() || reply.status == http::StatusCode::TOO_MANY_REQUESTS {
            return Ok(());
        }
        *self.root_challenge.lock() =
            Some(named_challenge(&access, &call, &reply).as_ref().map(Challenge::for_host));
        Ok(())
    }

    fn root_call(&self, client: &Client, access: &Access) -> Result<Call, Error> {
        let mut url = client.url(access, "")?;
        self.apply_scheme(&mut url);
        Ok(Call::get(url, limits::IGNORED))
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
                let Ok(call) = host.root_call(&client, &access) else { return };
                let result = client.exchange_once(&access, &call).await;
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
            self.speaks_plain_http.store(true, Ordering::Relaxed);
            self.apply_scheme(&mut call.url);
            result = client.exchange(access, call).await;
        }
        // Should it turn to TLS, it will answer plain HTTP with a complaint or not at all.
        let may_speak_tls = match &result {
            Ok(reply) => {
                reply.status == http::StatusCode::BAD_REQUEST
                    && String::from_utf8_lossy(&reply.body).contains("HTTPS")
            }
            Err(error) => matches!(error, Error::Unreachable { .. }),
        };
        self.speaks_plain_http.fetch_and(!may_speak_tls, Ordering::Relaxed);
        result
    }
}

/// Only the registry itself may say where credentials go, not a host that it redirected to.
pub(super) fn named_challenge(access: &Access, call: &Call, reply: &Reply) -> Option<Challenge> {
    if reply.status != http::StatusCode::UNAUTHORIZED || reply.url.origin() != call.url.origin() {
        return None;
    }
    let headers = reply
        .headers
        .get_all(http::header::WWW_AUTHENTICATE)
        .into_iter()
        .filter_map(|value| value.to_str().ok());
    Challenge::parse(headers, &pull_scope(access))
}
