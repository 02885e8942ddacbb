//! Bounds what is read from a connection at a time.
//!
//! h2 builds a stream for every request that the socket holds before it hands over the first, and
//! keeps each until its reply is written. A few bytes open one, and none is reserved by then.

use std::{
    future::poll_fn,
    io::{self, IoSlice},
    mem,
    pin::{Pin, pin},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    task::{Context, Poll, ready},
};

use futures::task::AtomicWaker;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// Some hundreds of the smallest requests.
const BYTES_AT_A_TIME: usize = 16 << 10;

/// A connection that is read only within its [`ReadAllowance`], and while its peer takes replies.
pub struct BackPressure<T> {
    io: T,
    allowance: ReadAllowance,
    /// What has been read since the peer stopped taking replies.
    unanswered: Option<usize>,
}

/// What may still be read. It is renewed once every request that was read has been started.
#[derive(Clone, Default)]
pub struct ReadAllowance(Arc<Counts>);

#[derive(Default)]
struct Counts {
    bytes: AtomicUsize,
    unstarted: AtomicUsize,
    connection: AtomicWaker,
}

struct Unstarted(Arc<Counts>);

impl ReadAllowance {
    pub fn limit<T>(&self, io: T) -> BackPressure<T> {
        BackPressure { io, allowance: self.clone(), unanswered: None }
    }

    /// The allowance is not renewed until `call` is first polled.
    pub fn including<F: Future>(&self, call: F) -> impl Future<Output = F::Output> + use<F> {
        self.0.unstarted.fetch_add(1, Ordering::SeqCst);
        let unstarted = Unstarted(self.0.clone());
        async move {
            drop(unstarted);
            call.await
        }
    }

    /// Polls the connection that reads from `limit`, and renews its allowance.
    pub async fn drive<F: Future>(&self, connection: F) -> F::Output {
        let mut connection = pin!(connection);
        let is_over = || self.0.unstarted.load(Ordering::SeqCst) == 0;
        poll_fn(|cx| {
            if is_over() {
                self.0.bytes.store(0, Ordering::Relaxed);
            }
            let polled = connection.as_mut().poll(cx);
            if self.is_used_up() {
                self.0.connection.register(cx.waker());
                if is_over() {
                    self.0.connection.wake();
                }
            }
            polled
        })
        .await
    }

    fn is_used_up(&self) -> bool {
        self.0.bytes.load(Ordering::Relaxed) >= BYTES_AT_A_TIME
    }
}

impl Drop for Unstarted {
    fn drop(&mut self) {
        if self.0.unstarted.fetch_sub(1, Ordering::SeqCst) == 1 {
            self.0.connection.wake();
        }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for BackPressure<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        // `drive` wakes the task from the first, and the write that goes through from the second.
        if self.allowance.is_used_up() || self.unanswered >= Some(BYTES_AT_A_TIME) {
            return Poll::Pending;
        }
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.io).poll_read(cx, buffer))?;
        let count = buffer.filled().len() - before;
        self.allowance.0.bytes.fetch_add(count, Ordering::Relaxed);
        self.unanswered = self.unanswered.map(|bytes| bytes + count);
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for BackPressure<T> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.io).poll_write_vectored(cx, parts);
        if written.is_pending() {
            self.unanswered.get_or_insert(0);
        } else if mem::take(&mut self.unanswered) >= Some(BYTES_AT_A_TIME) {
            cx.waker().wake_by_ref();
        }
        written
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};

    use super::*;

    const SOCKET_BYTES: usize = 4 * BYTES_AT_A_TIME;

    /// With all that the socket holds waiting to be read.
    async fn flooded() -> (ReadAllowance, BackPressure<DuplexStream>, DuplexStream) {
        let ((near, mut peer), allowance) = (duplex(SOCKET_BYTES), ReadAllowance::default());
        peer.write_all(&[0; SOCKET_BYTES]).await.unwrap();
        (allowance.clone(), allowance.limit(near), peer)
    }

    fn read_in_one_poll(
        allowance: &ReadAllowance,
        back_pressure: &mut BackPressure<DuplexStream>,
    ) -> usize {
        let mut total = 0;
        let read = async {
            loop {
                total += back_pressure.read(&mut [0; 4096]).await.unwrap();
            }
        };
        allowance.drive(read).now_or_never();
        total
    }

    #[tokio::test]
    async fn a_flood_is_read_an_allowance_at_a_time() {
        let (allowance, mut back_pressure, _peer) = flooded().await;
        let reads =
            [(); 5].map(|()| read_in_one_poll(&allowance, &mut back_pressure) / BYTES_AT_A_TIME);
        assert_eq!(reads, [1, 1, 1, 1, 0]);
    }

    #[tokio::test]
    async fn no_more_is_read_until_every_request_has_been_started() {
        let (allowance, mut back_pressure, _peer) = flooded().await;
        let call = allowance.including(async {});
        assert_eq!(
            [(); 2].map(|()| read_in_one_poll(&allowance, &mut back_pressure)),
            [BYTES_AT_A_TIME, 0]
        );
        call.await;
        assert_eq!(read_in_one_poll(&allowance, &mut back_pressure), BYTES_AT_A_TIME);
    }

    #[tokio::test]
    async fn a_peer_that_takes_no_replies_is_not_read_until_it_does() {
        let (allowance, mut back_pressure, mut peer) = flooded().await;
        assert!(back_pressure.write_all(&[0; SOCKET_BYTES + 1]).now_or_never().is_none());
        assert_eq!(
            [(); 2].map(|()| read_in_one_poll(&allowance, &mut back_pressure)),
            [BYTES_AT_A_TIME, 0]
        );

        peer.read_u8().await.unwrap();
        back_pressure.write_u8(0).await.unwrap();
        assert_eq!(read_in_one_poll(&allowance, &mut back_pressure), BYTES_AT_A_TIME);
    }
}
