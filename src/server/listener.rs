//! Sockets, and the connections that come from them.

use std::{
    fmt, fs, io,
    net::{SocketAddr, ToSocketAddrs},
    os::unix::fs::{FileTypeExt, PermissionsExt},
    path::PathBuf,
    str::FromStr,
    time::Duration,
};

use futures::{Stream, StreamExt, future, stream};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream, UnixListener},
    time::timeout,
};
use tokio_rustls::server::TlsStream;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::Tls;
use crate::api::Proof;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const CONCURRENT_HANDSHAKES: usize = 4096;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Where to listen.
#[derive(Clone, Debug)]
pub enum Address {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

impl Address {
    pub fn is_beyond_loopback(&self) -> bool {
        matches!(self, Self::Tcp(address) if !address.ip().is_loopback())
    }
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.strip_prefix("unix://").or_else(|| text.strip_prefix("unix:")) {
            Some("") => Err("expected a path after unix:"),
            Some(path) => Ok(Self::Unix(path.into())),
            None => socket_address(text).map(Self::Tcp),
        }
    }
}

/// `:PORT` is every interface, as in Go.
pub fn socket_address(text: &str) -> Result<SocketAddr, &'static str> {
    let text = if text.starts_with(':') { format!("0.0.0.0{text}") } else { text.to_owned() };
    let addresses = text.to_socket_addrs().into_iter().flatten();
    addresses.min_by_key(SocketAddr::is_ipv6).ok_or("expected HOST:PORT, such as 127.0.0.1:50051")
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(f),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

/// Any kind of socket, with or without TLS.
pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

/// An accepted connection, after its handshake.
pub struct Connection {
    /// Boxed, so that HTTP is compiled once for every kind of socket.
    pub(super) io: Box<dyn Io>,
    /// What the handshake proved of the peer.
    pub(super) proof: Proof,
}

impl Connection {
    pub fn plain(io: impl Io + 'static) -> Self {
        Self { io: Box::new(io), proof: Proof::None }
    }

    fn secured((io, proof): (TlsStream<TcpStream>, Proof)) -> Self {
        Self { io: Box::new(io), proof }
    }
}

/// A bound socket.
pub enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener, SocketFile),
}

/// Removes the socket when its listener is done.
pub struct SocketFile(PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.0);
    }
}

impl Listener {
    /// The listener, and its address with the port that it got.
    pub async fn bind(address: &Address) -> io::Result<(Self, Address)> {
        let path = match address {
            Address::Tcp(address) => {
                let listener = TcpListener::bind(address).await?;
                let bound = Address::Tcp(listener.local_addr()?);
                return Ok((Self::Tcp(listener), bound));
            }
            Address::Unix(path) => path,
        };
        // A daemon that was killed leaves its socket behind. Nothing else is ever removed.
        let is_socket = fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket());
        let is_abandoned = || {
            std::os::unix::net::UnixStream::connect(path)
                .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
        };
        if is_socket && is_abandoned() {
            fs::remove_file(path)?;
        }
        let listener = Self::Unix(UnixListener::bind(path)?, SocketFile(path.clone()));
        fs::set_permissions(path, fs::Permissions::from_mode(0o666))?;
        Ok((listener, address.clone()))
    }

    /// Hands each connection to `handler` until `draining`, which it is told of too, and then waits
    /// for them all. `tls` applies to TCP.
    pub async fn serve<F: Future<Output = ()> + Send + 'static>(
        self,
        handler: impl Fn(Connection, CancellationToken) -> F,
        tls: Option<Tls>,
        draining: impl Future<Output = ()>,
    ) {
        let listener = match self {
            Self::Unix(listener, _file) => {
                let connections =
                    accepted(stream::poll_fn(move |cx| listener.poll_accept(cx).map(Some)));
                return serve(handler, connections.map(Connection::plain), draining).await;
            }
            Self::Tcp(listener) => listener,
        };
        let connections = accepted(stream::poll_fn(move |cx| listener.poll_accept(cx).map(Some)));
        let connections = connections.inspect(|connection| _ = connection.set_nodelay(true));
        let Some(tls) = tls else {
            return serve(handler, connections.map(Connection::plain), draining).await;
        };
        let handshakes =
            connections.map(|connection| timeout(HANDSHAKE_TIMEOUT, tls.accept(connection)));
        let secured = handshakes.buffer_unordered(CONCURRENT_HANDSHAKES).filter_map(|handshake| {
            future::ready(handshake.ok().and_then(|result| {
                result.inspect_err(|error| tracing::debug!(%error, "TLS handshake failed")).ok()
            }))
        });
        serve(handler, secured.map(Connection::secured), draining).await;
    }
}

/// Outlasts a failed accept, as when file descriptors run out.
fn accepted<C, A>(attempts: impl Stream<Item = io::Result<(C, A)>>) -> impl Stream<Item = C> {
    attempts.filter_map(|attempt| async {
        if let Err(error) = &attempt {
            tracing::warn!(%error, "cannot accept a connection");
            tokio::time::sleep(ACCEPT_RETRY).await;
        }
        attempt.ok().map(|(connection, _)| connection)
    })
}

async fn serve<F: Future<Output = ()> + Send + 'static>(
    handler: impl Fn(Connection, CancellationToken) -> F,
    connections: impl Stream<Item = Connection>,
    draining: impl Future<Output = ()>,
) {
    let (open, closing) = (TaskTracker::new(), CancellationToken::new());
    let start = |connection: Connection| {
        open.spawn(handler(connection, closing.child_token()));
        future::ready(())
    };
    // This consumes the listener, so a client that comes during the drain is refused at once.
    connections.take_until(draining).for_each(start).await;
    closing.cancel();
    open.close();
    open.wait().await;
}
