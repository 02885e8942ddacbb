//! `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY`.

use base64::{Engine, engine::general_purpose::STANDARD};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional},
    net::{TcpListener, TcpStream},
};
use tonic::Code;

use crate::{
    stand_ins::{Internet, assert_mentions},
    support::*,
};

#[tokio::test]
async fn the_proxy_carries_registry_traffic_and_none_of_the_api_servers() {
    let Some(cluster) = Cluster::shared().await else { return };
    let internet = Internet::start().await;
    let registry = internet.registry("registry.example");
    let image = registry.push_for(&["alice"], "app:1", &Manifest::image("/app"));
    let namespace = cluster.namespace("proxy").await;
    cluster.pull_secret(&namespace, "pull", &registry.docker_config("alice")).await;

    let daemon = internet.attach(cluster.daemon(&[&namespace]).await).start().await;
    let answer = daemon.config(&image, &pod(&namespace, &["pull"])).await.unwrap();
    assert_eq!(answer.credential().secret, format!("{namespace}/pull"));
    assert_eq!(internet.hosts(), ["registry.example"]);
}

/// `0.0.0.0` reaches the test's own listener, and to the proxy rules is an address like any other.
/// The rules for names are unit-tested, since a direct connection would look the name up.
#[tokio::test]
async fn no_proxy_exempts_an_address_by_star_range_or_port_and_loopback_needs_no_entry() {
    let (internet, registry) = (Internet::start().await, Registry::start(Auth::Anonymous));
    let on_loopback = registry.push("app:1", &Manifest::image("/app"));
    let host = registry.host.replace("127.0.0.1", "0.0.0.0");
    internet.route("0.0.0.0", &registry.host);
    for no_proxy in ["*", "0.0.0.0/8", &host, "0.0.0.0:1,other.example"] {
        assert_eq!(internet.hosts(), [""; 0]);
        let daemon = internet.daemon().env("NO_PROXY", no_proxy).args(&["--plain-http", &host]);
        let daemon = daemon.start().await;
        for image in [&on_loopback, &format!("{host}/app:1")] {
            daemon.config(image, &anonymous()).await.unwrap();
        }
    }
    assert_eq!(internet.hosts(), ["0.0.0.0"]);
}

/// A SOCKS 5 proxy that knows one name, and takes no address.
async fn relay_socks(mut client: TcpStream, name: &str, server: String) -> std::io::Result<()> {
    let [_version, methods] = client.read_u16().await?.to_be_bytes();
    client.read_exact(&mut vec![0; methods.into()]).await?;
    client.write_all(&[5, 0]).await?;
    let expected = [&[5, 1, 0, 3, name.len() as u8], name.as_bytes()].concat();
    let mut request = vec![0; expected.len() + size_of::<u16>()];
    client.read_exact(&mut request).await?;
    assert!(request.starts_with(&expected), "{request:?}");
    client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).await?;
    copy_bidirectional(&mut client, &mut TcpStream::connect(server).await?).await.map(drop)
}

#[tokio::test]
async fn a_socks_proxy_is_left_to_resolve_the_name() {
    let registry = Registry::start(Auth::Anonymous);
    registry.push("app:1", &Manifest::image("/app"));
    let (listener, server) =
        (TcpListener::bind("127.0.0.1:0").await.unwrap(), registry.host.clone());
    let proxy = format!("socks5://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(relay_socks(client, "r.corp.test", server.clone()));
        }
    });
    let daemon = Daemon::builder().env("HTTP_PROXY", &proxy).args(&["--plain-http", "r.corp.test"]);
    let answer = daemon.start().await.config("r.corp.test/app:1", &anonymous()).await;
    assert_eq!(answer.unwrap().entrypoint(), "/app");
}

#[tokio::test]
async fn a_proxys_login_goes_to_the_proxy_alone() {
    let internet = Internet::start().await;
    let registry = internet.registry("registry.example");
    let image = registry.push_for(&["alice"], "app:1", &Manifest::image("/app"));
    let proxy = format!("http://operator:hunter2@{}", internet.proxy);
    let daemon = internet.daemon().env("HTTPS_PROXY", &proxy).args(&["--log-level", "trace"]);
    let daemon = daemon.start().await;

    daemon.config(&image, &registry.login("alice")).await.unwrap();
    assert_mentions(&internet.heads()[0], &[&STANDARD.encode("operator:hunter2")]);
    assert_eq!(registry.count(|request| request.header("proxy-authorization").is_some()), 0);

    let error = daemon.config("unrouted.example/app:1", &anonymous()).await;
    let error = error.fails_with(Code::Unavailable, "REGISTRY_UNAVAILABLE");
    assert_mentions(&error, &["unrouted.example"]);
    assert!(!error.contains("hunter2") && !daemon.process.output().contains("hunter2"));
}
