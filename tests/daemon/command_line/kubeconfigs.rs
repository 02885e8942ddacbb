//! A kubeconfig works here if it works with kubectl, which reads each of these too.

use std::path::PathBuf;

use base64::{
    Engine,
    prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD},
};
use rcgen::{CertificateParams, DnType, KeyPair};
use serde_json::{Value, json};

use super::{assert_mentions, kubeconfig};
use crate::{scene::Scene, support::*};

const USER: &str = "/users/0/user";
const CLUSTER: &str = "/clusters/0/cluster";

/// An image that only the Secret `pull` reads, and a folder for kubeconfigs.
struct Setting {
    scene: Scene,
    image: String,
    folder: Folder,
    kubectl: PathBuf,
}

impl Setting {
    async fn new() -> Option<Self> {
        let kubectl = tools::find("kubectl")?;
        let scene = Scene::new().await?;
        scene.login(&scene.team, "pull", "alice").await;
        let image = scene.push("alice", "app:v1");
        Some(Self { scene, image, folder: Folder::new(), kubectl })
    }

    /// A sound kubeconfig, with `value` in place of what `pointer` names.
    fn with(&self, pointer: &str, value: Value) -> Value {
        let mut config = kubeconfig(&self.scene, &self.scene.account);
        *config.pointer_mut(pointer).unwrap() = value;
        config
    }

    fn server(&self) -> String {
        format!("https://127.0.0.1:{}", self.scene.cluster.port())
    }

    /// The `exec` of a plugin that gives the account's token if `condition` holds.
    fn plugin(&self, condition: &str) -> Value {
        let version = "client.authentication.k8s.io/v1beta1";
        let status = json!({"token": self.scene.account.token});
        let credential = json!({"apiVersion": version, "kind": "ExecCredential", "status": status});
        self.folder.script("bin/plugin", &format!("{condition} && echo '{credential}'"));
        json!({"apiVersion": version, "command": "bin/plugin"})
    }

    fn digest(&self, config: &Value) -> Cli {
        let file = self.folder.write("config", serde_saphyr::to_string(config).unwrap());
        let cli = Cli::new(&["digest", &self.image, "--pull-secret", "pull"]);
        cli.args(&["--plain-http", &self.scene.registry.host]).env("KUBECONFIG", &file)
    }

    async fn assert_connects(&self, config: Value) {
        let ours = self.digest(&config).run().await;
        let kubectl = Cli::program(&self.kubectl).env("KUBECONFIG", &self.folder.path("config"));
        let path = format!("/api/v1/namespaces/{}/secrets/pull", self.scene.team);
        let theirs = kubectl.args(&["get", "--raw", &path]).run().await;
        assert_eq!((theirs.code, ours.code), (Some(0), Some(0)), "{theirs:?}\n{ours:?}");
    }
}

/// As `base64` prints it.
fn wrapped(text: &str) -> String {
    let encoded = BASE64_STANDARD.encode(text);
    let lines = encoded.as_bytes().chunks(76).map(String::from_utf8_lossy);
    lines.map(|line| line.into_owned() + "\n").collect()
}

#[tokio::test]
async fn base64_may_span_lines() {
    let Some(setting) = Setting::new().await else { return };
    let Scene { cluster, account, .. } = &setting.scene;
    let authority = wrapped(&cluster.ca().pem);
    let entry = json!({"server": setting.server(), "certificate-authority-data": authority});
    setting.assert_connects(setting.with(CLUSTER, entry)).await;

    let key = KeyPair::generate().unwrap();
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, account.user());
    let certificate = params.signed_by(&key, cluster.client_ca()).unwrap();
    // Beside a certificate, the plugin is not run.
    let user = json!({
        "client-certificate-data": wrapped(&certificate.pem()),
        "client-key-data": wrapped(&key.serialize_pem()),
        "exec": setting.plugin("false"),
    });
    setting.assert_connects(setting.with(USER, user)).await;
}

#[tokio::test]
async fn an_empty_field_is_an_absent_one() {
    let Some(setting) = Setting::new().await else { return };
    let token = &setting.scene.account.token;
    let mut exec = setting.plugin("true");
    exec["interactiveMode"] = "".into();
    exec["provideClusterInfo"] = Value::Null;
    for user in [
        json!({"token": "", "tokenFile": "", "exec": exec}),
        json!({"token": token, "client-certificate-data": "", "client-key-data": ""}),
        json!({"token": token, "client-certificate": "", "client-key": "", "as": ""}),
        json!({"token": token, "username": "", "password": "", "auth-provider": null}),
    ] {
        setting.assert_connects(setting.with(USER, user)).await;
    }
    setting.folder.write("ca.crt", &setting.scene.cluster.ca().pem);
    let cluster = json!({
        "server": setting.server(), "certificate-authority": "ca.crt",
        "certificate-authority-data": "", "tls-server-name": "", "proxy-url": "",
    });
    setting.assert_connects(setting.with(CLUSTER, cluster)).await;
}

#[tokio::test]
async fn a_plugins_empty_arguments_and_variables_reach_it() {
    let Some(setting) = Setting::new().await else { return };
    let mut exec = setting.plugin(r#"[ "$# ${A-unset}${B-unset}" = "2 " ]"#);
    exec["args"] = json!(["--profile", ""]);
    exec["env"] = json!([{"name": "A", "value": ""}, {"name": "B", "value": null}]);
    setting.assert_connects(setting.with(USER, json!({"exec": exec}))).await;
}

#[tokio::test]
async fn an_entry_that_is_not_in_use_cannot_spoil_the_file() {
    let Some(setting) = Setting::new().await else { return };
    let provider = json!({"auth-provider": {"name": "gcp", "config": null}});
    for (list, entry) in [
        ("contexts", json!({"name": "unused", "context": {"namespace": "shop"}})),
        ("users", json!({"name": "unused", "user": provider})),
        ("clusters", json!({"name": "unused", "cluster": {"extensions": [{"name": "a"}]}})),
    ] {
        let mut config = setting.with("/kind", "Config".into());
        config[list].as_array_mut().unwrap().insert(0, entry);
        setting.assert_connects(config).await;
    }
}

#[tokio::test]
async fn a_token_file_comes_before_a_token_and_may_end_in_a_line_break() {
    let Some(setting) = Setting::new().await else { return };
    for ending in ["", "\n", "\r\n"] {
        setting.folder.write("token", format!("{}{ending}", setting.scene.account.token));
        setting.assert_connects(setting.with(USER, json!({"tokenFile": "token"}))).await;
    }
    for ending in ["", "\n"] {
        setting.folder.write("token", format!("{}{ending}", setting.scene.account.token));
        let user = json!({"tokenFile": "token", "token": "old"});
        setting.assert_connects(setting.with(USER, user)).await;
    }
}

#[tokio::test]
async fn an_oidc_token_serves_until_it_has_expired_and_then_says_so() {
    let Some(setting) = Setting::new().await else { return };
    let with_token = |token: &str| {
        let config = json!({
            "id-token": token, "refresh-token": "good", "client-id": "kubectl",
            "idp-issuer-url": format!("https://127.0.0.1:{}", free_port()),
        });
        setting.with(USER, json!({"auth-provider": {"name": "oidc", "config": config}}))
    };
    setting.assert_connects(with_token(&setting.scene.account.token)).await;

    let expired = format!("e30.{}.c2ln", BASE64_URL_SAFE_NO_PAD.encode(r#"{"exp": 1700000000}"#));
    let said = setting.digest(&with_token(&expired)).exits_with(2).await;
    assert_mentions(&said, &["id-token", "has expired", "kubectl"]);
}

#[tokio::test]
async fn a_login_that_cannot_be_used_is_named_as_the_cause_and_never_quoted() {
    let Some(setting) = Setting::new().await else { return };
    let plugin = |name: &str, script: &str| json!({"exec": {"command": setting.folder.script(name, script)}});
    for (user, code, cause) in [
        (json!({"exec": {"command": "no-such-plugin"}}), 2, "plugin (exec) cannot be started"),
        (plugin("fails", "echo hunter2; exit 7"), 2, "fails failed with exit status: 7"),
        (plugin("babbles", "echo '{hunter2'"), 2, "printed no ExecCredential"),
        (json!({"tokenFile": "absent"}), 2, "token file"),
        (json!({"client-certificate": "absent.crt", "client-key": "key"}), 2, "absent.crt"),
        (json!({"as-groups": "hunter2"}), 2, "as-groups of user \"test\""),
        (json!({"token": "hunter2"}), 5, "the login is wrong or has expired"),
    ] {
        let said = setting.digest(&setting.with(USER, user)).exits_with(code).await;
        assert!(said.contains(cause) && !said.contains("hunter2"), "{cause}: {said}");
    }
}

#[tokio::test]
async fn a_bundle_may_hold_a_broken_certificate_but_a_server_needs_its_scheme() {
    let Some(setting) = Setting::new().await else { return };
    let broken = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n";
    setting.folder.write("ca.crt", format!("{broken}{}", setting.scene.cluster.ca().pem));
    let cluster = json!({"server": setting.server(), "certificate-authority": "ca.crt"});
    setting.assert_connects(setting.with(CLUSTER, cluster)).await;

    let cluster = json!({"server": setting.server().strip_prefix("https://")});
    let said = setting.digest(&setting.with(CLUSTER, cluster)).exits_with(2).await;
    assert_mentions(&said, &["must begin with https://"]);
}

#[tokio::test]
async fn a_value_that_is_no_header_is_bad_input() {
    let Some(setting) = Setting::new().await else { return };
    let bad = "hunter2\n";
    let credential = json!({"kind": "ExecCredential", "status": {"token": bad}});
    let plugin = setting.folder.script("plugin", &format!("printf %s '{credential}'"));
    setting.folder.write("token", "hunter2\nhunter2");
    for user in [
        json!({"token": bad}),
        json!({"tokenFile": "token"}),
        json!({"auth-provider": {"name": "oidc", "config": {"id-token": bad}}}),
        json!({"exec": {"command": plugin}}),
        json!({"token": "good", "as": bad}),
    ] {
        let asked = setting.digest(&setting.with(USER, user)).exits_with(2).await;
        let daemon = Daemon::builder().args(&["--kubeconfig", &setting.folder.path("config")]);
        for said in [asked, daemon.is_rejected().await] {
            assert_mentions(&said, &["not valid in an HTTP header"]);
            assert!(!said.contains("hunter2") && !said.contains("panicked"), "{said}");
        }
    }
}

#[tokio::test]
async fn a_plugins_message_reaches_its_user_and_never_a_daemons_log() {
    let Some(setting) = Setting::new().await else { return };
    let command = setting.folder.script("plugin", "echo 'sign in again' >&2; exit 1");
    for mode in ["Never", "IfAvailable"] {
        let user = json!({"exec": {"command": command, "interactiveMode": mode}});
        let said = setting.digest(&setting.with(USER, user)).exits_with(2).await;
        assert_mentions(&said, &["sign in again"]);
        let daemon = Daemon::builder().args(&["--kubeconfig", &setting.folder.path("config")]);
        let logged = daemon.is_rejected().await;
        assert!(logged.contains("failed with") && !logged.contains("sign in again"), "{logged}");
    }

    let user = json!({"exec": {"command": "no-such-plugin", "installHint": "Install it first."}});
    let said = setting.digest(&setting.with(USER, user)).exits_with(2).await;
    assert_mentions(&said, &["no-such-plugin", "Install it first."]);
}
