//! HTTP/2 on one connection.

use std::{pin::pin, time::Duration};

use http::Request;
use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};
use tokio_rustls::server::TlsStream;
use tokio_util::sync::CancellationToken;

use super::{Router, batched::Batched, caller::Proof};

/// Finds peers that vanished, which would otherwise hold their streams for ever.
const KEEPALIVE: Duration = Duration::from_secs(60);

trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

pub struct Connection {
    /// Boxed, so that HTTP/2 is compiled once for every kind of socket.
    io: Box<dyn Io>,
    /// What the handshake proved of the peer.
    proof: Proof,
}

impl Connection {
    pub fn plain(io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> Self {
        Self { io: Box::new(io), proof: Proof::None }
    }

    pub(super) fn secured(io: TlsStream<TcpStream>) -> Self {
        let certificate = io.get_ref().1.peer_certificates().and_then(<[_]>::first);
        let proof = certificate.and_then(|der| Proof::from_certificate(der));
        Self { io: Box::new(io), proof: proof.unwrap_or(Proof::None) }
    }

    /// Serves until `draining`, then until the calls in flight are done.
    pub async fn serve(self, router: Router, draining: CancellationToken) {
        let Self { io, proof } = self;
        let calls = service_fn(move |request: Request<Incoming>| router.call(request, &proof));
        let mut connection = pin!(
            http2::Builder::new(TokioExecutor::new())
                .timer(TokioTimer::new())
                .keep_alive_interval(KEEPALIVE)
                // `--max-calls` and `--max-streams` say why they refuse; this limit would only stall.
                .max_concurrent_streams(None)
                .auto_date_header(false)
                .serve_connection(TokioIo::new(Batched::new(io)), calls)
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
}
