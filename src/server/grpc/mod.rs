//! The gRPC transport.

mod back_pressure;
mod reply;
mod request;
mod router;
mod service;
mod status;

use std::{
    convert::Infallible,
    pin::pin,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use back_pressure::ReadAllowance;
use futures::FutureExt;
use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
pub use router::{Router, SERVICE_NAME};
pub use status::code;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::Connection;

/// Finds peers that vanished, which would otherwise hold their streams for ever.
const KEEPALIVE: Duration = Duration::from_secs(60);
/// A connection that has made no call by then is closed. A client that has one to make reconnects.
const FIRST_CALL_TIMEOUT: Duration = Duration::from_secs(10);
const GOODBYE_TIMEOUT: Duration = Duration::from_secs(1);
/// Above the defaults of `--max-calls` and `--max-streams`, which say why they refuse. This only stalls.
const MAX_STREAMS: u32 = 25_000;
// What a peer can make the daemon hold before any of it is reserved, or after it was.
const STREAM_WINDOW: u32 = 128 << 10;
const CONNECTION_WINDOW: u32 = 512 << 10;
const SEND_BUFFER: usize = 32 << 10;

/// Serves until `draining`, then until the calls in flight are done.
pub async fn serve(router: Router, connection: Connection, draining: CancellationToken) {
    let Connection { io, proof } = connection;
    let Ok((router, _memory)) = router.connect() else { return };
    let has_called = AtomicBool::new(false);
    let allowance = ReadAllowance::default();
    let calls = service_fn(|request: http::Request<Incoming>| {
        has_called.store(true, Ordering::Relaxed);
        allowance.including(router.call(request, &proof)).map(Ok::<_, Infallible>)
    });
    let mut connection = pin!(
        http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(KEEPALIVE)
            .max_concurrent_streams(MAX_STREAMS)
            // Deadlines that pass while the daemon is busy cancel many calls at once.
            .max_pending_accept_reset_streams(MAX_STREAMS as usize)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_send_buf_size(SEND_BUFFER)
            .auto_date_header(false)
            .serve_connection(TokioIo::new(allowance.limit(io)), calls)
    );
    let silent_for = async |timeout| {
        sleep(timeout).await;
        if has_called.load(Ordering::Relaxed) {
            std::future::pending().await
        }
    };
    let ended = tokio::select! {
        result = allowance.drive(connection.as_mut()) => Some(result),
        () = draining.cancelled() => None,
        () = silent_for(FIRST_CALL_TIMEOUT) => None,
    };
    let result = match ended {
        Some(result) => result,
        None => {
            connection.as_mut().graceful_shutdown();
            tokio::select! {
                result = allowance.drive(connection) => result,
                () = silent_for(GOODBYE_TIMEOUT) => Ok(()),
            }
        }
    };
    if let Err(error) = result {
        tracing::debug!(%error, "a connection failed");
    }
}
