//! `IMGMETA_` variables that are set but empty.

use crate::support::*;

const LIMITS: [&str; 3] =
    ["IMGMETA_NAMESPACE", "IMGMETA_ALLOW_REGISTRY", "IMGMETA_SOURCE_NAMESPACE"];

/// The variable for each flag in a command's help.
async fn variables_of(command: &str) -> Vec<String> {
    let help = Cli::new(&[command, "--help"]).stdout().await;
    let flags = help.lines().filter_map(|line| line.trim().strip_prefix("--")?.split(' ').next());
    let variables: Vec<_> =
        flags.map(|flag| format!("IMGMETA_{}", flag.to_uppercase().replace('-', "_"))).collect();
    assert!(variables.len() > 10, "{help}");
    variables
}

#[tokio::test]
async fn the_daemon_takes_an_empty_variable_for_an_absent_one() {
    let flags = ["--listen=127.0.0.1:0", "--admin-listen=127.0.0.1:0", "--log-format=json"];
    let mut daemon = Daemon::builder().args(&flags);
    for name in variables_of("serve").await {
        if !LIMITS.contains(&&*name) {
            daemon = daemon.env(&name, "");
        }
    }
    let registry = Registry::start(Auth::Anonymous);
    let image = registry.push("app:1", &Manifest::image("/app"));
    daemon.start().await.config(&image, &anonymous()).await.unwrap();
}

#[tokio::test]
async fn the_command_line_takes_an_empty_variable_for_an_absent_one() {
    let registry = Registry::start(Auth::Anonymous);
    let manifest = Manifest::image("/app");
    let mut command = Cli::new(&["digest", &registry.push("app:1", &manifest)]);
    for name in variables_of("digest").await {
        command = command.env(&name, "");
    }
    assert!(command.stdout().await.contains(&manifest.digest()));
}

#[tokio::test]
async fn an_empty_limit_stops_the_start_unless_its_flag_is_given() {
    for name in LIMITS {
        let output = Daemon::builder().env(name, "").is_rejected().await;
        assert!(output.contains(&format!("{name} is empty")), "{output}");
    }
    let daemon = Daemon::builder().env("IMGMETA_ALLOW_REGISTRY", "");
    daemon.args(&["--allow-registry", "registry.example"]).start().await;
}

#[tokio::test]
async fn an_empty_variable_does_not_turn_authentication_off() {
    let ca = Ca::new();
    let tls = ca.server();
    let daemon = |variable| {
        let flags = ["--tls-cert-file", &tls.file, "--tls-key-file", &tls.key_file];
        Daemon::builder().args(&flags).env(variable, "")
    };
    for name in ["IMGMETA_TOKEN_AUDIENCE", "IMGMETA_CLIENT_CA_FILE"] {
        assert!(daemon(name).is_rejected().await.contains(name));
    }
    daemon("IMGMETA_TOKEN_AUDIENCE").args(&["--client-ca-file", &ca.file]).start().await;
}
