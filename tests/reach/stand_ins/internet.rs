//! A proxy that gives loopback servers public names, and refuses every other name.

use std::{collections::HashMap, io, sync::Arc};

use axum::response::IntoResponse;
use parking_lot::Mutex;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, copy_bidirectional},
    net::{TcpListener, TcpStream},
};

use super::{Call, Service};
use crate::support::{Auth, Ca, Daemon, DaemonBuilder, Registry, free_port};

pub struct Internet {
    pub ca: Ca,
    /// `127.0.0.1:PORT`.
    pub proxy: String,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    routes: HashMap<String, String>,
    heads: Vec<String>,
}

impl Internet {
    pub async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let proxy = listener.local_addr().unwrap().to_string();
        let state = Arc::<Mutex<State>>::default();
        let shared = state.clone();
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(relay(client, shared.clone()));
            }
        });
        Self { ca: Ca::new(), proxy, state }
    }

    pub fn route(&self, host: &str, loopback: &str) {
        self.state.lock().routes.insert(host.into(), loopback.into());
    }

    /// A registry that takes Basic logins, so that each request shows which password it carried.
    pub fn registry(&self, host: &str) -> Registry {
        let tls = self.ca.server_for(&[host]).server_config();
        let mut registry = Registry::start_with(Auth::Basic, Some(tls));
        self.route(host, &registry.host);
        registry.host = host.into();
        registry
    }

    pub fn service<R: IntoResponse>(
        &self,
        host: &str,
        reply: impl Fn(&Call) -> R + Send + Sync + 'static,
    ) -> Service {
        let service = Service::start(Some(self.ca.server_for(&[host]).server_config()), reply);
        self.route(host, &service.server.host());
        service
    }

    /// The head of each request that opened a connection to the proxy.
    pub fn heads(&self) -> Vec<String> {
        self.state.lock().heads.clone()
    }

    /// The hosts asked for, sorted, each once.
    pub fn hosts(&self) -> Vec<String> {
        let mut hosts: Vec<_> = self.heads().iter().map(|head| target(head)).collect();
        hosts.sort();
        hosts.dedup();
        hosts
    }

    pub fn daemon(&self) -> DaemonBuilder {
        self.attach(Daemon::builder())
    }

    /// Leaves `daemon` no way out of this machine. Metadata services bypass proxies, so each is
    /// pinned to a closed port until a test names its own.
    pub fn attach(&self, daemon: DaemonBuilder) -> DaemonBuilder {
        let (proxy, closed) = (format!("http://{}", self.proxy), free_port());
        daemon
            .args(&["--ca-file", &self.ca.file])
            .env("HTTPS_PROXY", &proxy)
            .env("HTTP_PROXY", &proxy)
            .env("AWS_EC2_METADATA_SERVICE_ENDPOINT", &format!("http://127.0.0.1:{closed}"))
            .env("AZURE_POD_IDENTITY_AUTHORITY_HOST", &format!("http://127.0.0.1:{closed}"))
            .env("GCE_METADATA_HOST", &format!("127.0.0.1:{closed}"))
            // Only tests of the timeouts should meet them, however loaded the machine.
            .env("IMGMETA_PROVIDER_TIMEOUT", "50s")
            .env("IMGMETA_REGISTRY_TIMEOUT", "50s")
    }
}

fn target(head: &str) -> String {
    let target = head.split(' ').nth(1).unwrap_or_default().trim_start_matches("http://");
    target.split(['/', ':']).next().unwrap().into()
}

async fn relay(client: TcpStream, state: Arc<Mutex<State>>) -> io::Result<()> {
    client.set_nodelay(true)?;
    let (mut client, mut head) = (BufReader::new(client), String::new());
    while client.read_line(&mut head).await? > "\r\n".len() {}
    let route = state.lock().routes.get(&target(&head)).cloned();
    state.lock().heads.push(head.clone());
    let Some(route) = route else {
        return client.write_all(b"HTTP/1.1 502 No route\r\ncontent-length: 0\r\n\r\n").await;
    };
    let mut server = TcpStream::connect(route).await?;
    server.set_nodelay(true)?;
    if head.starts_with("CONNECT ") {
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
    } else {
        server.write_all(head.as_bytes()).await?;
    }
    copy_bidirectional(&mut client, &mut server).await.map(drop)
}
