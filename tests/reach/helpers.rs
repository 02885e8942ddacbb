//! Docker's credential helpers, which only the command line runs.

use serde_json::json;

use crate::{
    stand_ins::{Internet, assert_mentions},
    support::*,
};

struct Helpers(Folder);

impl Helpers {
    /// A helper that gives this login for `server`, and knows no other.
    fn add(&self, name: &str, server: &str, user: &str, secret: &str) {
        let answer = json!({"ServerURL": server, "Username": user, "Secret": secret});
        let script = format!(
            "touch \"$0.ran\"
             [ \"$1 $(cat)\" = 'get {server}' ] && echo '{answer}' && exit
             echo 'credentials not found in native keychain'; exit 1"
        );
        self.0.script(&format!("docker-credential-{name}"), &script);
    }

    fn has_run(&self, name: &str) -> bool {
        std::fs::exists(self.0.path(&format!("docker-credential-{name}.ran"))).unwrap()
    }

    fn path(&self) -> String {
        format!("{}:{}", self.0.root(), std::env::var("PATH").unwrap())
    }

    fn digest(&self, image: &str, config: &serde_json::Value) -> Cli {
        Cli::new(&["digest", image]).env("PATH", &self.path()).logged_in(&config.to_string())
    }
}

fn setting() -> (Registry, String, String, Helpers) {
    let (registry, manifest) = (Registry::start(Auth::Bearer), Manifest::image("/app"));
    let image = registry.push_for(&["alice"], "app:1", &manifest);
    (registry, image, manifest.digest(), Helpers(Folder::new()))
}

#[tokio::test]
async fn a_registrys_own_helper_wins_over_the_store() {
    let (registry, image, digest, helpers) = setting();
    helpers.add("own", &registry.host, "alice", &password("alice"));
    helpers.add("store", &registry.host, "mallory", "wrong");
    let config = json!({"credsStore": "store", "credHelpers": {&registry.host: "own"}});
    assert_mentions(&helpers.digest(&image, &config).stdout().await, &[&digest]);
    assert!(helpers.has_run("own") && !helpers.has_run("store"));
}

#[tokio::test]
async fn the_store_fills_the_empty_entry_that_docker_login_leaves() {
    let (registry, image, digest, helpers) = setting();
    helpers.add("store", &registry.host, "<token>", &registry.identity_token("alice"));
    let config = json!({"credsStore": "store", "auths": {&registry.host: {}}});
    assert_mentions(&helpers.digest(&image, &config).stdout().await, &[&digest]);
    assert_eq!(registry.count(|request| request.params.contains_key("refresh_token")), 1);
}

#[tokio::test]
async fn a_public_image_is_read_when_the_store_has_no_login_or_is_not_installed() {
    let (registry, image, digest, helpers) = setting();
    registry.make_public("app");
    helpers.add("store", "other.example", "alice", "secret");
    for store in ["store", "imgmeta-absent"] {
        let config = json!({"credsStore": store});
        assert_mentions(&helpers.digest(&image, &config).stdout().await, &[&digest]);
    }
    assert!(helpers.has_run("store"));
}

#[tokio::test]
async fn a_broken_helper_is_named() {
    let (_registry, image, _, helpers) = setting();
    helpers.0.script("docker-credential-broken", "echo hunter2; exit 1");
    let output = helpers.digest(&image, &json!({"credsStore": "broken"})).run().await;
    assert_ne!(output.code, Some(0));
    assert_mentions(&output.stderr, &["docker-credential-broken", "exit status: 1"]);
    assert!(!output.stderr.contains("hunter2"));
}

#[tokio::test]
async fn docker_hub_is_asked_for_under_its_server_url() {
    let (internet, helpers) = (Internet::start().await, Helpers(Folder::new()));
    let (hub, manifest) = (internet.registry("registry-1.docker.io"), Manifest::image("/app"));
    hub.push_for(&["alice"], "acme/app:1", &manifest);
    helpers.add("store", "https://index.docker.io/v1/", "alice", &password("alice"));
    let command = (helpers.digest("acme/app:1", &json!({"credsStore": "store"})))
        .env("HTTPS_PROXY", &format!("http://{}", internet.proxy))
        .env("SSL_CERT_FILE", &internet.ca.file);
    assert_mentions(&command.stdout().await, &[&manifest.digest()]);
}

#[tokio::test]
async fn the_daemon_runs_no_helper() {
    let (registry, image, _, helpers) = setting();
    helpers.add("store", &registry.host, "alice", &password("alice"));
    let config = json!({"credsStore": "store", "auths": {}}).to_string();
    let daemon = Daemon::builder().args(&["--docker-config", &helpers.0.write("config", &config)]);
    let daemon = daemon.env("PATH", &helpers.path()).start().await;
    daemon.config(&image, &inline(config)).await.is_refused();
    assert!(!helpers.has_run("store"));
}
