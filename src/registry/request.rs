//! One request under one credential, through to success or a reason: pauses, and each of its logins.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{
    Error, Refusal, Session,
    call::{Call, Reply},
    transport::host_of,
};
use crate::credentials::Material;

/// Doubled with each 429 in a row, so that `Retry-After: 0` is no reason to spin.
const SHORTEST_PAUSE: Duration = Duration::from_millis(50);

impl Session {
    /// Fails where a request would, without taking a place in any queue.
    pub async fn ready(&self) -> Result<(), Error> {
        match self.client.throttles.pause(&self.access) {
            Some(pause) if !self.retry_policy.allows(pause.time_left(), Instant::now()) => {
                Err(pause.into())
            }
            _ => self.check_outage().await,
        }
    }

    /// Whether the registry has asked this credential for a pause that is not over.
    pub fn is_paused(&self) -> bool {
        self.client.throttles.pause(&self.access).is_some()
    }

    /// A successful reply to `call`.
    pub(super) async fn request(&self, call: Call) -> Result<Reply, Error> {
        let (began, mut pauses) = (Instant::now(), 0);
        loop {
            let pause = || self.client.throttles.pause(&self.access);
            let result = match pause() {
                Some(pause) => Err(pause.into()),
                // Boxed, since every way of asking ends here and would carry its size.
                None => Box::pin(self.request_now(&call)).await,
            };
            let pause = match &result {
                Err(Error::RateLimited { retry_after, .. }) => Some(*retry_after),
                Err(Error::Server { .. }) => pause().map(|pause| pause.time_left()),
                _ => None,
            };
            match pause.map(|pause| pause.max(SHORTEST_PAUSE * (1 << pauses.min(5)))) {
                Some(pause) if self.retry_policy.allows(pause, began) => sleep(pause).await,
                _ => return result,
            }
            pauses += 1;
        }
    }

    async fn request_now(&self, call: &Call) -> Result<Reply, Error> {
        self.host.health.outage().map_or(Ok(()), Err)?;
        let result = self.try_logins(call).await;
        match &result {
            Err(Error::Unreachable { .. } | Error::Timeout { .. }) => self.suspect_outage(),
            // Such a page is the registry's own word only if the registry can be seen behind it.
            Err(Error::WebPage { host, status })
                if Refusal::is_said_by(*status)
                    && call.method != http::Method::HEAD
                    && *host == host_of(&call.url)
                    && self.has_api_root().await =>
            {
                let message = format!("{host} answered {status}");
                return Err(Error::Refused(Refusal { status: status.as_u16(), message }));
            }
            _ => {}
        }
        result
    }

    async fn try_logins(&self, call: &Call) -> Result<Reply, Error> {
        let minter = match self.access.credential().material() {
            Material::Held(login) => return self.present(login, call.clone()).await,
            Material::Minted(minter) => minter,
        };
        let (name, began) = (self.access.lookup_name(), Instant::now());
        let mut may_renew = true;
        loop {
            let lease = self.access.lease(minter).await?;
            let mut result = Err(Error::NoLogin);
            for login in lease.logins(&name).collect::<Vec<_>>() {
                result = self.present(login, call.clone()).await;
                if !result.as_ref().is_err_and(blames_the_login) {
                    break;
                }
            }
            let may_have_lapsed = may_renew
                && lease.minted_at < began
                && result.as_ref().is_err_and(blames_the_login);
            if !(may_have_lapsed && minter.discard(&lease)) {
                return result;
            }
            may_renew = false;
        }
    }
}

/// ECR Public answers a lapsed token with a bare 400.
fn blames_the_login(error: &Error) -> bool {
    matches!(error.status(), Some(400 | 401 | 403))
}
