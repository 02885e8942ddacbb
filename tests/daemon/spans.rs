//! A debug log shows where a call's time went.

use crate::{scene::Scene, support::*};

#[tokio::test]
async fn a_call_has_a_span_with_children_for_each_read_and_request_and_no_credential() {
    let Some(scene) = Scene::new().await else { return };
    let image = scene.push("alice", "app:v1");
    scene.login(&scene.team, "login", "alice").await;
    let daemon = scene.daemon(&["--log-level", "debug"]).await;
    daemon.config(&image, &pod(&scene.team, &["login"])).await.unwrap();

    for child in ["secret", "token", "request"] {
        until(&format!("the span {child} within its call's"), async || {
            daemon.logs().iter().any(|line| {
                let is_in_call = line["spans"][0]["rpc"] == "GetImageConfig";
                is_in_call && line["span"]["name"] == child && line["time.idle"].is_string()
            })
        })
        .await;
    }
    let (log, requests) = (daemon.process.output(), scene.registry.requests());
    let sent = requests.iter().filter_map(|r| Some(r.header("authorization")?.split_once(' ')?.1));
    for secret in sent.chain([&*password("alice")]) {
        assert!(!log.contains(secret), "the log holds {secret}");
    }
}
