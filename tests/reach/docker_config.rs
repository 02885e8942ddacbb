//! `--docker-config`: a pull secret for the whole cluster.

use crate::{
    stand_ins::{Plugins, answer, assert_mentions},
    support::*,
};

#[tokio::test]
async fn it_comes_after_the_callers_login_and_before_plugins() {
    let registry = Registry::start(Auth::Bearer);
    let mut plugins = Plugins::new();
    plugins.add("plugin", &registry.host, &answer(&registry.host, "node"));
    let config = plugins.folder.write("docker.json", registry.docker_config("operator"));
    let daemon =
        plugins.attach(Daemon::builder()).args(&["--docker-config", &config]).start().await;

    for (readers, expected, runs) in [
        (&["alice", "operator", "node"][..], "inline", 0),
        (&["operator", "node"], "docker-config", 0),
        (&["node"], "plugin", 1),
    ] {
        let image = registry.push_for(readers, &format!("{expected}:1"), &Manifest::image("/app"));
        let answer = daemon.config(&image, &registry.login("alice")).await.unwrap();
        assert_eq!(
            (&*answer.credential().kind, plugins.requests("plugin").len()),
            (expected, runs)
        );
    }
}

#[tokio::test]
async fn a_change_takes_effect_without_a_restart() {
    let (registry, folder) = (Registry::start(Auth::Bearer), Folder::new());
    let image = registry.push_for(&["operator"], "app:1", &Manifest::image("/app"));
    let config = folder.write("docker.json", docker_config(&registry.host, "operator", "old"));
    let daemon = Daemon::start(&["--docker-config", &config]).await;
    assert_mentions(&daemon.config(&image, &anonymous()).await.is_refused(), &["docker-config"]);

    folder.write("docker.json", registry.docker_config("operator"));
    until("the new login", async || daemon.config(&image, &anonymous()).await.is_ok()).await;
    folder.write("docker.json", r#"{"auths": {}}"#);
    until("its removal", async || daemon.config(&image, &anonymous()).await.is_err()).await;
}

#[tokio::test]
async fn a_file_that_turns_malformed_does_not_end_the_chain() {
    let registry = Registry::start(Auth::Bearer);
    let image = registry.push_for(&["node"], "app:1", &Manifest::image("/app"));
    let mut plugins = Plugins::new();
    plugins.add("plugin", &registry.host, &answer(&registry.host, "node"));
    let config = plugins.folder.write("docker.json", "{}");
    let daemon =
        plugins.attach(Daemon::builder()).args(&["--docker-config", &config]).start().await;

    plugins.folder.write("docker.json", r#"{"auths": "hunter2"}"#);
    until("a warning", async || {
        let answer = daemon.config(&image, &anonymous()).await.unwrap();
        let said = answer.warnings() + &daemon.process.output();
        assert!(!said.contains("hunter2"), "{said}");
        !answer.warnings().is_empty() || daemon.logs().iter().any(|line| line["level"] == "WARN")
    })
    .await;
}

#[tokio::test]
async fn a_missing_file_or_a_limit_on_an_unknown_source_stops_the_start() {
    let output = Daemon::builder().args(&["--docker-config", "absent.json"]).is_rejected().await;
    assert_mentions(&output, &["absent.json"]);
    let output = Daemon::builder().args(&["--source-namespace", "awz=team"]).is_rejected().await;
    assert_mentions(&output, &["awz"]);
}
