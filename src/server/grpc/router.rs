//! Sends each request to its service, shedding load so that no kind of call crowds out another.

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use bytes::Bytes;
use futures::FutureExt;
use http::{HeaderMap, Request, Response, StatusCode};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tonic::{Status, body::Body, server::NamedService, service::Routes};
use tonic_health::{
    pb::health_server::HealthServer,
    server::{HealthReporter, HealthService},
};
use tower::{BoxError, Service};

use super::{
    reply,
    request::{self, MAX_REQUEST_BYTES},
};
use crate::{
    api::{
        self, Api, Caller, CallerPolicy, Overhead, Proof, ReplyMemory,
        push::{REPLICA_HEADER, REPLICA_PATH},
    },
    image::{Failure, Reason},
    proto::{DESCRIPTORS, image_metadata_service_server::ImageMetadataServiceServer},
    server::body_timeout::{BodyTimeout, until_idle},
    sync::budget::Reservation,
};

type Health = HealthServer<HealthService>;

pub const SERVICE_NAME: &str = ImageMetadataServiceServer::<Api>::NAME;
const HEALTH_CHECK: &str = "/grpc.health.v1.Health/Check";
/// Health watches and reflection streams. A client needs one or two.
const SIDE_STREAMS_PER_CONNECTION: usize = 64;
const MAX_SIDE_REQUEST_BYTES: usize = 4 << 10;

/// Built on first use, since most daemons are never asked.
static REFLECTION: LazyLock<Routes> = LazyLock::new(|| {
    let builder = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let build = || {
        Ok(Routes::new(builder().build_v1()?.max_decoding_message_size(MAX_SIDE_REQUEST_BYTES))
            .add_service(
                builder().build_v1alpha()?.max_decoding_message_size(MAX_SIDE_REQUEST_BYTES),
            ))
    };
    build().unwrap_or_else(|error: tonic_reflection::server::Error| {
        tracing::error!(%error, "cannot serve reflection");
        Routes::default()
    })
});

/// The services of one gRPC listener. Each connection has a copy.
#[derive(Clone)]
pub struct Router {
    api: Arc<Api>,
    callers: CallerPolicy,
    health: Health,
    side_streams: Arc<Semaphore>,
}

impl Router {
    pub fn new(api: Arc<Api>, callers: CallerPolicy, health: HealthReporter) -> Self {
        let health = HealthServer::new(HealthService::from_health_reporter(health))
            .max_decoding_message_size(MAX_SIDE_REQUEST_BYTES);
        Self { api, callers, health, side_streams: side_streams() }
    }

    /// The router for one connection, and that connection's memory.
    pub(super) fn connect(self) -> Result<(Self, Reservation), Failure> {
        let memory = self.api.reserve_connection()?;
        Ok((Self { side_streams: side_streams(), ..self }, memory))
    }

    /// `connection` is what the caller's handshake proved.
    pub fn call<B>(
        &self,
        request: Request<B>,
        connection: &Proof,
    ) -> impl Future<Output = Response<Body>> + Send + use<B>
    where
        B: http_body::Body<Data = Bytes, Error: Into<BoxError> + Send> + Send + Unpin + 'static,
    {
        let service = request.uri().path().split('/').nth(1);
        let is_health = service == Some(Health::NAME);
        let response = if service == Some(SERVICE_NAME) {
            let caller = self.callers.caller(request.headers(), connection);
            call_api(self.api.clone(), caller, request.map(BodyTimeout::new)).boxed()
        } else if request.uri().path() == REPLICA_PATH {
            hear_replica(self.api.clone(), request.into_parts().0.headers).boxed()
        } else {
            let reserved = self.reserve_side_call(request.uri().path());
            let mut health = self.health.clone();
            Box::pin(async move {
                let (memory, permit) = reserved?;
                let Ok(response) = if is_health {
                    health.call(request.map(BodyTimeout::new)).await
                } else {
                    REFLECTION.clone().call(request.map(until_idle)).await
                };
                Ok(reply::counted(response, memory, permit))
            })
        };
        response.map(|result| result.unwrap_or_else(Status::into_http))
    }

    /// Health checks have a share to themselves, so that only a flood of them can shed one.
    fn reserve_side_call(
        &self,
        path: &str,
    ) -> Result<(ReplyMemory, Option<OwnedSemaphorePermit>), Failure> {
        if path == HEALTH_CHECK {
            return Ok((self.api.reserve_overhead(Overhead::HealthChecks)?, None));
        }
        let full = |_| {
            Reason::Overloaded.because(format!(
                "this connection has the limit of {SIDE_STREAMS_PER_CONNECTION} health watches and reflection streams open"
            ))
        };
        let permit =
            self.side_streams.clone().try_acquire_owned().map_err(full).inspect_err(api::report)?;
        Ok((self.api.reserve_overhead(Overhead::SideStreams)?, Some(permit)))
    }
}

fn side_streams() -> Arc<Semaphore> {
    Arc::new(Semaphore::new(SIDE_STREAMS_PER_CONNECTION))
}

async fn call_api(
    api: Arc<Api>,
    caller: Caller,
    request: Request<impl http_body::Body<Data = Bytes, Error = Status> + Send + Unpin + 'static>,
) -> Result<Response<Body>, Status> {
    let (mut head, body) = request.into_parts();
    let call = api.begin(caller, timeout(&head.headers)).await?;
    let body = request::reserved(&call, body).await?;
    head.extensions.insert(Arc::new(call));
    let mut server =
        ImageMetadataServiceServer::from_arc(api).max_decoding_message_size(MAX_REQUEST_BYTES);
    let Ok(mut response) = server.call(Request::from_parts(head, body)).await;
    Ok(match response.extensions_mut().remove::<Arc<ReplyMemory>>().and_then(Arc::into_inner) {
        Some(memory) => reply::counted(response, memory, ()),
        None => response,
    })
}

async fn hear_replica(api: Arc<Api>, headers: HeaderMap) -> Result<Response<Body>, Status> {
    let sealed = headers.get(REPLICA_HEADER).map(|value| value.as_bytes());
    api.hear_replica(sealed.unwrap_or_default()).await?;
    let mut response = Response::new(Body::empty());
    *response.status_mut() = StatusCode::NO_CONTENT;
    Ok(response)
}

fn timeout(headers: &HeaderMap) -> Option<Duration> {
    let header = headers.get("grpc-timeout")?.to_str().ok()?;
    let (count, unit) = header.split_at_checked(header.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(count.parse().ok()?)
}
