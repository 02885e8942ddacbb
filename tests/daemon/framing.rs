//! A request means the same however it is cut into HTTP/2 frames.

use bytes::Bytes;
use futures::{StreamExt, stream};
use http::HeaderMap;
use http_body::Frame;
use http_body_util::{BodyExt, Full, StreamBody};
use prost::Message;
use tonic::{Code, Status, body::Body};
use tower::ServiceExt;

use crate::support::{api::*, *};

#[derive(Debug, PartialEq)]
struct Reply {
    headers: HeaderMap,
    trailers: Option<HeaderMap>,
    message: Option<GetImageConfigResponse>,
}

impl Reply {
    fn code(&self) -> Code {
        Status::from_header_map(self.trailers.as_ref().unwrap_or(&self.headers)).unwrap().code()
    }
}

async fn send(daemon: &Daemon, body: Body) -> Reply {
    let request = http::Request::post("/imgmeta.v1.ImageMetadataService/GetImageConfig")
        .header("content-type", "application/grpc")
        .body(body);
    let reply = in_time("a reply", daemon.channel().oneshot(request.unwrap())).await.unwrap();
    let (head, body) = reply.into_parts();
    let body = body.collect().await.unwrap();
    let (trailers, data) = (body.trailers().cloned(), body.to_bytes());
    let message = data.get(5..).map(|message| {
        assert_eq!(data, prefixed(message));
        GetImageConfigResponse::decode(message).unwrap()
    });
    Reply { headers: head.headers, trailers, message }
}

/// One frame, which also ends the stream.
fn whole(data: &[u8]) -> Body {
    Body::new(Full::new(Bytes::copy_from_slice(data)))
}

/// A frame for each piece, then an empty one that ends the stream.
fn in_frames(pieces: &[&[u8]]) -> Body {
    let frames = pieces.iter().map(|piece| Frame::data(Bytes::copy_from_slice(piece)));
    Body::new(StreamBody::new(stream::iter(Vec::from_iter(frames)).map(Ok::<_, Status>)))
}

fn prefixed(message: &[u8]) -> Vec<u8> {
    [&[0][..], &(message.len() as u32).to_be_bytes(), message].concat()
}

fn request_for(image: &str) -> Vec<u8> {
    prefixed(&GetImageConfigRequest::new(image, &anonymous()).encode_to_vec())
}

#[tokio::test]
async fn answers_and_errors_do_not_depend_on_the_frames() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), Daemon::start(&[]).await);
    let image = registry.push("app:v1", &Manifest::multi_platform("/app"));
    daemon.config(&image, &anonymous()).await.unwrap();
    let good = request_for(&image);

    for (request, code) in [
        (good.clone(), Code::Ok),
        (request_for("NOT AN IMAGE"), Code::InvalidArgument),
        (prefixed(b"\xff\xff\xff"), Code::Internal),
        (good[..good.len() - 1].to_vec(), Code::Internal),
        // Flagged as compressed.
        ([&[1], &good[1..]].concat(), Code::Internal),
    ] {
        let expected = send(&daemon, in_frames(&[&request[..3], &request[3..]])).await;
        assert_eq!(expected.code(), code);
        assert_eq!(send(&daemon, whole(&request)).await, expected);
        assert_eq!(send(&daemon, in_frames(&[&request])).await, expected);
    }
}

#[tokio::test]
async fn a_request_with_no_message_or_with_rubbish_after_it_is_refused() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), Daemon::start(&[]).await);
    let good = request_for(&registry.push("app:v1", &Manifest::image("/app")));
    let rubbish = prefixed(b"\xff\xff\xff");

    for body in
        [Body::empty(), whole(&[&good[..], &rubbish].concat()), in_frames(&[&good, &rubbish])]
    {
        assert_eq!(send(&daemon, body).await.code(), Code::Internal);
    }
    assert_eq!(registry.requests().len(), 0);
}
