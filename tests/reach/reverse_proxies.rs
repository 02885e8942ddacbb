//! Headers that a proxy adds in front of a server. What Go's client reads is read here too.

use std::io;

use axum::response::IntoResponse;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
};

use crate::support::*;

const FOLDED: &str =
    "Content-Security-Policy: default-src 'self';\n    img-src *;\r\n\tfont-src *\r\n";

/// The address of a proxy that adds `lines` to the head of each reply from `server`.
async fn proxy(server: &str, lines: &str) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let server = server.to_owned();
    let lines = lines.to_owned();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(relay(client, server.clone(), lines.clone()));
        }
    });
    address
}

/// Relays one request that has no body.
async fn relay(client: TcpStream, server: String, lines: String) -> io::Result<()> {
    let mut client = BufReader::new(client);
    let is_tls = client.fill_buf().await?.first() == Some(&0x16);
    if is_tls {
        return client.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").await;
    }
    let mut head = String::new();
    while client.read_line(&mut head).await? > "\r\n".len() {}
    let mut server = BufReader::new(TcpStream::connect(server).await?);
    server.write_all(head.replacen("\r\n", "\r\nConnection: close\r\n", 1).as_bytes()).await?;
    let mut reply = Vec::new();
    server.read_until(b'\n', &mut reply).await?;
    reply.extend(lines.as_bytes());
    server.read_to_end(&mut reply).await?;
    client.write_all(&reply).await
}

#[tokio::test]
async fn a_registry_is_read_behind_any_headers_that_crane_reads() {
    let registry = Registry::start(Auth::Anonymous);
    let manifest = Manifest::image("/app");
    registry.push("app:1", &manifest);
    let daemon = Daemon::start(&[]).await;
    for (case, lines) in [
        ("a value over several lines", FOLDED.to_owned()),
        ("a space before the colon", "X-Frame-Options : DENY\r\n".to_owned()),
        ("a space in a name", "Cache Control: no-store,\r\n  private\r\n".to_owned()),
        ("a length that is none", "Content-Length : 1\r\n".to_owned()),
        ("a bare line feed", "X-Served-By: edge\n".to_owned()),
        ("a value beyond ASCII", "X-Served-By: Zürich\r\n".to_owned()),
        ("many headers", "Set-Cookie: a=b\r\n".repeat(500)),
        ("a long header", format!("Set-Cookie: {}\r\n", "a".repeat(100_000))),
    ] {
        let image = format!("{}/app:1", proxy(&registry.host, &lines).await);
        if let Some(crane) = tools::find("crane") {
            let digest = Cli::program(crane).args(&["digest", &image]).stdout().await;
            assert_eq!(digest.trim(), manifest.digest(), "{case}");
        }
        assert_eq!(daemon.config(&image, &anonymous()).await.expect(case).entrypoint(), "/app");
    }
}

#[tokio::test]
async fn long_headers_are_read_over_http_2_as_well() {
    let ca = Ca::new();
    let mut tls = ca.server().server_config();
    tls.alpn_protocols = vec![b"h2".into()];
    let registry = Registry::start_with(Auth::Anonymous, Some(tls));
    let image = registry.push("app:1", &Manifest::image("/app"));
    registry.hook(|_, response| async {
        ([("content-security-policy", "a".repeat(40_000))], response).into_response()
    });
    Daemon::start(&["--ca-file", &ca.file]).await.config(&image, &anonymous()).await.unwrap();
}

#[tokio::test]
async fn a_redirect_to_a_location_beyond_ascii_is_followed() {
    let (registry, storage) = (Registry::start(Auth::Anonymous), Registry::start(Auth::Anonymous));
    storage.push("app:1", &Manifest::image("/app"));
    let url = storage.server.url();
    registry.replace(move |request| {
        let location = format!("{url}{}?region=zürich", request.path);
        let location = http::HeaderValue::from_bytes(location.as_bytes()).unwrap();
        Some((http::StatusCode::TEMPORARY_REDIRECT, [("location", location)]))
    });
    Daemon::start(&[]).await.config(&registry.reference("app:1"), &anonymous()).await.unwrap();
}

#[cfg(feature = "google")]
#[tokio::test]
async fn a_metadata_service_is_read_behind_such_a_proxy_too() {
    use crate::stand_ins::{
        Internet, Service,
        clouds::{Cloud, assert_reads},
    };

    let internet = Internet::start().await;
    let google = Cloud::google(&internet);
    let issuer = google.issuer.clone();
    let metadata = Service::start(None, move |_| issuer.oauth_answer());
    let address = proxy(&metadata.server.host(), FOLDED).await;
    let daemon = internet.daemon().env("GCE_METADATA_HOST", &address);
    assert_reads(&google, google.allow(&google.registry.host, daemon)).await;
}
