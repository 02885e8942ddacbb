//! A token service that logs its calls and can be made to fail.

use std::{collections::BTreeMap, sync::Arc};

use axum::{Router, response::IntoResponse};
use bytes::Bytes;
use http::{StatusCode, request::Parts};
use parking_lot::Mutex;
use rustls::ServerConfig;
use url::form_urlencoded;

use crate::support::Server;

#[derive(Clone, Debug)]
pub struct Call {
    head: Parts,
    /// From the query and from a form or JSON body.
    fields: BTreeMap<String, String>,
}

impl Call {
    fn new(head: Parts, body: Bytes) -> Self {
        let form = |bytes| form_urlencoded::parse(bytes).into_owned().collect::<BTreeMap<_, _>>();
        let mut fields = form(head.uri.query().unwrap_or_default().as_bytes());
        match serde_json::from_slice::<BTreeMap<String, serde_json::Value>>(&body) {
            Ok(json) => fields.extend(json.into_iter().map(|(name, value)| {
                (name, value.as_str().map_or_else(|| value.to_string(), Into::into))
            })),
            Err(_) => fields.extend(form(&body)),
        }
        Self { head, fields }
    }

    /// Such as `POST /token`.
    pub fn line(&self) -> String {
        format!("{} {}", self.head.method, self.head.uri.path())
    }

    /// Empty if absent.
    pub fn header(&self, name: &str) -> &str {
        self.head.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    /// Empty if absent.
    pub fn field(&self, name: &str) -> &str {
        self.fields.get(name).map_or("", String::as_str)
    }
}

pub struct Service {
    pub server: Server,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    calls: Vec<Call>,
    failure: Option<(StatusCode, String)>,
}

impl Service {
    /// `reply` asserts what the real service demands. Its panic shows as a dropped connection.
    pub fn start<R: IntoResponse>(
        tls: Option<ServerConfig>,
        reply: impl Fn(&Call) -> R + Send + Sync + 'static,
    ) -> Self {
        let (state, reply) = (Arc::<Mutex<State>>::default(), Arc::new(reply));
        let shared = state.clone();
        let handler = move |head, body| {
            let (call, mut state) = (Call::new(head, body), shared.lock());
            state.calls.push(call.clone());
            std::future::ready(match state.failure.clone() {
                Some(failure) => failure.into_response(),
                None => reply(&call).into_response(),
            })
        };
        Self { server: Server::start(Router::new().fallback(handler), tls), state }
    }

    pub fn calls(&self) -> Vec<Call> {
        self.state.lock().calls.clone()
    }

    #[track_caller]
    pub fn last_call(&self) -> Call {
        self.calls().pop().expect("a call")
    }

    pub fn fail_with(&self, status: u16, body: impl ToString) {
        self.state.lock().failure = Some((StatusCode::from_u16(status).unwrap(), body.to_string()));
    }
}
