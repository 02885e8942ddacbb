//! Peer (c): a bare tonic server that answers each unary call from a map of bytes to bytes.
//!
//! It decodes nothing. It fills the map from the imgmeta at the address that it is given, so both
//! send the same replies.

use std::{collections::HashMap, convert::Infallible, error::Error, sync::Arc};

use bytes::{Buf, BufMut, Bytes};
use http::uri::PathAndQuery;
use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::RwLock;
use tokio::net::TcpListener;
use tonic::{
    Request, Response, Status,
    codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder},
    transport::{Channel, Endpoint},
};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Takes a message's bytes as they are.
struct Raw;

impl Codec for Raw {
    type Encode = Bytes;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Raw {
    type Item = Bytes;
    type Error = Status;

    fn encode(&mut self, message: Bytes, buffer: &mut EncodeBuf) -> Result<(), Status> {
        buffer.put_slice(&message);
        Ok(())
    }
}

impl Decoder for Raw {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf) -> Result<Option<Bytes>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining())))
    }
}

struct Replies {
    upstream: Channel,
    by_request: RwLock<HashMap<Vec<u8>, Bytes>>,
}

impl Replies {
    async fn to(&self, method: PathAndQuery, request: Bytes) -> Result<Response<Bytes>, Status> {
        if let Some(reply) = self.by_request.read().get(&*request) {
            return Ok(Response::new(reply.clone()));
        }
        let mut client = tonic::client::Grpc::new(self.upstream.clone());
        client.ready().await.map_err(|error| Status::unavailable(error.to_string()))?;
        let reply = client.unary(Request::new(request.clone()), method, Raw).await?.into_inner();
        self.by_request.write().insert(request.to_vec(), Bytes::copy_from_slice(&reply));
        Ok(Response::new(reply))
    }
}

async fn answer(
    replies: Arc<Replies>,
    call: http::Request<Incoming>,
) -> Result<http::Response<tonic::body::Body>, Infallible> {
    let method = call.uri().path_and_query().cloned().unwrap_or(PathAndQuery::from_static("/"));
    let service = tower::service_fn(|request: Request<Bytes>| {
        replies.to(method.clone(), request.into_inner())
    });
    Ok(tonic::server::Grpc::new(Raw).unary(service, call).await)
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let address = std::env::args().nth(1).ok_or("usage: floor UPSTREAM")?;
    let upstream = Endpoint::from_shared(format!("http://{address}"))?.connect_lazy();
    let replies = Arc::new(Replies { upstream, by_request: RwLock::default() });
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    println!("{}", listener.local_addr()?);
    loop {
        let (socket, _) = listener.accept().await?;
        socket.set_nodelay(true)?;
        let replies = replies.clone();
        let calls = service_fn(move |call| answer(replies.clone(), call));
        let server = http2::Builder::new(TokioExecutor::new());
        tokio::spawn(server.serve_connection(TokioIo::new(socket), calls));
    }
}
