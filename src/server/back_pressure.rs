//! Bounds what is read from a connection at a time.
//!
//! h2 builds a stream for every request that the socket holds before it hands over the first, and
//! keeps each until its reply is written. A few bytes open one, and none is counted by then.

use std::{
    future::poll_fn,
    io::{self, IoSlice},
    mem,
    pin::{Pin, pin},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::api::Peer;

/// The most that is read from a peer that takes no replies.
const MAX_UNANSWERED_BYTES: usize = 16 << 10;
/// hyper's buffers are no smaller, so only a read that must be has to be cut short.
const FULL_READ_BYTES: usize = 8 << 10;

/// A connection that is read only within its [`ReadAllowance`], and while its peer takes replies.
pub struct BackPressure<T> {
    io: T,
    allowance: ReadAllowance,
    /// What has been read since the peer stopped taking replies.
    unanswered: Option<usize>,
}

/// What may still be read. It is renewed once every request that was read has been started.
#[derive(Clone)]
pub struct ReadAllowance(Arc<Counts>);

struct Counts {
    peer: Peer,
    /// Since the last renewal.
    read: AtomicUsize,
    written: AtomicUsize,
    /// A read is waiting for a renewal.
    is_used_up: AtomicBool,
}

impl ReadAllowance {
    pub fn new(peer: Peer) -> Self {
        let (read, written, is_used_up) = Default::default();
        Self(Arc::new(Counts { peer, read, written, is_used_up }))
    }

    pub fn limit<T>(&self, io: T) -> BackPressure<T> {
        BackPressure { io, allowance: self.clone(), unanswered: None }
    }

    /// The allowance is not renewed until `call` is first polled.
    pub fn including<F: Future>(&self, call: F) -> impl Future<Output = F::Output> + use<F> {
        let mut pause = Some(self.0.peer.pause());
        async move {
            let mut call = pin!(call);
            poll_fn(|cx| {
                // It lasts through the first poll, in which the call may take a pause of its own.
                let _pause = pause.take();
                call.as_mut().poll(cx)
            })
            .await
        }
    }

    /// Polls the connection that reads from `limit`, and renews its allowance.
    pub async fn drive<T>(
        &self,
        mut connection: Pin<&mut (dyn Future<Output = T> + Send + '_)>,
    ) -> T {
        let Counts { peer, read, is_used_up, .. } = &*self.0;
        poll_fn(|cx| {
            if is_used_up.load(Ordering::Relaxed) && !peer.is_paused() {
                is_used_up.store(false, Ordering::Relaxed);
                read.store(0, Ordering::Relaxed);
            }
            let polled = connection.as_mut().poll(cx);
            if is_used_up.load(Ordering::Relaxed) {
                peer.wake_when_unpaused(cx.waker());
            }
            polled
        })
        .await
    }

    /// All that has been written to the connection. The count wraps.
    pub fn written(&self) -> usize {
        self.0.written.load(Ordering::Relaxed)
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for BackPressure<T> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { io, allowance, unanswered } = self.get_mut();
        let Counts { peer, read, is_used_up, .. } = &*allowance.0;
        let at_a_time = peer.bytes_at_a_time();
        // `drive` wakes the task.
        if read.load(Ordering::Relaxed) >= at_a_time {
            is_used_up.store(true, Ordering::Relaxed);
            return Poll::Pending;
        }
        // The write that goes through wakes the task.
        if *unanswered >= Some(MAX_UNANSWERED_BYTES) {
            return Poll::Pending;
        }
        let before = buffer.filled().len();
        if at_a_time < FULL_READ_BYTES {
            let length = at_a_time.min(buffer.remaining());
            let mut part = ReadBuf::new(buffer.initialize_unfilled_to(length));
            ready!(Pin::new(io).poll_read(cx, &mut part))?;
            let count = part.filled().len();
            buffer.advance(count);
        } else {
            ready!(Pin::new(io).poll_read(cx, buffer))?;
        }
        let count = buffer.filled().len() - before;
        read.fetch_add(count, Ordering::Relaxed);
        *unanswered = unanswered.map(|bytes| bytes + count);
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
        if let Poll::Ready(Ok(count)) = written {
            self.allowance.0.written.fetch_add(count, Ordering::Relaxed);
        }
        if written.is_pending() {
            self.unanswered.get_or_insert(0);
        } else if mem::take(&mut self.unanswered) >= Some(MAX_UNANSWERED_BYTES) {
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

    const BYTES_AT_A_TIME: usize = 16 << 10;
    const SOCKET_BYTES: usize = 4 * BYTES_AT_A_TIME;

    /// With all that the socket holds waiting to be read.
    async fn flooded() -> (ReadAllowance, BackPressure<DuplexStream>, DuplexStream) {
        let ((near, mut peer), allowance) =
            (duplex(SOCKET_BYTES), ReadAllowance::new(Peer::alone().await));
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
        allowance.drive(pin!(read)).now_or_never();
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
