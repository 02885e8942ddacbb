//! One connection of any listener, in HTTP/1.1 or HTTP/2, from its first request until it closes.

use std::{
    convert::Infallible,
    pin::{Pin, pin},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use futures::{FutureExt, future::BoxFuture};
use http::{Request, Response};
use http_body::{Body, Frame, SizeHint};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::sleep,
};
use tokio_util::sync::CancellationToken;
use tower::BoxError;

use super::back_pressure::ReadAllowance;
use crate::api::{Arrival, Peer, Proof};

/// A connection that has made no request by then is closed. A client that has one to make reconnects.
const FIRST_REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// Longer than Go's 90 s, so that the client closes first and loses no request to the race.
const HTTP_IDLE_TIMEOUT: Duration = Duration::from_secs(100);
/// A closing connection with no call under way is dropped once its peer reads nothing for this long.
const STALL_TIMEOUT: Duration = Duration::from_secs(1);
/// More than the answers to a few pings.
const PROGRESS_BYTES: usize = 1 << 10;
/// Finds peers that vanished, which would otherwise hold their streams for ever.
pub const KEEPALIVE: Duration = Duration::from_secs(60);
/// Above the defaults of `--max-calls` and `--max-streams`, which say why they refuse. This only stalls.
const MAX_GRPC_STREAMS: u32 = 25_000;
// What a peer can make the daemon hold before any of it is counted, or after it was.
const MAX_HEAD_BYTES: usize = 16 << 10;
pub const STREAM_WINDOW: u32 = 128 << 10;
const CONNECTION_WINDOW: u32 = 512 << 10;
const SEND_BUFFER: usize = 32 << 10;

/// Any kind of socket, with or without TLS.
pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

/// Marks a reply that may fall silent for long, as a watch does. Its connection is then not idle.
#[derive(Clone, Copy)]
pub struct LongLived;

/// An accepted connection, after its handshake.
pub struct Connection {
    /// Boxed, so that HTTP is compiled once for every kind of socket.
    pub(super) io: Box<dyn Io>,
    /// What the handshake proved of the peer.
    pub(super) proof: Proof,
    pub(super) peer: Peer,
}

/// What a listener's clients speak.
#[derive(Clone, Copy)]
pub(super) enum HttpVersions {
    /// HTTP/2 alone, on connections that last.
    Grpc,
    Http,
}

impl HttpVersions {
    fn builder(self) -> auto::Builder<TokioExecutor> {
        let mut builder = auto::Builder::new(TokioExecutor::new());
        builder.http1().max_buf_size(MAX_HEAD_BYTES);
        builder
            .http2()
            .max_header_list_size(MAX_HEAD_BYTES as u32)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_send_buf_size(SEND_BUFFER);
        let Self::Grpc = self else { return builder };
        builder
            .http2()
            .timer(TokioTimer::new())
            .keep_alive_interval(KEEPALIVE)
            .max_concurrent_streams(MAX_GRPC_STREAMS)
            // Deadlines that pass while the daemon is busy cancel many calls at once.
            .max_pending_accept_reset_streams(MAX_GRPC_STREAMS as usize)
            .auto_date_header(false);
        builder.http2_only()
    }

    fn idle_timeout(self) -> Duration {
        match self {
            Self::Grpc => Duration::MAX,
            Self::Http => HTTP_IDLE_TIMEOUT,
        }
    }
}

impl Connection {
    pub fn plain(io: impl Io + 'static, peer: Peer) -> Self {
        Self { io: Box::new(io), proof: Proof::None, peer }
    }

    /// Serves until `draining`, then until the requests in flight are done.
    pub(super) fn serve<F, B>(
        self,
        versions: HttpVersions,
        answer: impl Fn(Request<Incoming>, &Proof, Arrival) -> F + Send + Sync + 'static,
        draining: CancellationToken,
    ) -> BoxFuture<'static, ()>
    where
        F: Future<Output = Response<B>> + Send + 'static,
        B: Body<Data = Bytes, Error: Into<BoxError>> + Send + Unpin + 'static,
    {
        // Boxed, so that a connection that never finishes its handshake does not pay for it.
        self.run(versions, answer, draining).boxed()
    }

    async fn run<F, B>(
        self,
        versions: HttpVersions,
        answer: impl Fn(Request<Incoming>, &Proof, Arrival) -> F + Send + Sync,
        draining: CancellationToken,
    ) where
        F: Future<Output = Response<B>> + Send + 'static,
        B: Body<Data = Bytes, Error: Into<BoxError>> + Send + Unpin + 'static,
    {
        let Self { io, proof, peer } = self;
        let activity = Activity::default();
        let allowance = ReadAllowance::new(peer.clone());
        let requests = service_fn(|request| {
            let busy = activity.begin();
            let long_lived = Arc::downgrade(&activity.long_lived);
            let arrival = peer.arrive(&request);
            allowance.including(answer(request, &proof, arrival.clone())).map(move |reply| {
                drop(busy);
                let _long_lived =
                    reply.extensions().get::<LongLived>().and_then(|_| long_lived.upgrade());
                Ok::<_, Infallible>(reply.map(|body| CountedBody { body, arrival, _long_lived }))
            })
        });
        let builder = versions.builder();
        let io = TokioIo::new(allowance.limit(io));
        let mut connection = pin!(builder.serve_connection(io, requests));
        let closing = async {
            let lull = draining.run_until_cancelled(activity.lull(versions.idle_timeout())).await;
            if activity.has_begun.load(Ordering::Relaxed) {
                return;
            }
            match lull {
                Some(()) => peer.report_timeout("it made no call in time"),
                // A client that has just connected is about to ask.
                None => sleep(STALL_TIMEOUT).await,
            }
        };
        let result = tokio::select! {
            result = allowance.drive(connection.as_mut()) => result,
            () = closing => {
                connection.as_mut().graceful_shutdown();
                tokio::select! {
                    result = allowance.drive(connection.as_mut()) => result,
                    () = activity.stall(&allowance) => Err("the client is too slow".into()),
                }
            }
        };
        if let Err(error) = result {
            tracing::debug!(%error, "a connection failed");
        }
    }
}

/// Whether a connection has requests that are being answered, or has had lately.
#[derive(Default)]
struct Activity {
    has_begun: AtomicBool,
    /// Each request holds a copy until its reply begins, and then sets it.
    has_answered: Arc<AtomicBool>,
    /// Each reply that is [`LongLived`] holds a copy until it ends.
    long_lived: Arc<()>,
}

struct Busy(Arc<AtomicBool>);

impl Activity {
    fn begin(&self) -> Busy {
        self.has_begun.store(true, Ordering::Relaxed);
        Busy(self.has_answered.clone())
    }

    /// Now, or at any time since this was last asked.
    fn was_busy(&self) -> bool {
        Arc::strong_count(&self.has_answered) > 1
            || self.has_answered.swap(false, Ordering::Relaxed)
    }

    /// Completes after a period without requests.
    async fn lull(&self, period: Duration) {
        sleep(FIRST_REQUEST_TIMEOUT).await;
        while self.was_busy() || Arc::strong_count(&self.long_lived) > 1 {
            sleep(period).await;
        }
    }

    /// Completes once all that is left is for the peer to read, and it does not.
    async fn stall(&self, allowance: &ReadAllowance) {
        loop {
            let before = allowance.written();
            sleep(STALL_TIMEOUT).await;
            if !self.was_busy() && allowance.written().wrapping_sub(before) < PROGRESS_BYTES {
                return;
            }
        }
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// A reply whose request counts against its connection until the peer has been sent the last byte.
struct CountedBody<B> {
    body: B,
    arrival: Arrival,
    _long_lived: Option<Arc<()>>,
}

struct CountedBytes(Bytes, #[expect(dead_code, reason = "held for its drop")] Arrival);

impl AsRef<[u8]> for CountedBytes {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl<B: Body<Data = Bytes> + Unpin> Body for CountedBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        let polled = Pin::new(&mut self.body).poll_frame(cx);
        if !self.arrival.holds_memory() {
            return polled;
        }
        let counted = |data| Bytes::from_owner(CountedBytes(data, self.arrival.clone()));
        polled.map_ok(|frame| frame.map_data(counted))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

#[cfg(test)]
mod tests {
    use http_body_util::Full;
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex},
        time::Instant,
    };

    use super::*;

    const GET: &str = "GET / HTTP/1.1\r\n\r\n";

    /// The client's end of a connection on which it has sent `text`, and the server's task.
    async fn sent(
        text: &str,
        work: Duration,
        reply_bytes: usize,
        draining: CancellationToken,
    ) -> (DuplexStream, tokio::task::JoinHandle<()>) {
        let (mut client, server) = duplex(4096);
        client.write_all(text.as_bytes()).await.unwrap();
        let connection = Connection::plain(server, Peer::alone().await);
        let reply = move |()| Response::new(Full::new(Bytes::from(vec![b'x'; reply_bytes])));
        let answer = move |_, _: &Proof, _| sleep(work).map(reply);
        (client, tokio::spawn(connection.serve(HttpVersions::Http, answer, draining)))
    }

    /// When the server hangs up on a client that sends `text` and reads nothing, and what it wrote.
    async fn closed_after(text: &str, work: Duration, reply_bytes: usize) -> (Duration, String) {
        let began = Instant::now();
        let (mut client, server) = sent(text, work, reply_bytes, CancellationToken::new()).await;
        server.await.unwrap();
        let mut written = Vec::new();
        client.read_to_end(&mut written).await.unwrap();
        (began.elapsed(), String::from_utf8_lossy(&written).into())
    }

    #[tokio::test(start_paused = true)]
    async fn a_client_that_never_finishes_a_request_is_closed() {
        for text in ["", "POST / HTTP/1.1\r\nhost", "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"] {
            let (after, _) = closed_after(text, Duration::ZERO, 1).await;
            let expected = FIRST_REQUEST_TIMEOUT..=FIRST_REQUEST_TIMEOUT + STALL_TIMEOUT;
            assert!(expected.contains(&after), "{text:?}: {after:?}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn slow_work_is_finished_and_an_idle_or_stalled_client_then_closed() {
        for reply_bytes in [1, 1 << 20] {
            let work = HTTP_IDLE_TIMEOUT * 3;
            let (after, written) = closed_after(GET, work, reply_bytes).await;
            assert!(written.starts_with("HTTP/1.1 200"), "{written}");
            let expected = work + HTTP_IDLE_TIMEOUT..=work + HTTP_IDLE_TIMEOUT * 2 + STALL_TIMEOUT;
            assert!(expected.contains(&after), "{after:?}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_watch_keeps_its_connection() {
        let (mut client, server) = duplex(4096);
        client.write_all(GET.as_bytes()).await.unwrap();
        let answer = |_, _: &Proof, _| {
            let silence = futures::stream::pending::<Result<Bytes, Infallible>>();
            let mut reply = Response::new(axum::body::Body::from_stream(silence));
            reply.extensions_mut().insert(LongLived);
            std::future::ready(reply)
        };
        let connection = Connection::plain(server, Peer::alone().await);
        let serving = connection.serve(HttpVersions::Http, answer, CancellationToken::new());
        assert!(tokio::time::timeout(HTTP_IDLE_TIMEOUT * 10, serving).await.is_err());
    }

    #[tokio::test(start_paused = true)]
    async fn a_drain_waits_for_a_slow_reader_and_not_for_a_stalled_one() {
        const REPLY_BYTES: usize = 1 << 20;
        let draining = CancellationToken::new();
        draining.cancel();
        let (_stalled, server) = sent(GET, Duration::ZERO, REPLY_BYTES, draining.clone()).await;
        tokio::time::timeout(STALL_TIMEOUT * 4, server).await.unwrap().unwrap();

        let (mut slow, _server) = sent(GET, Duration::ZERO, REPLY_BYTES, draining).await;
        let mut total = 0;
        while let count @ 1.. = slow.read(&mut [0; 4096]).await.unwrap() {
            total += count;
            sleep(STALL_TIMEOUT / 2).await;
        }
        assert!(total > REPLY_BYTES, "{total}");
    }
}
