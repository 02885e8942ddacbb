//! Sockets, and the connections that come from them.

use std::{
    fmt, fs, io,
    net::{IpAddr, SocketAddr, ToSocketAddrs},
    os::unix::fs::{FileTypeExt, PermissionsExt},
    path::PathBuf,
    pin::pin,
    str::FromStr,
    sync::Arc,
    time::Duration,
};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream, UnixListener, UnixStream},
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{Connection, Tls};
use crate::{
    api::{Connections, Peer, Port, turned_away},
    metrics::connections::TurnedAway,
};

/// As long as an API server waits for a webhook. It is the pools that keep strangers out.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
/// A burst waits here for room among the unproven connections.
const BACKLOG: u32 = 4096;
/// Well above what the pools of connections can hold.
const MAX_FILES: u64 = 1 << 16;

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

/// A bound socket.
pub enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener, SocketFile),
}

/// A socket that has just been accepted.
enum Accepted {
    Tcp(TcpStream, IpAddr),
    Unix(UnixStream),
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
    pub fn bind(address: &Address) -> io::Result<(Self, Address)> {
        let path = match address {
            Address::Tcp(address) => {
                let listener = bind_tcp(*address)?;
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
        connections: Arc<Connections>,
        port: Port,
        tls: Option<Tls>,
        handler: impl Fn(Connection, CancellationToken) -> F + Send + Sync + 'static,
        draining: impl Future<Output = ()>,
    ) {
        let open = TaskTracker::new();
        let closing = CancellationToken::new();
        let handler = Arc::new(handler);
        let mut draining = pin!(draining);
        loop {
            let socket = tokio::select! {
                () = &mut draining => break,
                socket = self.accept() => socket,
            };
            let peer = connections.admit(port, socket.source()).await;
            let handler = handler.clone();
            let tls = tls.clone();
            let closing = closing.child_token();
            open.spawn(async move {
                let serve = async {
                    if let Some(connection) = socket.handshake(tls, peer.clone()).await {
                        handler(connection, closing).await;
                    }
                };
                tokio::select! {
                    biased;
                    () = peer.evicted() => {}
                    () = serve => {}
                }
            });
        }
        // A client that comes during the drain is refused at once.
        drop(self);
        closing.cancel();
        open.close();
        open.wait().await;
    }

    /// Outlasts a failed accept, as when file descriptors run out.
    async fn accept(&self) -> Accepted {
        loop {
            let attempt = match self {
                Self::Tcp(listener) => {
                    listener.accept().await.map(|(socket, from)| Accepted::Tcp(socket, from.ip()))
                }
                Self::Unix(listener, _file) => {
                    listener.accept().await.map(|(socket, _)| Accepted::Unix(socket))
                }
            };
            match attempt {
                Ok(socket) => return socket,
                // The client gave up while it waited.
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    turned_away(TurnedAway::Connection, format_args!("cannot accept: {error}"));
                    sleep(ACCEPT_RETRY).await;
                }
            }
        }
    }
}

impl Accepted {
    fn source(&self) -> Option<IpAddr> {
        match self {
            Self::Tcp(_, source) => Some(*source),
            Self::Unix(_) => None,
        }
    }

    async fn handshake(self, tls: Option<Tls>, peer: Peer) -> Option<Connection> {
        let socket = match self {
            Self::Tcp(socket, _) => socket,
            Self::Unix(socket) => return Some(Connection::plain(socket, peer)),
        };
        _ = socket.set_nodelay(true);
        // HTTP/1 has no ping, so only this ends a silent watch whose reader has vanished.
        let keepalive = socket2::TcpKeepalive::new().with_time(super::connection::KEEPALIVE);
        _ = socket2::SockRef::from(&socket).set_tcp_keepalive(&keepalive);
        let Some(tls) = tls else { return Some(Connection::plain(socket, peer)) };
        let Ok(handshake) = timeout(HANDSHAKE_TIMEOUT, tls.accept(socket)).await else {
            peer.report_timeout("its TLS handshake took too long");
            return None;
        };
        match handshake {
            Ok((io, proof)) => Some(Connection { io: Box::new(io), proof, peer }),
            Err(error) => {
                tracing::debug!(%error, "TLS handshake failed");
                None
            }
        }
    }
}

pub fn bind_tcp(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// A container may start with 1,024 open files at most, which strangers alone could nearly use up.
pub fn raise_file_limit() {
    let limit = getrlimit(Resource::Nofile);
    let wanted = limit.maximum.map_or(MAX_FILES, |maximum| maximum.min(MAX_FILES));
    if limit.current.is_some_and(|current| current < wanted) {
        _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), ..limit });
    }
}
