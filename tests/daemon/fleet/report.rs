//! `imgmeta report`, as text and as JSON. `page` has it in a browser.

use super::*;

/// What an image may say of itself.
pub const MARKUP: &str = r#"</script><img src=x onerror="document.title='run'"><!--"#;

/// Workloads in `team` that are each wrong in the way that their names say, and one elsewhere.
pub async fn troubled() -> Option<Scene> {
    let scene = Scene::for_fleet().await?;
    let labels = json!({"org.opencontainers.image.base.name": MARKUP});
    for (name, image) in [
        ("fine", sound_image()),
        ("markup", sound_image().set("Labels", labels).set("User", MARKUP.into())),
        ("old", sound_image().created("2020-01-01T00:00:00Z")),
        ("root", sound_image().set("User", "0".into())),
    ] {
        let manifest = Manifest::index(
            ["linux/amd64", "linux/arm64"].map(|it| image.clone().platform(it).build()),
        );
        scene.ship(name, &manifest).await;
        scene.registry.push(name, &sbom_of(&manifest));
        if name == "fine" {
            let signature =
                Manifest::artifact("application/vnd.dev.cosign.simplesigning.v1+json", "{}");
            scene
                .registry
                .push(&format!("fine:{}.sig", manifest.digest().replace(':', "-")), &signature);
        }
    }
    scene
        .deploy(&scene.team, "typo", &[&scene.registry.reference("fine:v11")], &["pull", "absent"])
        .await;
    scene.deploy(&scene.team, "slip", &["user:hunter2@registry.example/app"], &[]).await;
    let theirs = scene.registry.reference("their-image:v1");
    scene.deploy(&scene.other, "their-workload", &[&theirs], &["their-secret"]).await;
    Some(scene)
}

#[tokio::test]
async fn a_report_leads_with_what_needs_action_and_how_to_mend_it() {
    let Some(scene) = troubled().await else { return };
    let report = scene.ask(&["report"]).json().await;
    let ids = ["cannot-start", "not-found", "secret-missing", "old", "root"];
    assert_eq!(column(&report["findings"], "id"), ids, "{report:#}");
    assert_eq!(report["totals"]["digestsToKeep"], 17);
    let bars = |chart: usize| {
        let bars = report["charts"][chart]["bars"].as_array().unwrap().iter();
        let bars = bars.filter(|bar| bar["images"] != 0);
        Vec::from_iter(
            bars.map(|bar| format!("{} {}", bar["images"], bar["label"].as_str().unwrap())),
        )
    };
    assert_eq!(bars(0), ["3 Under 30 days", "1 Over a year", "2 Unknown"]);
    assert_eq!(bars(1), ["4 amd64, arm64", "2 Unknown"]);
    assert_eq!(bars(3), ["1 Signed, not verified", "3 Unsigned", "2 Unknown"]);
    assert_eq!(column(&report["unchecked"], "title"), ["Whether the user is root"]);

    // Each finding's command lists its cases.
    for finding in &report["findings"].as_array().unwrap()[1..] {
        let words = Vec::from_iter(finding["command"].as_str().unwrap().split(' '));
        let listed = scene.ask(&words[1..words.len() - 2]).stdout().await;
        let name = finding["examples"][0]["name"].as_str().unwrap();
        assert_mentions(&listed, &[name.split(',').next().unwrap()]);
    }

    let summary = scene.ask(&["report", "--check"]).env("COLUMNS", "80").run().await;
    assert_eq!(summary.code, Some(6));
    assert_eq!(summary.stdout.lines().nth(2), Some("Mend now"), "{}", summary.stdout);
    assert!(summary.stdout.lines().all(|line| line.chars().count() <= 80), "{}", summary.stdout);
    scene.ask(&["report", "--check", "--quick", "-l", "app in (fine, old)"]).stdout().await;
}

#[tokio::test]
async fn one_namespaces_page_has_nothing_of_another_and_no_password() {
    let Some(scene) = troubled().await else { return };
    let daemon = scene.daemon(&["--platforms", PLATFORMS]).await;
    let page = scene.ask(&["report", "-o", "html", "--addr", daemon.address()]).stdout().await;
    assert_mentions(&page, &["<!doctype html>", "Deployment/typo"]);
    for absent in [&scene.other, "their-", "hunter2", &password("alice"), "<img", "<!--"] {
        assert!(!page.contains(absent), "{absent}");
    }
    assert_mentions(&daemon.cli(&["report", "-A", "-o", "html"]).stdout().await, &["their-secret"]);
}
