//! Single requests to the API server: reads by name, reviews and tokens.

use std::{sync::Arc, time::Duration};

use http::{Request, StatusCode, header};
use http_body_util::BodyExt;
use kube::{Client, client::Body, core::Status};
use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};
use tokio::time::{Instant, sleep_until, timeout};

use super::{
    breaker::{CircuitBreaker, Overdue},
    queue::{READ_TIMEOUT, RequestQueue, no_answer},
};
use crate::{
    cluster::{
        connect::login_failure,
        list_watch::login_hint,
        untracked::{MAX_OBJECT_BYTES, MAX_OBJECT_VALUES},
    },
    credentials::StoreError,
    support::{excerpt, json::count_values, retry_after, root_cause, tls},
    sync::{Capacity, FairQueue, Priority, budget::Tenant},
};

/// A request needs a permit to buffer more of its reply than this.
const LARGE_BODY_BYTES: usize = 64 << 10;
const LARGE_BODIES: Capacity = Capacity::new(3, 1);
/// A request gives up rather than wait out a longer pause.
const MAX_PAUSED: Duration = Duration::from_secs(4);
const PAUSES: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(60));

/// Each class has a queue of its own. The API server may answer one and not another, as it does
/// reviews while etcd is down.
#[derive(Clone, Copy)]
pub enum RequestClass {
    /// Of a Secret or ServiceAccount.
    Read,
    /// Of a known caller's token or access.
    Review,
    /// Of a token that is nobody's yet, so that a flood of bad ones shuts out no known caller.
    FirstReview,
    /// For a ServiceAccount's token.
    Token,
}

/// Sends single requests, and holds what they all share.
pub struct Requests {
    client: Client,
    /// By class.
    queues: [RequestQueue; 4],
    large_bodies: Arc<FairQueue<Tenant>>,
    /// The API server sheds load by user, so its `Retry-After` holds for every request.
    paused_until: Mutex<Instant>,
}

impl Requests {
    pub fn new(client: Client) -> Arc<Self> {
        let pending = Capacity::new(16_384, 4096);
        Arc::new(Self {
            client,
            queues: [
                RequestQueue::new(Capacity::new(64, 16), pending),
                RequestQueue::new(Capacity::new(64, 32), pending),
                // Each holds a token that a stranger may have chosen. They are shared by address.
                RequestQueue::new(Capacity::new(32, 24), Capacity::new(1024, 256)),
                RequestQueue::new(Capacity::new(64, 16), pending),
            ],
            large_bodies: Arc::new(FairQueue::new(LARGE_BODIES)),
            paused_until: Mutex::new(Instant::now()),
        })
    }

    pub fn breaker(&self, class: RequestClass) -> Arc<CircuitBreaker> {
        self.queues[class as usize].breaker.clone()
    }

    /// Whether requests of this class wait for the daemon, and not for the API server.
    pub fn is_backlogged(&self, class: RequestClass) -> bool {
        self.queues[class as usize].is_backlogged()
    }

    /// `None` if there is no such object.
    pub async fn get<T: DeserializeOwned>(
        &self,
        tenant: Tenant,
        path: &str,
        overdue: &Overdue,
    ) -> Result<Option<T>, StoreError> {
        self.get_in(RequestClass::Read, tenant, path, overdue).await
    }

    /// The same in another class's queue.
    pub async fn get_in<T: DeserializeOwned>(
        &self,
        class: RequestClass,
        tenant: Tenant,
        path: &str,
        overdue: &Overdue,
    ) -> Result<Option<T>, StoreError> {
        self.send(class, tenant, Request::get(path).body(Vec::new()), overdue).await
    }

    pub async fn create<T: Serialize + DeserializeOwned>(
        &self,
        class: RequestClass,
        tenant: Tenant,
        path: &str,
        object: T,
        overdue: &Overdue,
    ) -> Result<Option<T>, StoreError> {
        let body = serde_json::to_vec(&object).map_err(|error| unavailable(&error))?;
        drop(object);
        let request = Request::post(path).header(header::CONTENT_TYPE, "application/json");
        self.send(class, tenant, request.body(body), overdue).await
    }

    async fn send<T: DeserializeOwned>(
        &self,
        class: RequestClass,
        tenant: Tenant,
        request: http::Result<Request<Vec<u8>>>,
        overdue: &Overdue,
    ) -> Result<Option<T>, StoreError> {
        let request = request.map_err(|error| unavailable(&error))?;
        let queue = &self.queues[class as usize];
        let _permits = queue.acquire(tenant).await?;
        let give_up_at = Instant::now() + MAX_PAUSED;
        loop {
            let paused_until = *self.paused_until.lock();
            if paused_until > Instant::now() {
                queue.breaker.open_until(paused_until);
                if paused_until > give_up_at {
                    let cause = "it is overloaded, and asked the daemon to wait (Retry-After)";
                    return Err(StoreError::Unavailable(cause.to_owned()));
                }
                sleep_until(paused_until).await;
            }
            // Boxed, so that a request which only waits for its turn is small.
            let reply = Box::pin(self.client.send(request.clone().map(Into::into)));
            let response = queue.await_reply(reply, overdue).await?;
            let (head, body) = response.map_err(|error| unavailable(&error))?.into_parts();
            let Some(pause) = pause(&head) else {
                queue.breaker.close();
                return decode(head.status, &self.read_body(tenant, body).await?);
            };
            let mut paused_until = self.paused_until.lock();
            *paused_until = (Instant::now() + pause).max(*paused_until);
        }
    }

    async fn read_body(&self, tenant: Tenant, mut body: Body) -> Result<Vec<u8>, StoreError> {
        let mut bytes = Vec::new();
        let mut permit = None;
        let mut time_left = READ_TIMEOUT;
        loop {
            let began = Instant::now();
            let frame = timeout(time_left, body.frame()).await.map_err(|_| no_answer())?;
            time_left = time_left.saturating_sub(began.elapsed());
            let Some(frame) = frame else { return Ok(bytes) };
            let chunk = frame.map_err(|error| unavailable(&error))?.into_data().unwrap_or_default();
            let length = bytes.len() + chunk.len();
            if length > MAX_OBJECT_BYTES {
                return Err(too_large());
            }
            if length > LARGE_BODY_BYTES && permit.is_none() {
                permit = Some(self.large_bodies.acquire(tenant, Priority::Foreground).await);
            }
            bytes.extend_from_slice(&chunk);
        }
    }
}

/// How a request ended, as its metric says.
pub fn outcome_label<T>(answer: &Result<Option<T>, StoreError>) -> &'static str {
    match answer {
        Ok(Some(_)) => "ok",
        Ok(None) => "missing",
        Err(StoreError::Forbidden) => "forbidden",
        Err(StoreError::Unavailable(_) | StoreError::TooLarge(_)) => "error",
        Err(StoreError::Overloaded(_)) => "overloaded",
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
    if count_values(body) > MAX_OBJECT_VALUES {
        return Err(too_large());
    }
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

fn too_large() -> StoreError {
    StoreError::TooLarge(format!(
        "it exceeds the limit of {} MiB or {MAX_OBJECT_VALUES} values",
        MAX_OBJECT_BYTES >> 20
    ))
}

fn unavailable(error: &(dyn std::error::Error + 'static)) -> StoreError {
    let cause = login_failure(error).or_else(|| tls::explain(error));
    StoreError::Unavailable(cause.unwrap_or_else(|| root_cause(error)))
}
