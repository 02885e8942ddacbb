//! The shipped policies, each in its real engine, against one table of cases.

mod cases;
mod engines;

use base64::{Engine as _, engine::general_purpose::STANDARD};
use cases::{ALLOWED, Case, LABEL, PRELOADED, ROOT, Table, image_of};
use engines::{Driver, Engine, Opa};
use serde_json::{Value, json};

use super::client::*;
use crate::{
    scene::Scene,
    support::{
        cluster::{objects, rbac},
        *,
    },
};

const POLICIES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/policies");

struct Bench {
    scene: Scene,
    daemon: Daemon,
    ca: Ca,
    gatekeeper_ca: Ca,
    folder: Folder,
    cases: Vec<Case>,
}

impl Bench {
    async fn start() -> Option<Self> {
        let scene = Scene::new().await?;
        scene.login(&scene.team, "pull", "alice").await;
        scene.cluster.grant(&scene.account.user(), "", &rbac::REVIEW_CALLERS).await;
        let ca = Ca::new();
        let gatekeeper_ca = Ca::new();
        let server = ca.server();
        let folder = Folder::new();
        let config = json!({"Entrypoint": ["/app"], "User": "1", "Labels": {LABEL: "x"}});
        let entry = json!({"image": scene.registry.reference(PRELOADED), "config": config});
        let statics = folder.write("static.json", json!({"images": [entry]}).to_string());
        let flags: [&[&str]; 7] = [
            &LISTEN,
            &tls_flags(&server),
            &["--client-ca-file", &ca.file, "--gatekeeper-ca-file", &gatekeeper_ca.file],
            &["--token-audience", "kyverno-svc.kyverno.io", "--no-warm"],
            &["--platforms", "linux/amd64,linux/arm64"],
            &["--static-images", &statics],
            // So that only a policy's own deadline ends the wait for a registry that hangs.
            &["--registry-timeout", "5m"],
        ];
        let daemon = scene.daemon(&flags.concat()).await;
        let cases = Table(&scene).cases();
        Some(Self { scene, daemon, ca, gatekeeper_ca, folder, cases })
    }

    fn url(&self) -> String {
        Http::tls(&self.daemon, &self.ca, None).url
    }

    /// Lets `user` read images, and has each case's cached, so that no engine's timeout matters.
    async fn prepare(&self, user: &str, http: &Http) {
        for namespace in [&self.scene.other, &self.scene.team] {
            self.scene.cluster.grant(user, namespace, &[rbac::GET_IMAGES]).await;
        }
        for (request, _) in &self.cases {
            let body = json!({"pod": request["object"], "allPlatforms": true});
            until("the role to count", async || {
                http.call("ResolvePod", body.clone()).await.0 != 403
            })
            .await;
        }
    }

    /// A shipped file as its user would fill it in.
    fn fill_in(&self, name: &str, ca_bundle: &str) -> String {
        shipped(name)
            .replace("https://imgmeta.imgmeta-system.svc:8443", &self.url())
            .replace("CA_BUNDLE", ca_bundle)
    }

    async fn check(&mut self, mut engine: impl Engine) {
        let mut wrong = Vec::new();
        let mut judge = async |request: &Value, expected: &str| {
            let denials = engine.denials(request).await;
            let messages = denials.as_array().unwrap();
            let is_right = messages.is_empty() == (expected == ALLOWED)
                && messages.iter().all(|message| message.as_str().unwrap().contains(expected));
            if !is_right {
                let spec = &request["object"]["spec"];
                wrong.push(format!("expected {expected:?}, got {denials} for {spec}"));
            }
        };
        for (request, expected) in &self.cases {
            judge(request, expected).await;
        }

        // A tag that moves is judged as it is now, whatever the daemon and the engine have cached.
        let table = Table(&self.scene);
        let moving = table.pod(&table.push("moving:1", image_of("1000")));
        judge(&moving, ALLOWED).await;
        table.push("moving:1", image_of("0"));
        judge(&moving, ROOT).await;

        // A registry that hangs leaves its last answer standing, but a silent daemon admits nothing.
        let (fine, _) = &self.cases[0];
        let gate = self.scene.registry.hold(|_| true);
        judge(fine, ALLOWED).await;
        gate.reached_by(1).await;
        self.daemon.process.signal(Signal::STOP);
        judge(fine, "imgmeta").await;
        self.daemon.process.kill();
        judge(fine, "imgmeta").await;

        assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    }
}

pub fn shipped(name: &str) -> String {
    std::fs::read_to_string(format!("{POLICIES}/{name}")).unwrap()
}

#[tokio::test]
async fn opa_enforces_the_shipped_policy() {
    let Some(program) = tools::find("opa") else { return };
    let Some(mut bench) = Bench::start().await else { return };
    let own = bench.ca.client("opa", None);
    bench.prepare("opa", &Http::tls(&bench.daemon, &bench.ca, Some(&own))).await;
    let mut data: Value = serde_saphyr::from_str(&shipped("opa/data.yaml")).unwrap();
    let connection = json!({
        "url": bench.url(),
        "tls_ca_cert_file": bench.ca.file,
        "tls_client_cert_file": own.file,
        "tls_client_key_file": own.key_file,
    });
    json_patch::merge(&mut data["imgmeta"]["settings"]["connection"], &connection);
    let data = bench.folder.write("data.json", data.to_string());
    bench.check(Opa { program, policy: format!("{POLICIES}/opa/images.rego"), data }).await;
}

#[tokio::test]
#[ignore = "compiles Gatekeeper: scripts/test-policies"]
async fn gatekeeper_enforces_the_shipped_constraints_and_pins() {
    let Some(mut bench) = Bench::start().await else { return };
    let own = bench.gatekeeper_ca.client("gatekeeper-webhook-service.gatekeeper-system.svc", None);
    let http = Http::tls(&bench.daemon, &bench.ca, Some(&own));
    bench.prepare("imgmeta:gatekeeper", &http).await;
    let files = ["provider", "template", "constraints", "pin"].map(|name| {
        bench.fill_in(&format!("gatekeeper/{name}.yaml"), &STANDARD.encode(&bench.ca.pem))
    });
    let policies = bench.folder.write("policies.yaml", files.join("---\n"));
    let mut gatekeeper = Driver::start("gatekeeper", &[&policies, &own.file, &own.key_file], &[]);

    let manifest = Manifest::image("/app");
    let public = publish(&bench.scene.registry, "public:1", &manifest);
    let private = bench.scene.registry.reference("fine:1");
    http.provide("/pin?timeout=1m", &[&public, &private]).await;
    let spec = objects::pod_spec(&[&public, &private], &["pull"]);
    let pod = objects::workload("Pod", &bench.scene.team, "web", spec);
    let reviewed = gatekeeper.review(&review(&pod, None)["request"]).await;
    let mutated = &reviewed["object"]["spec"]["containers"];
    assert_eq!(mutated[0]["image"], format!("{public}@{}", manifest.digest()));
    assert_eq!(mutated[1]["image"], private);

    bench.check(gatekeeper).await;
}

#[tokio::test]
#[ignore = "compiles Kyverno: scripts/test-policies"]
async fn kyverno_enforces_the_shipped_policy() {
    let Some(mut bench) = Bench::start().await else { return };
    let cluster = &bench.scene.cluster;
    let account = cluster.account(&[&bench.scene.team], &[rbac::GET_IMAGES]).await;
    let token = cluster.token(&account.namespace, &account.name, &["kyverno-svc.kyverno.io"]).await;
    let http = Http::tls(&bench.daemon, &bench.ca, None).with_token(&token);
    bench.prepare(&account.user(), &http).await;
    let policy = bench.fill_in("kyverno/images.yaml", &json!(bench.ca.pem).to_string());
    let policy = bench.folder.write("policy.yaml", policy);
    let token = bench.folder.write("token", token);
    // Its default list holds loopback, where this daemon is.
    let variables =
        [("FLAG_HTTP_BLOCKLIST", "169.254.0.0/16"), ("KYVERNO_SCOPED_TOKEN_PATH", &token)];
    bench.check(Driver::start("kyverno", &[&policy], &variables)).await;
}
