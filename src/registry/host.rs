//! What is known about one registry host, whoever asks: its challenge, its scheme, whether it is up.

use std::sync::atomic::{AtomicBool, Ordering};

use http::StatusCode;
use parking_lot::Mutex;
use url::Url;

use super::{
    Error, Session,
    call::{Call, Reply},
    challenge::Challenge,
    guard, limits,
    outage::Health,
    transport::host_of,
};
use crate::{
    credentials::{Login, Subject},
    support::{Key, tls::Fault},
    sync::SingleFlight,
};

#[derive(Default)]
pub struct Host {
    /// What the API root asks for, once it has been asked.
    root_challenge: Mutex<Option<Option<Challenge>>>,
    greetings: SingleFlight<(), Result<(), Error>>,
    /// Whether any repository has asked for a token or a login.
    has_challenged: AtomicBool,
    speaks_plain_http: AtomicBool,
    pub health: Health,
}

impl Host {
    pub fn apply_scheme(&self, url: &mut Url) {
        if self.speaks_plain_http.load(Ordering::Relaxed) {
            _ = url.set_scheme("http");
        }
    }
}

impl Session {
    /// A realm that one repository named is never asked about another: on a host routed by path, a
    /// tenant may control what its own repository answers.
    pub(super) async fn expected_challenge(
        &self,
        login: &Login,
    ) -> Result<Option<Challenge>, Error> {
        let own = |is_for_tags| self.client.challenges.get(&self.challenge_key(is_for_tags));
        if let Some(own) = self.lists_tags().then(|| own(true)).flatten().or_else(|| own(false)) {
            return Ok(Some(own));
        }
        if let Some(root) = self.host.root_challenge.lock().clone() {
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
        self.host.greetings.join((), || self.clone().ping()).wait().await.transpose()?;
        Ok(self.host.root_challenge.lock().clone().flatten())
    }

    /// Notes what this repository named, in place of what was expected.
    pub(super) fn remember(&self, named: &Challenge) {
        self.client.challenges.insert(self.challenge_key(self.lists_tags()), named.clone());
        self.host.has_challenged.store(true, Ordering::Relaxed);
        // The whole host may have moved its realm.
        let mut root = self.host.root_challenge.lock();
        root.take_if(|root| root.as_ref().is_some_and(|root| *root != named.for_host()));
    }

    pub(super) fn challenge_in(&self, reply: &Reply) -> Option<Challenge> {
        if reply.status != StatusCode::UNAUTHORIZED {
            return None;
        }
        let headers = reply.headers.get_all(http::header::WWW_AUTHENTICATE).into_iter();
        let headers: Vec<_> =
            headers.map(|value| String::from_utf8_lossy(value.as_bytes())).collect();
        Challenge::parse(headers.iter().map(|header| &**header), &self.pull_scope())
    }

    pub(super) fn pull_scope(&self) -> String {
        let name = self.access.endpoint().own_name(self.access.repository());
        format!("repository:{}:pull", name.split_once('/').map_or(&*name, |(_, path)| path))
    }

    /// A tag list may need a scope of its own.
    fn challenge_key(&self, is_for_tags: bool) -> Key {
        Key::of(&[&self.access.place_key().0, &[u8::from(is_for_tags)]])
    }

    fn lists_tags(&self) -> bool {
        *self.access.subject() == Subject::Tags
    }

    async fn ping(self) -> Result<(), Error> {
        if self.host.root_challenge.lock().is_some() {
            return Ok(());
        }
        let mut call = self.root_call()?;
        let reply = self.exchange_in_any_scheme(&mut call).await?;
        if !reply.status.is_server_error() && reply.status != StatusCode::TOO_MANY_REQUESTS {
            let named = self.challenge_in(&reply).filter(|_| call.is_home(&reply.url));
            *self.host.root_challenge.lock() = Some(named.as_ref().map(Challenge::for_host));
        }
        Ok(())
    }

    /// Whether the API root answers as a registry's does.
    pub(super) async fn has_api_root(&self) -> bool {
        let Ok(call) = self.root_call() else { return false };
        self.exchange_once(&call).await.is_ok_and(|reply| {
            reply.status == StatusCode::UNAUTHORIZED
                || (reply.status.is_success() && !reply.is_web_page())
        })
    }

    pub(super) fn root_call(&self) -> Result<Call, Error> {
        let mut url = self.url("")?;
        self.host.apply_scheme(&mut url);
        Ok(Call::get(url, limits::IGNORED))
    }

    /// Sends `call`, falling back to plain HTTP where Docker would: on loopback, if that is enabled.
    pub(super) async fn exchange_in_any_scheme(&self, call: &mut Call) -> Result<Reply, Error> {
        let mut result = self.exchange(call).await;
        if !(self.client.settings.loopback_http && guard::is_loopback(&call.url)) {
            return result;
        }
        if matches!(&result, Err(Error::Tls { fault: Fault::NotTls, host, .. }) if *host == host_of(&call.url))
        {
            self.host.speaks_plain_http.store(true, Ordering::Relaxed);
            self.host.apply_scheme(&mut call.url);
            result = self.exchange(call).await;
        }
        // Should it turn to TLS, it will answer plain HTTP with a complaint or not at all.
        let may_speak_tls = match &result {
            Ok(reply) => {
                reply.status == StatusCode::BAD_REQUEST
                    && String::from_utf8_lossy(&reply.body).contains("HTTPS")
            }
            Err(error) => matches!(error, Error::Unreachable { .. }),
        };
        self.host.speaks_plain_http.fetch_and(!may_speak_tls, Ordering::Relaxed);
        result
    }
}
