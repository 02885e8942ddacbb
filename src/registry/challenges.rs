//! Which challenge to expect, so that a request need not first be refused to learn it.
//!
//! A realm that one repository named is never asked about another: on a host routed by path, a
//! tenant may control what its own repository answers.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use http::{StatusCode, header};
use moka::sync::Cache;
use parking_lot::Mutex;

use super::{
    Error,
    call::Reply,
    challenge::{Challenge, pull_scope},
    exchange::Exchange,
};
use crate::{
    credentials::{Access, Login, Subject},
    support::{Key, bounded_cache},
    sync::SingleFlight,
};

const CAPACITY: u64 = 2 << 20;

/// What one host's API root asks for.
#[derive(Default)]
pub struct HostChallenge {
    /// `None` until the root has answered a ping, and `Some(None)` if it asked for nothing.
    root: Mutex<Option<Option<Challenge>>>,
    pings: SingleFlight<(), Result<(), Error>>,
    /// Whether any repository has asked for a token or a login.
    has_challenged: AtomicBool,
}

/// The challenges of repositories that named one other than their host's.
pub struct RepositoryChallenges(Cache<Key, Challenge>);

/// The challenges that apply to one access: its repository's own, or else its host's.
pub struct Challenges {
    exchange: Arc<Exchange>,
    host: Arc<HostChallenge>,
    repositories: Arc<RepositoryChallenges>,
}

impl Default for RepositoryChallenges {
    fn default() -> Self {
        Self(bounded_cache(CAPACITY, Challenge::weight).build())
    }
}

impl Challenges {
    pub fn new(
        exchange: Arc<Exchange>,
        host: Arc<HostChallenge>,
        repositories: Arc<RepositoryChallenges>,
    ) -> Self {
        Self { exchange, host, repositories }
    }

    /// Pings the API root if nothing is known yet, and `login` may need a token.
    pub async fn expected(&self, login: &Login) -> Result<Option<Challenge>, Error> {
        if let Some(own) = self.of_repository() {
            return Ok(Some(own));
        }
        if let Some(root) = self.host.root.lock().clone() {
            return Ok(root);
        }
        let may_need_token = match login {
            Login::RegistryToken(_) => false,
            Login::Anonymous => self.host.has_challenged.load(Ordering::Relaxed),
            _ => true,
        };
        if !may_need_token {
            return Ok(None);
        }
        let mut ping = self.host.pings.join((), || self.host.clone().ping(self.exchange.clone()));
        ping.wait().await.transpose()?;
        Ok(self.host.root.lock().clone().flatten())
    }

    /// Notes what this repository named, in place of what was expected.
    pub fn remember(&self, named: &Challenge) {
        self.repositories.0.insert(self.key(self.lists_tags()), named.clone());
        self.host.has_challenged.store(true, Ordering::Relaxed);
        // The whole host may have moved its realm.
        let mut root = self.host.root.lock();
        root.take_if(|root| root.as_ref().is_some_and(|root| *root != named.for_host()));
    }

    fn of_repository(&self) -> Option<Challenge> {
        if self.lists_tags()
            && let Some(for_tags) = self.repositories.0.get(&self.key(true))
        {
            return Some(for_tags);
        }
        self.repositories.0.get(&self.key(false))
    }

    /// A tag list may need a scope of its own.
    fn key(&self, is_for_tags: bool) -> Key {
        Key::of(&[&self.exchange.access().place_key().0, &[u8::from(is_for_tags)]])
    }

    fn lists_tags(&self) -> bool {
        *self.exchange.access().subject() == Subject::Tags
    }
}

impl HostChallenge {
    async fn ping(self: Arc<Self>, exchange: Arc<Exchange>) -> Result<(), Error> {
        if self.root.lock().is_some() {
            return Ok(());
        }
        let mut call = exchange.root_call()?;
        let reply = exchange.send_in_any_scheme(&mut call).await?;
        if reply.status.is_server_error() || reply.status == StatusCode::TOO_MANY_REQUESTS {
            return Ok(());
        }
        let named =
            if call.is_home(&reply.url) { challenge_in(&reply, exchange.access()) } else { None };
        *self.root.lock() = Some(named.as_ref().map(Challenge::for_host));
        Ok(())
    }
}

/// The challenge of a 401.
pub fn challenge_in(reply: &Reply, access: &Access) -> Option<Challenge> {
    if reply.status != StatusCode::UNAUTHORIZED {
        return None;
    }
    let headers = reply.headers.get_all(header::WWW_AUTHENTICATE).into_iter();
    let headers: Vec<_> = headers.map(|value| String::from_utf8_lossy(value.as_bytes())).collect();
    Challenge::parse(headers.iter().map(|header| &**header), &pull_scope(access))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::registry::for_tests::{Fixture, login, respond};

    async fn asking_for_basic() -> (Fixture, Challenges) {
        let fixture = Fixture::new(|_| respond(401, &[("www-authenticate", "Basic")], "")).await;
        let challenges = Challenges::new(fixture.exchange.clone(), Arc::default(), Arc::default());
        (fixture, challenges)
    }

    #[tokio::test]
    async fn the_root_is_pinged_once_and_only_for_a_login() {
        let (fixture, challenges) = asking_for_basic().await;
        assert_eq!(challenges.expected(&Login::Anonymous).await.unwrap(), None);
        assert!(fixture.take_requests().is_empty());
        for _ in 0..2 {
            assert_eq!(challenges.expected(&login()).await.unwrap(), Some(Challenge::Basic));
        }
        assert_eq!(fixture.take_requests(), ["GET /v2/"]);
    }

    #[tokio::test]
    async fn a_realm_that_a_repository_named_is_not_taken_for_the_hosts() {
        let (fixture, challenges) = asking_for_basic().await;
        let header = r#"Bearer realm="https://tenant.example/token""#;
        let named = Challenge::parse([header].into_iter(), "").unwrap();
        challenges.remember(&named);
        assert_eq!(challenges.expected(&login()).await.unwrap(), Some(named));

        let on_the_same_host =
            Challenges::new(fixture.exchange.clone(), challenges.host.clone(), Arc::default());
        assert_eq!(on_the_same_host.expected(&login()).await.unwrap(), Some(Challenge::Basic));
    }
}
