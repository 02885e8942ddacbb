//! Keeps a reply's memory reserved until the peer has been sent its last byte.

use http::Response;
use http_body_util::BodyExt;
use tonic::body::Body;

use crate::api::ReplyMemory;

pub fn counted(response: Response<Body>, mut memory: ReplyMemory) -> Response<Body> {
    response.map(|body| {
        Body::new(body.map_frame(move |frame| frame.map_data(|data| memory.attach(data))))
    })
}
