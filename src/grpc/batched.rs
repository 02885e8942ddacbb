//! Sends the replies that are ready together in one write.
//!
//! h2 flushes after every DATA frame of more than a few hundred bytes, and that system call would be
//! a third of the cost of a hit.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

const MAX_BATCH_BYTES: usize = 64 << 10;

/// Holds writes back until the next read, and wakes the task so that one comes at once.
///
/// So it suits only a user that reads whenever it is polled, as an HTTP/2 connection does.
pub struct Batched<C> {
    inner: C,
    batch: Vec<u8>,
    /// How much of `batch` has been written. It is cleared once `inner` is flushed too.
    written: usize,
}

impl<C: AsyncWrite + Unpin> Batched<C> {
    pub fn new(inner: C) -> Self {
        Self { inner, batch: Vec::new(), written: 0 }
    }

    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.batch.is_empty() {
            return Poll::Ready(Ok(()));
        }
        while self.written < self.batch.len() {
            match ready!(Pin::new(&mut self.inner).poll_write(cx, &self.batch[self.written..]))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                count => self.written += count,
            }
        }
        ready!(Pin::new(&mut self.inner).poll_flush(cx))?;
        self.batch.clear();
        self.written = 0;
        Poll::Ready(Ok(()))
    }
}

impl<C: AsyncRead + AsyncWrite + Unpin> AsyncRead for Batched<C> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        // Reading goes on while the socket is full, or two peers could each wait for the other.
        _ = self.poll_send(cx)?;
        Pin::new(&mut self.inner).poll_read(cx, buffer)
    }
}

impl<C: AsyncWrite + Unpin> AsyncWrite for Batched<C> {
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
        if self.batch.len() == MAX_BATCH_BYTES {
            ready!(self.poll_send(cx))?;
        }
        let before = self.batch.len();
        // A batch under way has a wake-up coming already: this one, or the socket's.
        if before == 0 {
            cx.waker().wake_by_ref();
        }
        for part in parts {
            let count = part.len().min(MAX_BATCH_BYTES - self.batch.len());
            self.batch.extend_from_slice(&part[..count]);
        }
        Poll::Ready(Ok(self.batch.len() - before))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_send(cx))?;
        Pin::new(&mut self.inner).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

    use super::*;

    #[tokio::test]
    async fn writes_leave_together_at_the_next_read() {
        let (near, mut far) = duplex(64);
        let (mut near, mut received) = (Batched::new(near), [0; 64]);
        for part in [b"one", b"two"] {
            near.write_all(part).await.unwrap();
            near.flush().await.unwrap();
        }
        assert!(far.read(&mut received).now_or_never().is_none());

        assert!(near.read_u8().now_or_never().is_none());
        let count = far.read(&mut received).await.unwrap();
        assert_eq!(&received[..count], b"onetwo");
    }

    #[tokio::test]
    async fn a_full_socket_stops_writing_but_not_reading_and_loses_nothing() {
        let (near, mut far) = duplex(100);
        let mut near = Batched::new(near);
        let sent: Vec<u8> = (0..MAX_BATCH_BYTES * 3).map(|n| (n % 251) as u8).collect();
        let taken = near.write(&sent).await.unwrap();
        assert!(near.write(&sent[taken..]).now_or_never().is_none());
        far.write_u8(7).await.unwrap();
        assert_eq!(near.read_u8().await.unwrap(), 7);

        let mut received = Vec::new();
        let finish = async {
            near.write_all(&sent[taken..]).await?;
            near.shutdown().await
        };
        tokio::try_join!(finish, far.read_to_end(&mut received)).unwrap();
        assert_eq!(received, sent);
    }
}
