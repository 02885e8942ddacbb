//! A ServiceAccount as an identity of its own, and the tokens that prove it.

use std::{collections::BTreeMap, fmt, sync::Arc, time::Duration};

use tokio::{sync::Mutex, time::Instant};

use super::{Claims, SecretStore, StoreError, reads::LASTING_DENIAL};
use crate::support::{Key, Secret, excerpt};

/// A token is handed out for half its life, so that what is made from it has time to be used.
const RENEW_AT: f64 = 0.5;
/// While no new one can be had.
const RETIRE_AT: f64 = 0.9;
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(1);

/// The right to request tokens.
pub struct TokenIssuer {
    pub store: Arc<dyn SecretStore>,
    /// A token for one of these would let its holder act in the cluster.
    pub api_audiences: Vec<String>,
}

/// Can get tokens for one account and no other.
pub struct Account {
    pub namespace: String,
    pub name: String,
    /// Only those that the provider asked for.
    pub annotations: BTreeMap<String, String>,
    uid: String,
    issuer: Arc<TokenIssuer>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    token: Option<Token>,
    /// When the API server began to answer 403.
    denied_since: Option<Instant>,
    refusal: Option<(Instant, TokenError)>,
}

#[derive(Clone)]
pub struct Token {
    pub value: Secret,
    audience: String,
    requested_at: Instant,
    lifetime: Duration,
}

#[derive(Clone, Debug)]
pub enum TokenError {
    Unavailable(String),
    Refused(String),
}

impl Token {
    pub fn time_left(&self) -> Duration {
        self.lifetime.saturating_sub(self.requested_at.elapsed())
    }

    pub fn text(&self) -> std::borrow::Cow<'_, str> {
        String::from_utf8_lossy(self.value.expose())
    }

    fn serves(&self, audience: &str, share: f64) -> bool {
        self.audience == audience && self.requested_at.elapsed() < self.lifetime.mul_f64(share)
    }
}

impl Account {
    pub(super) fn new(
        issuer: Arc<TokenIssuer>,
        [namespace, name, uid]: [&str; 3],
        annotations: BTreeMap<String, String>,
    ) -> Self {
        let [namespace, name, uid] = [namespace, name, uid].map(str::to_owned);
        Self { namespace, name, annotations, uid, issuer, state: Mutex::default() }
    }

    /// Differs wherever a provider's answer may.
    pub(super) fn key(&self) -> Key {
        let annotations = self.annotations.iter().flat_map(|(key, value)| [key, value]);
        let parts = [&self.namespace, &self.name, &self.uid].into_iter().chain(annotations);
        Key::of(&Vec::from_iter(parts.map(String::as_bytes)))
    }

    pub async fn token(&self, audience: &str) -> Result<Token, TokenError> {
        let mut state = self.state.lock().await;
        if let Some(token) = state.token.as_ref().filter(|token| token.serves(audience, RENEW_AT)) {
            return Ok(token.clone());
        }
        if let Some((at, refusal)) = &state.refusal
            && at.elapsed() < PAUSE_AFTER_REFUSAL
        {
            return Err(refusal.clone());
        }
        match self.request(audience, &mut state).await {
            Ok(token) => {
                *state = State { token: Some(token.clone()), ..State::default() };
                Ok(token)
            }
            Err(outage @ TokenError::Unavailable(_)) => {
                state.token.clone().filter(|token| token.serves(audience, RETIRE_AT)).ok_or(outage)
            }
            Err(refusal) => {
                *state =
                    State { refusal: Some((Instant::now(), refusal.clone())), ..State::default() };
                Err(refusal)
            }
        }
    }

    async fn request(&self, audience: &str, state: &mut State) -> Result<Token, TokenError> {
        let opens_the_cluster = || {
            let audience = excerpt(audience);
            TokenError::Refused(format!("{audience} is the API server's own audience"))
        };
        if audience.is_empty() || self.issuer.api_audiences.iter().any(|own| own == audience) {
            return Err(opens_the_cluster());
        }
        let outage = |cause: &str| {
            TokenError::Unavailable(format!("the API server gave no token for {self}: {cause}"))
        };
        let requested_at = Instant::now();
        let value = match self.issuer.store.token(&self.namespace, &self.name, audience).await {
            Ok(Some(token)) => token,
            Ok(None) => return Err(TokenError::Refused(format!("{self} was not found"))),
            Err(StoreError::Unavailable(cause)) => return Err(outage(&cause)),
            Err(StoreError::Forbidden) => {
                let since = *state.denied_since.get_or_insert(requested_at);
                if state.token.is_some() && since.elapsed() < LASTING_DENIAL {
                    return Err(outage("it answered 403, as it does while it restarts"));
                }
                return Err(TokenError::Refused(format!(
                    "the daemon may not get a token for {self}: its RBAC needs the verb create on \
                     serviceaccounts/token in namespace {}",
                    self.namespace
                )));
            }
        };
        let claims = Claims::of(value.expose()).ok_or_else(|| outage("its answer is no JWT"))?;
        // Unless it is told otherwise, the API server's audience is its issuer.
        if claims.issuer() == Some(audience) {
            return Err(opens_the_cluster());
        }
        // What the new account may read must not be filed under the old one.
        if claims.service_account_uid() != Some(&self.uid) {
            return Err(TokenError::Refused(format!("{self} has just been replaced")));
        }
        let lifetime = claims.lifetime().unwrap_or_default();
        Ok(Token { value, audience: audience.to_owned(), requested_at, lifetime })
    }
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
    use crate::credentials::{CircuitBreaker, Stored, StoredAccount, StoredSecret};

    /// Issues tokens of the account whose UID is 1.
    #[derive(Default)]
    struct Store(parking_lot::Mutex<(usize, Option<StoreError>)>);

    impl SecretStore for Store {
        fn secret<'a>(&'a self, _: &'a str, _: &'a str) -> Stored<'a, StoredSecret> {
            Box::pin(async { Ok(None) })
        }

        fn service_account<'a>(&'a self, _: &'a str, _: &'a str) -> Stored<'a, StoredAccount> {
            Box::pin(async { Ok(None) })
        }

        fn token<'a>(&'a self, _: &'a str, _: &'a str, _: &'a str) -> Stored<'a, Secret> {
            let (requests, failure) = &mut *self.0.lock();
            *requests += 1;
            let claims = json!({
                "iss": "issuer", "iat": 0, "exp": 600, "kubernetes.io": {"serviceaccount": {"uid": "1"}},
            });
            let token = format!("e30.{}.", BASE64_URL_SAFE_NO_PAD.encode(claims.to_string()));
            Box::pin(std::future::ready(failure.clone().map_or(Ok(Some(Secret::new(token))), Err)))
        }

        fn breaker(&self) -> Arc<CircuitBreaker> {
            Arc::default()
        }
    }

    fn account(uid: &str) -> (Arc<Store>, Account) {
        let store = Arc::new(Store::default());
        let issuer = TokenIssuer { store: store.clone(), api_audiences: vec!["api".into()] };
        (store, Account::new(Arc::new(issuer), ["team", "app", uid], BTreeMap::new()))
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
