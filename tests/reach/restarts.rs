//! Identities that no setting names, such as a plugin's or a node's: the disk cache keeps their
//! grants, and Valkey does not share them.

use crate::{
    stand_ins::{Internet, Plugins, answer},
    support::{api::CacheStatus, *},
};

/// A private image, and a plugin whose login reads it.
fn behind_a_plugin() -> (Registry, String, Plugins) {
    let registry = Registry::start(Auth::Bearer);
    let image = registry.push_for(&["node"], "app:1", &Manifest::image("/app"));
    let mut plugins = Plugins::new();
    plugins.add("plugin", &registry.host, &answer(&registry.host, "node"));
    (registry, image, plugins)
}

/// Reads `image` in a daemon of its own, which has let go of `folder` when this returns.
async fn read_once(daemon: DaemonBuilder, folder: &Folder, image: &str) -> Option<CacheStatus> {
    let mut daemon = daemon.args(&["--cache-dir", folder.root()]).start().await;
    let answer = daemon.fresh_config(image, &anonymous()).await;
    daemon.signal(Signal::TERM);
    daemon.exit().await;
    Some(answer.ok()?.cache())
}

#[tokio::test]
async fn a_plugins_image_is_answered_after_a_restart_in_an_outage_unless_its_settings_changed() {
    let (registry, image, plugins) = behind_a_plugin();
    let folder = Folder::new();
    let daemon = || plugins.attach(Daemon::builder());
    assert_eq!(read_once(daemon(), &folder, &image).await, Some(CacheStatus::Miss));
    registry.fail_with(503);
    assert_eq!(read_once(daemon(), &folder, &image).await, Some(CacheStatus::Stale));

    assert_eq!(read_once(daemon().env("AWS_PROFILE", "other"), &folder, &image).await, None);
    let config = std::fs::read(plugins.folder.path("config.json")).unwrap();
    let mut config: serde_json::Value = serde_json::from_slice(&config).unwrap();
    config["providers"][0]["args"] = ["--role=other"].into();
    let config = plugins.folder.write("changed.json", config.to_string());
    let changed = plugins.attach_with(&config, Daemon::builder());
    assert_eq!(read_once(changed, &folder, &image).await, None);
}

#[cfg(feature = "aws")]
#[tokio::test]
async fn an_image_read_through_pod_identity_is_answered_after_a_restart_in_an_outage() {
    use crate::stand_ins::{Service, clouds::Cloud};

    let internet = Internet::start().await;
    let aws = Cloud::aws(&internet);
    let agent = Service::start(None, |_| {
        axum::Json(serde_json::json!({
            "AccessKeyId": "ASIAPODKEYEXAMPLE",
            "SecretAccessKey": "pod-secret",
            "Token": "pod-session",
            "Expiration": "2999-01-01T00:00:00Z",
        }))
    });
    let daemon = || {
        aws.allow(&aws.registry.host, internet.daemon())
            .env("AWS_CONTAINER_CREDENTIALS_FULL_URI", &agent.server.url())
            .env("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", &aws.token_file())
    };
    let folder = Folder::new();
    assert_eq!(read_once(daemon(), &folder, &aws.image).await, Some(CacheStatus::Miss));
    agent.fail_with(503, "");
    assert_eq!(read_once(daemon(), &folder, &aws.image).await, Some(CacheStatus::Stale));
}

#[cfg(feature = "google")]
#[tokio::test]
async fn an_image_read_as_the_node_is_answered_after_a_restart_in_an_outage() {
    use crate::stand_ins::{Service, clouds::Cloud};

    let internet = Internet::start().await;
    let google = Cloud::google(&internet);
    let issuer = google.issuer.clone();
    let metadata = Service::start(None, move |_| issuer.oauth_answer());
    let daemon = || {
        let daemon = google.allow(&google.registry.host, internet.daemon());
        daemon.env("GCE_METADATA_HOST", &metadata.server.host())
    };
    let folder = Folder::new();
    assert_eq!(read_once(daemon(), &folder, &google.image).await, Some(CacheStatus::Miss));
    google.registry.fail_with(503);
    assert_eq!(read_once(daemon(), &folder, &google.image).await, Some(CacheStatus::Stale));
}

#[tokio::test]
async fn replicas_with_equal_settings_share_no_grant_or_refusal_of_a_plugin() {
    let Some(valkey) = Valkey::start().await else { return };
    let (registry, image, plugins) = behind_a_plugin();
    let replica = async || {
        let daemon = plugins.attach(Daemon::builder()).args(&["--valkey-timeout", "10s"]);
        let flags = ["--valkey-url", &valkey.url(), "--cache-key-file", &valkey.key_file()];
        daemon.args(&flags).args(&["--negative-ttl", "1h"]).start().await
    };
    let (first, second, third) = (replica().await, replica().await, replica().await);
    first.config(&image, &anonymous()).await.unwrap();

    // On another node the same plugin gives another login.
    plugins.set_answer("plugin", &answer(&registry.host, "other-node"));
    second.config(&image, &anonymous()).await.is_refused();

    plugins.set_answer("plugin", &answer(&registry.host, "node"));
    registry.take_requests();
    third.config(&image, &anonymous()).await.unwrap();
    assert_eq!(registry.count(Request::is_head), 1, "it proves its own access");
    assert_eq!(registry.count(Request::is_pull), 0, "content is still shared");
}
