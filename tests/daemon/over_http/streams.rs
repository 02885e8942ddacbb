//! `ListTags` and the watches, in Connect's envelopes and as plain JSON.

use prost::Message;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::client::*;
use crate::{
    scene::Scene,
    support::{api::*, *},
};

const CONNECT_JSON: &str = "application/connect+json";

/// A reply that is read as it comes.
struct Reading {
    response: reqwest::Response,
    unread: Vec<u8>,
}

impl Reading {
    async fn open(http: &Http, method: &str, media_type: &str, body: Vec<u8>) -> Self {
        let request = http.request(&format!("{SERVICE}/{method}"));
        let request = request.header("content-type", media_type).body(body);
        let response = in_time("a reply", request.send()).await.unwrap();
        assert_eq!(response.status(), 200);
        Self { response, unread: Vec::new() }
    }

    async fn take(&mut self, length: usize) -> Vec<u8> {
        while self.unread.len() < length {
            self.unread.extend(in_time("more", self.response.chunk()).await.unwrap().unwrap());
        }
        self.unread.drain(..length).collect()
    }

    /// Its flags and its content.
    async fn envelope(&mut self) -> (u8, Vec<u8>) {
        let head = self.take(5).await;
        let length = u32::from_be_bytes(head[1..].try_into().unwrap());
        (head[0], self.take(length as usize).await)
    }

    async fn json_envelope(&mut self) -> (u8, Value) {
        let (flags, content) = self.envelope().await;
        (flags, serde_json::from_slice(&content).unwrap())
    }

    async fn line(&mut self) -> Value {
        let mut line = Vec::new();
        while line.last() != Some(&b'\n') {
            line.extend(self.take(1).await);
        }
        serde_json::from_slice(&line).unwrap()
    }
}

fn enveloped(message: &[u8]) -> Vec<u8> {
    [&[0], &(message.len() as u32).to_be_bytes()[..], message].concat()
}

#[tokio::test]
async fn tags_come_in_one_plain_reply_or_in_envelopes_that_end_with_the_outcome() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), Daemon::start(&LISTEN).await);
    let http = Http::plain(&daemon);
    let image = Manifest::image("/app");
    let tags = Vec::from_iter((0..600).map(|number| format!("{number:0120}")));
    for tag in &tags {
        registry.push(&format!("app:{tag}"), &image);
    }
    let repository = format!("{}/app", registry.host);
    let request = json!({"repository": repository});

    let (status, whole) = http.call("ListTags", request.clone()).await;
    assert_eq!((status, &whole["tags"], &whole["listed"]), (200, &json!(tags), &json!("600")));

    let body = enveloped(request.to_string().as_bytes());
    let mut reply = Reading::open(&http, "ListTags", CONNECT_JSON, body).await;
    assert_eq!(reply.response.headers()["content-type"], CONNECT_JSON);
    let mut batches = Vec::new();
    let end = loop {
        match reply.json_envelope().await {
            (0, batch) => batches.push(batch["tags"].as_array().unwrap().clone()),
            end => break end,
        }
    };
    assert!(batches.len() > 1);
    assert_eq!((json!(batches.concat()), end), (json!(tags), (2, json!({}))));

    let body = enveloped(&ListTagsRequest { repository, ..Default::default() }.encode_to_vec());
    let mut reply = Reading::open(&http, "ListTags", "application/connect+proto", body).await;
    assert_eq!(ListTagsResponse::decode(&*reply.envelope().await.1).unwrap().tags[0], tags[0]);

    let absent = json!({"repository": format!("{}/absent", registry.host)});
    let (status, error) = http.call("ListTags", absent.clone()).await;
    assert_eq!((status, &error["reason"]), (404, &json!("IMAGE_NOT_FOUND")));
    for (body, code) in [
        (enveloped(absent.to_string().as_bytes()), "not_found"),
        (enveloped(br#"{"repositry": ""}"#), "invalid_argument"),
        (absent.to_string().into_bytes(), "invalid_argument"),
    ] {
        let mut reply = Reading::open(&http, "ListTags", CONNECT_JSON, body).await;
        let (flags, end) = reply.json_envelope().await;
        assert_eq!((flags, &end["error"]["code"]), (2, &json!(code)), "{end}");
    }
}

#[tokio::test]
async fn a_watch_sends_a_line_for_each_change_and_frees_its_stream_when_its_reader_goes() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), Daemon::start(&LISTEN).await);
    let http = Http::plain(&daemon);
    let [old, new] = ["/old", "/new"].map(Manifest::image);
    let request = json!({"image": registry.push("app:1", &old), "interval": "1s"});
    let open = async || {
        Reading::open(&http, "WatchImage", "application/json", request.to_string().into()).await
    };
    let mut reply = open().await;
    assert_eq!(reply.response.headers()["content-type"], "application/x-ndjson");
    assert_eq!(reply.line().await["digest"], old.digest());
    registry.push("app:1", &new);
    assert_eq!(reply.line().await["digest"], new.digest());
    drop(reply);
    until("the stream to end", async || daemon.metric("imgmeta_streams", &[]).await == 0.).await;

    let mut reply = open().await;
    reply.line().await;
    daemon.signal(Signal::TERM);
    assert_eq!(reply.line().await["error"]["reason"], "SHUTTING_DOWN");
}

#[tokio::test]
async fn the_bindings_and_the_feed_are_followed_and_resumed_in_json() {
    let Some(scene) = Scene::new().await else { return };
    scene.login(&scene.team, "pull", "alice").await;
    scene.deploy(&scene.team, "web", &[&scene.push("alice", "app:1")], &["pull"]).await;
    let daemon = scene.daemon(&LISTEN).await;
    let digest = scene.settled(&daemon, &scene.team, 1).await.remove(0).digest;
    let http = Http::plain(&daemon);

    let mut bindings = Reading::open(&http, "WatchBindings", CONNECT_JSON, enveloped(b"{}")).await;
    assert_eq!(bindings.json_envelope().await.1["binding"]["digest"], digest);
    assert_eq!(bindings.json_envelope().await.1["event"], "EVENT_SYNCED");

    let first_line = async |request: Value| {
        let body = request.to_string().into();
        Reading::open(&http, "WatchDigests", "application/json", body).await.line().await
    };
    let first = first_line(json!({})).await;
    assert_eq!([&first["event"], &first["digest"]], [&json!("EVENT_DIGEST"), &json!(digest)]);
    assert_eq!(first_line(json!({"cursor": first["cursor"]})).await["event"], "EVENT_SYNCED");
}

#[tokio::test]
async fn a_real_connect_client_reads_a_stream_and_its_error() {
    let Some(buf) = tools::find("buf") else { return };
    let (registry, daemon) = (Registry::start(Auth::Anonymous), Daemon::start(&LISTEN).await);
    registry.push("app:1.0", &Manifest::image("/app"));
    let url = format!("{}{SERVICE}/ListTags", Http::plain(&daemon).url);
    let list = async |name: &str| {
        let request = json!({"repository": format!("{}/{name}", registry.host)}).to_string();
        let schema = concat!(env!("CARGO_MANIFEST_DIR"), "/proto");
        Cli::program(&buf).args(&["curl", "--schema", schema, "-d", &request, &url]).run().await
    };
    let found = list("app").await;
    let reply: Value = serde_json::from_str(&found.stdout).expect(&found.stderr);
    assert_eq!((found.code, &reply["tags"]), (Some(0), &json!(["1.0"])));
    let absent = list("absent").await.stderr;
    assert!(absent.contains("not_found") && absent.contains("google.rpc.ErrorInfo"), "{absent}");
}
