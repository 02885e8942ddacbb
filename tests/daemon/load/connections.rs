//! Clients that say nothing, or take back what they said.

use futures::stream;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tonic::transport::Endpoint;
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;

use crate::support::{http2::*, *};

#[tokio::test]
async fn a_client_that_makes_no_call_is_closed_and_one_that_made_one_is_not() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), Daemon::start(&[]).await);
    let image = registry.push("app:v1", &Manifest::image("/app"));
    let watch = api::WatchImageRequest {
        image: image.clone(),
        interval: api::seconds(1),
        ..Default::default()
    };
    let mut watch = daemon.client().watch_image(watch).await.unwrap().into_inner();
    api::next(&mut watch).await.unwrap();

    let openings = [Vec::new(), PREFACE[..5].to_vec(), opening()];
    let closed = openings.map(async |opening| {
        let mut connection = TcpStream::connect(daemon.address()).await.unwrap();
        connection.write_all(&opening).await.unwrap();
        in_time("the end of the connection", connection.read_to_end(&mut Vec::new()))
            .await
            .unwrap();
    });
    futures::future::join_all(closed).await;
    let silent = [("what", "silent_connection")];
    assert_eq!(daemon.metric("imgmeta_turned_away_total", &silent).await, 3.);
    daemon.logged("closed one from 127.0.0.1: it made no call in time").await;

    registry.push("app:v1", &Manifest::image("/new"));
    assert!(api::next(&mut watch).await.unwrap().is_some());
}

#[tokio::test]
async fn a_reflection_stream_that_asks_nothing_is_ended_without_an_error() {
    let daemon = Daemon::start(&[]).await;
    let mut client = ServerReflectionClient::new(
        Endpoint::from_shared(format!("http://{}", daemon.address())).unwrap().connect_lazy(),
    );
    let mut replies = client.server_reflection_info(stream::pending()).await.unwrap().into_inner();
    assert_eq!(in_time("the end of the stream", replies.message()).await.unwrap(), None);
}

#[tokio::test]
async fn cancelling_many_calls_at_once_keeps_the_connection() {
    let daemon = Daemon::start(&[]).await;
    let head = post_head("/imgmeta.v1.ImageMetadataService/ResolvePod", &[]);
    let mut burst = opening();
    for stream in (1..1000).step_by(2) {
        burst.extend(frame(HEADERS, END_HEADERS, stream, &head));
        burst.extend(frame(RESET, 0, stream, &8_u32.to_be_bytes()));
    }
    burst.extend(frame(PING, 0, 0, b"anybody?"));
    let mut connection = TcpStream::connect(daemon.address()).await.unwrap();
    connection.write_all(&burst).await.unwrap();

    loop {
        let mut head = [0; 9];
        in_time("a frame", connection.read_exact(&mut head)).await.unwrap();
        let mut payload = vec![0; u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize];
        connection.read_exact(&mut payload).await.unwrap();
        assert_ne!(head[3], GOAWAY, "{}", String::from_utf8_lossy(&payload));
        if head[3] == PING {
            return;
        }
    }
}
