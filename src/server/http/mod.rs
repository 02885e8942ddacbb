//! The HTTP transports: JSON calls, Gatekeeper, admission, push events and the registry endpoint.
//!
//! A handler begins its call, which authenticates the caller, before it reads the body. So none
//! uses axum's extractors that read a body by themselves. A path may hold a token, so none is
//! logged, quoted or made a label.

mod admission;
mod body;
mod connect;
mod distribution;
mod extract;
mod gatekeeper;
mod push;
mod reply;
mod streaming;

use std::{future::ready, sync::Arc};

use axum::{
    Router,
    extract::{Request, State},
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
};
pub use distribution::ServeImages;
use futures::FutureExt;
use http::{
    HeaderValue, StatusCode, Uri, Version,
    header::{CONNECTION, ORIGIN},
};
use hyper::body::Incoming;
use reply::HttpError;
use tokio_util::sync::CancellationToken;
use tower::ServiceExt;

use super::{Connection, connection::HttpVersions, grpc::SERVICE_NAME};
use crate::{
    admission::Rules,
    api::{Api, Caller, CallerPolicy, Proof, TokenFile},
    metrics,
};

/// Turns on the paths that are off by default.
#[derive(Default)]
pub struct Settings {
    pub admission: Option<Rules>,
    pub admission_tokens: Option<TokenFile>,
    pub push_tokens: Option<TokenFile>,
    pub images: Option<ServeImages>,
}

/// Every path of `--http-listen`. All its listeners share one.
pub struct Routes {
    api: Arc<Api>,
    router: Router,
}

/// What the paths of one protocol have in common.
#[derive(Clone, Copy)]
struct Protocol {
    /// The `route` label of its requests.
    label: &'static str,
    /// Writes an error in the form that its clients decode.
    error_reply: fn(HttpError) -> Response,
}

/// Serves until `draining`, then until the requests in flight are done.
pub async fn serve(
    routes: Arc<Routes>,
    callers: CallerPolicy,
    connection: Connection,
    draining: CancellationToken,
) {
    let answer = move |mut request: Request<Incoming>, proof: &Proof, arrival| {
        trim_slashes(request.uri_mut());
        distribution::password_as_token(&mut request);
        let caller = callers.caller(request.headers(), proof, arrival);
        request.extensions_mut().insert(caller);
        let is_http1 = request.version() < Version::HTTP_2;
        let api = routes.api.clone();
        routes.router.clone().oneshot(request).map(move |Ok(mut reply)| {
            // HTTP/1 has no other way to say goodbye. A client whose idle connection is closed
            // under it may be sending just then, and does not try a POST again.
            if is_http1 && api.is_stopping() {
                reply.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            reply
        })
    };
    connection.serve(HttpVersions::Http, answer, draining).await;
}

impl Routes {
    pub fn new(api: Arc<Api>, settings: Settings) -> Arc<Self> {
        let json = connect::routes(api.clone());
        let gatekeeper = gatekeeper::routes(api.clone());
        let admission =
            admission::routes(api.clone(), settings.admission, settings.admission_tokens);
        let push = push::routes(api.clone(), settings.push_tokens);
        let provider = Protocol { label: "gatekeeper", error_reply: gatekeeper::system_error };
        let images = distribution::routes(api.clone(), settings.images);
        let registry = Protocol { label: "registry", error_reply: distribution::error_reply };
        let router = Router::new()
            .fallback(no_such_path)
            .layer(from_fn_with_state(Protocol::new("other"), around_handler))
            .merge(Protocol::new("json").apply_to(json))
            .merge(provider.apply_to(gatekeeper))
            .merge(Protocol::new("admission").apply_to(admission))
            .merge(Protocol::new("push").apply_to(push))
            .merge(images.route_layer(from_fn_with_state(registry, around_handler)))
            // Builds each handler's service now, and not for every request.
            .with_state(());
        Arc::new(Self { api, router })
    }
}

impl Protocol {
    /// Its errors have the Connect protocol's form.
    fn new(label: &'static str) -> Self {
        Self { label, error_reply: HttpError::into_response }
    }

    fn apply_to(self, routes: Router) -> Router {
        let use_post = move || {
            ready((self.error_reply)(HttpError::new(StatusCode::METHOD_NOT_ALLOWED, "use POST")))
        };
        routes
            .method_not_allowed_fallback(use_post)
            .route_layer(from_fn_with_state(self, around_handler))
    }
}

/// Keeps web pages out, lets a refused client finish sending, and counts the request.
async fn around_handler(
    State(protocol): State<Protocol>,
    request: Request,
    handler: Next,
) -> Response {
    let (request, unread) = body::keep_unread(request);
    let is_local = request.extensions().get::<Caller>().is_some_and(Caller::is_local);
    // Or any web page could call a listener that trusts loopback.
    let reply = if is_local && request.headers().contains_key(ORIGIN) {
        let why = "a listener without authentication serves no web page";
        (protocol.error_reply)(HttpError::new(StatusCode::FORBIDDEN, why))
    } else {
        handler.run(request).await
    };
    unread.discard().await;
    metrics::http::request(protocol.label, reply.status());
    reply
}

async fn no_such_path() -> HttpError {
    HttpError::not_found(&format!(
        "the paths are /{SERVICE_NAME}/METHOD, /gatekeeper, /mutate, /validate, /warn, /audit, \
         /admission, /push/KIND and /v2/"
    ))
}

/// Makes `//admission/` into `/admission`, since a URL that is joined from settings gains slashes.
fn trim_slashes(uri: &mut Uri) {
    let path = uri.path().trim_matches('/');
    if uri.path().strip_prefix('/') == Some(path) {
        return;
    }
    let query = uri.query().unwrap_or_default();
    if let Ok(trimmed) = format!("/{path}?{query}").parse() {
        *uri = trimmed;
    }
}
