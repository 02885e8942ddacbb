//! Presents one credential to a registry, and reads the verdict.

use std::sync::Arc;

use http::{HeaderValue, StatusCode};
use oci_client::errors::OciEnvelope;
use tokio::time::Instant;

use super::{
    Client, Error, Refusal,
    challenge::Challenge,
    error::Answer,
    exchange::{Call, Reply},
    host::{Host, named_challenge},
    token,
    transport::host_of,
};
use crate::{
    credentials::{Access, Login, Material},
    support::excerpt,
};

/// Enough to learn the challenge, find a remembered one outdated, and replace a refused token.
const MAX_ROUNDS: usize = 4;

impl Client {
    /// A successful reply to `call` under this access's credential.
    pub(super) async fn request(
        self: &Arc<Self>,
        access: &Access,
        call: Call,
    ) -> Result<Reply, Error> {
        self.throttles.check(access)?;
        let host = self.host(access);
        host.check(self, access).await?;
        let result = self.try_logins(access, &host, call).await;
        if let Err(Error::Unreachable { .. } | Error::Timeout { .. }) = result {
            host.suspect(self, access);
        }
        result
    }

    async fn try_logins(
        self: &Arc<Self>,
        access: &Access,
        host: &Arc<Host>,
        call: Call,
    ) -> Result<Reply, Error> {
        let minter = match access.credential().material() {
            Material::Held(login) => return self.present(access, host, login, call).await,
            Material::Minted(minter) => minter,
        };
        let (name, began) = (access.lookup_name(), Instant::now());
        let mut may_renew = true;
        loop {
            let lease = access.lease(minter).await?;
            let mut result = Err(Error::NoLogin);
            for login in lease.logins(&name).collect::<Vec<_>>() {
                result = self.present(access, host, login, call.clone()).await;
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

    async fn present(
        self: &Arc<Self>,
        access: &Access,
        host: &Arc<Host>,
        login: &Login,
        mut call: Call,
    ) -> Result<Reply, Error> {
        let mut challenge = host.challenge(self, access, login).await?;
        host.apply_scheme(&mut call.url);
        // The token service's refusal, while it is checked that the remembered challenge still holds.
        let mut refused: Option<(Challenge, Error)> = None;
        // A 403 to a reused token. It stands unless a new token can be had to try again with.
        let mut forbidden = None;
        let mut is_confirmed = false;
        let mut round = 0;
        loop {
            round += 1;
            let mut token = None;
            call.authorization = match (login, &challenge) {
                (Login::RegistryToken(token), _) => token::bearer(token.expose()),
                (_, None) => None,
                (_, Some(Challenge::Basic)) => token::basic(login),
                (_, Some(Challenge::Bearer(realm))) => {
                    match self.token(access, login, realm, &call.url).await {
                        Ok(issued) => Some(token.insert(issued).header.clone()),
                        Err(error) if !is_confirmed && is_worth_confirming(&error) => {
                            refused = challenge.take().map(|challenge| (challenge, error));
                            None
                        }
                        Err(error) => return Err(forbidden.unwrap_or(error)),
                    }
                }
            };
            let was_tls = call.url.scheme() == "https";
            let reply = match host.exchange(self, access, &mut call).await {
                Ok(reply) => reply,
                Err(error) => return Err(refused.map_or(error, |(_, refusal)| refusal)),
            };
            // A plain-HTTP realm was refused only because the registry was taken to speak TLS.
            refused.take_if(|_| was_tls && call.url.scheme() == "http");
            let is_rejected = matches!(reply.status.as_u16(), 400 | 401 | 403);
            let rejected_token =
                token.filter(|_| is_rejected).inspect(|token| self.tokens.forget(access, token));
            let named = named_challenge(access, &call, &reply)
                .filter(|named| Some(named) != challenge.as_ref());
            if let Some(named) = &named {
                host.remember(self, access, named);
            }
            match (named, refused.take()) {
                (Some(named), Some((tried, error))) if named == tried => return Err(error),
                (None, Some((_, error))) if !reply.status.is_success() => return Err(error),
                _ if round == MAX_ROUNDS => {}
                (Some(named), _) if can_answer(login, &named) => {
                    (challenge, is_confirmed) = (Some(named), true);
                    continue;
                }
                _ if rejected_token.is_some_and(|token| token.is_reused) => {
                    if reply.status == StatusCode::FORBIDDEN {
                        forbidden = self.judge(access, login, &call, reply).err();
                    }
                    is_confirmed = true;
                    continue;
                }
                _ => {}
            }
            return self.judge(access, login, &call, reply);
        }
    }

    /// Passes a success through, and turns anything else into its error.
    pub(super) fn judge(
        &self,
        access: &Access,
        login: &Login,
        call: &Call,
        reply: Reply,
    ) -> Result<Reply, Error> {
        self.throttles.observe(access, &reply)?;
        if reply.status.is_success() {
            return Ok(reply);
        }
        let (host, status) = (host_of(&reply.url), reply.status);
        // A HEAD has no body, and HEAD is used where someone else has asked before. Leaving the
        // detail out keeps a refused caller from telling the two apart.
        let is_terse = matches!(status.as_u16(), 401 | 404);
        let detail = if is_terse {
            None
        } else {
            detail(
                &reply,
                login,
                call.authorization.iter().chain(access.endpoint().headers.values()),
            )
        };
        let answer = Answer { status, detail };
        Err(match status.as_u16() {
            401 | 403 | 404 => Error::Refused(Refusal::new(&host, &answer)),
            408 | 500..=599 => Error::Server { host, answer },
            _ => Error::Unexpected { host, answer },
        })
    }
}

fn can_answer(login: &Login, challenge: &Challenge) -> bool {
    match (login, challenge) {
        (Login::RegistryToken(_), _) => false,
        (_, Challenge::Basic) => token::basic(login).is_some(),
        (_, Challenge::Bearer(_)) => true,
    }
}

/// Whether a token service's failure may only mean that the registry now names another.
fn is_worth_confirming(error: &Error) -> bool {
    !matches!(error, Error::RateLimited { .. } | Error::Timeout { .. })
}

/// ECR Public answers a lapsed token with a bare 400.
fn blames_the_login(error: &Error) -> bool {
    match error {
        Error::Refused(refusal) => !refusal.is_missing(),
        Error::Unexpected { answer, .. } => answer.status == StatusCode::BAD_REQUEST,
        _ => false,
    }
}

/// The registry's own explanation, unless it echoes what was presented or holds a URL with a query.
fn detail<'a>(
    reply: &Reply,
    login: &Login,
    sent: impl Iterator<Item = &'a HeaderValue>,
) -> Option<String> {
    let envelope: OciEnvelope = serde_json::from_slice(&reply.body).ok()?;
    let message = &envelope.errors.first()?.message;
    let [_, username, secret] = login.parts();
    let presented: Vec<_> = sent.cloned().chain(token::basic(login)).collect();
    let presented =
        presented.iter().filter_map(|value| value.as_bytes().rsplit(|&b| b == b' ').next());
    let mut secrets = presented.chain([username, secret]).map(String::from_utf8_lossy);
    // Word by word as well, since an echo may be quoted or URL-encoded.
    let is_echoed = |secret: &str| {
        let words =
            secret.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| word.len() >= 6);
        words
            .chain([secret.trim().trim_end_matches('=')])
            .any(|part| !part.is_empty() && message.contains(part))
    };
    let leaks = secrets.any(|secret| is_echoed(&secret))
        || message.split_whitespace().any(|word| word.contains('?') && word.contains('='));
    (!leaks && !message.is_empty()).then(|| excerpt(message))
}
