//! A shorter way through `GetImageConfig`, for a request that comes in one frame, as most do.
//!
//! tonic sets up a stream each way even for one message, which is a good part of a hit's cost.
//! Any other request is left to it, so it alone enforces limits and reports malformed ones.

use std::{
    convert::Infallible,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use futures::{FutureExt, StreamExt, TryFutureExt, future::BoxFuture, stream};
use http::{Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, BodyStream, StreamBody};
use prost::Message;
use tonic::Status;

use super::{
    Service,
    reply::{PREFIX_BYTES, Reply, UNCOMPRESSED},
};
use crate::proto::image_metadata_service_server::{
    ImageMetadataService, ImageMetadataServiceServer,
};

const GET_IMAGE_CONFIG: &str = "/imgmeta.v1.ImageMetadataService/GetImageConfig";
/// The API server takes objects of up to 3 MiB.
const MAX_REQUEST_BYTES: usize = 4 << 20;

/// Every call of the API.
#[derive(Clone)]
pub struct Api(pub Arc<Service>);

impl<B> tower::Service<Request<B>> for Api
where
    B: http_body::Body<Data = Bytes, Error = Status> + Send + Unpin + 'static,
{
    type Response = Response<Reply>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response<Reply>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let service = self.0.clone();
        if request.uri().path() != GET_IMAGE_CONFIG
            || request.headers().contains_key("grpc-encoding")
        {
            return tonic_server(service).call(request).map_ok(Reply::from_tonic).boxed();
        }
        Box::pin(async move {
            match sole_message(request.body_mut()).await {
                Ok(message) => {
                    let request = tonic::Request::from_http(request.map(|_| message));
                    let reply = service.get_image_config(request).await;
                    Ok(reply.map_or_else(Reply::error, |reply| Reply::config(reply.into_inner())))
                }
                Err(taken) => {
                    let restore = |rest| stream::iter(taken).chain(BodyStream::new(rest));
                    let request = request.map(restore).map(StreamBody::new);
                    tonic_server(service).call(request).await.map(Reply::from_tonic)
                }
            }
        })
    }
}

fn tonic_server(service: Arc<Service>) -> ImageMetadataServiceServer<Service> {
    ImageMetadataServiceServer::from_arc(service).max_decoding_message_size(MAX_REQUEST_BYTES)
}

type Taken = Result<Frame<Bytes>, Status>;

/// The message, if the first frame holds it all and nothing follows. Otherwise what was taken from `body`.
async fn sole_message<M: Message + Default>(
    body: &mut (impl http_body::Body<Data = Bytes, Error = Status> + Unpin),
) -> Result<M, Vec<Taken>> {
    let Some(first) = body.frame().await else { return Err(Vec::new()) };
    let Some(message) = data_in(&first).and_then(decode) else { return Err(vec![first]) };
    if body.is_end_stream() {
        return Ok(message);
    }
    // Some clients end the stream with an empty frame.
    match body.frame().await {
        None => Ok(message),
        Some(last) if data_in(&last).is_some_and(Bytes::is_empty) && body.is_end_stream() => {
            Ok(message)
        }
        Some(second) => Err(vec![first, second]),
    }
}

fn data_in(taken: &Taken) -> Option<&Bytes> {
    taken.as_ref().ok()?.data_ref()
}

fn decode<M: Message + Default>(data: &Bytes) -> Option<M> {
    match data.split_first_chunk::<PREFIX_BYTES>()? {
        (&[UNCOMPRESSED, length @ ..], rest)
            if u32::from_be_bytes(length) as usize == rest.len() =>
        {
            M::decode(data.slice(PREFIX_BYTES..)).ok()
        }
        _ => None,
    }
}
