//! A real Kubernetes API server, driven as its administrator.

mod control_plane;
pub mod objects;
pub mod rbac;

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering},
};

use http::Method;
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use self::control_plane::{ADMIN_TOKEN, ControlPlane};
pub use self::rbac::Account;
use super::{Ca, DaemonBuilder, Signal, tools};

pub struct Cluster {
    plane: Arc<ControlPlane>,
    /// Not shared between tests, because its connections belong to one test's runtime.
    http: reqwest::Client,
}

/// A line of the audit log. Fields that do not apply are empty.
#[derive(Debug)]
pub struct ApiRequest {
    pub verb: String,
    pub resource: String,
    pub namespace: String,
    pub name: String,
    pub uri: String,
}

impl Cluster {
    /// The API server that tests of one binary have in common. A daemon attached to it must be
    /// limited to the test's own namespaces, or it would warm other tests' workloads.
    pub async fn shared() -> Option<Self> {
        static PLANE: OnceCell<Arc<ControlPlane>> = OnceCell::const_new();
        let (api_server, etcd) = (tools::find("kube-apiserver")?, tools::find("etcd")?);
        let start = async || {
            let plane = ControlPlane::start(&api_server, &etcd).await;
            plane.clean_up_at_exit();
            Arc::new(plane)
        };
        Some(Self::on(PLANE.get_or_init(start).await.clone()))
    }

    /// An API server for one test, which may stop it. Starting takes several seconds.
    pub async fn start() -> Option<Self> {
        let (api_server, etcd) = (tools::find("kube-apiserver")?, tools::find("etcd")?);
        Some(Self::on(Arc::new(ControlPlane::start(&api_server, &etcd).await)))
    }

    fn on(plane: Arc<ControlPlane>) -> Self {
        Self { http: plane.ca.http_client(), plane }
    }

    /// Kills the API server. etcd keeps its data.
    pub fn stop(&mut self) {
        self.own_plane().api_server.kill();
    }

    pub async fn restart(&mut self) {
        self.own_plane().api_server.respawn();
        self.own_plane().ready().await;
        self.http = self.plane.ca.http_client();
    }

    /// `STOP` freezes the API server with its connections open, and `CONT` thaws it.
    pub fn signal(&mut self, signal: Signal) {
        self.own_plane().api_server.signal(signal);
    }

    fn own_plane(&mut self) -> &mut ControlPlane {
        Arc::get_mut(&mut self.plane).expect("the shared API server must keep running")
    }

    pub fn port(&self) -> u16 {
        self.plane.port
    }

    pub fn ca(&self) -> &Ca {
        &self.plane.ca
    }

    /// The file of the API server's own certificate.
    pub fn certificate(&self) -> &str {
        &self.plane.certificate
    }

    pub fn client_ca(&self) -> &rcgen::CertifiedIssuer<'static, rcgen::KeyPair> {
        &self.plane.client_ca
    }

    /// Creates a namespace with a name of its own, and its `default` ServiceAccount.
    pub async fn namespace(&self, prefix: &str) -> String {
        let name = unique(prefix);
        self.apply(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}))
            .await;
        self.service_account(&name, "default", &[]).await;
        name
    }

    /// Creates or replaces a `kubernetes.io/dockerconfigjson` Secret.
    pub async fn pull_secret(&self, namespace: &str, name: &str, docker_config: &str) {
        let (kind, key) = ("kubernetes.io/dockerconfigjson", ".dockerconfigjson");
        self.apply(&objects::secret(namespace, name, kind, key, docker_config)).await;
    }

    /// Creates a ServiceAccount, or replaces its pull secrets.
    pub async fn service_account(&self, namespace: &str, name: &str, pull_secrets: &[&str]) {
        let mut account = objects::object("ServiceAccount", namespace, name);
        account["imagePullSecrets"] = objects::names(pull_secrets);
        self.apply(&account).await;
    }

    /// Creates or updates an object, and returns it as stored.
    pub async fn apply(&self, object: &Value) -> Value {
        self.apply_to(object, "").await
    }

    /// Applies to a subresource, such as `/status`.
    pub async fn apply_to(&self, object: &Value, subresource: &str) -> Value {
        let path = format!("{}{subresource}?fieldManager=test&force=true", objects::path(object));
        self.send(Method::PATCH, &path, "application/apply-patch+yaml", object).await
    }

    /// Deletes at once. Without controllers, nothing that the object owns goes with it.
    pub async fn delete(&self, kind: &str, namespace: &str, name: &str) {
        let path = objects::path(&objects::object(kind, namespace, name));
        let options = json!({"gracePeriodSeconds": 0, "propagationPolicy": "Background"});
        self.send(Method::DELETE, &path, "application/json", &options).await;
    }

    pub async fn post(&self, path: &str, body: &Value) -> Value {
        self.send(Method::POST, path, "application/json", body).await
    }

    pub async fn send(&self, method: Method, path: &str, media_type: &str, body: &Value) -> Value {
        let request = self.http.request(method, self.plane.url() + path).bearer_auth(ADMIN_TOKEN);
        let request = request.header("content-type", media_type).body(body.to_string());
        let response = request.send().await.unwrap();
        let (status, body) = (response.status(), response.json::<Value>().await.unwrap());
        assert!(status.is_success(), "{path}: {body}");
        body
    }

    /// A daemon that serves `namespaces`, or all if there are none, with the documented RBAC for
    /// reading Secrets and watching workloads.
    pub async fn daemon(&self, namespaces: &[&str]) -> DaemonBuilder {
        self.account(namespaces, &rbac::default_rules()).await.daemon()
    }

    /// What `account` has asked of the API server so far.
    pub fn requests(&self, account: &Account) -> Vec<ApiRequest> {
        let log = std::fs::read_to_string(self.plane.folder.path("audit.log")).unwrap_or_default();
        let user = format!("\"{}\"", account.user());
        let lines = log.lines().filter(|line| line.contains(&user));
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let parse = |event: Value| ApiRequest {
            verb: text(&event["verb"]),
            resource: text(&event["objectRef"]["resource"]),
            namespace: text(&event["objectRef"]["namespace"]),
            name: text(&event["objectRef"]["name"]),
            uri: text(&event["requestURI"]),
        };
        lines.filter_map(|line| serde_json::from_str(line).ok()).map(parse).collect()
    }

    /// How often `account` has used `verb` on `resource`, such as `get` on `secrets`.
    pub fn count(&self, account: &Account, verb: &str, resource: &str) -> usize {
        self.requests(account).iter().filter(|r| r.verb == verb && r.resource == resource).count()
    }
}

fn unique(prefix: &str) -> String {
    static NEXT: AtomicU32 = AtomicU32::new(1000);
    format!("{prefix}-{}", NEXT.fetch_add(1, Ordering::Relaxed))
}
