//! An HTTP server inside the test process, for the scripted registry and other stand-ins.

use std::{
    io,
    net::SocketAddr,
    sync::Arc,
    thread::{self, JoinHandle},
};

use axum::{Router, serve::Listener};
use rustls::ServerConfig;
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream},
    runtime,
    sync::oneshot,
    task::JoinSet,
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};

use super::free_port;

/// Has a runtime of its own, so that stopping it also closes its connections, as a crash would.
pub struct Server {
    address: SocketAddr,
    router: Router,
    tls: Option<TlsAcceptor>,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Server {
    pub fn start(router: Router, tls: Option<ServerConfig>) -> Self {
        let address = SocketAddr::from(([127, 0, 0, 1], free_port()));
        let tls = tls.map(|config| Arc::new(config).into());
        let mut server = Self { address, router, tls, running: None };
        server.restart();
        server
    }

    /// `127.0.0.1:PORT`.
    pub fn host(&self) -> String {
        self.address.to_string()
    }

    pub fn url(&self) -> String {
        format!("{}://{}", if self.tls.is_some() { "https" } else { "http" }, self.address)
    }

    pub fn stop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            thread.join().unwrap();
        }
    }

    /// Listens on the same port again.
    pub fn restart(&mut self) {
        self.stop();
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_reuseaddr(true).unwrap();
        socket.set_nodelay(true).unwrap();
        socket.bind(self.address).unwrap();
        let runtime = runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let listener = {
            let _context = runtime.enter();
            socket.listen(4096).unwrap()
        };

        let (stop, stopped) = oneshot::channel();
        runtime.spawn(serve(listener, self.router.clone(), self.tls.clone()));
        let thread = thread::spawn(move || drop(runtime.block_on(stopped)));
        self.running = Some((stop, thread));
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop();
    }
}

async fn serve(tcp: TcpListener, router: Router, tls: Option<TlsAcceptor>) -> io::Result<()> {
    match tls {
        Some(tls) => {
            axum::serve(TlsListener { tcp, tls, handshakes: JoinSet::new() }, router).await
        }
        None => axum::serve(tcp, router).await,
    }
}

struct TlsListener {
    tcp: TcpListener,
    tls: TlsAcceptor,
    handshakes: JoinSet<io::Result<TlsStream<TcpStream>>>,
}

impl Listener for TlsListener {
    type Io = TlsStream<TcpStream>;
    type Addr = ();

    async fn accept(&mut self) -> (Self::Io, ()) {
        loop {
            tokio::select! {
                (stream, _) = Listener::accept(&mut self.tcp) => {
                    self.handshakes.spawn(self.tls.accept(stream));
                }
                Some(handshake) = self.handshakes.join_next() => {
                    if let Ok(Ok(stream)) = handshake {
                        return (stream, ());
                    }
                }
            }
        }
    }

    fn local_addr(&self) -> io::Result<()> {
        Ok(())
    }
}
