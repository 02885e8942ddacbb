//! Gatekeeper's endpoint and the files that point at it, without Gatekeeper's engine.

use std::time::Duration;

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};

use super::{client::*, policies::shipped};
use crate::support::{
    cluster::{objects, rbac::Rule},
    *,
};

async fn start() -> (Registry, Daemon, Http) {
    let flags = [&LISTEN[..], &["--platforms", "linux/amd64,linux/arm64"]].concat();
    let daemon = Daemon::start(&flags).await;
    let http = Http::plain(&daemon);
    (Registry::start(Auth::Bearer), daemon, http)
}

async fn item(http: &Http, path: &str, key: &str) -> Value {
    let (status, mut reply) = http.provide(path, &[key]).await;
    assert_eq!((status, &reply["systemError"]), (200, &json!("")));
    reply["items"][0].take()
}

/// The first object in a shipped file.
fn shipped_object(name: &str) -> Value {
    serde_saphyr::from_str(shipped(name).split("\n---\n").next().unwrap()).unwrap()
}

#[tokio::test]
async fn platforms_whose_entrypoints_differ_do_not_agree() {
    let (registry, _daemon, http) = start().await;
    let arm = Image::new("/arm/app").platform("linux/arm64");
    let differing = Manifest::index([Manifest::image("/app"), arm.build()]);
    for (name, manifest, agree) in
        [("app:1", differing, false), ("app:2", Manifest::multi_platform("/app"), true)]
    {
        let image = publish(&registry, name, &manifest);
        let pod = json!({"spec": objects::pod_spec(&[&image], &[])});
        let key = json!({"namespace": "shop", "pod": pod, "uid": "1"}).to_string();
        let by_pod = item(&http, "?timeout=1m", &key).await;
        assert_eq!(by_pod["value"]["containers"][0]["platformsAgree"], agree, "{by_pod}");

        let key = json!({"namespace": "shop", "image": image}).to_string();
        assert_eq!(item(&http, "?timeout=1m", &key).await["value"]["platformsAgree"], agree);
    }
}

#[tokio::test]
async fn an_image_key_needs_no_command() {
    let (registry, _daemon, http) = start().await;
    let manifest = Image::new("").set("Entrypoint", Value::Null).build();
    let key = json!({"namespace": "shop", "image": publish(&registry, "base:1", &manifest)});
    let found = item(&http, "?timeout=1m", &key.to_string()).await;
    assert_eq!(found["value"]["digest"], manifest.digest(), "{found}");
}

#[tokio::test]
async fn a_mutators_url_takes_bare_images_only() {
    let (registry, _daemon, http) = start().await;
    let image = publish(&registry, "app:1", &Manifest::image("/app"));
    let pod = json!({"spec": objects::pod_spec(&[&image], &[])});
    let provider = shipped_object("gatekeeper/pin.yaml");
    let (_, path) = provider["spec"]["url"].as_str().unwrap().split_once("/gatekeeper").unwrap();
    for path in [path, "?namespace=shop", "/pin?namespace=shop"] {
        for key in
            [json!({"namespace": "bank", "image": image}), json!({"namespace": "bank", "pod": pod})]
        {
            let found = item(&http, path, &key.to_string()).await;
            assert!(found["error"].to_string().contains("INVALID_REFERENCE"), "{path}: {found}");
        }
    }
    assert!(registry.requests().is_empty());
    assert_eq!(http.provide("/pins", &[&image]).await.0, 404);
}

#[tokio::test]
async fn a_pin_is_the_tags_present_digest_or_in_an_outage_its_last() {
    let (registry, _daemon, http) = start().await;
    let image = publish(&registry, "app:1", &Manifest::image("/old"));
    item(&http, "/pin?timeout=1m", &image).await;

    let new = Manifest::image("/new");
    let pinned = format!("{image}@{}", new.digest());
    registry.push("app:1", &new);
    assert_eq!(item(&http, "/pin?timeout=1m", &image).await["value"], pinned);
    registry.fail_with(503);
    assert_eq!(item(&http, "/pin?timeout=1m", &image).await["value"], pinned);
}

#[test]
fn the_daemon_and_then_gatekeeper_give_up_before_the_api_server() {
    // `validatingWebhookTimeoutSeconds` in Gatekeeper's chart.
    let api_server = Duration::from_secs(3);
    let provider = &shipped_object("gatekeeper/provider.yaml")["spec"];
    let gatekeeper = Duration::from_secs(provider["timeout"].as_u64().unwrap());
    let (_, daemon) = provider["url"].as_str().unwrap().split_once("?timeout=").unwrap();
    assert!(humantime::parse_duration(daemon).unwrap() < gatekeeper && gatekeeper < api_server);
}

#[tokio::test]
async fn without_gatekeeper_the_shipped_webhook_refuses_new_pods_in_covered_namespaces() {
    let Some(kubectl) = tools::find("kubectl") else { return };
    let Some(cluster) = Cluster::shared().await else { return };
    let covered = cluster.namespace("covered").await;
    let other = cluster.namespace("other").await;
    let pod = |namespace, name| {
        objects::workload("Pod", namespace, name, objects::pod_spec(&["app:1"], &[]))
    };
    let mut old = pod(&covered, "old");
    cluster.apply(&old).await;
    let metadata = json!({"name": covered, "labels": {"imgmeta/policies": "enabled"}});
    cluster.apply(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})).await;
    let mut webhook = shipped_object("gatekeeper/webhook.yaml");
    webhook["webhooks"][0]["clientConfig"]["caBundle"] = STANDARD.encode(&Ca::new().pem).into();
    cluster.apply(&webhook).await;

    let create_pods = Rule { group: "", resources: &["pods"], verbs: &["create"] };
    let tenant = cluster.account(&[&covered], &[create_pods]).await;
    until("the webhook to refuse a pod", async || {
        let create = Cli::program(&kubectl)
            .args(&["--kubeconfig", &tenant.kubeconfig, "create", "--dry-run=server", "-f", "-"])
            .stdin(pod(&covered, "new").to_string());
        create.run().await.stderr.contains("failed calling webhook")
    })
    .await;
    cluster.apply(&pod(&other, "new")).await;
    old["metadata"]["labels"] = json!({"a": "b"});
    cluster.apply(&old).await;
}
