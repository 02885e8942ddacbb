//! What a client sees of a restart.

use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::client::*;
use crate::support::{http2::*, *};

#[tokio::test]
async fn replies_during_the_shutdown_delay_end_their_connection() {
    let daemon = Daemon::builder().args(&LISTEN).args(&["--shutdown-delay", "1h"]).start().await;
    let http = Http::plain(&daemon);
    let connection = async || {
        let request = http.request("/gatekeeper").json(&json!({"request": {}}));
        let reply = request.send().await.unwrap().error_for_status().unwrap();
        reply.headers().get("connection").cloned()
    };
    assert_eq!(connection().await, None);
    daemon.signal(Signal::TERM);
    until("unreadiness", async || daemon.admin("/readyz").await.0 == 503).await;
    assert_eq!(connection().await.unwrap(), "close");
}

#[tokio::test]
async fn stream_readers_that_have_stalled_do_not_hold_up_the_exit() {
    let registry = Registry::start(Auth::Anonymous);
    let image = registry.push("app:v1", &Manifest::image("/app"));
    let mut daemon = Daemon::start(&["--drain-timeout", "1h"]).await;
    let request =
        prost::Message::encode_to_vec(&api::WatchImageRequest { image, ..Default::default() });
    let message = [&[0][..], &(request.len() as u32).to_be_bytes(), &request].concat();
    let head = post_head(&format!("{SERVICE}/WatchImage"), &[]);

    // With a window of nothing, no message can be sent to it.
    let mut bytes = [opening(), frame(SETTINGS, 0, 0, &[0, 4, 0, 0, 0, 0])].concat();
    for stream in (1..400).step_by(2) {
        bytes.extend(frame(HEADERS, END_HEADERS, stream, &head));
        bytes.extend(frame(DATA, END_STREAM, stream, &message));
    }
    let mut stalled = TcpStream::connect(daemon.address()).await.unwrap();
    stalled.write_all(&bytes).await.unwrap();
    until("the streams", async || daemon.metric("imgmeta_streams", &[]).await == 200.).await;

    daemon.signal(Signal::TERM);
    assert!(daemon.exit().await.success());
    stalled.read_u8().await.unwrap();
}
