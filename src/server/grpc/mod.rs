//! The gRPC transport.

mod router;
mod service;
mod status;

use std::{convert::Infallible, pin::pin, time::Duration};

use futures::FutureExt;
use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
pub use router::{Router, SERVICE_NAME};
pub use status::code;
use tokio_util::sync::CancellationToken;

use super::Connection;

/// Finds peers that vanished, which would otherwise hold their streams for ever.
const KEEPALIVE: Duration = Duration::from_secs(60);

/// Serves until `draining`, then until the calls in flight are done.
pub async fn serve(router: Router, connection: Connection, draining: CancellationToken) {
    let Connection { io, proof } = connection;
    let calls = service_fn(move |request: http::Request<Incoming>| {
        router.call(request, &proof).map(Ok::<_, Infallible>)
    });
    let mut connection = pin!(
        http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(KEEPALIVE)
            // `--max-calls` and `--max-streams` say why they refuse; this limit would only stall.
            .max_concurrent_streams(None)
            .auto_date_header(false)
            .serve_connection(TokioIo::new(io), calls)
    );
    let result = match draining.run_until_cancelled(connection.as_mut()).await {
        Some(result) => result,
        None => {
            connection.as_mut().graceful_shutdown();
            connection.await
        }
    };
    if let Err(error) = result {
        tracing::debug!(%error, "a connection failed");
    }
}
