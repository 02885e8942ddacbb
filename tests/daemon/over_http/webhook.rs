//! The real API server calling the webhook.

use axum::{Json, Router, routing::post};
use base64::{Engine, engine::general_purpose::STANDARD};
use http::Method;
use serde_json::{Value, json};

use super::client::*;
use crate::{
    scene::Scene,
    support::{cluster::objects, *},
};

struct Webhook {
    scene: Scene,
    daemon: Daemon,
    image: String,
    pinned: String,
    ca: Ca,
    _folder: Folder,
}

struct Reply {
    status: u16,
    warnings: String,
    object: Value,
}

impl Webhook {
    /// `team` has opted in, and its Secret `pull` reads `image`.
    async fn start() -> Option<Self> {
        let (scene, ca, folder) = (Scene::new().await?, Ca::new(), Folder::new());
        let (image, server) = (scene.push("alice", "app:1"), ca.server());
        let pinned = format!("{image}@{}", Manifest::multi_platform("/app:1").digest());
        scene.login(&scene.team, "pull", "alice").await;
        let admit = [
            "--admit",
            "pin,platforms,pullable",
            "--admit-token-file",
            &folder.write("tokens", TOKEN),
        ];
        let daemon = scene
            .daemon(&[&LISTEN[..], &tls_flags(&server), &admit, &["--no-warm"]].concat())
            .await;
        let webhook = Self { scene, daemon, image, pinned, ca, _folder: folder };
        let url =
            format!("{}/admission/{TOKEN}", Http::tls(&webhook.daemon, &webhook.ca, None).url);
        webhook.register("a", &url, |pod| pod["spec"]["affinity"].is_object()).await;
        Some(webhook)
    }

    /// Webhooks run in the order of their names. Waits until this one has `worked` on a pod.
    async fn register(&self, name: &str, url: &str, worked: impl Fn(&Value) -> bool) {
        let Scene { cluster, team, .. } = &self.scene;
        let resources = ["pods", "pods/ephemeralcontainers"];
        let configuration = json!({"metadata": {"name": format!("{team}-{name}")}, "webhooks": [{
            "name": format!("{name}.imgmeta.test"),
            "clientConfig": {"url": url, "caBundle": STANDARD.encode(&self.ca.pem)},
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": resources, "operations": ["CREATE", "UPDATE"]}],
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": team}},
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "reinvocationPolicy": "IfNeeded",
            "failurePolicy": "Ignore",
            "timeoutSeconds": 30,
        }]});
        let path = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations";
        cluster.post(path, &configuration).await;
        let pod = self.pod(&self.image, &["pull"]);
        let works = async || worked(&self.send(Method::POST, "?dryRun=All", &pod).await.object);
        until("the webhook to be called", works).await;
    }

    fn pod(&self, image: &str, secrets: &[&str]) -> Value {
        objects::workload("Pod", &self.scene.team, "web", objects::pod_spec(&[image], secrets))
    }

    async fn send(&self, method: Method, rest: &str, body: &Value) -> Reply {
        let Scene { cluster, team, .. } = &self.scene;
        let url =
            format!("https://127.0.0.1:{}/api/v1/namespaces/{team}/pods{rest}", cluster.port());
        let is_patch = method == Method::PATCH;
        let media_type =
            if is_patch { "application/strategic-merge-patch+json" } else { "application/json" };
        let request = cluster.ca().http_client().request(method, url).bearer_auth("admin-token");
        let response =
            request.header("content-type", media_type).body(body.to_string()).send().await.unwrap();
        let warnings = format!("{:?}", Vec::from_iter(response.headers().get_all("warning")));
        Reply {
            status: response.status().as_u16(),
            warnings,
            object: response.json().await.unwrap(),
        }
    }
}

#[tokio::test]
async fn a_pod_is_pinned_and_stays_so_through_edits_and_debugging() {
    let Some(webhook) = Webhook::start().await else { return };
    let Webhook { scene, image, pinned, .. } = &webhook;
    scene.cluster.service_account(&scene.team, "default", &["pull"]).await;
    let pod = webhook.pod(image, &[]);
    let created = eventually("the ServiceAccount's secrets to be copied", async || {
        Some(webhook.send(Method::POST, "", &pod).await).filter(|reply| reply.status == 201)
    })
    .await;
    assert_eq!(created.object["spec"]["containers"][0]["image"], **pinned);

    let debug = Manifest::image("/debug");
    let debug_image = scene.registry.push_for(&["alice"], "debug:1", &debug);
    scene.registry.push("app:1", &Manifest::image("/moved"));
    let applied = json!({"metadata": {"labels": {"a": "b"}}, "spec": {"containers": [{"name": "c0", "image": image}]}});
    let updated = webhook.send(Method::PATCH, "/web", &applied).await;
    assert_eq!(updated.object["spec"], created.object["spec"], "{}", updated.object);

    for name in ["first", "second"] {
        let added =
            json!({"spec": {"ephemeralContainers": [{"name": name, "image": debug_image}]}});
        let debugged = webhook.send(Method::PATCH, "/web/ephemeralcontainers", &added).await.object;
        for container in debugged["spec"]["ephemeralContainers"].as_array().expect("no refusal") {
            assert_eq!(container["image"], format!("{debug_image}@{}", debug.digest()));
        }
    }
}

#[tokio::test]
async fn a_sidecar_that_a_later_webhook_injects_is_pinned_and_narrows_the_platforms() {
    let Some(webhook) = Webhook::start().await else { return };
    let manifest = Manifest::image("/proxy");
    let proxy = webhook.scene.registry.push_for(&["alice"], "proxy:1", &manifest);
    let sidecar = json!({"name": "proxy", "image": proxy});
    let inject = async move |Json(mut review): Json<Value>| {
        let request = review["request"].take();
        let is_due = request["object"]["spec"]["containers"][1].is_null();
        let patch = json!(Vec::from_iter(
            is_due.then(|| json!({"op": "add", "path": "/spec/containers/-", "value": sidecar}))
        ));
        let patch = STANDARD.encode(patch.to_string());
        review["response"] = json!({"uid": request["uid"], "allowed": true, "patchType": "JSONPatch", "patch": patch});
        Json(review)
    };
    let injector = Server::start(
        Router::new().route("/", post(inject)),
        Some(webhook.ca.server().server_config()),
    );
    webhook.register("b", &injector.url(), |pod| pod["spec"]["containers"][1].is_object()).await;

    let spec = &webhook
        .send(Method::POST, "", &webhook.pod(&webhook.image, &["pull"]))
        .await
        .object["spec"];
    assert_eq!(spec["containers"][0]["image"], webhook.pinned);
    assert_eq!(spec["containers"][1]["image"], format!("{proxy}@{}", manifest.digest()));
    let amd64 = json!({"key": "kubernetes.io/arch", "operator": "In", "values": ["amd64"]});
    assert!(spec["affinity"].to_string().contains(&amd64.to_string()), "{spec}");
}

#[tokio::test]
async fn the_user_sees_why_a_pod_is_refused_or_unchecked_and_never_the_token() {
    let Some(mut webhook) = Webhook::start().await else { return };
    let Webhook { scene, image, .. } = &webhook;
    let elsewhere =
        docker_config(&format!("{}/other", scene.registry.host), "alice", &password("alice"));
    scene.cluster.pull_secret(&scene.team, "elsewhere", &elsewhere).await;
    let pod = webhook.pod(image, &["elsewhere", "absent"]);
    let refused = webhook.send(Method::POST, "", &pod).await;
    let message = refused.object["message"].as_str().unwrap();
    assert_eq!(refused.status, 403);
    for cause in ["container c0: CREDENTIALS_REJECTED", "/absent", "/elsewhere"] {
        assert!(message.contains(cause), "{cause}: {message}");
    }

    scene.registry.fail_with(503);
    let unknown = webhook.pod(&scene.registry.reference("app:2"), &["pull"]);
    let unchecked = webhook.send(Method::POST, "?dryRun=All", &unknown).await;
    assert_eq!(unchecked.status, 201);
    assert!(
        unchecked.warnings.contains("admitted unchecked: REGISTRY_UNAVAILABLE"),
        "{}",
        unchecked.warnings
    );

    webhook.daemon.process.kill();
    let unseen = webhook.send(Method::POST, "", &unknown).await;
    assert_eq!(unseen.status, 201);
    assert!(!format!("{}{}", unseen.warnings, unseen.object).contains(TOKEN));
}

#[tokio::test]
async fn the_manuals_policy_fails_closed_without_the_webhook() {
    let Some(mut webhook) = Webhook::start().await else { return };
    let Scene { cluster, team, .. } = &webhook.scene;
    webhook.daemon.process.kill();
    let unpinned = format!("{}-old", webhook.image);
    assert_eq!(webhook.send(Method::POST, "", &webhook.pod(&unpinned, &[])).await.status, 201);
    let manual = include_str!("../../../docs/admission.md");
    let yaml = manual.split("```yaml").nth(1).unwrap().split("```").next().unwrap();
    let yaml =
        yaml.replace("imgmeta/admit: enabled", &format!("kubernetes.io/metadata.name: {team}"));
    let kinds = ["validatingadmissionpolicies", "validatingadmissionpolicybindings"];
    for (kind, document) in kinds.iter().zip(yaml.split("---")) {
        let path = format!("/apis/admissionregistration.k8s.io/v1/{kind}");
        cluster.post(&path, &serde_saphyr::from_str::<Value>(document).unwrap()).await;
    }

    let create = async |image: &str| {
        let mut pod = webhook.pod(image, &["pull"]);
        pod["metadata"]["name"] = "new".into();
        webhook.send(Method::POST, "?dryRun=All", &pod).await
    };
    let is_refused =
        async || create(&webhook.image).await.object.to_string().contains("must be pinned");
    until("the policy to count", is_refused).await;
    assert_eq!(create(&webhook.pinned).await.status, 201);

    let mut with_volume = webhook.pod(&webhook.pinned, &[]);
    with_volume["spec"]["volumes"] = json!([{"name": "v", "image": {"reference": webhook.image}}]);
    let refused = webhook.send(Method::POST, "?dryRun=All", &with_volume).await;
    assert!(refused.object.to_string().contains("must be pinned"), "{}", refused.object);

    let labelled = json!({"metadata": {"labels": {"a": "b"}}});
    assert_eq!(webhook.send(Method::PATCH, "/web", &labelled).await.status, 200);
    for (path, list, name) in
        [("/web", "containers", "c0"), ("/web/ephemeralcontainers", "ephemeralContainers", "debug")]
    {
        for (image, status) in [(&webhook.image, 422), (&webhook.pinned, 200)] {
            let change = json!({"spec": {list: [{"name": name, "image": image}]}});
            let reply = webhook.send(Method::PATCH, path, &change).await;
            assert_eq!(reply.status, status, "{list}: {}", reply.object);
        }
    }
}

#[tokio::test]
async fn a_pod_whose_review_is_past_the_limit_is_refused_and_not_waved_through() {
    let Some(webhook) = Webhook::start().await else { return };
    let mut pod = webhook.pod(&webhook.image, &["pull"]);
    // The API server writes each of these as six bytes.
    pod["spec"]["containers"][0]["args"] = json!(["<".repeat(1_300_000)]);
    let refused = webhook.send(Method::POST, "?dryRun=All", &pod).await;
    assert_eq!(refused.status, 403);
    assert!(refused.object["message"].as_str().unwrap().contains("TOO_LARGE"));
}
