//! The webhooks as the chart registers them, called by the real API server. A test plays the
//! controllers, as their users, and the kubelet.

use axum::{Json, Router, routing::post};
use base64::{Engine, engine::general_purpose::STANDARD};
use http::Method;
use serde_json::{Value, json};

use super::super::client::*;
use crate::{
    scene::Scene,
    support::{cluster::objects, *},
};

pub const TENANT: &str = "alice";
pub const CONTROLLER: &str = "system:serviceaccount:kube-system:replicaset-controller";

pub const REFUSALS: &str = "imgmeta_admission_refusals_total";

/// A daemon that admits the namespace `team`.
pub struct Site {
    pub scene: Scene,
    pub daemon: Daemon,
    mode: &'static str,
    flags: Vec<String>,
    ca: Ca,
    _folder: Folder,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub warnings: String,
    pub object: Value,
}

impl Reply {
    pub fn image(&self) -> &str {
        let image = self.object["spec"]["containers"][0]["image"].as_str();
        image.unwrap_or_else(|| panic!("{self:?}"))
    }

    pub fn is_refused_for(&self, reason: &str) -> bool {
        self.status == 403 && self.object["message"].as_str().unwrap().contains(reason)
    }
}

impl Site {
    pub async fn start(mode: &'static str, flags: &[&str]) -> Option<Self> {
        let scene = Scene::new().await?;
        let ca = Ca::new();
        let server = ca.server();
        let folder = Folder::new();
        let tokens = folder.write("tokens", TOKEN);
        let admit = ["--admit", "pin,platforms,pullable", "--admit-token-file", &tokens];
        let nodes = ["--platforms", "linux/amd64,linux/arm64", "--no-warm"];
        let flags = [&LISTEN[..], &tls_flags(&server), &admit, &nodes, flags].concat();
        let daemon = scene.daemon(&flags).await;
        let flags = flags.into_iter().map(String::from).collect();
        let site = Self { scene, daemon, mode, flags, ca, _folder: folder };
        site.register_daemon().await;
        Some(site)
    }

    /// Puts a new daemon, which knows only what the cluster holds, in this one's place.
    pub async fn replace_daemon(&mut self) {
        let flags = Vec::from_iter(self.flags.iter().map(String::as_str));
        self.daemon = self.scene.daemon(&flags).await;
        self.register_daemon().await;
    }

    async fn register_daemon(&self) {
        let base = Http::tls(&self.daemon, &self.ca, None).url;
        let pods = json!({"apiGroups": [""], "resources": ["pods", "pods/ephemeralcontainers"]});
        let templates = json!({"apiGroups": ["apps", "batch"], "resources": ["*"]});
        let hook =
            |name, path: &str, rule| self.hook(name, &format!("{base}/{path}/{TOKEN}"), rule);
        let paths: &[&str] =
            if self.mode == "enabled" { &["mutate", "validate"] } else { &[self.mode] };
        let judge = paths[paths.len() - 1];
        let hooks = [hook("pods", judge, &pods), hook("templates", judge, &templates)];
        self.register("Validating", "imgmeta", &hooks).await;
        if self.mode == "enabled" {
            self.register("Mutating", "imgmeta", &[hook("pods", "mutate", &pods)]).await;
        }
        let mut probe = self.pod("probe", "probe");
        probe["spec"]["containers"][0]["imagePullPolicy"] = "Never".into();
        for path in paths {
            until("the webhook to be called", async || {
                self.try_as(TENANT, &probe).await;
                self.daemon.metric("imgmeta_admissions_total", &[("webhook", path)]).await > 0.
            })
            .await;
        }
    }

    fn hook(&self, name: &str, url: &str, rule: &Value) -> Value {
        let mut rule = rule.clone();
        rule["apiVersions"] = json!(["v1"]);
        rule["operations"] = json!(["CREATE", "UPDATE"]);
        json!({
            "name": format!("{name}.imgmeta.test"),
            "clientConfig": {"url": url, "caBundle": STANDARD.encode(&self.ca.pem)},
            "rules": [rule],
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": self.scene.team}},
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "timeoutSeconds": 30,
        })
    }

    /// Mutating webhooks run in the order of their names.
    async fn register(&self, kind: &str, name: &str, hooks: &[Value]) {
        let mut hooks = hooks.to_vec();
        if kind == "Mutating" {
            hooks[0]["reinvocationPolicy"] = "IfNeeded".into();
        }
        let configuration = json!({
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": format!("{kind}WebhookConfiguration"),
            "metadata": {"name": format!("{}-{name}", self.scene.team)},
            "webhooks": hooks,
        });
        self.scene.cluster.apply(&configuration).await;
    }

    /// Another webhook, which runs after the daemon's and applies a pod's annotation `patch`.
    pub async fn add_injector(&self) -> Server {
        let inject = async |Json(mut review): Json<Value>| {
            let request = review["request"].take();
            let asked = request["object"]["metadata"]["annotations"]["patch"].as_str();
            let mut patch: Vec<Value> = serde_json::from_str(asked.unwrap_or("[]")).unwrap();
            if asked.is_some() {
                patch.push(json!({"op": "remove", "path": "/metadata/annotations/patch"}));
            }
            let patch = STANDARD.encode(json!(patch).to_string());
            review["response"] = json!({"uid": request["uid"], "allowed": true, "patchType": "JSONPatch", "patch": patch});
            Json(review)
        };
        let tls = self.ca.server().server_config();
        let injector = Server::start(Router::new().route("/", post(inject)), Some(tls));
        let pods = json!({"apiGroups": [""], "resources": ["pods"]});
        self.register("Mutating", "later", &[self.hook("later", &injector.url(), &pods)]).await;
        let mut probe = self.pod("probe", &self.push("probe:1", "probe").0);
        probe["metadata"]["annotations"] = json!({"patch": "[]"});
        until("the injector to be called", async || {
            let reply = self.try_as(TENANT, &probe).await;
            reply.status == 201 && reply.object["metadata"]["annotations"]["patch"].is_null()
        })
        .await;
        injector
    }

    /// Publishes an image for both platforms, and gives its reference without and with its digest.
    pub fn push(&self, name: &str, version: &str) -> (String, String) {
        let manifest = Manifest::multi_platform(&format!("/{version}"));
        let image = publish(&self.scene.registry, name, &manifest);
        let pinned = format!("{image}@{}", manifest.digest());
        (image, pinned)
    }

    pub fn pod(&self, name: &str, image: &str) -> Value {
        self.workload("Pod", name, image)
    }

    pub fn workload(&self, kind: &str, name: &str, image: &str) -> Value {
        objects::workload(kind, &self.scene.team, name, objects::pod_spec(&[image], &[]))
    }

    pub async fn create_as(&self, user: &str, object: &Value) -> Reply {
        self.send(user, Method::POST, &collection(object), object).await
    }

    /// A dry run.
    pub async fn try_as(&self, user: &str, object: &Value) -> Reply {
        self.send(user, Method::POST, &(collection(object) + "?dryRun=All"), object).await
    }

    /// A strategic merge patch, as `kubectl set image` and `kubectl debug` send.
    pub async fn patch(&self, object: &Value, subresource: &str, patch: &Value) -> Reply {
        self.send(TENANT, Method::PATCH, &(objects::path(object) + subresource), patch).await
    }

    async fn send(&self, user: &str, method: Method, path: &str, body: &Value) -> Reply {
        let cluster = &self.scene.cluster;
        let media_type = match method {
            Method::PATCH => "application/strategic-merge-patch+json",
            _ => "application/json",
        };
        let url = format!("https://127.0.0.1:{}{path}", cluster.port());
        let request = cluster.ca().http_client().request(method, url).bearer_auth("admin-token");
        let request = request
            .header("impersonate-user", user)
            .header("impersonate-group", "system:masters")
            .header("content-type", media_type);
        let response = request.body(body.to_string()).send().await.unwrap();
        let warnings = response.headers().get_all("warning").iter();
        Reply {
            warnings: warnings.map(|warning| warning.to_str().unwrap()).collect(),
            status: response.status().as_u16(),
            object: response.json().await.unwrap(),
        }
    }

    /// Whether the daemon's watch shows a pod that runs `image_id`.
    pub async fn sees_running(&self, image_id: &str) -> bool {
        let namespace = self.scene.team.clone();
        let mut client = api::client(self.daemon.tls_channel(&self.ca, None), None);
        let page = client.list_bindings(api::ListBindingsRequest { namespace, ..<_>::default() });
        let bindings = page.await.unwrap().into_inner().bindings;
        bindings.iter().flat_map(|binding| &binding.running).any(|one| one.digest == image_id)
    }

    /// Writes the status of a pod's first container, as its kubelet would.
    pub async fn report(&self, pod: &Value, state: Value, image_id: &str) {
        let image = &pod["spec"]["containers"][0]["image"];
        let container = json!({
            "name": "c0", "image": image, "imageID": image_id, "state": state,
            "ready": false, "restartCount": 0,
        });
        let status = json!({"status": {"containerStatuses": [container]}});
        let reply = self.patch(pod, "/status", &status).await;
        assert_eq!(reply.status, 200, "{reply:?}");
    }
}

fn collection(object: &Value) -> String {
    objects::path(object).rsplit_once('/').unwrap().0.to_owned()
}
