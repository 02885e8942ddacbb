//! JSON, YAML and completion.

use serde_json::{Value, json};

use super::{assert_mentions, wait_for_output};
use crate::support::*;

#[tokio::test]
async fn yaml_holds_what_json_does_with_empty_fields_present_and_text_kept_as_text() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), Daemon::start(&[]).await);
    let texts =
        ["no", "1000", "2024-01-01", "~", "", "a: b #c", "x\n---\ny", "x\x1b[2J\u{9b}\u{202e}"];
    let labels: Value = texts.iter().take(7).map(|text| (*text, *text)).collect();
    let image = Image::new("/app").set("Cmd", json!(texts)).set("Labels", labels.clone());
    let image = registry.push("app:v1", &image.set("User", json!("")).build());
    let get = || daemon.cli(&["get", &image]);

    let (json, yaml) = (get().json().await, get().args(&["-o", "yaml"]).stdout().await);
    assert!(!yaml.contains(['\x1b', '\u{9b}', '\u{202e}']), "{yaml:?}");
    assert_eq!(serde_saphyr::from_str::<Value>(&yaml).unwrap()["config"], json["config"]);
    assert_eq!((&json["config"]["cmd"], &json["config"]["labels"]), (&json!(texts), &labels));
    assert_eq!((&json["config"]["user"], &json["allConfigs"]), (&json!(""), &json!([])));

    let repository = registry.reference("app");
    for (args, field) in [
        (["digest", &image], "digest"),
        (["explain", &image], "attempts"),
        (["tags", &repository], "tags"),
        (["referrers", &image], "referrers"),
    ] {
        let yaml = daemon.cli(&args).args(&["-o", "yaml"]).stdout().await;
        let expected = daemon.cli(&args).json().await;
        assert_eq!(serde_saphyr::from_str::<Value>(&yaml).unwrap()[field], expected[field]);
        assert!(!expected[field].is_null(), "{expected}");
    }
    wait_for_output(&mut daemon.cli(&["watch", &image, "-o", "yaml"]).spawn(), "---\ndigest: ")
        .await;
}

#[tokio::test]
async fn bash_completes_with_the_printed_script() {
    let Some(bash) = tools::find("bash") else { return };
    let script = Cli::new(&["completion", "bash"]).stdout().await;
    let complete = "COMP_WORDS=(imgmeta images --dr); COMP_CWORD=2; _imgmeta imgmeta --dr images";
    let bash =
        Cli::program(bash).stdin(format!("{script}\n{complete}; echo \"${{COMPREPLY[@]}}\""));
    assert_eq!(bash.stdout().await, "--drifted\n");
    assert_mentions(&Cli::new(&["completion", "zsh"]).stdout().await, &["#compdef imgmeta"]);
}
