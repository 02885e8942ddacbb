//! Bearer tokens: exchanging a login for one, and reusing it.

use std::{sync::Arc, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use http::{HeaderValue, Method};
use moka::sync::Cache;
use tokio::time::Instant;
use url::Url;
use zeroize::Zeroizing;

use super::{Client, Error, challenge::Realm, exchange::Call, limits, transport::host_of};
use crate::{
    credentials::{Access, Login},
    support::{Key, Secret, SingleFlight, bounded_cache, json::Object},
};

const CAPACITY: u64 = 4 << 20;
/// What the token specification assumes without `expires_in`.
const DEFAULT_LIFETIME: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Token {
    pub header: HeaderValue,
    /// Whether it was exchanged before the request at hand.
    pub is_reused: bool,
    expires: Instant,
}

pub struct Tokens {
    cache: Cache<Key, Token>,
    flights: SingleFlight<Key, Result<Token, Error>>,
}

impl Tokens {
    pub fn new(max_age: Duration) -> Self {
        let cache = bounded_cache(CAPACITY, |token: &Token| token.header.len())
            .time_to_live(max_age)
            .build();
        Self { cache, flights: SingleFlight::default() }
    }

    fn current(&self, key: &Key) -> Option<Token> {
        self.cache
            .get(key)
            .filter(|token| token.expires > Instant::now())
            .map(|token| Token { is_reused: true, ..token })
    }

    /// Leaves a newer token be, so that many refusals at once cause one exchange.
    pub fn forget(&self, access: &Access, refused: &Token) {
        let key = access.token_key();
        if self.cache.get(&key).is_some_and(|token| token.expires == refused.expires) {
            self.cache.invalidate(&key);
        }
    }
}

pub fn pull_scope(access: &Access) -> String {
    let name = access.lookup_name();
    format!("repository:{}:pull", name.split_once('/').map_or(&*name, |(_, path)| path))
}

pub fn bearer(token: &[u8]) -> Option<HeaderValue> {
    sensitive(&Zeroizing::new([b"Bearer ", token].concat()))
}

/// As in containerd, a login with an empty half is no login.
pub fn basic(login: &Login) -> Option<HeaderValue> {
    let Login::Basic { username, password } = login else { return None };
    if username.expose().is_empty() || password.expose().is_empty() {
        return None;
    }
    let pair = Zeroizing::new([username.expose(), b":", password.expose()].concat());
    let mut value = Zeroizing::new("Basic ".to_owned());
    BASE64_STANDARD.encode_string(&*pair, &mut value);
    sensitive(value.as_bytes())
}

fn sensitive(value: &[u8]) -> Option<HeaderValue> {
    let mut value = HeaderValue::from_bytes(value).ok()?;
    value.set_sensitive(true);
    Some(value)
}

impl Client {
    /// `registry` is the URL that named `realm`.
    pub(super) async fn token(
        self: &Arc<Self>,
        access: &Access,
        login: &Login,
        realm: &Realm,
        registry: &Url,
    ) -> Result<Token, Error> {
        let key = access.token_key();
        if let Some(token) = self.tokens.current(&key) {
            return Ok(token);
        }
        let call = self.token_call(access, login, realm, registry)?;
        let mut ticket = self.tokens.flights.join(key, || {
            let (client, access, login) = (self.clone(), access.clone(), login.clone());
            async move {
                if let Some(token) = client.tokens.current(&key) {
                    return Ok(token);
                }
                let token = client.exchange_login(&access, &login, &call).await?;
                client.tokens.cache.insert(key, token.clone());
                Ok(token)
            }
        });
        ticket
            .wait()
            .await
            .unwrap_or_else(|| Err(Error::Overloaded("the daemon is stopping".to_owned())))
    }

    fn token_call(
        &self,
        access: &Access,
        login: &Login,
        realm: &Realm,
        registry: &Url,
    ) -> Result<Call, Error> {
        let url = registry.join(&realm.url).map_err(|_| Error::Protocol {
            host: host_of(registry),
            fault: "named a token realm that is not a URL",
        })?;
        let mut call = Call::get(self.vet(registry, url, "token realm")?, limits::TOKEN);
        let scopes: Vec<_> =
            std::iter::once(pull_scope(access)).chain(realm.scopes.iter().cloned()).collect();
        let service = realm.service.iter().map(|service| ("service", service));
        if let Login::IdentityToken(token) = login {
            let form = url::form_urlencoded::Serializer::new(String::new())
                .append_pair("grant_type", "refresh_token")
                .append_pair("refresh_token", &String::from_utf8_lossy(token.expose()))
                .append_pair("client_id", "imgmeta")
                .append_pair("scope", &scopes.join(" "))
                .extend_pairs(service)
                .finish();
            (call.method, call.form) = (Method::POST, Some(Secret::new(form)));
        } else {
            call.url
                .query_pairs_mut()
                .extend_pairs(service)
                .extend_pairs(scopes.iter().map(|scope| ("scope", scope)));
            call.authorization = basic(login);
        }
        Ok(call)
    }

    #[tracing::instrument(name = "token", level = "debug", skip_all, fields(host = host_of(&call.url)))]
    async fn exchange_login(
        &self,
        access: &Access,
        login: &Login,
        call: &Call,
    ) -> Result<Token, Error> {
        let asked_at = Instant::now();
        let reply = self.exchange(access, call).await?;
        let reply = self.judge(access, login, call, reply).map_err(|error| match error {
            // OAuth2 reports a bad refresh token or password this way.
            Error::Unexpected { host, answer }
                if answer.status == http::StatusCode::BAD_REQUEST =>
            {
                Error::Refused(super::Refusal::new(&host, &answer))
            }
            other => other,
        })?;
        let object = Object::parse(&reply.body).unwrap_or_default();
        let field =
            |name| object.get::<Secret>(name).ok().filter(|token| !token.expose().is_empty());
        let header = field("access_token")
            .or_else(|| field("token"))
            .and_then(|token| bearer(token.expose()));
        let header = header.ok_or_else(|| Error::Protocol {
            host: host_of(&reply.url),
            fault: "sent no usable bearer token",
        })?;
        let stated = object
            .get::<f64>("expires_in")
            .ok()
            .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        let lifetime = stated.filter(|lifetime| !lifetime.is_zero()).unwrap_or(DEFAULT_LIFETIME);
        // A tenth is left unused, so that the token does not lapse on its way.
        let lifetime = (lifetime - lifetime / 10).min(self.settings.max_token_age);
        Ok(Token { header, is_reused: false, expires: asked_at + lifetime })
    }
}
