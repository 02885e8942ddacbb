//! A scripted registry, for what distribution cannot show: bearer tokens, users per repository,
//! paging, the referrers API, exact request counts and faults.

mod auth;
mod content;
mod request;

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::State,
    response::{IntoResponse, Response},
};
use futures::future::BoxFuture;
use http::StatusCode;
use parking_lot::Mutex;
use rustls::ServerConfig;
use serde_json::json;
use tokio::sync::watch;

use self::{auth::Accounts, content::Content};
pub use self::{
    auth::Auth,
    request::{Kind, Request},
};
use super::{Ca, Manifest, Server, api::Identity, docker_config, inline, password, until};

type Hook = Arc<dyn Fn(Request, Response) -> BoxFuture<'static, Response> + Send + Sync>;

pub struct Registry {
    /// `127.0.0.1:PORT`.
    pub host: String,
    /// Stop and restart it for an outage. Content and tokens survive.
    pub server: Server,
    shared: Arc<Mutex<Shared>>,
}

struct Shared {
    accounts: Accounts,
    content: Content,
    log: Vec<Request>,
    hook: Option<Hook>,
}

impl Registry {
    pub fn start(auth: Auth) -> Self {
        Self::start_with(auth, None)
    }

    pub fn start_tls(auth: Auth, ca: &Ca) -> Self {
        Self::start_with(auth, Some(ca.server().server_config()))
    }

    pub fn start_with(auth: Auth, tls: Option<ServerConfig>) -> Self {
        let (accounts, content) = (Accounts::new(auth), Content::default());
        let shared = Arc::new(Mutex::new(Shared { accounts, content, log: vec![], hook: None }));
        let server = Server::start(Router::new().fallback(handle).with_state(shared.clone()), tls);
        shared.lock().accounts.realm = format!("{}/token", server.url());
        Self { host: server.host(), server, shared }
    }

    /// `name` with this registry's host in front.
    pub fn reference(&self, name: &str) -> String {
        format!("{}/{name}", self.host)
    }

    /// Stores `manifest` as `repository:tag`, or untagged under a bare `repository`.
    /// Returns the full reference, by tag if there is one and otherwise by digest.
    pub fn push(&self, name: &str, manifest: &Manifest) -> String {
        let content = &mut self.shared.lock().content;
        let Some((repository, tag)) = name.split_once(':') else {
            content.store(name, manifest);
            return self.reference(&format!("{name}@{}", manifest.digest()));
        };
        content.store(repository, manifest);
        content.tag(repository, tag, &manifest.digest());
        self.reference(name)
    }

    /// As [`Registry::push`], and lets each of `users` read the repository.
    pub fn push_for(&self, users: &[&str], name: &str, manifest: &Manifest) -> String {
        let repository = name.split(':').next().unwrap();
        users.iter().for_each(|user| self.allow(user, repository));
        self.push(name, manifest)
    }

    /// Stores `manifest` once, under many tags.
    pub fn push_tags(
        &self,
        repository: &str,
        tags: impl IntoIterator<Item = impl AsRef<str>>,
        manifest: &Manifest,
    ) {
        let (content, digest) = (&mut self.shared.lock().content, manifest.digest());
        content.store(repository, manifest);
        tags.into_iter().for_each(|tag| content.tag(repository, tag.as_ref(), &digest));
    }

    pub fn delete_tag(&self, repository: &str, tag: &str) {
        self.shared.lock().content.untag(repository, tag);
    }

    /// The most tags in one page, whatever `n` asks for. At first 1,000.
    pub fn set_page_size(&self, tags: usize) {
        self.shared.lock().content.page_size = tags;
    }

    /// Makes the referrers API answer 404, as registries before OCI 1.1 do.
    pub fn disable_referrers_api(&self) {
        self.shared.lock().content.referrers_api = false;
    }

    /// Lets `user` read `repository`. A new user gets [`password`].
    pub fn allow(&self, user: &str, repository: &str) {
        let accounts = &mut self.shared.lock().accounts;
        accounts.passwords.entry(user.into()).or_insert_with(|| password(user));
        accounts.readers.insert((user.into(), repository.into()));
    }

    /// Takes effect at once, also for tokens already issued.
    pub fn revoke(&self, user: &str, repository: &str) {
        self.shared.lock().accounts.readers.remove(&(user.into(), repository.into()));
    }

    /// Lets everyone read `repository`. A wrong password is still refused.
    pub fn make_public(&self, repository: &str) {
        self.shared.lock().accounts.public.insert(repository.into());
    }

    pub fn set_password(&self, user: &str, password: &str) {
        self.shared.lock().accounts.passwords.insert(user.into(), password.into());
    }

    /// Names another token server in challenges.
    pub fn set_realm(&self, url: &str) {
        self.shared.lock().accounts.realm = url.into();
    }

    /// The `expires_in` of new tokens, at first 300. Only [`Registry::expire_tokens`] ends one.
    pub fn set_token_lifetime(&self, seconds: u64) {
        self.shared.lock().accounts.token_lifetime = seconds;
    }

    pub fn expire_tokens(&self) {
        self.shared.lock().accounts.expire_tokens();
    }

    /// Whether this `Authorization` header holds one of its tokens.
    pub fn has_issued(&self, authorization: &str) -> bool {
        self.shared.lock().accounts.has_issued(authorization.trim_start_matches("Bearer "))
    }

    /// A bearer token for one repository, as a Docker config's `registrytoken` holds.
    pub fn registry_token(&self, user: &str, repository: &str) -> String {
        self.shared.lock().accounts.issue(Some(user), Some(repository))
    }

    /// An OAuth2 refresh token, as a Docker config's `identitytoken` holds.
    pub fn identity_token(&self, user: &str) -> String {
        let token = format!("refresh-{:032x}", fastrand::u128(..));
        self.shared.lock().accounts.refresh_tokens.insert(token.clone(), user.into());
        token
    }

    /// A Docker config for this registry with `user`'s current password.
    pub fn docker_config(&self, user: &str) -> String {
        let known = self.shared.lock().accounts.passwords.get(user).cloned();
        docker_config(&self.host, user, &known.unwrap_or_else(|| password(user)))
    }

    /// An inline identity that holds [`Registry::docker_config`].
    pub fn login(&self, user: &str) -> Identity {
        inline(self.docker_config(user))
    }

    /// The requests so far, in order of arrival, including any that a hook still holds.
    pub fn requests(&self) -> Vec<Request> {
        self.shared.lock().log.clone()
    }

    /// As [`Registry::requests`], and empties the log.
    pub fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.shared.lock().log)
    }

    pub fn count(&self, filter: impl Fn(&Request) -> bool) -> usize {
        self.shared.lock().log.iter().filter(|request| filter(request)).count()
    }

    /// Passes each request and its normal response to `hook`, which may delay, change or replace
    /// the response. Takes the place of any earlier hook.
    pub fn hook<F>(&self, hook: impl Fn(Request, Response) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Response> + Send + 'static,
    {
        self.shared.lock().hook =
            Some(Arc::new(move |request, response| Box::pin(hook(request, response))));
    }

    pub fn clear_hook(&self) {
        self.shared.lock().hook = None;
    }

    /// A hook that replaces the response wherever `reply` gives one.
    pub fn replace<R: IntoResponse>(
        &self,
        reply: impl Fn(&Request) -> Option<R> + Send + Sync + 'static,
    ) {
        self.hook(move |request, normal| {
            std::future::ready(reply(&request).map_or(normal, R::into_response))
        });
    }

    /// A hook that answers everything with `status`.
    pub fn fail_with(&self, status: u16) {
        self.replace(move |_| StatusCode::from_u16(status).ok());
    }

    /// A hook that holds back the response to each matching request until the gate opens.
    pub fn hold(&self, filter: impl Fn(&Request) -> bool + Send + Sync + 'static) -> Gate {
        let (closed, opened) = watch::channel(());
        let held = Arc::new(Mutex::new(0));
        let gate = Gate { _closed: closed, held: held.clone() };
        self.hook(move |request, response| {
            let (matches, mut opened) = (filter(&request), opened.clone());
            *held.lock() += usize::from(matches);
            async move {
                if matches {
                    opened.changed().await.unwrap_err();
                }
                response
            }
        });
        gate
    }
}

/// See [`Registry::hold`]. Opens when dropped.
#[must_use]
pub struct Gate {
    _closed: watch::Sender<()>,
    held: Arc<Mutex<usize>>,
}

impl Gate {
    /// Waits until this many requests have arrived at the gate.
    pub async fn reached_by(&self, requests: usize) {
        until("requests to reach the gate", async || *self.held.lock() >= requests).await;
    }

    pub fn open(self) {}
}

async fn handle(
    State(shared): State<Arc<Mutex<Shared>>>,
    parts: http::request::Parts,
    body: bytes::Bytes,
) -> Response {
    let mut request = Request::parse(parts, &body);
    let (response, hook) = {
        let shared = &mut *shared.lock();
        let response = shared.accounts.intercept(&mut request);
        let response = response.unwrap_or_else(|| shared.content.respond(&request));
        request.status = response.status().as_u16();
        shared.log.push(request.clone());
        (response, shared.hook.clone())
    };
    match hook {
        Some(hook) => hook(request, response).await,
        None => response,
    }
}

fn error(status: StatusCode, code: &str) -> Response {
    let body = json!({"errors": [{"code": code, "message": code.to_lowercase()}]});
    (status, Json(body)).into_response()
}
