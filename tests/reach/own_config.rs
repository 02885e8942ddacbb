//! The command line finds a login in its user's Docker config wherever crane does.

use serde_json::{Value, json};

use crate::support::*;

fn config(logins: &[(&str, &str)]) -> String {
    let entry = |user| json!({"username": user, "password": password(user)});
    let auths: Value = logins.iter().map(|(key, user)| (*key, entry(*user))).collect();
    json!({"auths": auths}).to_string()
}

#[tokio::test]
async fn a_key_that_does_not_match_as_it_stands_is_compared_by_its_host() {
    let registry = Registry::start(Auth::Basic);
    let image = registry.push_for(&["alice"], "app:1", &Manifest::image("/app"));
    let host = &registry.host;
    for (key, is_found) in [
        (format!("https://{host}/artifactory/api/docker/local"), true),
        (format!("http://{host}/v2/other"), true),
        (format!("{host}/other"), true),
        (format!("oci://{host}"), true),
        ("https://127.0.0.1/artifactory".to_owned(), false),
        (format!("https://other.example/{host}"), false),
    ] {
        let config = config(&[(&key, "alice")]);
        let folder = Folder::new();
        let file = folder.write("config.json", &config);
        let mut commands = vec![
            Cli::new(&["digest", &image]).logged_in(&config),
            Cli::new(&["digest", &image, "--docker-config", &file]),
        ];
        if let Some(crane) = tools::find("crane") {
            commands.push(Cli::program(crane).args(&["digest", &image]).logged_in(&config));
        }
        for command in commands {
            let output = command.run().await;
            assert_eq!(output.code == Some(0), is_found, "{key}: {output:?}");
        }
    }
}

#[tokio::test]
async fn a_key_that_matches_as_it_stands_is_the_only_one_tried() {
    let registry = Registry::start(Auth::Basic);
    let image = registry.push_for(&["alice"], "app:1", &Manifest::image("/app"));
    let config = config(&[(&registry.host, "bob"), (&registry.reference("other"), "alice")]);
    assert_ne!(Cli::new(&["digest", &image]).logged_in(&config).run().await.code, Some(0));
    assert_eq!(registry.count(|request| request.is_from("alice")), 0);
}

#[tokio::test]
async fn the_daemon_keeps_the_kubelets_rules() {
    let registry = Registry::start(Auth::Basic);
    let image = registry.push_for(&["alice"], "app:1", &Manifest::image("/app"));
    let config = config(&[(&registry.reference("other"), "alice")]);
    let folder = Folder::new();
    let daemon = Daemon::start(&["--docker-config", &folder.write("config.json", &config)]).await;
    daemon.config(&image, &inline(config)).await.is_refused();
    assert_eq!(registry.count(|request| request.is_from("alice")), 0);
}
