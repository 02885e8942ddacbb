//! Bearer tokens: exchanging a login for one, and reusing it.

use std::time::Duration;

use base64::{Engine, prelude::BASE64_STANDARD};
use http::{HeaderValue, Method, StatusCode};
use moka::sync::Cache;
use tokio::time::Instant;
use url::Url;
use zeroize::Zeroizing;

use super::{Error, Refusal, Session, call::Call, challenge::Realm, limits, transport::host_of};
use crate::{
    credentials::Login,
    support::{Key, Secret, bounded_cache, json::Object},
    sync::SingleFlight,
};

const CAPACITY: u64 = 4 << 20;
const MAX_SERVICES: u64 = 1024;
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

#[derive(Clone)]
pub struct Token {
    pub header: HeaderValue,
    /// Whether it was exchanged before the request at hand.
    pub is_reused: bool,
    /// A POST was answered in the words for a GET, perhaps by a service that never read the login.
    pub may_be_anonymous: bool,
    key: Key,
    service: Key,
    expires: Instant,
}

pub struct Tokens {
    cache: Cache<Key, Token>,
    flights: SingleFlight<(Key, bool), Result<Token, Error>>,
    /// The services at which GET has worked where POST did not.
    get_first: Cache<Key, ()>,
}

impl Tokens {
    pub fn new(max_age: Duration) -> Self {
        let cache =
            bounded_cache(CAPACITY, |token: &Token| size_of::<Token>() + token.header.len());
        let (cache, get_first) = (cache.time_to_live(max_age).build(), Cache::new(MAX_SERVICES));
        Self { cache, flights: SingleFlight::default(), get_first }
    }

    fn current(&self, key: &Key) -> Option<Token> {
        self.cache
            .get(key)
            .filter(|token| token.expires > Instant::now())
            .map(|token| Token { is_reused: true, ..token })
    }

    /// Leaves a newer token be, so that many refusals at once cause one exchange.
    pub fn forget(&self, refused: &Token) {
        if self.cache.get(&refused.key).is_some_and(|token| token.expires == refused.expires) {
            self.cache.invalidate(&refused.key);
        }
    }

    pub fn prefer_get(&self, issued: &Token) {
        self.get_first.insert(issued.service, ());
    }
}

pub fn bearer(token: &[u8]) -> Option<HeaderValue> {
    sensitive(&Zeroizing::new([b"Bearer ", token].concat()))
}

/// As in containerd, a login with an empty half is no login.
pub fn basic(login: &Login) -> Option<HeaderValue> {
    let Login::Basic { username, password } = login else { return None };
    let (username, password) = (username.expose(), password.expose());
    encode_basic(username, password).filter(|_| !username.is_empty() && !password.is_empty())
}

fn encode_basic(username: &[u8], password: &[u8]) -> Option<HeaderValue> {
    let pair = Zeroizing::new([username, b":", password].concat());
    let mut value = Zeroizing::new("Basic ".to_owned());
    BASE64_STANDARD.encode_string(&*pair, &mut value);
    sensitive(value.as_bytes())
}

fn sensitive(value: &[u8]) -> Option<HeaderValue> {
    let mut value = HeaderValue::from_bytes(value).ok()?;
    value.set_sensitive(true);
    Some(value)
}

/// The two ways to ask for one token.
struct Exchange {
    login: Login,
    get: Call,
    /// OAuth2's grant, for a login that has one.
    post: Option<Call>,
    key: Key,
    service: Key,
}

impl Session {
    pub(super) async fn token(&self, token_request: TokenRequest<'_>) -> Result<Token, Error> {
        let (tokens, TokenRequest { login, realm, audience, .. }) =
            (&self.client.tokens, token_request);
        let service = Key::of(&[host_of(audience).as_bytes(), realm.url.as_bytes()]);
        let key = Key::of(&[
            &self.access.token_key().0,
            &service.0,
            login.parts()[0],
            realm.service.as_deref().unwrap_or_default().as_bytes(),
            realm.scopes.join(" ").as_bytes(),
        ]);
        if let Some(token) = tokens.current(&key) {
            return Ok(token);
        }
        let (get, post) = self.token_calls(token_request)?;
        let exchange = Exchange { login: login.clone(), get, post, key, service };
        let flight = (key, token_request.is_get_only);
        let mut ticket = tokens.flights.join(flight, || self.clone().obtain(exchange));
        ticket.wait().await.unwrap_or_else(|| Err(Error::stopping()))
    }

    fn token_calls(&self, token_request: TokenRequest) -> Result<(Call, Option<Call>), Error> {
        let TokenRequest { login, realm, audience, is_get_only } = token_request;
        let url = audience.join(&realm.url).map_err(|_| Error::Protocol {
            host: host_of(audience),
            fault: "named a token realm that is not a URL",
        })?;
        let is_for_endpoint = self.url("")?.authority() == audience.authority();
        let bare = Call {
            shares_headers: is_for_endpoint && self.access.endpoint().shares_headers(),
            ..Call::get(self.vet(audience, url, "token realm")?, limits::TOKEN)
        };
        // What was asked for comes first, since some services read one scope only.
        let scopes: Vec<_> = realm.scopes.iter().cloned().chain([self.pull_scope()]).collect();
        let service = || realm.service.iter().map(|service| ("service", service));

        let mut get = bare.clone();
        let scope_pairs = scopes.iter().map(|scope| ("scope", scope));
        get.url.query_pairs_mut().extend_pairs(service()).extend_pairs(scope_pairs);
        let grant: &[(&str, &[u8])] = match (login, basic(login)) {
            (Login::IdentityToken(token), _) => {
                get.authorization = encode_basic(b"", token.expose());
                &[("grant_type", b"refresh_token"), ("refresh_token", token.expose())]
            }
            (Login::Basic { username, password }, Some(header)) => {
                get.authorization = Some(header);
                &[
                    ("grant_type", b"password"),
                    ("username", username.expose()),
                    ("password", password.expose()),
                ]
            }
            _ => &[],
        };
        let post = (!grant.is_empty() && !is_get_only).then(|| {
            let mut form = url::form_urlencoded::Serializer::new(String::new())
                .append_pair("client_id", "imgmeta")
                .append_pair("scope", &scopes.join(" "))
                .extend_pairs(service())
                .finish();
            for (name, value) in grant {
                form.extend(["&", name, "="]);
                form.extend(url::form_urlencoded::byte_serialize(value));
            }
            Call { method: Method::POST, form: Some(Secret::new(form)), ..bare }
        });
        Ok((get, post))
    }

    async fn obtain(self, exchange: Exchange) -> Result<Token, Error> {
        if let Some(token) = self.client.tokens.current(&exchange.key) {
            return Ok(token);
        }
        let token = self.ask_either_way(&exchange).await?;
        self.client.tokens.cache.insert(exchange.key, token.clone());
        Ok(token)
    }

    /// containerd posts first and crane gets first, and a service may take only one of them.
    async fn ask_either_way(&self, exchange: &Exchange) -> Result<Token, Error> {
        let (tokens, get) = (&self.client.tokens, || self.ask(exchange, &exchange.get));
        let Some(post) = &exchange.post else { return get().await };
        let is_unserved = |error: &Error| matches!(error.status(), Some(404 | 405 | 501));
        let is_refresh = matches!(exchange.login, Login::IdentityToken(_));
        if !is_refresh && tokens.get_first.contains_key(&exchange.service) {
            match get().await {
                Err(error) if is_unserved(&error) => tokens.get_first.invalidate(&exchange.service),
                result => return result,
            }
        }
        let failure = match self.ask(exchange, post).await {
            Err(error) if error.status().is_some() || matches!(error, Error::Protocol { .. }) => {
                error
            }
            result => return result,
        };
        // Few services read a refresh token from a GET, so their refusal would hide an outage.
        if self.is_paused() || (is_refresh && failure.is_outage() && !is_unserved(&failure)) {
            return Err(failure);
        }
        match get().await {
            Ok(token) => {
                if is_unserved(&failure) || failure.status().is_none_or(|status| status < 500) {
                    tokens.prefer_get(&token);
                }
                Ok(token)
            }
            Err(error) if is_unserved(&error) => Err(failure),
            Err(error) => Err(error),
        }
    }

    #[tracing::instrument(name = "token", level = "debug", skip_all, fields(host = host_of(&call.url)))]
    async fn ask(&self, exchange: &Exchange, call: &Call) -> Result<Token, Error> {
        let asked_at = Instant::now();
        let reply = self.exchange(call).await?;
        let reply = self.judge(&exchange.login, call, reply).map_err(|error| match error {
            // OAuth2 reports a bad refresh token or password this way.
            Error::Unexpected { host, answer } if answer.status == StatusCode::BAD_REQUEST => {
                Error::Refused(Refusal::new(&host, &answer))
            }
            other => other,
        })?;
        let reply = reply.unless_web_page()?;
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
        let lifetime = (lifetime - lifetime / 10).min(self.client.settings.max_token_age);
        Ok(Token {
            header,
            is_reused: false,
            may_be_anonymous: call.method == Method::POST
                && matches!(exchange.login, Login::Basic { .. })
                && object.has("token"),
            key: exchange.key,
            service: exchange.service,
            expires: asked_at + lifetime,
        })
    }
}
