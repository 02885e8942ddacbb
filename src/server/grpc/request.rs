//! Reserves memory for a request before tonic reads it.

use bytes::Bytes;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use http_body::Frame;
use http_body_util::{BodyExt, Limited, StreamBody};
use tonic::{Status, body::Body};

use crate::{
    api::{self, Call},
    image::Reason,
};

/// The API server takes objects of up to 3 MiB.
pub const MAX_REQUEST_BYTES: usize = 4 << 20;
/// A flag, then the message's length.
const PREFIX_BYTES: usize = 5;

/// The same body, cut off after its first message, which is all that any call of the API takes.
pub async fn reserved(
    call: &Call,
    path: &str,
    body: impl http_body::Body<Data = Bytes, Error = Status> + Send + Unpin + 'static,
) -> Result<Body, Status> {
    let mut rest = body.into_data_stream();
    let mut start = match rest.try_next().now_or_never() {
        Some(first) => first?.unwrap_or_default(),
        None => Bytes::new(),
    };
    // The length usually comes with the head. A call that has to wait for it counts meanwhile.
    if start.len() < PREFIX_BYTES {
        call.reserve_request(0).await?;
    }
    while start.len() < PREFIX_BYTES
        && let Some(more) = rest.try_next().await?
    {
        start = if start.is_empty() { more } else { [start, more].concat().into() };
    }
    let length = match start.first_chunk::<PREFIX_BYTES>() {
        Some([_, length @ ..]) => u32::from_be_bytes(*length) as usize,
        None => 0,
    };
    if length > MAX_REQUEST_BYTES {
        let failure = Reason::TooLarge.because("the request exceeds the limit of 4 MiB");
        api::report(&failure);
        return Err(failure.into());
    }
    call.reserve_request(length).await?;
    if length > api::SMALL_REQUEST_BYTES {
        let mut whole = Vec::with_capacity(PREFIX_BYTES + length);
        whole.extend_from_slice(&start);
        while whole.len() < PREFIX_BYTES + length
            && let Some(more) = rest.try_next().await?
        {
            whole.extend_from_slice(&more);
        }
        // One that was cut short is never decoded.
        if let Some(message) = whole.get(PREFIX_BYTES..PREFIX_BYTES + length) {
            call.reserve_protobuf(path, message).await?;
        }
        start = whole.into();
    }

    let frames = stream::iter([Ok(start)]).chain(rest).map_ok(Frame::data);
    let limited = Limited::new(StreamBody::new(frames), PREFIX_BYTES + length);
    Ok(Body::new(limited.map_err(|error| match Status::try_from_error(error) {
        Ok(status) => status,
        Err(_) => Status::internal("the request goes on after its message"),
    })))
}
