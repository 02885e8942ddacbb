//! One request under one credential, through to success or a reason: pauses, and each of its logins.

use std::{sync::Arc, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
use http::{Method, StatusCode};
use tokio::time::{Instant, sleep};

use super::{
    Error, Refusal, RetryPolicy,
    auth::Authenticator,
    call::{RegistryRequest, Reply},
    exchange::Exchange,
    health::HostHealth,
    transport::host_of,
};
use crate::credentials::Material;

/// The least to wait after each 429 in a row, so that `Retry-After: 0` is no reason to spin.
const SHORTEST_PAUSES: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(50))
    .with_max_delay(Duration::from_millis(1600))
    .without_max_times();

/// Makes requests with one credential, while the host is up and has asked for no pause.
pub struct Requester {
    exchange: Arc<Exchange>,
    authenticator: Authenticator,
    health: Arc<HostHealth>,
    retry_policy: RetryPolicy,
}

impl Requester {
    pub fn new(
        exchange: Arc<Exchange>,
        authenticator: Authenticator,
        health: Arc<HostHealth>,
        retry_policy: RetryPolicy,
    ) -> Self {
        Self { exchange, authenticator, health, retry_policy }
    }

    pub fn exchange(&self) -> &Exchange {
        &self.exchange
    }

    pub fn retry_policy(&self) -> RetryPolicy {
        self.retry_policy
    }

    /// Fails if the host is down, or has asked for a longer pause than the retry policy allows.
    pub async fn ready(&self) -> Result<(), Error> {
        if let Some(pause) = self.exchange.pause()
            && !self.retry_policy.allows(pause.time_left(), Instant::now())
        {
            return Err(pause.into());
        }
        self.health.check(&self.exchange).await
    }

    pub async fn await_return(&self) {
        self.health.await_return(&self.exchange).await;
    }

    /// A successful reply to `call`.
    pub async fn send(&self, call: RegistryRequest) -> Result<Reply, Error> {
        let began = Instant::now();
        let mut shortest_pauses = SHORTEST_PAUSES.build();
        loop {
            let result = match self.exchange.pause() {
                Some(pause) => Err(pause.into()),
                // Boxed, since every way of asking ends here and would carry its size.
                None => Box::pin(self.send_now(&call)).await,
            };
            let asked = match &result {
                Err(Error::RateLimited { retry_after, .. }) => Some(*retry_after),
                Err(Error::Server { .. }) => self.exchange.pause().map(|pause| pause.time_left()),
                _ => None,
            };
            let Some(asked) = asked else { return result };
            let pause = asked.max(shortest_pauses.next().unwrap_or_default());
            if !self.retry_policy.allows(pause, began) {
                return result;
            }
            sleep(pause).await;
        }
    }

    async fn send_now(&self, call: &RegistryRequest) -> Result<Reply, Error> {
        self.health.status()?;
        let result = self.try_logins(call).await;
        match &result {
            Err(Error::Unreachable { .. } | Error::Timeout { .. }) => {
                self.health.suspect_outage(&self.exchange);
            }
            // Such a page is the registry's own word only if the registry can be seen behind it.
            Err(Error::WebPage { host, status })
                if Refusal::is_said_by(*status)
                    && call.method != Method::HEAD
                    && *host == host_of(&call.url)
                    && self.has_api_root().await =>
            {
                let message = format!("{host} answered {status}");
                return Err(Error::Refused(Refusal::saying(*status, message)));
            }
            _ => {}
        }
        result
    }

    async fn try_logins(&self, call: &RegistryRequest) -> Result<Reply, Error> {
        let access = self.exchange.access();
        let acting = match access.credential().material() {
            Material::Held(login) => return self.authenticator.send(login, call.clone()).await,
            Material::Issued(acting) => acting,
        };
        let name = access.lookup_name();
        let began = Instant::now();
        let mut may_renew = true;
        loop {
            let lease = access.lease(acting).await?;
            let mut result = Err(Error::NoLogin);
            for login in lease.logins(&name).collect::<Vec<_>>() {
                result = self.authenticator.send(login, call.clone()).await;
                if !result.as_ref().is_err_and(blames_the_login) {
                    break;
                }
            }
            let may_have_lapsed = may_renew
                && lease.issued_at < began
                && result.as_ref().is_err_and(blames_the_login);
            if !(may_have_lapsed && acting.discard(&lease)) {
                return result;
            }
            may_renew = false;
        }
    }

    /// Whether the API root answers as a registry's does.
    async fn has_api_root(&self) -> bool {
        let Ok(call) = self.exchange.root_call() else { return false };
        self.exchange.send_once(&call).await.is_ok_and(|reply| {
            reply.status == StatusCode::UNAUTHORIZED
                || (reply.status.is_success() && !reply.is_web_page())
        })
    }
}

/// ECR Public answers a lapsed token with a bare 400.
fn blames_the_login(error: &Error) -> bool {
    matches!(error.status(), Some(400 | 401 | 403))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::registry::for_tests::{Fixture, respond};

    async fn throttling_for(seconds: &'static str) -> Fixture {
        Fixture::new(move |request| match request.url().path() {
            "/v2/" => respond(200, &[], ""),
            _ => respond(429, &[("retry-after", seconds)], ""),
        })
        .await
    }

    #[tokio::test(start_paused = true)]
    async fn nothing_is_sent_during_a_pause() {
        let fixture = throttling_for("30").await;
        let requester = fixture.requester(RetryPolicy::Never);
        for _ in 0..2 {
            assert!(matches!(requester.send(fixture.call()).await, Err(Error::RateLimited { .. })));
        }
        assert!(requester.ready().await.is_err());
        assert_eq!(fixture.take_requests(), ["GET /v2/", "GET /v2/team/app/manifests/v1"]);
    }

    #[tokio::test(start_paused = true)]
    async fn pauses_of_zero_grow_until_the_deadline() {
        let fixture = throttling_for("0").await;
        let deadline = Instant::now() + Duration::from_secs(1);
        let requester = fixture.requester(RetryPolicy::Until(deadline));
        assert!(requester.send(fixture.call()).await.is_err());
        // The ping, and tries after 0, 50, 150, 350 and 750 ms.
        assert_eq!(fixture.take_requests().len(), 6);
    }
}
