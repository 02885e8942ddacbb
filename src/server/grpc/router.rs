//! Sends each request to its service, shedding load so that no kind of call crowds out another.

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use bytes::Bytes;
use futures::FutureExt;
use http::{HeaderMap, Request, Response, StatusCode};
use http_body_util::BodyExt;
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
        self, Api, Arrival, Caller, CallerPolicy, Proof, ReplyMemory,
        push::{REPLICA_HEADER, REPLICA_PATH},
    },
    image::{Failure, Reason},
    proto::{DESCRIPTORS, image_metadata_service_server::ImageMetadataServiceServer},
    server::{
        body_timeout::{BodyTimeout, until_idle},
        connection::STREAM_WINDOW,
    },
};

type Health = HealthServer<HealthService>;

pub const SERVICE_NAME: &str = ImageMetadataServiceServer::<Api>::NAME;
const HEALTH_CHECK: &str = "/grpc.health.v1.Health/Check";
/// Health watches. A client needs one or two.
const SIDE_STREAMS_PER_CONNECTION: usize = 64;
/// A reflection stream counts as this many of those, since its requests can pile up unread.
const REFLECTION_WEIGHT: u32 = 16;
/// tonic's buffer for each direction.
const SIDE_CALL_BYTES: usize = 16 << 10;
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

    pub(super) fn for_one_connection(self) -> Self {
        Self { side_streams: side_streams(), ..self }
    }

    /// `connection` is what the caller's handshake proved.
    pub fn call<B>(
        &self,
        request: Request<B>,
        connection: &Proof,
        arrival: Arrival,
    ) -> impl Future<Output = Response<Body>> + Send + use<B>
    where
        B: http_body::Body<Data = Bytes, Error: Into<BoxError> + Send> + Send + Unpin + 'static,
    {
        let service = request.uri().path().split('/').nth(1);
        let is_health = service == Some(Health::NAME);
        let response = if service == Some(SERVICE_NAME) {
            let caller = self.callers.caller(request.headers(), connection, arrival);
            call_api(self.api.clone(), caller, request.map(BodyTimeout::new)).boxed()
        } else if request.uri().path() == REPLICA_PATH {
            hear_replica(self.api.clone(), request.into_parts().0.headers, arrival).boxed()
        } else {
            let permit = self.admit_side_call(request.uri().path(), is_health, &arrival);
            let mut health = self.health.clone();
            Box::pin(async move {
                let permit = permit?;
                let Ok(response) = if is_health {
                    health.call(request.map(BodyTimeout::new)).await
                } else {
                    REFLECTION.clone().call(request.map(until_idle)).await
                };
                Ok(response.map(|body| {
                    Body::new(body.map_frame(move |frame| {
                        let _permit = &permit;
                        frame
                    }))
                }))
            })
        };
        response.map(|result| result.unwrap_or_else(Status::into_http))
    }

    /// Health and reflection have no caller, so what they take counts against their connection.
    fn admit_side_call(
        &self,
        path: &str,
        is_health: bool,
        arrival: &Arrival,
    ) -> Result<OwnedSemaphorePermit, Failure> {
        let (weight, unread_bytes) = match path {
            HEALTH_CHECK => (0, 0),
            _ if is_health => (1, 0),
            _ => (REFLECTION_WEIGHT, STREAM_WINDOW as usize),
        };
        let full = |_| {
            Reason::Overloaded.because(
                "this connection has the limit of health watches and reflection streams open",
            )
        };
        let permit = self.side_streams.clone().try_acquire_many_owned(weight);
        let permit = permit.map_err(full).inspect_err(api::report)?;
        arrival.hold(SIDE_CALL_BYTES + unread_bytes);
        Ok(permit)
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
    let body = request::reserved(&call, head.uri.path(), body).await?;
    head.extensions.insert(Arc::new(call));
    let mut server =
        ImageMetadataServiceServer::from_arc(api).max_decoding_message_size(MAX_REQUEST_BYTES);
    let Ok(mut response) = server.call(Request::from_parts(head, body)).await;
    Ok(match response.extensions_mut().remove::<Arc<ReplyMemory>>().and_then(Arc::into_inner) {
        Some(memory) => reply::counted(response, memory),
        None => response,
    })
}

async fn hear_replica(
    api: Arc<Api>,
    headers: HeaderMap,
    arrival: Arrival,
) -> Result<Response<Body>, Status> {
    let sealed = headers.get(REPLICA_HEADER).map(|value| value.as_bytes());
    api.hear_replica(sealed.unwrap_or_default(), &arrival).await?;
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
