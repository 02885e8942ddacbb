//! Keeps a reply's memory reserved until the peer has been sent its last byte.

use http::Response;
use http_body_util::BodyExt;
use tonic::body::Body;

use crate::sync::budget::Reservation;

/// What tonic's buffer and a queued frame take besides the data.
const FRAME_BYTES: usize = 8 << 10;
/// What stays with the body however much is sent.
const STREAM_BYTES: usize = 24 << 10;

/// Each frame takes its bytes along, since h2 keeps what a peer does not read after the body is gone.
/// `guard` lasts as long as the body.
pub fn counted(
    response: Response<Body>,
    mut memory: Reservation,
    guard: impl Send + 'static,
) -> Response<Body> {
    let lasting = memory.bytes().min(STREAM_BYTES);
    response.map(|body| {
        Body::new(body.map_frame(move |frame| {
            let _guard = &guard;
            frame.map_data(|data| {
                // The message was reserved with the reply; a stream's later ones were not.
                let bytes = data.len() + FRAME_BYTES;
                let mut own = memory.split_off(bytes.min(memory.bytes().saturating_sub(lasting)));
                own.record(bytes - own.bytes());
                own.attach(data)
            })
        }))
    })
}
