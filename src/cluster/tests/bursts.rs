//! Many namespaces read their Secrets at once, from an API server that is healthy or is not.

use std::sync::atomic::AtomicU64;

use base64::{Engine, prelude::BASE64_STANDARD};
use futures::future::join_all;

use super::*;
use crate::credentials::{Authority, Keyring, Keyrings, Principal, Reading, Scope};

const SECOND: Duration = Duration::from_secs(1);

/// Each namespace has a Secret called `pull`.
struct Scene {
    server: ApiServer,
    latency_millis: Arc<AtomicU64>,
    keyrings: Arc<Keyrings>,
    authority: Authority,
}

fn secret(namespace: usize, name: &str, config: &str) -> Value {
    json!({
        "kind": "Secret",
        "metadata": { "namespace": format!("n{namespace}"), "name": name },
        "type": "kubernetes.io/dockerconfigjson",
        "data": { ".dockerconfigjson": BASE64_STANDARD.encode(config) },
    })
}

fn pull_secret(namespace: usize) -> Value {
    secret(namespace, "pull", r#"{"auths":{"reg.example":{"auth":"dTpw"}}}"#)
}

impl Scene {
    fn new(namespaces: usize) -> Self {
        let server = ApiServer::default();
        (0..namespaces).for_each(|namespace| server.apply(pull_secret(namespace)));
        let latency_millis = Arc::new(AtomicU64::new(60));
        let latency = latency_millis.clone();
        let client = server
            .client(move |_, _| (Duration::from_millis(latency.load(Ordering::Relaxed)), None));
        let settings = Settings {
            namespaces: Vec::new(),
            watch_workloads: false,
            watch_secrets: false,
            watch_nodes: false,
        };
        let cluster = Cluster::new(client, &settings, Budget::measured_by(Some(48 << 20), || None));
        let reads = ReadSettings { ttl: 10 * SECOND, max_stale: 3600 * SECOND, renewal_rate: 10 };
        let store = checks::store(&cluster, reads);
        let (keyrings, authority) = checks::keyrings(Some(store), &Default::default());
        Self { server, latency_millis, keyrings, authority }
    }

    async fn keyring(&self, namespace: usize, names: &[&str]) -> Keyring {
        let names = names.iter().map(|name| (*name).to_owned()).collect();
        let scope = PodScope::new(format!("n{namespace}"), String::new(), names);
        let owner = self.authority.authorize(Principal::Local, Scope::Pod(Arc::new(scope)));
        self.keyrings.of(&owner, Reading::Reuse).await.unwrap()
    }

    /// The warnings of each of the first namespaces, which all ask at once.
    async fn burst(&self, namespaces: usize, names: &[&str]) -> Vec<String> {
        let keyrings = join_all((0..namespaces).map(|namespace| self.keyring(namespace, names)));
        keyrings.await.into_iter().map(|keyring| keyring.warnings.join("; ")).collect()
    }
}

#[tokio::test(start_paused = true)]
async fn secrets_that_do_not_exist_hold_up_no_first_pod() {
    let scene = Scene::new(130);
    let began = Instant::now();
    for (namespace, warnings) in scene.burst(130, &["gone", "pull"]).await.iter().enumerate() {
        assert_eq!(*warnings, format!("Secret n{namespace}/gone was not found"));
    }
    assert!(began.elapsed() < SECOND / 2, "{:?}", began.elapsed());
}

#[tokio::test(start_paused = true)]
async fn a_deleted_secret_is_not_used_however_long_its_read_waits_for_its_turn() {
    let scene = Scene::new(2000);
    assert!(scene.burst(2000, &["pull"]).await.iter().all(String::is_empty));
    let is_deleted = |namespace: usize| namespace % 33 == 32;
    (0..2000).filter(|n| is_deleted(*n)).for_each(|n| scene.server.delete(pull_secret(n)));
    sleep(13 * SECOND).await;

    // Past the 250 ms of a lone read, and in all past a read's timeout.
    scene.latency_millis.store(400, Ordering::Relaxed);
    for (namespace, warnings) in scene.burst(2000, &["pull"]).await.iter().enumerate() {
        let missing = format!("Secret n{namespace}/pull was not found");
        assert_eq!(warnings, if is_deleted(namespace) { &missing } else { "" });
    }
}

#[tokio::test(start_paused = true)]
async fn a_read_that_never_gets_its_turn_blames_the_daemon_and_uses_no_old_answer() {
    let scene = Scene::new(2000);
    scene.burst(2000, &["pull"]).await;
    sleep(13 * SECOND).await;
    scene.latency_millis.store(1200, Ordering::Relaxed);
    let keyrings = join_all((0..2000).map(|namespace| scene.keyring(namespace, &["pull"]))).await;
    let failed = Vec::from_iter(keyrings.iter().filter(|keyring| !keyring.warnings.is_empty()));
    assert!(failed.len() > 500);
    for keyring in failed {
        assert_eq!(keyring.unreadable.as_ref().unwrap().reason, Reason::Overloaded);
    }
}

#[tokio::test(start_paused = true)]
async fn a_burst_into_a_silent_api_server_is_soon_given_the_last_answers() {
    let scene = Scene::new(2000);
    scene.burst(2000, &["pull"]).await;
    sleep(13 * SECOND).await;
    scene.latency_millis.store(3_600_000, Ordering::Relaxed);
    let began = Instant::now();
    let warnings = scene.burst(2000, &["pull"]).await;
    assert!(began.elapsed() < 2 * SECOND, "{:?}", began.elapsed());
    let is_old = |warning: &&String| warning.starts_with("the API server is unavailable; using");
    assert!(warnings.iter().filter(is_old).count() > 1900);
    assert!(warnings.iter().all(|warning| warning.is_empty() || is_old(&warning)));
}

#[tokio::test(start_paused = true)]
async fn a_pod_with_many_large_secrets_keeps_to_its_share_of_memory() {
    let scene = Scene::new(2);
    let entries = (0..2500).map(|n| format!(r#""r{n}.example":{{"auth":"dTpw"}}"#));
    let config = format!(r#"{{"auths":{{{}}}}}"#, Vec::from_iter(entries).join(","));
    let names = Vec::from_iter((0..20).map(|n| format!("large-{n}")));
    names.iter().for_each(|name| scene.server.apply(secret(0, name, &config)));
    let heavy = scene.keyring(0, &Vec::from_iter(names.iter().map(String::as_str))).await;
    assert!(heavy.unreadable.as_ref().unwrap().message.contains("--memory-limit"));
    assert!(scene.keyring(1, &["pull"]).await.warnings.is_empty());
}
