//! Presents one login to a registry, and reads the verdict.

use http::{HeaderValue, StatusCode};
use oci_client::errors::OciEnvelope;

use super::{
    Error, Refusal, Session,
    call::{Call, Reply, web_page},
    challenge::Challenge,
    error::Answer,
    token::{self, TokenRequest},
    transport::host_of,
};
use crate::{credentials::Login, support::excerpt};

/// Enough to learn the challenge, find a remembered one outdated, and replace a refused token twice.
const MAX_ROUNDS: usize = 5;

impl Session {
    pub(super) async fn present(&self, login: &Login, mut call: Call) -> Result<Reply, Error> {
        let mut challenge = self.expected_challenge(login).await?;
        self.host.apply_scheme(&mut call.url);
        // The token service's refusal, while it is checked that the remembered challenge still holds.
        let mut refused: Option<(Challenge, Error)> = None;
        // The registry's refusal of a token. It stands unless another can be had to try again with.
        let mut standing = None;
        let (mut is_confirmed, mut is_get_only) = (false, false);
        let mut round = 0;
        loop {
            round += 1;
            let mut token = None;
            call.authorization = match (login, &challenge) {
                (Login::RegistryToken(token), _) => token::bearer(token.expose()),
                (_, None) => None,
                (_, Some(Challenge::Basic)) => token::basic(login),
                (_, Some(Challenge::Bearer(realm))) => {
                    let token_request =
                        TokenRequest { login, realm, audience: &call.url, is_get_only };
                    match self.token(token_request).await {
                        Ok(issued) => Some(token.insert(issued).header.clone()),
                        Err(error) if !is_confirmed && is_worth_confirming(&error) => {
                            refused = challenge.take().map(|challenge| (challenge, error));
                            None
                        }
                        Err(error) => return Err(standing.unwrap_or(error)),
                    }
                }
            };
            let was_tls = call.url.scheme() == "https";
            let reply = match self.exchange_with_guests(&mut call).await {
                Ok(reply) => reply,
                Err(error) => return Err(refused.map_or(error, |(_, refusal)| refusal)),
            };
            // A plain-HTTP realm was refused only because the registry was taken to speak TLS.
            refused.take_if(|_| was_tls && call.url.scheme() == "http");
            if let Some(token) = token.as_ref().filter(|_| is_get_only && reply.status.is_success())
            {
                self.client.tokens.prefer_get(token);
            }
            let rejected = token.filter(|_| matches!(reply.status.as_u16(), 400 | 401 | 403));
            let named = self
                .challenge_in(&reply)
                .filter(|named| call.is_home(&reply.url) && Some(named) != challenge.as_ref());
            match (&named, &rejected) {
                // The token is still good for what it was issued for.
                (Some(named), _) => self.remember(named),
                (None, Some(token)) => self.client.tokens.forget(token),
                (None, None) => {}
            }
            match (named, refused.take()) {
                (Some(named), Some((tried, error))) if named == tried => return Err(error),
                (None, Some((_, error))) if !reply.status.is_success() => return Err(error),
                _ if round == MAX_ROUNDS => {}
                (Some(named), _) if can_answer(login, &named) => {
                    (challenge, is_confirmed) = (Some(named), true);
                    continue;
                }
                _ if rejected.as_ref().is_some_and(|token| token.is_reused) => {
                    if reply.status == StatusCode::FORBIDDEN {
                        standing = self.judge(login, &call, reply).err();
                    }
                    is_confirmed = true;
                    continue;
                }
                _ if rejected.is_some_and(|token| token.may_be_anonymous) => {
                    standing = self.judge(login, &call, reply).err();
                    (is_confirmed, is_get_only) = (true, true);
                    continue;
                }
                _ => {}
            }
            return self.judge(login, &call, reply);
        }
    }

    /// Answers the challenge of each host that `call` is redirected to. No login was written for
    /// such a host, so it gets an anonymous token.
    async fn exchange_with_guests(&self, call: &mut Call) -> Result<Reply, Error> {
        let mut reply = self.exchange_in_any_scheme(call).await?;
        let mut refused_at = None;
        for _ in 0..MAX_ROUNDS {
            let challenge = self.challenge_in(&reply).filter(|_| !call.is_home(&reply.url));
            let Some(Challenge::Bearer(realm)) = &challenge else { break };
            if refused_at == Some(reply.url.origin()) {
                break;
            }
            let (login, url) = (&Login::Anonymous, reply.url);
            let token = self
                .token(TokenRequest { login, realm, audience: &url, is_get_only: true })
                .await?;
            let visit = Call { url, authorization: Some(token.header.clone()), ..call.clone() };
            reply = self.exchange(&visit).await?;
            if reply.status == StatusCode::UNAUTHORIZED && visit.is_home(&reply.url) {
                self.client.tokens.forget(&token);
                refused_at = (!token.is_reused).then(|| reply.url.origin());
            }
        }
        Ok(reply)
    }

    /// Passes a success through, and turns anything else into its error.
    pub(super) fn judge(&self, login: &Login, call: &Call, reply: Reply) -> Result<Reply, Error> {
        let is_from_registry = self.root_call()?.is_home(&reply.url);
        self.client.throttles.observe(&self.access, &reply, is_from_registry)?;
        let (host, status) = (host_of(&reply.url), reply.status);
        if status.is_success() {
            return Ok(reply);
        }
        // Web servers put a page on the 401 with which they guard a registry.
        if status.is_client_error() && status != StatusCode::UNAUTHORIZED && reply.is_web_page() {
            return Err(web_page(&reply.url, status));
        }
        let sent = call.authorization.iter().chain(self.access.endpoint().headers.values());
        // A HEAD has no body, and HEAD is used where someone else has asked before. Leaving the
        // detail out keeps a refused caller from telling the two apart.
        let is_terse = matches!(status.as_u16(), 401 | 404);
        let answer = Answer { status, detail: detail(&reply, login, sent).filter(|_| !is_terse) };
        Err(match status.as_u16() {
            _ if Refusal::is_said_by(status) => Error::Refused(Refusal::new(&host, &answer)),
            407 | 408 | 421 | 425 | 500..=599 => Error::Server { host, answer },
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
    !matches!(error, Error::RateLimited { .. } | Error::Timeout { .. } | Error::Overloaded(_))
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
