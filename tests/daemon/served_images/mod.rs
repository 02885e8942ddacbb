//! The registry endpoint, and `imgmeta scan` on top of it.

mod clients;
mod isolation;
mod protocol;
mod scan;
mod streams;

use reqwest::{Method, RequestBuilder, Response};
use serde_json::{Value, json};

use crate::{
    scene::Scene,
    support::{cluster::rbac, *},
};

const SERVE: [&str; 3] = ["--http-listen", "127.0.0.1:0", "--serve-images"];
const GET_LAYERS: rbac::Rule = rbac::Rule { resources: &["layers"], ..rbac::GET_IMAGES };

/// A client of a daemon's `/v2/`.
#[derive(Clone)]
struct Puller {
    /// `127.0.0.1:PORT`.
    host: String,
    url: String,
    client: reqwest::Client,
    password: Option<String>,
}

impl Puller {
    fn plain(daemon: &Daemon) -> Self {
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        let listening = daemon.logs().into_iter().find(|line| line["server"] == "http").unwrap();
        let host = listening["address"].as_str().unwrap().to_owned();
        Self { url: format!("http://{host}/v2/"), host, client, password: None }
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let request = self.client.request(method, self.url.clone() + path);
        self.password.iter().fold(request, |request, it| request.basic_auth("any", Some(it)))
    }

    async fn get(&self, path: &str) -> Response {
        send(self.request(Method::GET, path)).await
    }

    /// Asserts 200.
    async fn bytes(&self, path: &str) -> Vec<u8> {
        let reply = self.get(path).await;
        assert_eq!(reply.status(), 200, "{path}: {}", reply.text().await.unwrap());
        reply.bytes().await.unwrap().into()
    }

    /// The status, and the error's code and reason.
    async fn refusal(&self, path: &str) -> String {
        let reply = self.get(path).await;
        let status = reply.status().as_u16();
        let body: Value = reply.json().await.unwrap_or_default();
        let text = |value: &Value| value.as_str().unwrap_or("-").to_owned();
        let error = &body["errors"][0];
        format!("{status} {} {}", text(&error["code"]), text(&error["detail"]["reason"]))
    }
}

async fn send(request: RequestBuilder) -> Response {
    in_time("an HTTP reply", request.send()).await.unwrap()
}

/// A daemon that authenticates its callers, as the chart's does.
struct Service {
    daemon: Daemon,
    ca: Ca,
    _certificate: Certificate,
}

impl Service {
    async fn start(scene: &Scene, flags: &[&str]) -> Self {
        scene.cluster.grant(&scene.account.user(), "", &rbac::REVIEW_CALLERS).await;
        let ca = Ca::new();
        let own = ca.server();
        let tls = ["--tls-cert-file", &own.file, "--tls-key-file", &own.key_file];
        let callers = ["--token-audience", "imgmeta", "--client-ca-file", &ca.file];
        let daemon = scene.daemon(&[&SERVE[..], &tls, &callers, flags].concat()).await;
        Self { daemon, ca, _certificate: own }
    }

    fn puller(&self, password: Option<&str>) -> Puller {
        let plain = Puller::plain(&self.daemon);
        Puller {
            url: format!("https://{}/v2/", plain.host),
            client: self.ca.http_client(),
            password: password.map(str::to_owned),
            ..plain
        }
    }
}

/// The token of a new account with `rules` in the scene's team.
async fn token_with(scene: &Scene, rules: &[rbac::Rule]) -> String {
    let account = scene.cluster.account(&[&scene.team], rules).await;
    scene.cluster.token(&account.namespace, &account.name, &["imgmeta"]).await
}

/// The path of a pod with the pull secret `pull`, spelled as the manual says.
fn path(namespace: &str, host: &str, repository: &str) -> String {
    format!("{namespace}/default_pull/{}/{repository}", host.replace(':', ".port_"))
}

/// An image whose one layer is these bytes, uncompressed.
fn image_of(layer: &[u8]) -> Manifest {
    let rootfs = json!({"type": "layers", "diff_ids": [sha256(layer)]});
    let config = json!({"os": "linux", "architecture": "amd64", "config": {}, "rootfs": rootfs});
    let mut image = Image::new("").raw_config(config.to_string()).build();
    let media_type = "application/vnd.oci.image.layer.v1.tar";
    image.body["layers"] =
        json!([{"mediaType": media_type, "digest": sha256(layer), "size": layer.len()}]);
    image.blobs[1] = layer.to_vec();
    image
}

fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::fill(&mut bytes);
    bytes
}

/// A trusting daemon, and an image of one layer that the team's Secret `pull` can read.
struct OneLayer {
    scene: Scene,
    daemon: Daemon,
    puller: Puller,
    layer: Vec<u8>,
    /// The layer's path under `/v2/`.
    blob: String,
}

impl OneLayer {
    async fn of(length: usize, flags: &[&str]) -> Option<Self> {
        let scene = Scene::new().await?;
        let layer = noise(length);
        scene.registry.push_for(&["alice"], "app:v1", &image_of(&layer));
        scene.login(&scene.team, "pull", "alice").await;
        let daemon = scene.daemon(&[&SERVE[..], flags].concat()).await;
        let name = path(&scene.team, &scene.registry.host, "app");
        let blob = format!("{name}/blobs/{}", sha256(&layer));
        Some(Self { puller: Puller::plain(&daemon), scene, daemon, layer, blob })
    }
}
