//! Requests that are short as text, and would be huge once parsed.

use serde_json::{Value, json};
use tonic::Code;

use super::client::*;
use crate::support::*;

async fn start() -> (Folder, Daemon, Http) {
    let folder = Folder::new();
    let flags = ["--admit", "pin,platforms", "--push-token-file", &folder.write("tokens", TOKEN)];
    let daemon = Daemon::builder().args(&LISTEN).args(&flags).args(&["--memory-limit", "256MiB"]);
    let daemon = daemon.start().await;
    let http = Http::plain(&daemon);
    (folder, daemon, http)
}

fn list(item: &str, count: usize) -> String {
    format!("[{}]", vec![item; count].join(","))
}

fn pod_with(spec: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": "shop"}, "spec": spec})
}

/// Posts `body` with `items` in place of each `"ITEMS"`, which spares the test a huge tree of its own.
async fn post(http: &Http, path: &str, body: Value, items: &str) -> (u16, String) {
    let body = body.to_string().replace(r#""ITEMS""#, items);
    let (status, reply) = send(http.request(path).body(body)).await;
    (status, reply.to_string())
}

#[track_caller]
fn assert_small(daemon: &Daemon, idle_bytes: u64) {
    let grown = (daemon.peak_bytes() - idle_bytes) >> 20;
    println!("{grown} MiB more at the peak");
    assert!(grown < 64, "{grown} MiB");
}

#[tokio::test]
async fn a_pod_past_a_limit_is_refused_unparsed_but_can_still_lose_its_finalizer() {
    let (_folder, daemon, http) = start().await;
    let idle = daemon.resident_bytes();
    let refuses = async |pod: &Value, old: Option<&Value>, items: &str, limit: &str| {
        let (status, reply) = post(&http, "/admission", review(pod, old), items).await;
        assert!(status == 200 && reply.contains(r#""allowed":false"#), "{reply}");
        assert!(reply.contains(limit), "{reply}");
    };
    let containers = pod_with(json!({"containers": "ITEMS"}));
    refuses(&containers, None, &list("{}", 2_400_000), "100000 values").await;

    let required =
        json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": "ITEMS"}});
    let placed = |image: &str| {
        pod_with(json!({"containers": [{"image": image}], "affinity": {"nodeAffinity": required}}))
    };
    let term = r#"{"matchFields":[{}]}"#;
    refuses(&placed("a"), None, &list(term, 1001), "1000 nodeSelectorTerms").await;
    let terms = list(term, 50_000);
    refuses(&placed("a"), None, &terms, "100000 values").await;
    refuses(&placed("b"), Some(&placed("a")), &terms, "100000 values").await;
    let (_, reply) =
        post(&http, "/admission", review(&placed("a"), Some(&placed("a"))), &terms).await;
    assert!(reply.contains(r#""allowed":true"#), "{reply}");
    assert_small(&daemon, idle);
}

#[tokio::test]
async fn every_other_path_counts_values_before_it_builds_them() {
    let (_folder, daemon, http) = start().await;
    let idle = daemon.resident_bytes();
    let nested = format!("{}0{}", r#"{"":"#.repeat(100), "}".repeat(100));
    let pod = pod_with(json!({"containers": "ITEMS"}));
    let key = json!({"namespace": "shop", "pod": pod})
        .to_string()
        .replace(r#""ITEMS""#, &list("{}", 200_000));
    for (path, body, items) in [
        (
            format!("/push/distribution?token={TOKEN}"),
            json!({"events": "ITEMS"}),
            list(&nested, 1500),
        ),
        (format!("{SERVICE}/ResolvePod"), json!({"pod": pod}), list("{}", 1_000_000)),
        ("/gatekeeper".to_owned(), json!({"request": {"keys": "ITEMS"}}), list(r#""""#, 1_000_000)),
        ("/gatekeeper".to_owned(), json!({"request": {"keys": [key]}}), String::new()),
    ] {
        let (_, reply) = post(&http, &path, body, &items).await;
        assert!(reply.contains("TOO_LARGE") && reply.contains(" values"), "{path}: {reply}");
    }

    // Each name would repeat the long one.
    let event = json!({"docker_url": "a".repeat(500_000), "updated_tags": "ITEMS"});
    assert_eq!(
        post(&http, &format!("/push/quay?token={TOKEN}"), event, &list("1", 9000)).await.0,
        400
    );

    let identity = crate::support::pod("shop", &vec![""; 1_500_000]);
    let message =
        daemon.config("app", &identity).await.fails_with(Code::FailedPrecondition, "TOO_LARGE");
    assert!(message.contains("100000 values"), "{message}");
    let request = prost::Message::encode_to_vec(&api::GetImageConfigRequest::new("app", &identity));
    let call = http.request(&format!("{SERVICE}/GetImageConfig")).body(request);
    let (_, reply) = send(call.header("content-type", "application/proto")).await;
    assert!(reply.to_string().contains("100000 values"), "{reply}");
    assert_small(&daemon, idle);
}
