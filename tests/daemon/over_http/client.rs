//! Calls to a daemon's HTTP listener.

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};

use crate::support::*;

pub const LISTEN: [&str; 2] = ["--http-listen", "127.0.0.1:0"];
pub const SERVICE: &str = "/imgmeta.v1.ImageMetadataService";
pub const TOKEN: &str = "0123456789abcdef0123456789abcdef";

pub struct Http {
    pub url: String,
    client: reqwest::Client,
    token: Option<String>,
}

impl Http {
    pub fn plain(daemon: &Daemon) -> Self {
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        Self { url: format!("http://{}", address(daemon)), client, token: None }
    }

    pub fn tls(daemon: &Daemon, ca: &Ca, certificate: Option<&Certificate>) -> Self {
        let root = reqwest::Certificate::from_pem(ca.pem.as_bytes()).unwrap();
        let mut client = reqwest::Client::builder().no_proxy().tls_certs_only([root]);
        if let Some(own) = certificate {
            let pem = [own.pem.as_bytes(), own.key_pem.as_bytes()].concat();
            client = client.identity(reqwest::Identity::from_pem(&pem).unwrap());
        }
        let url = format!("https://{}", address(daemon));
        Self { url, client: client.build().unwrap(), token: None }
    }

    pub fn with_token(self, token: &str) -> Self {
        Self { token: Some(token.into()), ..self }
    }

    pub fn request(&self, path: &str) -> reqwest::RequestBuilder {
        let request = self.client.post(self.url.clone() + path);
        self.token.iter().fold(request, reqwest::RequestBuilder::bearer_auth)
    }

    pub async fn get(&self, path: &str) -> reqwest::Response {
        in_time("an HTTP reply", self.client.get(self.url.clone() + path).send()).await.unwrap()
    }

    pub async fn post(&self, path: &str, body: &Value) -> (u16, Value) {
        send(self.request(path).json(body)).await
    }

    pub async fn call(&self, method: &str, body: Value) -> (u16, Value) {
        self.post(&format!("{SERVICE}/{method}"), &body).await
    }

    /// Gatekeeper's `response`.
    pub async fn provide(&self, query: &str, keys: &[&str]) -> (u16, Value) {
        let request = json!({"kind": "ProviderRequest", "request": {"keys": keys}});
        let (status, mut reply) = self.post(&format!("/gatekeeper{query}"), &request).await;
        (status, reply["response"].take())
    }

    pub async fn admit(&self, pod: &Value, old: Option<&Value>) -> Admitted {
        self.review("/admission", &review(pod, old)).await
    }

    pub async fn review(&self, path: &str, review: &Value) -> Admitted {
        let (status, reply) = self.post(path, review).await;
        assert_eq!((status, &reply["response"]["uid"]), (200, &json!("uid")), "{reply}");
        let (response, mut pod) = (&reply["response"], review["request"]["object"].clone());
        if let Some(patch) = response["patch"].as_str() {
            let patch: json_patch::Patch =
                serde_json::from_slice(&STANDARD.decode(patch).unwrap()).unwrap();
            json_patch::patch(&mut pod, &patch).unwrap();
        }
        let refusal = response["status"]["message"].as_str().map(String::from);
        assert_eq!(response["allowed"], refusal.is_none());
        Admitted { pod, refusal, warnings: response["warnings"].to_string() }
    }
}

#[derive(Debug)]
pub struct Admitted {
    /// After the patch.
    pub pod: Value,
    pub refusal: Option<String>,
    pub warnings: String,
}

pub async fn send(request: reqwest::RequestBuilder) -> (u16, Value) {
    let response = in_time("an HTTP reply", request.send()).await.unwrap();
    assert_eq!(response.headers()["content-type"], "application/json");
    (response.status().as_u16(), response.json().await.unwrap())
}

pub fn review(object: &Value, old: Option<&Value>) -> Value {
    let version = object["apiVersion"].as_str().unwrap();
    let (group, version) = version.split_once('/').unwrap_or(("", version));
    json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": {
        "uid": "uid",
        "kind": {"group": group, "version": version, "kind": object["kind"]},
        "namespace": object["metadata"]["namespace"],
        "operation": if old.is_some() { "UPDATE" } else { "CREATE" },
        "object": object,
        "oldObject": old,
    }})
}

/// The flags with which a daemon serves TLS under `ca`.
pub fn tls_flags(server: &Certificate) -> [&str; 4] {
    ["--tls-cert-file", &server.file, "--tls-key-file", &server.key_file]
}

/// Stores an image that everyone may read.
pub fn publish(registry: &Registry, name: &str, manifest: &Manifest) -> String {
    registry.make_public(name.split(':').next().unwrap());
    registry.push(name, manifest)
}

fn address(daemon: &Daemon) -> String {
    let listening = daemon.logs().into_iter().find(|line| line["server"] == "http").unwrap();
    listening["address"].as_str().unwrap().into()
}
