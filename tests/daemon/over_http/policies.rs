//! The shipped policies, each in its real engine, against one table of cases.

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
const LABEL: &str = "org.opencontainers.image.source";

struct Bench {
    scene: Scene,
    daemon: Daemon,
    ca: Ca,
    gatekeeper_ca: Ca,
    folder: Folder,
    /// Each request, and what its one denial says. Empty if it is allowed.
    cases: Vec<(Value, &'static str)>,
}

impl Bench {
    async fn start() -> Option<Self> {
        let (scene, ca, gatekeeper_ca) = (Scene::new().await?, Ca::new(), Ca::new());
        scene.login(&scene.team, "pull", "alice").await;
        scene.cluster.grant(&scene.account.user(), "", &rbac::REVIEW_CALLERS).await;
        let server = ca.server();
        let callers = ["--client-ca-file", &ca.file, "--gatekeeper-ca-file", &gatekeeper_ca.file];
        let audience =
            ["--token-audience", "kyverno-svc.kyverno.io", "--no-warm", "--auth-ttl", "0s"];
        let daemon =
            scene.daemon(&[&LISTEN[..], &tls_flags(&server), &callers, &audience].concat()).await;
        let cases = cases(&scene);
        Some(Self { scene, daemon, ca, gatekeeper_ca, folder: Folder::new(), cases })
    }

    fn url(&self) -> String {
        Http::tls(&self.daemon, &self.ca, None).url
    }

    /// Lets `user` read images, and has each case's cached, so that no engine's timeout matters.
    async fn prepare(&self, user: &str, http: Http) {
        for namespace in [&self.scene.other, &self.scene.team] {
            self.scene.cluster.grant(user, namespace, &[rbac::GET_IMAGES]).await;
        }
        for (request, _) in &self.cases {
            let body = json!({"pod": request["object"], "allPlatforms": true});
            until("the role to count", async || {
                http.call("ResolvePod", body.clone()).await.0 == 200
            })
            .await;
        }
    }

    /// A shipped file as its user would fill it in.
    fn fill_in(&self, name: &str, ca_bundle: &str) -> String {
        let shipped = std::fs::read_to_string(format!("{POLICIES}/{name}")).unwrap();
        shipped
            .replace("https://imgmeta.imgmeta-system.svc:8443", &self.url())
            .replace("CA_BUNDLE", ca_bundle)
    }

    /// `engine` gives an object with `denied` for each request.
    async fn check(&mut self, engine: impl AsyncFn(&[Value]) -> Vec<Value>) {
        let requests: Vec<_> = self.cases.iter().map(|(request, _)| request.clone()).collect();
        let verdicts = engine(&requests).await;
        assert_eq!(verdicts.len(), requests.len());
        for ((request, expected), verdict) in self.cases.iter().zip(verdicts) {
            let denied = verdict["denied"].as_array().unwrap();
            let is_right =
                denied.iter().all(|message| message.as_str().unwrap().contains(expected));
            assert!(
                is_right && denied.is_empty() == expected.is_empty(),
                "{expected:?}: {denied:?} for {request}"
            );
        }
        self.daemon.process.kill();
        assert_ne!(engine(&requests[..1]).await[0]["denied"], json!([]), "it must fail closed");
    }
}

fn cases(scene: &Scene) -> Vec<(Value, &'static str)> {
    let now = jiff::Timestamp::now().to_string();
    let labelled =
        Image::new("/app").set("User", "1000:0".into()).set("Labels", json!({LABEL: "x"}));
    let good = labelled.clone().created(&now);
    let push = |name: &str, image: Image| scene.registry.push_for(&["alice"], name, &image.build());
    let user = |user: &str| good.clone().set("User", user.into());
    let request = |kind, namespace, images: &[&str], old| {
        let object =
            objects::workload(kind, namespace, "web", objects::pod_spec(images, &["pull"]));
        review(&object, old)["request"].take()
    };
    let (team, fine, root) =
        (scene.team.as_str(), push("good:1", good.clone()), push("root:1", user("")));
    let pod = |image: &str| request("Pod", team, &[image, &fine], None);
    let hidden =
        Manifest::index([good.clone().build(), user("0:1").platform("linux/arm64").build()]);
    let (old_root, old_fine) = (pod(&root)["object"].take(), pod(&fine)["object"].take());
    vec![
        (pod(&fine), ""),
        (pod(&push("rootless:1", user("rootless"))), ""),
        (request("CronJob", team, &[&fine], None), ""),
        (request("Pod", team, &[&root, &fine], Some(&old_root)), ""),
        (request("Pod", team, &[&root, &fine], Some(&old_fine)), "runs as root"),
        (pod(&root), "runs as root"),
        (pod(&push("named:1", user("root:app"))), "runs as root"),
        (pod(&scene.registry.push_for(&["alice"], "hidden:1", &hidden)), "runs as root"),
        (request("Deployment", team, &[&root], None), "runs as root"),
        (request("CronJob", team, &[&fine, &root], None), "runs as root"),
        (pod(&push("bare:1", good.clone().set("Labels", Value::Null))), "lacks the label"),
        (pod(&push("old:1", good.clone().created("2020-01-01T00:00:00.5Z"))), "last 90 days"),
        (pod(&push("undated:1", labelled)), "last 90 days"),
        // After `team` has had its answer, which an engine may have cached.
        (request("Pod", &scene.other, &[&fine], None), "cannot be read"),
    ]
}

/// One of the programs in tests/policies.
async fn run(engine: Cli, requests: &[Value]) -> Vec<Value> {
    let input: String = requests.iter().map(Value::to_string).collect();
    engine
        .stdin(input)
        .stdout()
        .await
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

fn engine(name: &str) -> Cli {
    let folder = std::env::var("IMGMETA_POLICY_ENGINES").expect("run scripts/test-policies");
    Cli::program(format!("{folder}/{name}"))
}

#[tokio::test]
async fn opa_enforces_the_shipped_policy() {
    let Some(opa) = tools::find("opa") else { return };
    let Some(mut bench) = Bench::start().await else { return };
    let own = bench.ca.client("opa", None);
    bench.prepare("opa", Http::tls(&bench.daemon, &bench.ca, Some(&own))).await;
    let mut data: Value = serde_saphyr::from_str(&bench.fill_in("opa/data.yaml", "")).unwrap();
    data["imgmeta"]["settings"]["connection"] = json!({
        "url": bench.url(),
        "timeout": "30s",
        "tls_ca_cert_file": bench.ca.file,
        "tls_client_cert_file": own.file,
        "tls_client_key_file": own.key_file,
    });
    let (data, policy) =
        (bench.folder.write("data.json", data.to_string()), format!("{POLICIES}/opa/images.rego"));
    let query = r#"[{"denied": d} | some r in input; d := data.imgmeta.images.deny with input as {"request": r}]"#;
    let engine = async |requests: &[Value]| {
        let eval = Cli::program(&opa).args(&[
            "eval",
            "--stdin-input",
            "--format=raw",
            "-d",
            &data,
            "-d",
            &policy,
            query,
        ]);
        serde_json::from_str(&eval.stdin(json!(requests).to_string()).stdout().await).unwrap()
    };
    bench.check(engine).await;
}

#[tokio::test]
#[ignore = "compiles Gatekeeper: scripts/test-policies"]
async fn gatekeeper_enforces_the_shipped_constraints_and_pins() {
    use base64::{Engine, engine::general_purpose::STANDARD};
    let Some(mut bench) = Bench::start().await else { return };
    let own = bench.gatekeeper_ca.client("gatekeeper-webhook-service.gatekeeper-system.svc", None);
    let http = || Http::tls(&bench.daemon, &bench.ca, Some(&own));
    bench.prepare("imgmeta:gatekeeper", http()).await;
    let files = ["provider", "template", "constraints", "pin"].map(|name| {
        bench.fill_in(&format!("gatekeeper/{name}.yaml"), &STANDARD.encode(&bench.ca.pem))
    });
    let policies = bench.folder.write("policies.yaml", files.join("---\n"));
    let gatekeeper = async |requests: &[Value]| {
        run(engine("gatekeeper").args(&[&policies, &own.file, &own.key_file]), requests).await
    };

    let manifest = Manifest::image("/app");
    let (public, private) = (
        publish(&bench.scene.registry, "public:1", &manifest),
        bench.scene.registry.reference("good:1"),
    );
    http().provide("?timeout=1m", &[&public, &private]).await;
    let pod = objects::workload(
        "Pod",
        &bench.scene.team,
        "web",
        objects::pod_spec(&[&public, &private], &["pull"]),
    );
    let mutated = &gatekeeper(&[review(&pod, None)["request"].take()]).await[0]["object"]["spec"]["containers"];
    assert_eq!(mutated[0]["image"], format!("{public}@{}", manifest.digest()));
    assert_eq!(mutated[1]["image"], private);

    bench.check(gatekeeper).await;
}

#[tokio::test]
#[ignore = "compiles Kyverno: scripts/test-policies"]
async fn kyverno_enforces_the_shipped_policy() {
    let Some(mut bench) = Bench::start().await else { return };
    let account = bench.scene.cluster.account(&[&bench.scene.team], &[rbac::GET_IMAGES]).await;
    let token = bench
        .scene
        .cluster
        .token(&account.namespace, &account.name, &["kyverno-svc.kyverno.io"])
        .await;
    bench
        .prepare(&account.user(), Http::tls(&bench.daemon, &bench.ca, None).with_token(&token))
        .await;
    let policy = bench.fill_in("kyverno/images.yaml", &json!(bench.ca.pem).to_string());
    let (policy, token) =
        (bench.folder.write("policy.yaml", policy), bench.folder.write("token", token));
    let kyverno = async |requests: &[Value]| {
        // Its default list holds loopback, where this daemon is.
        let kyverno = engine("kyverno").env("FLAG_HTTP_BLOCKLIST", "169.254.0.0/16");
        run(kyverno.env("KYVERNO_SCOPED_TOKEN_PATH", &token).args(&[&policy]), requests).await
    };
    bench.check(kyverno).await;
}
