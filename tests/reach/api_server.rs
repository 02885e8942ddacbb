//! The way to the API server: proxies and certificates.

use base64::{Engine, prelude::BASE64_STANDARD};
use rcgen::{CertificateParams, DnType, KeyPair, SigningKey};
use serde_json::{Value, json};
use x509_cert::der::{Any, Decode, Encode, asn1::BitString};

use crate::{
    stand_ins::{Internet, assert_mentions},
    support::{
        cluster::{Account, objects, rbac},
        *,
    },
};

/// An image that the Secret `pull` reads.
struct Scene {
    cluster: Cluster,
    internet: Internet,
    team: String,
    image: String,
    account: Account,
    folder: Folder,
    _registry: Registry,
}

impl Scene {
    async fn new() -> Option<Self> {
        let (cluster, internet) = (Cluster::shared().await?, Internet::start().await);
        internet.route("127.0.0.1", &format!("127.0.0.1:{}", cluster.port()));
        let (team, registry) =
            (cluster.namespace("team").await, internet.registry("registry.example"));
        let image = registry.push_for(&["alice"], "app:1", &Manifest::image("/app"));
        cluster.pull_secret(&team, "pull", &registry.docker_config("alice")).await;
        let account = cluster.account(&[&team], &rbac::default_rules()).await;
        Some(Self {
            cluster,
            internet,
            team,
            image,
            account,
            folder: Folder::new(),
            _registry: registry,
        })
    }

    /// With the account's kubeconfig, its cluster and user changed by `edit`.
    fn daemon(&self, edit: impl FnOnce(&mut Value, &mut Value)) -> DaemonBuilder {
        let mut config: Value =
            serde_json::from_slice(&std::fs::read(&self.account.kubeconfig).unwrap()).unwrap();
        let mut user = config["users"][0]["user"].take();
        edit(&mut config["clusters"][0]["cluster"], &mut user);
        config["users"][0]["user"] = user;
        let file = self.folder.write("config", config.to_string());
        self.internet.daemon().args(&["--namespace", &self.team, "--kubeconfig", &file])
    }

    /// Asserts that `daemon` sees a new workload come down its watch, and reads the Secret.
    async fn assert_serves(&self, daemon: DaemonBuilder, name: &str) {
        let daemon = daemon.start().await;
        until("the watch", async || {
            daemon.metric("imgmeta_watch_up", &[("kind", "Job")]).await == 1.
        })
        .await;
        let spec = objects::pod_spec(&[&self.image], &["pull"]);
        self.cluster.apply(&objects::workload("Job", &self.team, name, spec)).await;
        let identity = workload(&self.team, "Job", name);
        eventually(name, async || daemon.config(&self.image, &identity).await.ok()).await;
    }
}

#[tokio::test]
async fn a_kubeconfigs_proxy_url_applies_and_the_environments_proxy_does_not() {
    let Some(scene) = Scene::new().await else { return };
    let with_proxy = |url: &str| scene.daemon(|cluster, _| cluster["proxy-url"] = url.into());
    scene.assert_serves(with_proxy(""), "direct").await;
    assert_eq!(scene.internet.hosts(), ["registry.example"]);

    let daemon =
        with_proxy(&format!("http://{}", scene.internet.proxy)).env("NO_PROXY", "127.0.0.1");
    scene.assert_serves(daemon, "proxied").await;
    assert_eq!(scene.internet.hosts(), ["127.0.0.1", "registry.example"]);

    let said = with_proxy("ftp://user:hunter2@127.0.0.1").is_rejected().await;
    assert_mentions(&said, &["http, https or socks5"]);
    assert!(!said.contains("hunter2"), "{said}");
}

#[tokio::test]
async fn the_servers_own_certificate_may_stand_for_its_authority_but_no_other() {
    let Some(scene) = Scene::new().await else { return };
    let trusting =
        |file: &str| scene.daemon(|cluster, _| cluster["certificate-authority"] = file.into());
    scene.assert_serves(trusting(scene.cluster.certificate()), "pinned").await;

    let daemon = trusting(&scene.internet.ca.server().file).start().await;
    let answer = daemon.config(&scene.image, &pod(&scene.team, &["pull"])).await;
    assert_mentions(
        &answer.fails_with(tonic::Code::Unavailable, "CLUSTER_UNAVAILABLE"),
        &["certificate"],
    );
}

#[tokio::test]
async fn a_version_1_client_certificate_names_the_daemon() {
    let Some(scene) = Scene::new().await else { return };
    let (key, ca, mut params) =
        (KeyPair::generate().unwrap(), scene.cluster.client_ca(), CertificateParams::default());
    params.distinguished_name.push(DnType::CommonName, scene.account.user());
    // Signed anew without its first field, the version, and without extensions.
    let mut certificate = Vec::<Any>::from_der(params.signed_by(&key, ca).unwrap().der()).unwrap();
    let fields = Vec::<Any>::from_der(&certificate[0].to_der().unwrap()).unwrap();
    let signed = fields[1..7].to_vec().to_der().unwrap();
    let signature = BitString::from_bytes(&ca.key().sign(&signed).unwrap()).unwrap();
    (certificate[0], certificate[2]) =
        (Any::from_der(&signed).unwrap(), Any::encode_from(&signature).unwrap());
    let der = BASE64_STANDARD.encode(certificate.to_der().unwrap());
    let file = scene.folder.write(
        "user.crt",
        format!("-----BEGIN CERTIFICATE-----\n{der}\n-----END CERTIFICATE-----\n"),
    );

    let login = json!({"client-certificate": file, "client-key-data": BASE64_STANDARD.encode(key.serialize_pem())});
    scene.assert_serves(scene.daemon(|_, user| *user = login), "version-1").await;
}
