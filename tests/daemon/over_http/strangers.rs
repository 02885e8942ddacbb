//! Whatever a stranger holds open, a caller on a new connection is answered, and memory stays small.

use std::{sync::Arc, time::Duration};

use aws_lc_rs::hmac;
use futures::{StreamExt, future::join_all, stream};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tokio_rustls::{TlsConnector, client::TlsStream};

use super::client::*;
use crate::support::{http2::*, *};

const MIB: u64 = 1 << 20;

struct Webhook {
    daemon: Daemon,
    ca: Ca,
    address: String,
    connector: TlsConnector,
    idle_bytes: u64,
    _folder: Folder,
}

impl Webhook {
    async fn start() -> Self {
        allow_many_files();
        let (ca, folder) = (Ca::new(), Folder::new());
        let tokens = folder.write("tokens", TOKEN);
        let flags = ["--admit", "pin", "--admit-token-file", &tokens, "--push-token-file", &tokens];
        let daemon = Daemon::builder().args(&LISTEN).args(&tls_flags(&ca.server())).args(&flags);
        let daemon = daemon.args(&["--memory-limit", "256MiB"]).start().await;

        let mut roots = rustls::RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(ca.pem.as_bytes()).unwrap()).unwrap();
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let config = rustls::ClientConfig::builder_with_provider(provider);
        let config =
            config.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
        Self {
            address: Http::tls(&daemon, &ca, None).url.replace("https://", ""),
            connector: Arc::new(config.with_no_client_auth()).into(),
            idle_bytes: daemon.resident_bytes(),
            daemon,
            ca,
            _folder: folder,
        }
    }

    /// A connection on which `bytes` were sent, unless the daemon has closed it already.
    async fn send(&self, bytes: &[u8]) -> Option<TlsStream<TcpStream>> {
        let socket = TcpStream::connect(&self.address).await.ok()?;
        let mut socket =
            self.connector.connect("127.0.0.1".try_into().unwrap(), socket).await.ok()?;
        socket.write_all(bytes).await.ok()?;
        socket.flush().await.ok()?;
        Some(socket)
    }

    async fn admits(&self, http: &Http) {
        assert!(http.review(&format!("/admission/{TOKEN}"), &deletion()).await.refusal.is_none());
    }

    /// A connection that was silent for `delay` after its handshake, and then got its answer.
    async fn admits_after(&self, delay: Duration) -> TlsStream<TcpStream> {
        let mut socket = self.send(b"").await.unwrap();
        tokio::time::sleep(delay).await;
        let body = deletion().to_string();
        let head = format!("POST /admission/{TOKEN} HTTP/1.1\r\ncontent-length: {}", body.len());
        socket.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).await.unwrap();
        socket.flush().await.unwrap();
        let mut status = [0; 12];
        socket.read_exact(&mut status).await.unwrap();
        assert_eq!(&status, b"HTTP/1.1 200");
        socket
    }

    fn new_client(&self) -> Http {
        Http::tls(&self.daemon, &self.ca, None)
    }

    async fn turned_away(&self, what: &str) -> f64 {
        self.daemon.metric("imgmeta_turned_away_total", &[("what", what)]).await
    }

    /// Opens `count` connections, and checks the daemon while they are all held.
    async fn withstands<T>(&self, count: usize, open: impl AsyncFn() -> T) {
        let before = self.new_client();
        self.admits(&before).await;
        let _held: Vec<T> =
            stream::iter(0..count).map(|_| open()).buffer_unordered(32).collect().await;

        self.admits(&before).await;
        self.admits(&self.new_client()).await;
        let event = json!({"zen": "ping"}).to_string();
        let signature =
            hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, TOKEN.as_bytes()), event.as_bytes());
        let signed = self.new_client().request("/push/github").body(event);
        let signed =
            signed.header("x-hub-signature-256", format!("sha256={}", hex::encode(signature)));
        assert_eq!(send(signed).await.0, 200);
        assert_eq!(self.daemon.admin("/readyz").await.0, 200);

        assert_eq!(self.turned_away("call").await + self.turned_away("connection").await, 0.);
        let grown = (self.daemon.peak_bytes() - self.idle_bytes) / MIB;
        println!("{grown} MiB more at the peak");
        assert!(grown < 64, "{grown} MiB");
    }
}

/// A review that needs no registry.
fn deletion() -> Value {
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": "shop"}});
    let mut review = review(&pod, None);
    review["request"]["operation"] = "DELETE".into();
    review
}

fn allow_many_files() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
}

async fn send_plain(address: &str, bytes: &[u8]) -> Option<TcpStream> {
    let mut socket = TcpStream::connect(address).await.ok()?;
    socket.write_all(bytes).await.ok()?;
    Some(socket)
}

#[tokio::test]
async fn connections_that_are_idle_after_one_request() {
    let webhook = Webhook::start().await;
    let open = async || {
        let mut socket = webhook.send(b"GET / HTTP/1.1\r\nhost: a\r\n\r\n").await?;
        socket.read_u8().await.ok()?;
        Some(socket)
    };
    webhook.withstands(920, open).await;
    assert!(webhook.turned_away("unproven_connection").await > 0.);
    assert_eq!(webhook.daemon.logged("turning callers away").await["what"], "unproven_connection");
}

#[tokio::test]
async fn signed_events_that_stall() {
    let webhook = Webhook::start().await;
    let head =
        "POST /push/github HTTP/1.1\r\nx-hub-signature-256: sha256=00\r\ncontent-length: 1000000";
    let most = format!("{head}\r\n\r\n{}", " ".repeat(200_000));
    webhook.withstands(250, async || webhook.send(most.as_bytes()).await).await;
}

#[tokio::test]
async fn http2_requests_with_large_heads_and_no_body() {
    let webhook = Webhook::start().await;
    let head = post_head("/gatekeeper", &[("padding", &"x".repeat(15_000))]);
    let requests =
        (1..400).step_by(2).flat_map(|stream| frame(HEADERS, END_HEADERS, stream, &head));
    let bytes = [opening(), requests.collect()].concat();
    webhook.withstands(24, async || webhook.send(&bytes).await).await;
}

#[tokio::test]
async fn tls_hellos_that_never_end() {
    let webhook = Webhook::start().await;
    let hello = [&[1, 0, 0xff, 0][..], &[0; 60_000]].concat();
    let record = |part: &[u8]| [&[22, 3, 1][..], &(part.len() as u16).to_be_bytes(), part].concat();
    let bytes: Vec<u8> = hello.chunks(16_000).flat_map(record).collect();
    webhook.withstands(2000, async || send_plain(&webhook.address, &bytes).await).await;
}

#[tokio::test]
async fn heads_that_never_end_on_the_admin_port() {
    let webhook = Webhook::start().await;
    for length in [15_000, 60_000] {
        let head = format!("GET /metrics HTTP/1.1\r\npadding: {}", "x".repeat(length));
        let open = async || send_plain(&webhook.daemon.admin_address, head.as_bytes()).await;
        webhook.withstands(1000, open).await;
    }
}

#[tokio::test]
async fn the_api_server_may_keep_hundreds_of_connections() {
    let webhook = Webhook::start().await;
    let ask = async |_| webhook.admits_after(Duration::ZERO).await;
    let _open = stream::iter(0..600).map(ask).buffer_unordered(100).collect::<Vec<_>>().await;
    assert_eq!(webhook.daemon.metric("imgmeta_connections", &[("state", "proven")]).await, 601.);
}

#[tokio::test]
async fn a_slow_burst_from_a_callers_address_loses_no_connection() {
    let webhook = Webhook::start().await;
    let _earlier = webhook.admits_after(Duration::ZERO).await;
    join_all((0..300).map(|_| webhook.admits_after(Duration::from_secs(2)))).await;
    assert_eq!(webhook.daemon.metric("imgmeta_turned_away_total", &[]).await, 0.);
}

#[tokio::test]
async fn a_wrong_token_is_counted_and_logged_but_not_quoted() {
    let webhook = Webhook::start().await;
    assert_eq!(webhook.new_client().post("/admission/outdated", &deletion()).await.0, 401);
    assert_eq!(webhook.turned_away("unauthorized_call").await, 1.);
    let said = webhook.daemon.logged("turning callers away").await;
    assert_eq!(said["cause"], "the path's token is not in --admit-token-file");
}
