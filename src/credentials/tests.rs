use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::json;
use tokio::time::advance;

use super::*;
use crate::{
    checks::{api_server::ApiServer, cases},
    cluster::{self, Cluster, ReadSettings},
    image::{Failure, ImageRef, Reason},
    support::Secret,
    sync::budget::Budget,
};

/// The API server of the namespace `team`.
#[derive(Default)]
struct Store {
    server: ApiServer,
    is_down: AtomicBool,
}

impl Store {
    fn put(&self, name: &str, type_name: &str, data: &str) {
        let data = BASE64_STANDARD.encode(data);
        self.server.apply(json!({
            "kind": "Secret",
            "metadata": { "namespace": "team", "name": name },
            "type": type_name,
            "data": { ".dockerconfigjson": data, ".dockercfg": data },
        }));
    }

    fn connect(self: Arc<Self>) -> Arc<Cluster> {
        self.server.apply(json!({
            "kind": "ServiceAccount",
            "metadata": { "namespace": "team", "name": "default" },
            "imagePullSecrets": [{ "name": "inherited" }],
        }));
        let client = self.server.clone().client(move |_, _| {
            if self.is_down.load(Ordering::Relaxed) {
                return (Duration::ZERO, Some((500, json!({ "code": 500 }))));
            }
            (Duration::ZERO, None)
        });
        let settings = cluster::Settings {
            namespaces: Vec::new(),
            watch_workloads: false,
            watch_secrets: false,
            watch_nodes: false,
        };
        Cluster::new(client, &settings, Budget::new(None))
    }
}

const CONFIG_JSON: &str = PULL_SECRET_TYPES[0].0;
const LOGIN: &str = r#"{"auths":{"reg.example":{"username":"u","password":"p"}}}"#;

/// What `scope` holds at the time of each call.
fn keyring_of(store: &Arc<Store>) -> impl AsyncFn(&Scope) -> Result<Keyring, Failure> + use<> {
    let [ttl, max_stale] = [10, 60].map(Duration::from_secs);
    let settings = ReadSettings { ttl, max_stale, renewal_rate: 0 };
    let cluster = store.clone().connect();
    let (keyrings, authority) = crate::checks::keyrings(
        Some(crate::checks::store(&cluster, settings)),
        &Secret::new("key"),
    );
    async move |scope| {
        keyrings.of(&authority.authorize(Principal::Local, scope.clone()), Reading::Reuse).await
    }
}

fn pod(names: &[&str]) -> Scope {
    let names = names.iter().map(|name| (*name).to_owned()).collect();
    Scope::Pod(Arc::new(PodScope::new("team".to_owned(), String::new(), names)))
}

fn tried(keyring: &Keyring, image: &str) -> Vec<[String; 2]> {
    let image: ImageRef = image.parse().unwrap();
    let login = |credential: Arc<Credential>| {
        let Material::Held(login) = credential.material() else { panic!("not a held login") };
        let [_, username, password] = login.parts();
        [username, password].map(|part| String::from_utf8_lossy(part).into_owned())
    };
    keyring.credentials(image.repository().as_str()).into_iter().map(login).collect()
}

#[tokio::test]
async fn credentials_are_tried_as_by_the_kubelet() {
    for case in cases("keyring") {
        let store = Arc::new(Store::default());
        let secrets = case["secrets"].as_array().unwrap();
        let names = &["a", "b", "c", "d"][..secrets.len()];
        for (name, secret) in names.iter().zip(secrets) {
            store.put(name, secret["type"].as_str().unwrap(), secret["data"].as_str().unwrap());
        }
        match keyring_of(&store)(&pod(names)).await {
            Ok(keyring) => {
                assert_eq!(
                    serde_json::json!(tried(&keyring, case["image"].as_str().unwrap())),
                    case["tried"],
                    "{case}"
                );
            }
            Err(failure) => {
                assert_eq!(
                    (failure.reason, &case["malformed"]),
                    (Reason::MalformedCredentials, &true.into()),
                    "{case}"
                );
                assert!(!failure.message.contains("12345"), "{failure}");
            }
        }
    }
}

#[tokio::test]
async fn a_hub_login_is_not_offered_to_a_dotless_host() {
    let config =
        Scope::Inline(r#"{"auths":{"https://index.docker.io/v1/":{"auth":"dTpw"}}}"#.into());
    let keyring = keyring_of(&Arc::default())(&config).await.unwrap();
    assert_eq!(tried(&keyring, "nginx"), [["u", "p"]]);
    assert!(tried(&keyring, "localhost/app").is_empty());
}

#[tokio::test]
async fn the_service_accounts_secrets_apply_only_to_a_pod_that_lists_none() {
    let store = Arc::new(Store::default());
    store.put("inherited", CONFIG_JSON, LOGIN);
    let keyrings = keyring_of(&store);
    assert_eq!(tried(&keyrings(&pod(&[])).await.unwrap(), "reg.example/app").len(), 1);
    assert_eq!(tried(&keyrings(&pod(&["own"])).await.unwrap(), "reg.example/app").len(), 0);
}

#[tokio::test(start_paused = true)]
async fn the_last_read_serves_through_an_outage_until_the_stale_limit() {
    let store = Arc::new(Store::default());
    store.put("pull", CONFIG_JSON, LOGIN);
    let (keyrings, pod) = (keyring_of(&store), pod(&["pull"]));
    assert!(keyrings(&pod).await.unwrap().warnings.is_empty());

    store.is_down.store(true, Ordering::Relaxed);
    advance(Duration::from_secs(59)).await;
    let keyring = keyrings(&pod).await.unwrap();
    assert_eq!(tried(&keyring, "reg.example/app"), [["u", "p"]]);
    assert_eq!(
        keyring.warnings,
        ["the API server is unavailable; using Secret team/pull as read 59s ago"]
    );

    advance(Duration::from_secs(1)).await;
    let keyring = keyrings(&pod).await.unwrap();
    assert!(tried(&keyring, "reg.example/app").is_empty());
    assert_eq!(keyring.unreadable.unwrap().reason, Reason::ClusterUnavailable);
}
