//! Sends each request to its service, shedding load ahead of the API but never of a health check.

use std::{
    convert::Infallible,
    sync::{Arc, LazyLock},
    time::Duration,
};

use bytes::Bytes;
use futures::{FutureExt, future::BoxFuture};
use http::{HeaderMap, Request, Response};
use tonic::{Code, Status, body::Body, server::NamedService, service::Routes};
use tonic_health::{
    pb::health_server::HealthServer,
    server::{HealthReporter, HealthService},
};
use tower::{BoxError, Service};

use crate::{
    api::{self, Api, Authentication, Caller, Proof},
    model::{
        Reason,
        proto::{DESCRIPTORS, image_metadata_service_server::ImageMetadataServiceServer},
    },
    server::body_timeout::BodyTimeout,
};

type Health = HealthServer<HealthService>;

pub const SERVICE_NAME: &str = ImageMetadataServiceServer::<Api>::NAME;
/// The API server takes objects of up to 3 MiB.
const MAX_REQUEST_BYTES: usize = 4 << 20;

/// Built on first use, since most daemons are never asked.
static REFLECTION: LazyLock<Routes> = LazyLock::new(|| {
    let builder = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let build = || Ok(Routes::new(builder().build_v1()?).add_service(builder().build_v1alpha()?));
    build().unwrap_or_else(|error: tonic_reflection::server::Error| {
        tracing::error!(%error, "cannot serve reflection");
        Routes::default()
    })
});

#[derive(Clone)]
pub struct Router {
    api: Arc<Api>,
    /// `None` on a listener that only the daemon's own pod can reach.
    authentication: Option<Arc<Authentication>>,
    health: Health,
}

impl Router {
    pub fn new(
        api: Arc<Api>,
        authentication: Option<Arc<Authentication>>,
        health: HealthReporter,
    ) -> Self {
        let health = HealthServer::new(HealthService::from_health_reporter(health));
        Self { api, authentication, health }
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
        let response: BoxFuture<'static, Result<_, Infallible>> =
            match request.uri().path().split('/').nth(1) {
                Some(SERVICE_NAME) => {
                    let caller =
                        Caller::of(request.headers(), connection, self.authentication.as_ref());
                    call_api(self.api.clone(), caller, request.map(BodyTimeout::new)).boxed()
                }
                Some(Health::NAME) => self.health.clone().call(request),
                _ => REFLECTION.clone().call(request).boxed(),
            };
        response.map(|Ok(response)| response)
    }
}

async fn call_api(
    api: Arc<Api>,
    caller: Caller,
    mut request: Request<impl http_body::Body<Data = Bytes, Error = Status> + Send + 'static>,
) -> Result<Response<Body>, Infallible> {
    match api.begin(caller, timeout(request.headers())).await {
        Ok(call) => request.extensions_mut().insert(Arc::new(call)),
        Err(failure) => return Ok(Status::from(failure).into_http()),
    };
    let server = ImageMetadataServiceServer::from_arc(api);
    let response = server.max_decoding_message_size(MAX_REQUEST_BYTES).call(request).await?;
    // tonic's own refusal of a large request has no reason.
    let code = response.headers().get(Status::GRPC_STATUS);
    if code.is_some_and(|code| Code::from_bytes(code.as_bytes()) == Code::OutOfRange) {
        let failure = Reason::TooLarge.because("the request exceeds the limit of 4 MiB");
        api::report(&failure);
        return Ok(Status::from(failure).into_http());
    }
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
