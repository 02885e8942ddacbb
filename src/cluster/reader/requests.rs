//! Single requests to the API server: reads by name, reviews and tokens.

use std::{sync::Arc, time::Duration};

use http::{Request, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use kube::{Client, core::Status};
use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};
use tokio::time::{Instant, sleep_until};

use super::breaker::CircuitBreaker;
use crate::{
    cluster::{connect::login_failure, list_watch::login_hint},
    credentials::StoreError,
    support::{excerpt, retry_after, root_cause, tls},
    sync::{Capacity, FairQueue, Priority, budget::Tenant},
};

/// Reads at once. One namespace may hold neither every permit nor that many large Secrets.
const CONCURRENCY: Capacity = Capacity::new(64, 16);
/// etcd stores no larger object.
const MAX_BODY: usize = 4 << 20;
/// A request gives up rather than wait for longer, so that its error still names the cause.
const TIMEOUT: Duration = Duration::from_secs(4);
const PAUSES: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(60));

/// Sends single requests, and holds what they all share.
pub struct Requests {
    client: Client,
    reads: Arc<FairQueue<Tenant>>,
    /// The API server sheds load by user, so its `Retry-After` holds for every request.
    paused_until: Mutex<Instant>,
    pub breaker: Arc<CircuitBreaker>,
}

impl Requests {
    pub fn new(client: Client) -> Arc<Self> {
        Arc::new(Self {
            client,
            reads: Arc::new(FairQueue::new(CONCURRENCY)),
            paused_until: Mutex::new(Instant::now()),
            breaker: Arc::default(),
        })
    }

    /// `None` if there is no such object.
    pub async fn get<T: DeserializeOwned>(
        &self,
        namespace: &str,
        path: &str,
    ) -> Result<Option<T>, StoreError> {
        let _permit = self.reads.acquire(Tenant::of(namespace), Priority::Foreground).await;
        self.send(Request::get(path).body(Vec::new())).await
    }

    /// Its callers limit their own number.
    pub async fn create<T: Serialize + DeserializeOwned>(
        &self,
        path: &str,
        object: &T,
    ) -> Result<Option<T>, StoreError> {
        let body = serde_json::to_vec(object).map_err(|error| unavailable(&error))?;
        let request = Request::post(path).header(header::CONTENT_TYPE, "application/json");
        self.send(request.body(body)).await
    }

    async fn send<T: DeserializeOwned>(
        &self,
        request: http::Result<Request<Vec<u8>>>,
    ) -> Result<Option<T>, StoreError> {
        let request = request.map_err(|error| unavailable(&error))?;
        let give_up_at = Instant::now() + TIMEOUT;
        loop {
            let paused_until = *self.paused_until.lock();
            if paused_until > give_up_at {
                let cause = "it is overloaded, and asked the daemon to wait (Retry-After)";
                return Err(StoreError::Unavailable(cause.to_owned()));
            }
            if paused_until > Instant::now() {
                sleep_until(paused_until).await;
            }
            let response = self.client.send(request.clone().map(Into::into)).await;
            let (head, body) = response.map_err(|error| unavailable(&error))?.into_parts();
            let body = Limited::new(body, MAX_BODY).collect().await;
            let body = body.map_err(|error| unavailable(&*error))?.to_bytes();
            let Some(pause) = pause(&head) else {
                self.breaker.close();
                return decode(head.status, &body);
            };
            let mut paused_until = self.paused_until.lock();
            *paused_until = (Instant::now() + pause).max(*paused_until);
            self.breaker.open_until(*paused_until);
        }
    }
}

/// How a request ended, as its metric says.
pub fn outcome_label<T>(answer: &Result<Option<T>, StoreError>) -> &'static str {
    match answer {
        Ok(Some(_)) => "ok",
        Ok(None) => "missing",
        Err(StoreError::Forbidden) => "forbidden",
        Err(StoreError::Unavailable(_)) => "error",
    }
}

/// As client-go, which also obeys the header on a server error.
fn pause(head: &http::response::Parts) -> Option<Duration> {
    let asked = retry_after(&head.headers);
    let is_told = head.status == StatusCode::TOO_MANY_REQUESTS
        || (head.status.is_server_error() && asked.is_some());
    if is_told { Some(asked.unwrap_or_default().clamp(PAUSES.0, PAUSES.1)) } else { None }
}

/// Only the API server's own 403 or 404 is an answer. A proxy's page is an outage.
fn decode<T: DeserializeOwned>(code: StatusCode, body: &[u8]) -> Result<Option<T>, StoreError> {
    if code.is_success() {
        // The decoder's message may quote a Secret.
        let undecodable = |_| StoreError::Unavailable("its reply could not be decoded".to_owned());
        return serde_json::from_slice(body).map(Some).map_err(undecodable);
    }
    let status = serde_json::from_slice::<Status>(body).unwrap_or_default();
    match (code.as_u16(), status.code) {
        (404, 404) => Ok(None),
        (403, 403) => Err(StoreError::Forbidden),
        (number, _) => {
            let answer = format!("it answered {number} {}", excerpt(&status.reason));
            Err(StoreError::Unavailable(format!("{}{}", answer.trim_end(), login_hint(code))))
        }
    }
}

fn unavailable(error: &(dyn std::error::Error + 'static)) -> StoreError {
    let cause = login_failure(error).or_else(|| tls::explain(error));
    StoreError::Unavailable(cause.unwrap_or_else(|| root_cause(error)))
}
