//! One connection, in HTTP/1.1 or HTTP/2, which is closed once its client falls silent.

use std::{
    convert::Infallible,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures::FutureExt;
use http::{Request, Response};
use http_body::Body;
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tower::BoxError;

use crate::server::listener::Io;

/// For the first request to come, and the last reply to be read.
const TIMEOUT: Duration = Duration::from_secs(10);
/// Longer than Go's 90 s, so that the client closes first and loses no request to the race.
const IDLE: Duration = Duration::from_secs(100);
const MAX_BUFFER_BYTES: usize = 64 << 10;

/// Serves until `draining`, then until the requests in flight are done.
pub async fn serve<F, B>(
    io: Box<dyn Io>,
    answer: impl Fn(Request<Incoming>) -> F,
    draining: CancellationToken,
) where
    F: Future<Output = Response<B>> + Send + 'static,
    B: Body<Data: Send, Error: Into<BoxError>> + Send + 'static,
{
    let activity = Activity::default();
    let requests = service_fn(|request| {
        let busy = activity.begin();
        answer(request).map(move |reply| {
            drop(busy);
            Ok::<_, Infallible>(reply)
        })
    });
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http1().max_buf_size(MAX_BUFFER_BYTES);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(io), requests));
    let closing = async {
        draining.run_until_cancelled(activity.lull(IDLE)).await;
    };
    let result = tokio::select! {
        result = connection.as_mut() => result,
        () = closing => {
            connection.as_mut().graceful_shutdown();
            tokio::select! {
                result = connection => result,
                () = activity.lull(TIMEOUT) => Err("the client is too slow".into()),
            }
        }
    };
    if let Err(error) = result {
        tracing::debug!(%error, "a connection failed");
    }
}

/// Each request in flight holds a copy of the flag, and sets it as it ends.
#[derive(Default)]
struct Activity(Arc<AtomicBool>);

struct Busy(Arc<AtomicBool>);

impl Activity {
    fn begin(&self) -> Busy {
        Busy(self.0.clone())
    }

    /// Completes after a period without requests. The first period is always [`TIMEOUT`].
    async fn lull(&self, period: Duration) {
        sleep(TIMEOUT).await;
        while Arc::strong_count(&self.0) > 1 || self.0.swap(false, Ordering::Relaxed) {
            sleep(period).await;
        }
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt, duplex},
        time::Instant,
    };

    use super::*;

    /// When the server hangs up on a client that sends `text` and reads nothing, and what it wrote.
    async fn closed_after(text: &str, work: Duration, reply_bytes: usize) -> (Duration, String) {
        let ((mut client, server), began) = (duplex(4096), Instant::now());
        client.write_all(text.as_bytes()).await.unwrap();
        let answer = move |_| sleep(work).map(move |()| Response::new("x".repeat(reply_bytes)));
        serve(Box::new(server), answer, CancellationToken::new()).await;
        let mut written = Vec::new();
        client.read_to_end(&mut written).await.unwrap();
        (began.elapsed(), String::from_utf8_lossy(&written).into())
    }

    #[tokio::test(start_paused = true)]
    async fn a_client_that_never_finishes_a_request_is_closed() {
        for text in ["", "POST / HTTP/1.1\r\nhost", "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"] {
            let (after, _) = closed_after(text, Duration::ZERO, 1).await;
            assert!((TIMEOUT..=TIMEOUT * 2).contains(&after), "{text:?}: {after:?}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn slow_work_is_finished_and_an_idle_or_stalled_client_then_closed() {
        for reply_bytes in [1, 1 << 20] {
            let work = IDLE * 3;
            let (after, written) = closed_after("GET / HTTP/1.1\r\n\r\n", work, reply_bytes).await;
            assert!(written.starts_with("HTTP/1.1 200"), "{written}");
            assert!((work + IDLE..=work + IDLE * 2 + TIMEOUT).contains(&after), "{after:?}");
        }
    }
}
