//! A request's body, which is read only once its caller is known and its memory reserved.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use axum::{body::Body, extract::Request};
use bytes::Bytes;
use http::{StatusCode, header::EXPECT};
use http_body::{Body as HttpBody, Frame, SizeHint};
use http_body_util::BodyExt;
use parking_lot::Mutex;
use tokio::time::timeout;

use super::reply::HttpError;
use crate::api::{Call, Caller};

const TIMEOUT: Duration = Duration::from_secs(10);
/// How long the rest of a refused request is read and dropped.
const LINGER: Duration = Duration::from_secs(2);

/// Who answers for a body's memory.
#[derive(Clone, Copy)]
enum Payer<'a> {
    Budget(&'a Call),
    Connection(&'a Caller),
}

pub async fn read(body: &mut Body, call: &Call, limit_mib: usize) -> Result<Vec<u8>, HttpError> {
    read_for(Payer::Budget(call), body, limit_mib).await
}

/// For a body that is itself its sender's proof, such as a signed one. It counts against its
/// connection as it arrives, so one that stalls holds next to nothing, and gives way in the end.
pub async fn read_unproven(
    body: &mut Body,
    caller: &Caller,
    limit_mib: usize,
) -> Result<Vec<u8>, HttpError> {
    read_for(Payer::Connection(caller), body, limit_mib).await
}

async fn read_for(
    payer: Payer<'_>,
    body: &mut Body,
    limit_mib: usize,
) -> Result<Vec<u8>, HttpError> {
    let too_large =
        || HttpError::too_large(format!("the request exceeds the limit of {limit_mib} MiB"));
    let limit = limit_mib << 20;
    let stated = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX);
    if stated > limit {
        return Err(too_large());
    }
    let mut bytes = Vec::new();
    let read = async {
        if let Payer::Budget(_) = payer {
            grow_to(&mut bytes, stated, payer).await?;
        }
        while let Some(frame) = body.frame().await {
            let frame = frame.map_err(|_| HttpError::invalid("the request was cut short"))?;
            let Some(data) = frame.data_ref() else { continue };
            let needed = bytes.len() + data.len();
            if needed > limit {
                return Err(too_large());
            }
            if needed > bytes.capacity() {
                grow_to(&mut bytes, needed.next_power_of_two().min(limit), payer).await?;
            }
            bytes.extend_from_slice(data);
        }
        Ok(())
    };
    let late = |_| {
        let why = format!("the request did not arrive within the limit of {TIMEOUT:?}");
        HttpError::new(StatusCode::REQUEST_TIMEOUT, &why)
    };
    timeout(TIMEOUT, read).await.map_err(late)??;
    Ok(bytes)
}

async fn grow_to(bytes: &mut Vec<u8>, total: usize, payer: Payer<'_>) -> Result<(), HttpError> {
    match payer {
        Payer::Budget(call) => call.reserve_request(total).await?,
        Payer::Connection(caller) => caller.hold(total - bytes.capacity()),
    }
    bytes.reserve_exact(total - bytes.len());
    Ok(())
}

/// The first bytes of a body that [`read`] found too large, if its length was stated.
pub async fn read_start(body: &mut Body, length: usize) -> Vec<u8> {
    let mut start = Vec::new();
    let read = async {
        while start.len() < length
            && let Some(Ok(frame)) = body.frame().await
        {
            start.extend(frame.data_ref().into_iter().flatten().take(length));
        }
    };
    _ = timeout(LINGER, read).await;
    start
}

/// What is left of a body, which outlasts the handler that it was given to. `None` once it has ended.
#[derive(Clone, Default)]
pub struct Unread(Arc<Mutex<Option<Body>>>);

/// The same request, and a handle on what its handler does not read.
pub fn keep_unread(request: Request) -> (Request, Unread) {
    // Such a client sends nothing until it is asked to, which a read would do.
    if request.headers().contains_key(EXPECT) {
        return (request, Unread::default());
    }
    let (head, body) = request.into_parts();
    let unread = Unread(Arc::new(Mutex::new(Some(body))));
    (Request::from_parts(head, Body::new(unread.clone())), unread)
}

impl Unread {
    /// A client that is still sending would see a reset in place of the reason for its refusal.
    pub async fn discard(mut self) {
        let discard = async { while let Some(Ok(_)) = self.frame().await {} };
        _ = timeout(LINGER, discard).await;
    }
}

impl HttpBody for Unread {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let mut rest = self.0.lock();
        let Some(body) = rest.as_mut() else { return Poll::Ready(None) };
        let frame = ready!(Pin::new(body).poll_frame(cx));
        if frame.is_none() {
            *rest = None;
        }
        Poll::Ready(frame)
    }

    fn size_hint(&self) -> SizeHint {
        self.0.lock().as_ref().map_or(SizeHint::with_exact(0), HttpBody::size_hint)
    }
}
