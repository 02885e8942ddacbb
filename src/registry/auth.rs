//! Presents one login to a registry, in the way that its challenge asks for.

use std::sync::Arc;

use http::StatusCode;

use super::{
    Error, authorization,
    call::{RegistryRequest, Reply},
    challenge::Challenge,
    challenges::{Challenges, challenge_in},
    exchange::Exchange,
    token_service::TokenRequest,
    tokens::BearerTokens,
};
use crate::credentials::Login;

/// Enough to learn the challenge, find a remembered one outdated, and replace a refused token twice.
const MAX_TRIES: usize = 5;

/// Adds a login, or a token issued for it, to the requests of one access.
pub struct Authenticator {
    exchange: Arc<Exchange>,
    challenges: Challenges,
    tokens: Arc<BearerTokens>,
}

impl Authenticator {
    pub fn new(exchange: Arc<Exchange>, challenges: Challenges, tokens: Arc<BearerTokens>) -> Self {
        Self { exchange, challenges, tokens }
    }

    /// A successful reply to `call`, made as `login`.
    pub async fn send(&self, login: &Login, mut call: RegistryRequest) -> Result<Reply, Error> {
        let mut challenge = self.challenges.expected(login).await?;
        self.exchange.apply_scheme(&mut call.url);
        // Whether the registry has just shown that it wants `challenge`, which is otherwise a memory.
        let mut is_confirmed = false;
        // The token service's failure, while it is checked that the remembered challenge still holds.
        let mut service_failure: Option<(Challenge, Error)> = None;
        // The registry's refusal of a token. It is the answer unless another token can be had.
        let mut token_refusal = None;
        let mut is_get_only = false;
        let mut tries = 0;
        loop {
            tries += 1;
            let mut token = None;
            call.authorization = match (login, &challenge) {
                (Login::RegistryToken(token), _) => authorization::bearer(token.expose()),
                (_, None) => None,
                (_, Some(Challenge::Basic)) => authorization::basic(login),
                (_, Some(Challenge::Bearer(realm))) => {
                    let request = TokenRequest { login, realm, audience: &call.url, is_get_only };
                    match self.tokens.get(&self.exchange, request).await {
                        Ok(issued) => Some(token.insert(issued).header()),
                        Err(error) if !is_confirmed && is_worth_confirming(&error) => {
                            service_failure = challenge.take().map(|tried| (tried, error));
                            None
                        }
                        Err(error) => return Err(token_refusal.unwrap_or(error)),
                    }
                }
            };

            let was_tls = call.url.scheme() == "https";
            let reply = match self.send_through_redirects(&mut call).await {
                Ok(reply) => reply,
                Err(error) => return Err(service_failure.map_or(error, |(_, failure)| failure)),
            };
            if was_tls && call.url.scheme() == "http" {
                // A plain-HTTP realm was refused only because the registry was taken to speak TLS.
                service_failure = None;
            }

            let new_challenge = challenge_in(&reply, self.exchange.access())
                .filter(|named| call.is_home(&reply.url) && Some(named) != challenge.as_ref());
            let mut rejected = None;
            match token {
                Some(token) if matches!(reply.status.as_u16(), 400 | 401 | 403) => {
                    rejected = Some(token);
                }
                Some(token) if is_get_only && reply.status.is_success() => {
                    self.tokens.prefer_get(&token);
                }
                _ => {}
            }
            match (&new_challenge, &rejected) {
                // The token is still good for what it was issued for.
                (Some(named), _) => self.challenges.remember(named),
                (None, Some(token)) => self.tokens.forget(token),
                (None, None) => {}
            }

            if let Some((tried, failure)) = service_failure.take() {
                let still_holds = match &new_challenge {
                    Some(named) => *named == tried,
                    None => !reply.status.is_success(),
                };
                if still_holds {
                    return Err(failure);
                }
            }
            let check_status = |reply| self.exchange.check_status(login, &call, reply);
            match (new_challenge, rejected) {
                _ if tries == MAX_TRIES => return check_status(reply),
                (Some(named), _) if can_answer(login, &named) => challenge = Some(named),
                (_, Some(token)) if token.is_reused() => {
                    if reply.status == StatusCode::FORBIDDEN {
                        token_refusal = check_status(reply).err();
                    }
                }
                (_, Some(token)) if token.may_be_anonymous() => {
                    token_refusal = check_status(reply).err();
                    is_get_only = true;
                }
                _ => return check_status(reply),
            }
            is_confirmed = true;
        }
    }

    /// Answers the challenge of each host that `call` is redirected to. No login was written for
    /// such a host, so it gets an anonymous token.
    async fn send_through_redirects(&self, call: &mut RegistryRequest) -> Result<Reply, Error> {
        let mut reply = self.exchange.send_in_any_scheme(call).await?;
        // The host that has refused a new token, and so would refuse another.
        let mut refused_at = None;
        for _ in 0..MAX_TRIES {
            if call.is_home(&reply.url) || refused_at == Some(reply.url.origin()) {
                break;
            }
            let challenge = challenge_in(&reply, self.exchange.access());
            let Some(Challenge::Bearer(realm)) = &challenge else { break };
            let url = reply.url;
            let request =
                TokenRequest { login: &Login::Anonymous, realm, audience: &url, is_get_only: true };
            let token = self.tokens.get(&self.exchange, request).await?;
            let redirected =
                RegistryRequest { url, authorization: Some(token.header()), ..call.clone() };
            reply = self.exchange.send(&redirected).await?;
            if reply.status == StatusCode::UNAUTHORIZED && redirected.is_home(&reply.url) {
                self.tokens.forget(&token);
                refused_at = if token.is_reused() { None } else { Some(reply.url.origin()) };
            }
        }
        Ok(reply)
    }
}

fn can_answer(login: &Login, challenge: &Challenge) -> bool {
    match (login, challenge) {
        (Login::RegistryToken(_), _) => false,
        (_, Challenge::Basic) => authorization::basic(login).is_some(),
        (_, Challenge::Bearer(_)) => true,
    }
}

/// Whether a token service's failure may only mean that the registry now names another.
fn is_worth_confirming(error: &Error) -> bool {
    !matches!(error, Error::RateLimited { .. } | Error::Timeout { .. } | Error::Overloaded(_))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::registry::for_tests::{Fixture, authorization_of, login, respond};

    const MANIFEST: &str = "GET /v2/team/app/manifests/v1";

    /// A registry that takes each token for so many requests.
    async fn taking_each_token(times: usize) -> Fixture {
        let mut uses_left = 0;
        Fixture::new(move |request| {
            if request.url().path() == "/token" {
                uses_left = times;
                return respond(200, &[], r#"{"access_token":"issued"}"#);
            }
            if authorization_of(request) == "Bearer issued" && uses_left > 0 {
                uses_left -= 1;
                return respond(200, &[], "{}");
            }
            respond(401, &[("www-authenticate", r#"Bearer realm="/token""#)], "")
        })
        .await
    }

    #[tokio::test]
    async fn a_token_is_reused_until_it_is_refused_and_is_then_replaced() {
        let fixture = taking_each_token(2).await;
        let authenticator = fixture.authenticator();
        for expected in [
            vec!["GET /v2/", "POST /token", MANIFEST],
            vec![MANIFEST],
            vec![MANIFEST, "POST /token", MANIFEST],
        ] {
            authenticator.send(&login(), fixture.call()).await.unwrap();
            assert_eq!(fixture.take_requests(), expected);
        }
    }

    #[tokio::test]
    async fn the_refusal_of_a_new_token_is_the_answer() {
        let fixture = taking_each_token(0).await;
        let result = fixture.authenticator().send(&login(), fixture.call()).await;
        assert!(matches!(result, Err(Error::Refused(_))));
        assert_eq!(fixture.take_requests(), ["GET /v2/", "POST /token", MANIFEST]);
    }
}
