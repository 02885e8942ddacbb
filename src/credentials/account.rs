//! A ServiceAccount as an identity of its own, and the tokens that prove it.

use std::{collections::BTreeMap, fmt, sync::Arc, time::Duration};

use backon::ExponentialBuilder;
use tokio::time::{Instant, timeout};

use super::{Claims, DenialGrace, StoreError, TokenSource};
use crate::{
    support::{Key, Secret, excerpt},
    sync::{Cached, Lifetime, Loaded, RefreshCache, RefreshSettings, Refreshable, Stopping},
};

/// A token is handed out for half its life, so that what is made from it has time to be used.
const RENEW_AT: f64 = 0.5;
/// While no new one can be had.
const RETIRE_AT: f64 = 0.9;
const REFUSAL_LIFETIME: Duration = Duration::from_secs(1);
const CACHE: RefreshSettings = RefreshSettings {
    capacity: 16 << 20,
    retention: None,
    // The provider that wants the token backs off, so each of its runs may ask.
    backoff: ExponentialBuilder::new().with_min_delay(Duration::ZERO),
    retry_interval: Duration::from_millis(250),
};

/// The right to request tokens.
pub struct TokenIssuer {
    pub source: Arc<dyn TokenSource>,
    /// A token for one of these would let its holder act in the cluster.
    pub api_audiences: Vec<String>,
}

/// An issuer with the tokens that it has given, by account and audience.
pub(super) struct AccountTokens {
    issuer: TokenIssuer,
    timeout: Duration,
    answers: Arc<RefreshCache<Key, TokenAnswer>>,
}

/// Can get tokens for one account and no other.
#[derive(Clone)]
pub struct Account {
    pub namespace: String,
    pub name: String,
    /// Only those that the provider asked for.
    pub annotations: BTreeMap<String, String>,
    uid: String,
    tokens: Arc<AccountTokens>,
}

/// A short-lived token of one ServiceAccount, for one audience.
#[derive(Clone)]
pub struct Token {
    pub value: Secret,
    requested_at: Instant,
    lifetime: Duration,
}

/// Why an account has no token.
#[derive(Clone, Debug)]
pub enum TokenError {
    Unavailable(String),
    Refused(String),
}

#[derive(Clone)]
enum TokenAnswer {
    Issued(Token),
    Refused(String),
}

#[derive(Clone)]
struct TokenOutage {
    message: String,
    /// `None` unless the last answer was a token, since only then is a 403 in doubt.
    grace: Option<DenialGrace>,
}

impl Refreshable for TokenAnswer {
    type Error = TokenOutage;

    fn weight(&self) -> usize {
        match self {
            Self::Issued(token) => token.value.expose().len(),
            Self::Refused(message) => message.len(),
        }
    }
}

impl From<Stopping> for TokenOutage {
    fn from(stopping: Stopping) -> Self {
        Self { message: stopping.to_string(), grace: None }
    }
}

impl AccountTokens {
    pub(super) fn new(issuer: TokenIssuer, timeout: Duration) -> Arc<Self> {
        Arc::new(Self { issuer, timeout, answers: RefreshCache::new(CACHE) })
    }
}

impl Token {
    pub fn time_left(&self) -> Duration {
        self.lifetime.saturating_sub(self.requested_at.elapsed())
    }

    pub fn text(&self) -> std::borrow::Cow<'_, str> {
        String::from_utf8_lossy(self.value.expose())
    }

    fn loaded(self) -> Loaded<TokenAnswer> {
        let valid_for = self.lifetime.mul_f64(RETIRE_AT);
        let lifetime = Lifetime { valid_for, ..Lifetime::fixed(self.lifetime.mul_f64(RENEW_AT)) };
        let requested_at = self.requested_at;
        Loaded::new(TokenAnswer::Issued(self), requested_at, lifetime)
    }
}

impl Account {
    pub(super) fn new(
        tokens: Arc<AccountTokens>,
        [namespace, name, uid]: [&str; 3],
        annotations: BTreeMap<String, String>,
    ) -> Self {
        let [namespace, name, uid] = [namespace, name, uid].map(str::to_owned);
        Self { namespace, name, annotations, uid, tokens }
    }

    /// Differs wherever a provider's answer may.
    pub(super) fn key(&self) -> Key {
        let annotations = self.annotations.iter().flat_map(|(key, value)| [key, value]);
        let parts = [&self.namespace, &self.name, &self.uid].into_iter().chain(annotations);
        Key::of(&Vec::from_iter(parts.map(String::as_bytes)))
    }

    pub async fn token(&self, audience: &str) -> Result<Token, TokenError> {
        let api_audiences = &self.tokens.issuer.api_audiences;
        if audience.is_empty() || api_audiences.iter().any(|own| own == audience) {
            return Err(TokenError::Refused(opens_the_cluster(audience)));
        }
        let key = Key::of(&[&self.key().0, audience.as_bytes()]);
        let answer = self.tokens.answers.get(&key, |previous| {
            self.clone().request(audience.to_owned(), previous.and_then(grace_after))
        });
        match answer.await {
            Ok(TokenAnswer::Issued(token)) => Ok(token),
            Ok(TokenAnswer::Refused(message)) => Err(TokenError::Refused(message)),
            Err(outage) => Err(TokenError::Unavailable(outage.message)),
        }
    }

    async fn request(
        self,
        audience: String,
        mut grace: Option<DenialGrace>,
    ) -> Result<Loaded<TokenAnswer>, TokenOutage> {
        let refused = |message| {
            let lifetime = Lifetime::fixed(REFUSAL_LIFETIME);
            Ok(Loaded::new(TokenAnswer::Refused(message), Instant::now(), lifetime))
        };
        let outage = |cause: &str, grace| {
            let message = format!("the API server gave no token for {self}: {cause}");
            Err(TokenOutage { message, grace })
        };
        let requested_at = Instant::now();
        let request = self.tokens.issuer.source.token(&self.namespace, &self.name, &audience);
        let Ok(answer) = timeout(self.tokens.timeout, request).await else {
            return outage("it did not answer in time (--provider-timeout)", grace);
        };
        let value = match answer {
            Ok(Some(token)) => token,
            Ok(None) => return refused(format!("{self} was not found")),
            Err(
                StoreError::Unavailable(cause)
                | StoreError::Overloaded(cause)
                | StoreError::TooLarge(cause),
            ) => return outage(&cause, grace),
            Err(StoreError::Forbidden) => {
                if let Some(grace) = &mut grace {
                    grace.note_403();
                    if !grace.is_over() {
                        return outage(
                            "it answered 403, as it does while it restarts",
                            Some(*grace),
                        );
                    }
                }
                return refused(format!(
                    "the daemon may not get a token for {self}: its RBAC needs the verb create on \
                     serviceaccounts/token in namespace {}",
                    self.namespace
                ));
            }
        };
        let Some(claims) = Claims::of(value.expose()) else {
            return outage("its answer is no JWT", grace);
        };
        // Unless it is told otherwise, the API server's audience is its issuer.
        if claims.issuer() == Some(&audience) {
            return refused(opens_the_cluster(&audience));
        }
        // What the new account may read must not be stored under the old one.
        if claims.service_account_uid() != Some(&self.uid) {
            return refused(format!("{self} has just been replaced"));
        }
        let lifetime = claims.lifetime().unwrap_or_default();
        Ok(Token { value, requested_at, lifetime }.loaded())
    }
}

/// The grace that a 403 gets after this outcome of the last request.
fn grace_after(previous: &Cached<TokenAnswer>) -> Option<DenialGrace> {
    match previous {
        Cached::Loaded(loaded) => match loaded.value {
            TokenAnswer::Issued(_) => Some(DenialGrace::OF_REQUESTS),
            TokenAnswer::Refused(_) => None,
        },
        Cached::Kept(_, failure) | Cached::Failed(failure) => failure.error.grace,
    }
}

fn opens_the_cluster(audience: &str) -> String {
    format!("{} is the API server's own audience", excerpt(audience))
}

impl fmt::Display for Account {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ServiceAccount {}/{}", self.namespace, self.name)
    }
}

#[cfg(test)]
mod tests {
    use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
    use serde_json::json;
    use tokio::time::advance;

    use super::*;
    use crate::credentials::IssuedToken;

    /// Issues tokens of the account whose UID is 1.
    #[derive(Default)]
    struct Store(parking_lot::Mutex<(usize, Option<StoreError>)>);

    impl TokenSource for Store {
        fn token<'a>(&'a self, _: &'a str, _: &'a str, _: &'a str) -> IssuedToken<'a> {
            let (requests, failure) = &mut *self.0.lock();
            *requests += 1;
            let claims = json!({
                "iss": "issuer", "iat": 0, "exp": 600, "kubernetes.io": {"serviceaccount": {"uid": "1"}},
            });
            let token = format!("e30.{}.", BASE64_URL_SAFE_NO_PAD.encode(claims.to_string()));
            Box::pin(std::future::ready(failure.clone().map_or(Ok(Some(Secret::new(token))), Err)))
        }
    }

    fn account(uid: &str) -> (Arc<Store>, Account) {
        let store = Arc::new(Store::default());
        let issuer = TokenIssuer { source: store.clone(), api_audiences: vec!["api".into()] };
        let tokens = AccountTokens::new(issuer, Duration::from_secs(5));
        (store, Account::new(tokens, ["team", "app", uid], BTreeMap::new()))
    }

    /// The seconds that the token has left, or whether its failure is an outage.
    async fn after(seconds: u64, account: &Account) -> Result<u64, bool> {
        advance(Duration::from_secs(seconds)).await;
        let token = account.token("cloud").await;
        token
            .map(|token| token.time_left().as_secs())
            .map_err(|error| matches!(error, TokenError::Unavailable(_)))
    }

    #[tokio::test(start_paused = true)]
    async fn a_token_is_renewed_at_half_its_life_and_lasts_through_an_outage() {
        let (store, account) = account("1");
        for (seconds, left) in [(0, 600), (299, 301), (1, 600)] {
            assert_eq!(after(seconds, &account).await, Ok(left));
        }
        store.0.lock().1 = Some(StoreError::Unavailable("down".into()));
        assert_eq!(after(500, &account).await, Ok(100));
        assert_eq!(after(50, &account).await, Err(true));
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_lasting_denial_ends_a_token() {
        let (store, account) = account("1");
        after(0, &account).await.unwrap();
        store.0.lock().1 = Some(StoreError::Forbidden);
        assert_eq!(after(400, &account).await, Ok(200));
        assert_eq!(after(10, &account).await, Err(false));
    }

    #[tokio::test(start_paused = true)]
    async fn a_restart_is_an_outage_also_when_the_last_token_has_expired() {
        let (store, account) = account("1");
        after(0, &account).await.unwrap();
        store.0.lock().1 = Some(StoreError::Forbidden);
        for (seconds, is_outage) in [(3600, true), (9, true), (1, false)] {
            assert_eq!(after(seconds, &account).await, Err(is_outage));
        }
    }

    #[tokio::test]
    async fn no_token_is_handed_out_for_the_api_server_or_of_another_account() {
        for (uid, audience, requests) in
            [("1", "api", 0), ("1", "", 0), ("1", "issuer", 1), ("0", "cloud", 1)]
        {
            let (store, account) = account(uid);
            assert!(
                matches!(account.token(audience).await, Err(TokenError::Refused(_))),
                "{audience}"
            );
            assert_eq!(store.0.lock().0, requests);
        }
    }
}
