//! Exchanging a login for a bearer token.

use std::{sync::Arc, time::Duration};

use http::{HeaderValue, Method, StatusCode};
use moka::sync::Cache;
use tokio::time::Instant;
use url::{Url, form_urlencoded};

use super::{
    Error, Refusal, authorization,
    call::RegistryRequest,
    challenge::{Realm, pull_scope},
    exchange::Exchange,
    limits,
    transport::host_of,
};
use crate::{
    credentials::Login,
    support::{
        Key, Secret,
        go_json::{self, Present, Raw, go_structs},
    },
};

/// What the token specification assumes without `expires_in`.
const DEFAULT_LIFETIME: Duration = Duration::from_secs(60);

/// What a token is wanted for.
#[derive(Clone, Copy)]
pub struct TokenRequest<'a> {
    pub login: &'a Login,
    pub realm: &'a Realm,
    /// The URL that named `realm`.
    pub audience: &'a Url,
    pub is_get_only: bool,
}

/// A token, as a token service gave it.
pub struct FetchedToken {
    pub header: HeaderValue,
    pub asked_at: Instant,
    pub lifetime: Duration,
    /// A POST was answered in the words for a GET, perhaps by a service that never read the login.
    pub may_be_anonymous: bool,
}

/// One token service, and the two ways to ask it for one token.
pub struct TokenService {
    exchange: Arc<Exchange>,
    login: Login,
    get: RegistryRequest,
    /// OAuth2's grant, for a login that has one.
    post: Option<RegistryRequest>,
    key: Key,
    /// The services at which GET has worked where POST did not.
    get_first: Cache<Key, ()>,
}

go_structs! {
    /// A member of the wrong type counts as absent.
    pub struct TokenReply<'a> {
        "access_token" => access_token: Raw<'a>,
        "token" => token: Present<Raw<'a>>,
        "expires_in" => expires_in: Raw<'a>,
    }
}

impl TokenRequest<'_> {
    /// Tells one token service from another.
    pub fn service_key(&self) -> Key {
        Key::of(&[host_of(self.audience).as_bytes(), self.realm.url.as_bytes()])
    }
}

impl TokenService {
    /// Fails if the realm is not a URL that a login may be sent to.
    pub fn new(
        exchange: Arc<Exchange>,
        request: TokenRequest,
        get_first: Cache<Key, ()>,
    ) -> Result<Self, Error> {
        let TokenRequest { login, realm, audience, is_get_only } = request;
        let url = audience.join(&realm.url).map_err(|_| Error::Protocol {
            host: host_of(audience),
            fault: "named a token realm that is not a URL",
        })?;
        let is_for_endpoint = exchange.url("")?.authority() == audience.authority();
        let bare = RegistryRequest {
            shares_headers: is_for_endpoint && exchange.access().endpoint().shares_headers(),
            ..RegistryRequest::get(exchange.check_url(audience, url, "token realm")?, limits::TOKEN)
        };
        // What was asked for comes first, since some services read one scope only.
        let mut scopes = realm.scopes.clone();
        scopes.push(pull_scope(exchange.access()));

        let get = get_call(bare.clone(), login, realm, &scopes);
        let post = if is_get_only { None } else { post_call(bare, login, realm, &scopes) };
        let key = request.service_key();
        Ok(Self { exchange, login: login.clone(), get, post, key, get_first })
    }

    /// containerd posts first and crane gets first, and a service may take only one of them.
    pub async fn issue(&self) -> Result<FetchedToken, Error> {
        let Some(post) = &self.post else { return self.ask(&self.get).await };
        let is_refresh = matches!(self.login, Login::IdentityToken(_));
        if !is_refresh && self.get_first.contains_key(&self.key) {
            match self.ask(&self.get).await {
                Err(error) if is_unserved(&error) => self.get_first.invalidate(&self.key),
                result => return result,
            }
        }
        let failure = match self.ask(post).await {
            Err(error) if error.status().is_some() || matches!(error, Error::Protocol { .. }) => {
                error
            }
            result => return result,
        };
        // Few services read a refresh token from a GET, so their refusal would hide an outage.
        let would_hide_outage = is_refresh && failure.is_outage() && !is_unserved(&failure);
        if would_hide_outage || self.exchange.is_paused() {
            return Err(failure);
        }
        match self.ask(&self.get).await {
            Ok(token) => {
                if is_unserved(&failure) || failure.status().is_none_or(|status| status < 500) {
                    self.get_first.insert(self.key, ());
                }
                Ok(token)
            }
            Err(error) if is_unserved(&error) => Err(failure),
            Err(error) => Err(error),
        }
    }

    #[tracing::instrument(name = "token", level = "debug", skip_all, fields(host = host_of(&call.url)))]
    async fn ask(&self, call: &RegistryRequest) -> Result<FetchedToken, Error> {
        let asked_at = Instant::now();
        let reply = self.exchange.send(call).await?;
        let reply = match self.exchange.check_status(&self.login, call, reply) {
            // OAuth2 reports a bad refresh token or password this way.
            Err(Error::Unexpected { host, answer }) if answer.status == StatusCode::BAD_REQUEST => {
                return Err(Error::Refused(Refusal::new(&host, &answer)));
            }
            result => result?.unless_web_page()?,
        };
        let members: TokenReply = go_json::from_slice(&reply.body).unwrap_or_default();
        let header = members.header().ok_or_else(|| Error::Protocol {
            host: host_of(&reply.url),
            fault: "sent no usable bearer token",
        })?;
        let may_be_anonymous = call.method == Method::POST
            && matches!(self.login, Login::Basic { .. })
            && members.token.0.is_some();
        Ok(FetchedToken { header, asked_at, lifetime: members.lifetime(), may_be_anonymous })
    }
}

impl TokenReply<'_> {
    fn header(&self) -> Option<HeaderValue> {
        let members = [self.access_token, self.token.0.unwrap_or_default()];
        let mut tokens = members.into_iter().filter_map(|member| member.parse::<Secret>().ok());
        let token = tokens.find(|token| !token.expose().is_empty())?;
        authorization::bearer(token.expose())
    }

    fn lifetime(&self) -> Duration {
        let seconds: f64 = self.expires_in.parse().unwrap_or_default();
        match Duration::try_from_secs_f64(seconds) {
            Ok(lifetime) if !lifetime.is_zero() => lifetime,
            _ => DEFAULT_LIFETIME,
        }
    }
}

/// Docker's form, with the login in a header.
fn get_call(
    mut call: RegistryRequest,
    login: &Login,
    realm: &Realm,
    scopes: &[String],
) -> RegistryRequest {
    call.url
        .query_pairs_mut()
        .extend_pairs(realm.service.iter().map(|service| ("service", service)))
        .extend_pairs(scopes.iter().map(|scope| ("scope", scope)));
    call.authorization = match login {
        Login::IdentityToken(token) => authorization::encode_basic(b"", token.expose()),
        _ => authorization::basic(login),
    };
    call
}

/// OAuth2's form, with the login in the body. `None` if there is no login to put there.
fn post_call(
    call: RegistryRequest,
    login: &Login,
    realm: &Realm,
    scopes: &[String],
) -> Option<RegistryRequest> {
    let grant: &[(&str, &[u8])] = match login {
        Login::IdentityToken(token) => {
            &[("grant_type", b"refresh_token"), ("refresh_token", token.expose())]
        }
        Login::Basic { username, password } if authorization::basic(login).is_some() => &[
            ("grant_type", b"password"),
            ("username", username.expose()),
            ("password", password.expose()),
        ],
        _ => return None,
    };
    let mut form = form_urlencoded::Serializer::new(String::new())
        .append_pair("client_id", "imgmeta")
        .append_pair("scope", &scopes.join(" "))
        .extend_pairs(realm.service.iter().map(|service| ("service", service)))
        .finish();
    for (name, value) in grant {
        form.extend(["&", name, "="]);
        form.extend(form_urlencoded::byte_serialize(value));
    }
    Some(RegistryRequest { method: Method::POST, form: Some(Secret::new(form)), ..call })
}

/// Whether the service does not take this method at all.
fn is_unserved(error: &Error) -> bool {
    matches!(error.status(), Some(404 | 405 | 501))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::registry::for_tests::{Fixture, login, respond};

    #[tokio::test]
    async fn a_service_that_takes_no_post_is_asked_by_get_from_then_on() {
        let fixture = Fixture::new(|request| match *request.method() {
            Method::POST => respond(405, &[], ""),
            _ => respond(200, &[], r#"{"token":"issued"}"#),
        })
        .await;
        let request = TokenRequest {
            login: &login(),
            realm: &Realm { url: "/token".into(), service: None, scopes: Vec::new() },
            audience: &fixture.call().url,
            is_get_only: false,
        };
        let service = TokenService::new(fixture.exchange.clone(), request, Cache::new(8)).unwrap();
        for _ in 0..2 {
            assert_eq!(service.issue().await.unwrap().header, "Bearer issued");
        }
        assert_eq!(fixture.take_requests(), ["POST /token", "GET /token", "GET /token"]);
    }

    #[test]
    fn a_member_of_the_wrong_type_counts_as_absent() {
        let json = br#"{"access_token":7,"Token":"issued","expires_in":"300"}"#;
        let reply: TokenReply = go_json::from_slice(json).unwrap();
        assert_eq!(reply.header().unwrap(), "Bearer issued");
        assert_eq!(reply.lifetime(), DEFAULT_LIFETIME);
    }
}
