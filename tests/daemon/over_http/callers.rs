//! No path tells of an image with another namespace's credentials.

use serde_json::{Value, json};

use super::client::*;
use crate::{
    scene::Scene,
    support::{
        cluster::{objects, rbac},
        *,
    },
};

/// Both namespaces hold a Secret called `pull` that reads `image`.
struct Service {
    scene: Scene,
    daemon: Daemon,
    image: String,
    ca: Ca,
    gatekeeper_ca: Ca,
    _folder: Folder,
}

impl Service {
    async fn start() -> Option<Self> {
        let (scene, ca, gatekeeper_ca, folder) =
            (Scene::new().await?, Ca::new(), Ca::new(), Folder::new());
        let image = scene.push("alice", "app:1");
        for namespace in [&scene.team, &scene.other] {
            scene.login(namespace, "pull", "alice").await;
        }
        scene.cluster.grant(&scene.account.user(), "", &rbac::REVIEW_CALLERS).await;
        let server = ca.server();
        let flags = [
            &LISTEN[..],
            &tls_flags(&server),
            &["--token-audience", "imgmeta", "--token-audience", "kyverno", "--auth-ttl", "0s"],
            &["--client-ca-file", &ca.file, "--gatekeeper-ca-file", &gatekeeper_ca.file],
            &["--admit", "pin", "--admit-token-file", &folder.write("admit", TOKEN)],
            &["--push-token-file", &folder.write("push", "push-token-push-token")],
            &["--log-level", "debug"],
        ];
        let daemon = scene.daemon(&flags.concat()).await;
        Some(Self { scene, daemon, image, ca, gatekeeper_ca, _folder: folder })
    }

    fn client(&self, certificate: Option<&Certificate>) -> Http {
        Http::tls(&self.daemon, &self.ca, certificate)
    }

    fn pod(&self, namespace: &str) -> Value {
        objects::workload("Pod", namespace, "web", objects::pod_spec(&[&self.image], &["pull"]))
    }

    /// What each path says of the image in `namespace`.
    async fn ask(&self, http: &Http, namespace: &str) -> Vec<String> {
        let key = json!({"image": self.image, "namespace": namespace, "pullSecrets": ["pull"]});
        self.scene.cluster.service_account(namespace, "puller", &["pull"]).await;
        let query = format!("?timeout=1m&namespace={namespace}&serviceAccount=puller");
        let replies = [
            http.call("ResolvePod", json!({"pod": self.pod(namespace)})).await,
            http.post("/admission", &review(&self.pod(namespace), None)).await,
            http.provide("?timeout=1m", &[&key.to_string()]).await,
            http.provide(&query, &[&self.image]).await,
        ];
        let verdict = |(status, reply): &(u16, Value)| match (status, reply.to_string()) {
            (200, text) if text.contains("sha256:") || text.contains("JSONPatch") => "told".into(),
            (401, text) if text.contains("CALLER_UNKNOWN") => "unknown".into(),
            (_, text) if text.contains("NAMESPACE_NOT_ALLOWED") => "forbidden".into(),
            (status, text) => format!("{status} {text}"),
        };
        replies.iter().map(verdict).collect()
    }

    async fn is_confined_to_team(&self, http: &Http) {
        let granted = async || self.ask(http, &self.scene.team).await == ["told"; 4];
        println!("{:?}", self.ask(http, &self.scene.team).await);
        until("the role to count", granted).await;
        assert_eq!(self.ask(http, &self.scene.other).await, ["forbidden"; 4]);
    }
}

#[tokio::test]
async fn a_token_or_certificate_opens_only_the_namespaces_of_its_role() {
    let Some(service) = Service::start().await else { return };
    let Scene { cluster, team, .. } = &service.scene;
    let account = cluster.account(&[team], &[rbac::GET_IMAGES]).await;
    let token =
        async |audience| cluster.token(&account.namespace, &account.name, &[audience]).await;
    for audience in ["imgmeta", "kyverno"] {
        service.is_confined_to_team(&service.client(None).with_token(&token(audience).await)).await;
    }
    let user = service.ca.client(&account.user(), None);
    service.is_confined_to_team(&service.client(Some(&user))).await;

    for stranger in ["", &token("vault").await, TOKEN, "push-token-push-token"] {
        assert_eq!(
            service.ask(&service.client(None).with_token(stranger), team).await,
            ["unknown"; 4]
        );
    }
}

#[tokio::test]
async fn gatekeepers_authority_can_name_nobody_but_gatekeeper() {
    let Some(service) = Service::start().await else { return };
    let Scene { cluster, team, .. } = &service.scene;
    let http = service.client(Some(&service.gatekeeper_ca.client("admin", Some("system:masters"))));
    assert_eq!(service.ask(&http, team).await, ["forbidden"; 4]);
    cluster.grant("imgmeta:gatekeeper", team, &[rbac::GET_IMAGES]).await;
    service.is_confined_to_team(&http).await;

    // What the namespace may read is still not public.
    let (_, bare) = http.provide("?timeout=1m", &[&service.image, "{}"]).await;
    let error = |n: usize| bare["items"][n]["error"].as_str().unwrap();
    assert!(
        error(0).starts_with("CREDENTIALS_REJECTED") && error(1).starts_with("INVALID_REQUEST")
    );
}

#[tokio::test]
async fn only_the_admission_token_opens_admission_and_it_is_never_logged() {
    let Some(service) = Service::start().await else { return };
    let (http, review) = (service.client(None), review(&service.pod(&service.scene.team), None));
    for wrong in ["", "/", &format!("/{}", &TOKEN[1..]), "/push-token-push-token"] {
        assert_eq!(http.post(&format!("/admission{wrong}"), &review).await.0, 401, "{wrong}");
    }
    assert_eq!(http.post(&format!("/push/quay?token={TOKEN}"), &json!({})).await.0, 401);
    assert!(service.scene.registry.requests().is_empty());

    let (_, reply) = http.post(&format!("/admission/{TOKEN}"), &review).await;
    assert_eq!(reply["response"]["patchType"], "JSONPatch", "{reply}");

    // The request's namespace counts, and a pod cannot name another.
    let mut forged = review.clone();
    forged["request"]["object"]["metadata"]["namespace"] = service.scene.other.as_str().into();
    assert_eq!(http.post(&format!("/admission/{TOKEN}"), &forged).await.0, 400);
    assert!(!service.daemon.process.output().contains(&TOKEN[1..]));
}

#[tokio::test]
async fn an_outage_is_a_system_error_which_gatekeeper_does_not_cache() {
    let (registry, daemon) = (Registry::start(Auth::Bearer), Daemon::start(&LISTEN).await);
    let (http, manifest) = (Http::plain(&daemon), Manifest::image("/app"));
    let image = publish(&registry, "app:1", &manifest);
    let pinned = format!("{image}@{}", manifest.digest());

    let (_, reply) = http.provide("?timeout=1m", &[&image, &pinned]).await;
    let items = json!([{"key": image, "value": pinned}, {"key": pinned, "value": pinned}]);
    assert_eq!(reply, json!({"idempotent": true, "items": items, "systemError": ""}));

    registry.fail_with(503);
    let (status, reply) =
        http.provide("?timeout=1m", &[&image, &registry.reference("app:2")]).await;
    assert_eq!((status, &reply["items"]), (200, &json!([])));
    assert!(reply["systemError"].as_str().unwrap().starts_with("REGISTRY_UNAVAILABLE"), "{reply}");
}
