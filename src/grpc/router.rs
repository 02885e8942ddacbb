//! Sends each request to its service, shedding load ahead of the API but never of a health check.

use std::{
    convert::Infallible,
    sync::{Arc, LazyLock},
};

use bytes::Bytes;
use futures::{FutureExt, TryFutureExt};
use http::{Request, Response};
use tokio::sync::Semaphore;
use tonic::{Code, Status, server::NamedService, service::Routes};
use tonic_health::{
    pb::health_server::HealthServer,
    server::{HealthReporter, HealthService},
};
use tower::{BoxError, Service as _, ServiceExt, limit::ConcurrencyLimit, load_shed::LoadShed};

use super::{
    Authentication, Proof, Service, caller::Caller, prompt::Prompt, reply::Reply, unary::Api,
};
use crate::{
    failure::Reason,
    proto::{DESCRIPTORS, image_metadata_service_server::ImageMetadataServiceServer},
};

type Health = HealthServer<HealthService>;

pub const SERVICE_NAME: &str = ImageMetadataServiceServer::<Service>::NAME;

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
    api: LoadShed<ConcurrencyLimit<Api>>,
    authentication: Option<Arc<Authentication>>,
    health: Health,
}

impl Router {
    pub fn new(service: Service, health: HealthReporter, calls: Arc<Semaphore>) -> Self {
        let authentication = service.authentication.clone();
        let api = Api(Arc::new(service));
        Self {
            api: LoadShed::new(ConcurrencyLimit::with_semaphore(api, calls)),
            authentication,
            health: HealthServer::new(HealthService::from_health_reporter(health)),
        }
    }

    /// `connection` is what the caller's handshake proved.
    pub fn call<B>(
        &self,
        mut request: Request<B>,
        connection: &Proof,
    ) -> impl Future<Output = Result<Response<Reply>, Infallible>> + Send + use<B>
    where
        B: http_body::Body<Data = Bytes, Error: Into<BoxError> + Send> + Send + Unpin + 'static,
    {
        let other = match request.uri().path().split('/').nth(1) {
            Some(SERVICE_NAME) => {
                let caller =
                    Caller::of(request.headers(), connection, self.authentication.as_ref());
                let mut api = self.api.clone();
                let reply = async move {
                    if let Caller::Remote(..) = caller {
                        // Before the body is read, so that a stranger holds neither memory nor a place.
                        if let Err(failure) = caller.authenticate().await {
                            return Ok(Reply::error(failure));
                        }
                        request.extensions_mut().insert(caller);
                    }
                    // Not `oneshot`, whose future holds a second copy of the request. A full daemon
                    // is ready too, and refuses the call.
                    _ = ServiceExt::<Request<Prompt<B>>>::ready(&mut api).await;
                    Ok(typed(api.call(request.map(Prompt::new)).await.ok()))
                };
                return reply.boxed().left_future();
            }
            Some(Health::NAME) => self.health.clone().call(request),
            _ => REFLECTION.clone().call(request).boxed(),
        };
        other.map_ok(Reply::from_tonic).right_future()
    }
}

/// Gives a reason to the two refusals that come before any handler.
fn typed(response: Option<Response<Reply>>) -> Response<Reply> {
    let failure = match response {
        None => Reason::Overloaded.because("the limit of calls in flight is reached (--max-calls)"),
        Some(response)
            if response
                .headers()
                .get(Status::GRPC_STATUS)
                .is_some_and(|code| Code::from_bytes(code.as_bytes()) == Code::OutOfRange) =>
        {
            Reason::TooLarge.because("the request exceeds the limit of 4 MiB")
        }
        Some(response) => return response,
    };
    Reply::error(failure)
}
