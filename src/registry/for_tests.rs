//! A scripted registry at `reg.example`, for the unit tests of each part.

use std::{sync::Arc, time::Duration};

use futures::future::BoxFuture;
use http::header;
use parking_lot::Mutex;
use reqwest::{Request, Response};

use super::{
    Error, Hosts, RetryPolicy, Transport,
    auth::Authenticator,
    call::RegistryRequest,
    challenges::Challenges,
    exchange::{Exchange, HttpClient},
    limits,
    request::Requester,
    throttle::Throttles,
    tokens::BearerTokens,
};
use crate::{
    checks::candidates,
    credentials::{Login, Subject},
    image::{Endpoint, Selector},
    support::Secret,
    sync::budget::Budget,
};

pub const MAX_TOKEN_AGE: Duration = Duration::from_secs(300);

/// What the transport gives for one request.
pub type Scripted = Result<Response, Error>;

/// An exchange for `reg.example/team/app`, with a Basic login, whose requests a closure answers.
pub struct Fixture {
    pub exchange: Arc<Exchange>,
    requests: Arc<Mutex<Vec<String>>>,
}

struct Script<F>(F);

impl<F: Fn(&Request) -> Scripted + Send + Sync + 'static> Transport for Script<F> {
    fn send<'a>(&'a self, _: &'a Endpoint, request: Request) -> BoxFuture<'a, Scripted> {
        Box::pin(std::future::ready(self.0(&request)))
    }
}

impl Fixture {
    pub async fn new(answer: impl FnMut(&Request) -> Scripted + Send + 'static) -> Self {
        let requests = Arc::new(Mutex::new(Vec::new()));
        let log = requests.clone();
        let answer = Mutex::new(answer);
        let script = Script(move |request: &Request| {
            log.lock().push(format!("{} {}", request.method(), request.url().path()));
            (*answer.lock())(request)
        });
        let http = HttpClient {
            transport: Box::new(script),
            hosts: Hosts::new(Default::default(), Vec::new(), Vec::new()),
            budget: Budget::new(None),
            throttles: Throttles::new(),
            timeout: Duration::from_secs(5),
            loopback_http: false,
        };
        let config = r#"{"auths":{"reg.example":{"username":"user","password":"hunter2"}}}"#;
        let key = Secret::new("0123456789abcdef0123456789abcdef");
        let subject = Subject::Manifest(Selector::Tag("v1".into()));
        let found =
            candidates(config.into(), &key, Endpoint::default(), "reg.example/team/app", &subject)
                .await;
        let access = found.iter().next().unwrap().clone();
        Self { exchange: Arc::new(Exchange::new(Arc::new(http), access, Arc::default())), requests }
    }

    /// The method and path of each request since this was last called.
    pub fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.requests.lock())
    }

    /// A GET of the manifest `v1`.
    pub fn call(&self) -> RegistryRequest {
        RegistryRequest::get(
            self.exchange.repository_url("manifests/v1").unwrap(),
            limits::MANIFEST,
        )
    }

    pub fn authenticator(&self) -> Authenticator {
        let challenges = Challenges::new(self.exchange.clone(), Arc::default(), Arc::default());
        Authenticator::new(
            self.exchange.clone(),
            challenges,
            Arc::new(BearerTokens::new(MAX_TOKEN_AGE)),
        )
    }

    pub fn requester(&self, retry_policy: RetryPolicy) -> Requester {
        Requester::new(self.exchange.clone(), self.authenticator(), Arc::default(), retry_policy)
    }
}

pub fn login() -> Login {
    Login::Basic { username: Secret::new("user"), password: Secret::new("hunter2") }
}

pub fn respond(status: u16, headers: &[(&str, &str)], body: &str) -> Scripted {
    let mut response = http::Response::builder().status(status);
    for (name, value) in headers {
        response = response.header(*name, *value);
    }
    Ok(response.body(body.to_owned()).unwrap().into())
}

pub fn connection_refused() -> Scripted {
    Err(Error::Unreachable { host: "reg.example".into(), cause: "connection refused".into() })
}

/// Empty if the request has no such header.
pub fn authorization_of(request: &Request) -> &str {
    request.headers().get(header::AUTHORIZATION).map_or("", |value| value.to_str().unwrap())
}
