//! Reusing bearer tokens.

use std::{sync::Arc, time::Duration};

use http::HeaderValue;
use moka::sync::Cache;

use super::{
    Error,
    exchange::Exchange,
    token_service::{FetchedToken, TokenRequest, TokenService},
};
use crate::{
    support::Key,
    sync::{Lifetime, Loaded, RefreshCache, RefreshSettings, Refreshable},
};

const CAPACITY: u64 = 4 << 20;
const MAX_SERVICES: u64 = 1024;

/// The bearer tokens of all credentials, each kept under its credential, repository and realm.
pub struct BearerTokens {
    cache: Arc<RefreshCache<Key, Arc<FetchedToken>>>,
    /// The services at which GET has worked where POST did not.
    get_first: Cache<Key, ()>,
    max_age: Duration,
}

/// A bearer token, handed out for one request.
#[derive(Clone)]
pub struct BearerToken {
    issued: Arc<FetchedToken>,
    is_reused: bool,
    key: Key,
    service: Key,
}

impl Refreshable for Arc<FetchedToken> {
    type Error = Error;

    fn weight(&self) -> usize {
        size_of::<FetchedToken>() + self.header.len()
    }
}

impl BearerTokens {
    pub fn new(max_age: Duration) -> Self {
        let settings =
            RefreshSettings { capacity: CAPACITY, retention: Some(max_age), ..Default::default() };
        Self { cache: RefreshCache::new(settings), get_first: Cache::new(MAX_SERVICES), max_age }
    }

    /// A token is neither refreshed ahead nor used past its time, since only a miss needs one.
    pub async fn get(
        &self,
        exchange: &Arc<Exchange>,
        request: TokenRequest<'_>,
    ) -> Result<BearerToken, Error> {
        let service = request.service_key();
        let key = Key::of(&[
            &exchange.access().token_key().0,
            &service.0,
            request.login.parts()[0],
            request.realm.service.as_deref().unwrap_or_default().as_bytes(),
            request.realm.scopes.join(" ").as_bytes(),
        ]);
        if let Some(issued) = self.cache.peek(&key).and_then(|cached| cached.usable().cloned()) {
            return Ok(BearerToken { issued, is_reused: true, key, service });
        }

        let issuer = TokenService::new(exchange.clone(), request, self.get_first.clone())?;
        let max_age = self.max_age;
        // Boxed, or every request would carry the size of a token exchange.
        let load = Box::pin(async move {
            let issued = Arc::new(issuer.issue().await?);
            // A tenth is left unused, so that the token does not lapse on its way.
            let lifetime = (issued.lifetime - issued.lifetime / 10).min(max_age);
            let asked_at = issued.asked_at;
            Ok::<_, Error>(Loaded::new(issued, asked_at, Lifetime::fixed(lifetime)))
        });
        let issued = if request.is_get_only {
            // It must not join a load that posts, so it runs under a key of its own.
            let cache = self.cache.clone();
            let load_and_insert = async move {
                let loaded = load.await?;
                cache.insert(&key, loaded.clone());
                Ok(Loaded::uncached(loaded.value))
            };
            self.cache.get(&Key::of(&[b"by GET", &key.0]), |_| load_and_insert).await?
        } else {
            self.cache.get(&key, |_| load).await?
        };
        Ok(BearerToken { issued, is_reused: false, key, service })
    }

    /// Leaves a newer token be, so that many refusals at once cause one exchange.
    pub fn forget(&self, refused: &BearerToken) {
        self.cache.discard(&refused.key, |kept| Arc::ptr_eq(kept, &refused.issued));
    }

    /// Notes that the service which issued `token` is best asked by GET.
    pub fn prefer_get(&self, token: &BearerToken) {
        self.get_first.insert(token.service, ());
    }
}

impl BearerToken {
    pub fn header(&self) -> HeaderValue {
        self.issued.header.clone()
    }

    /// Whether it was issued before the request at hand, and so may have been revoked since.
    pub fn is_reused(&self) -> bool {
        self.is_reused
    }

    pub fn may_be_anonymous(&self) -> bool {
        self.issued.may_be_anonymous
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;
    use crate::registry::{
        challenge::Realm,
        for_tests::{Fixture, MAX_TOKEN_AGE, login, respond},
    };

    /// A service that numbers its tokens.
    async fn issuing_for(seconds: u64) -> (Fixture, Arc<BearerTokens>) {
        let mut count = 0;
        let fixture = Fixture::new(move |_| {
            count += 1;
            respond(200, &[], &format!(r#"{{"access_token":"{count}","expires_in":{seconds}}}"#))
        })
        .await;
        (fixture, Arc::new(BearerTokens::new(MAX_TOKEN_AGE)))
    }

    async fn get(fixture: &Fixture, tokens: &Arc<BearerTokens>) -> BearerToken {
        let request = TokenRequest {
            login: &login(),
            realm: &Realm { url: "/token".into(), service: None, scopes: Vec::new() },
            audience: &fixture.call().url,
            is_get_only: false,
        };
        tokens.get(&fixture.exchange, request).await.unwrap()
    }

    #[tokio::test(start_paused = true)]
    async fn a_token_is_reused_for_nine_tenths_of_its_life_or_the_maximum_age() {
        for (stated, reused_for) in [(100, 90), (86_400, MAX_TOKEN_AGE.as_secs())] {
            let (fixture, tokens) = issuing_for(stated).await;
            assert!(!get(&fixture, &tokens).await.is_reused());
            sleep(Duration::from_secs(reused_for - 1)).await;
            assert!(get(&fixture, &tokens).await.is_reused());
            sleep(Duration::from_secs(1)).await;
            assert_eq!(get(&fixture, &tokens).await.header(), "Bearer 2");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_late_refusal_leaves_the_newer_token() {
        let (fixture, tokens) = issuing_for(100).await;
        let refused = get(&fixture, &tokens).await;
        for _ in 0..2 {
            tokens.forget(&refused);
            assert_eq!(get(&fixture, &tokens).await.header(), "Bearer 2");
        }
    }
}
