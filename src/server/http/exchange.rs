//! A request whose body is read only once its caller is known and its memory reserved.

use std::time::Duration;

use http::{Request, StatusCode, header::EXPECT, request::Parts};
use http_body::Body;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::time::timeout;

use super::reply::Refusal;
use crate::{
    api::{Call, Caller},
    image::Reason,
};

const TIMEOUT: Duration = Duration::from_secs(10);
/// How long the rest of a refused request is read and dropped.
const LINGER: Duration = Duration::from_secs(2);

pub struct Exchange {
    pub head: Parts,
    pub caller: Caller,
    body: Incoming,
    is_read: bool,
}

impl Exchange {
    pub fn new(request: Request<Incoming>, caller: Caller) -> Self {
        let (head, body) = request.into_parts();
        Self { head, caller, body, is_read: false }
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.head.headers.get(name)?.to_str().ok()
    }

    pub fn parameter(&self, name: &str) -> Option<String> {
        let mut pairs = url::form_urlencoded::parse(self.head.uri.query()?.as_bytes());
        pairs.find(|(key, _)| key == name).map(|(_, value)| value.into_owned())
    }

    /// How long the caller will wait, as the API server says it: `?timeout=10s`.
    pub fn timeout_or(&self, default: Duration) -> Result<Duration, Refusal> {
        let Some(text) = self.parameter("timeout") else { return Ok(default) };
        humantime::parse_duration(&text).map_err(|_| Refusal::invalid("timeout must be like 3s"))
    }

    /// Without a call, the caller must bound how many bodies it reads at once.
    pub async fn read(
        &mut self,
        call: Option<&Call>,
        limit_mib: usize,
    ) -> Result<Vec<u8>, Refusal> {
        let too_large = || {
            let why = format!("the request exceeds the limit of {limit_mib} MiB");
            Refusal::of(StatusCode::PAYLOAD_TOO_LARGE, Reason::TooLarge.because(why))
        };
        let (limit, stated) = (limit_mib << 20, self.body.size_hint().lower());
        let stated = usize::try_from(stated).ok().filter(|bytes| *bytes <= limit);
        let stated = stated.ok_or_else(too_large)?;
        let mut bytes = Vec::new();
        let read = async {
            make_room(&mut bytes, stated, call).await?;
            while let Some(frame) = self.body.frame().await {
                let frame = frame.map_err(|_| Refusal::invalid("the request was cut short"))?;
                let Some(data) = frame.data_ref() else { continue };
                let needed = bytes.len() + data.len();
                if needed > limit {
                    return Err(too_large());
                }
                if needed > bytes.capacity() {
                    make_room(&mut bytes, needed.next_power_of_two().min(limit), call).await?;
                }
                bytes.extend_from_slice(data);
            }
            Ok(())
        };
        let late = |_| {
            let why = format!("the request did not arrive within the limit of {TIMEOUT:?}");
            Refusal::new(StatusCode::REQUEST_TIMEOUT, &why)
        };
        timeout(TIMEOUT, read).await.map_err(late)??;
        self.is_read = true;
        Ok(bytes)
    }

    /// The first bytes of a body that `read` found too large, if its length was stated.
    pub async fn read_start(&mut self, length: usize) -> Vec<u8> {
        let mut start = Vec::new();
        let read = async {
            while start.len() < length
                && let Some(Ok(frame)) = self.body.frame().await
            {
                start.extend(frame.data_ref().into_iter().flatten().take(length));
            }
        };
        _ = timeout(LINGER, read).await;
        start
    }

    /// A client that is still sending would see a reset in place of the reason for its refusal.
    pub async fn finish(&mut self) {
        if !self.is_read && !self.head.headers.contains_key(EXPECT) {
            let discard = async { while let Some(Ok(_)) = self.body.frame().await {} };
            _ = Box::pin(timeout(LINGER, discard)).await;
        }
    }
}

async fn make_room(bytes: &mut Vec<u8>, total: usize, call: Option<&Call>) -> Result<(), Refusal> {
    if let Some(call) = call {
        call.reserve_request(total - bytes.capacity()).await?;
    }
    bytes.reserve_exact(total - bytes.len());
    Ok(())
}
