//! The filters of `imgmeta images` that ask what is in the images.

use super::*;

/// The exit code of a check, and the Deployments that it lists.
async fn listed(cli: Cli) -> (i32, String) {
    let output = cli.args(&["--check", "-o", "name"]).run().await;
    let names =
        Vec::from_iter(output.stdout.lines().map(|it| it.trim_start_matches("deployment.apps/")));
    (output.code.unwrap(), names.join(" "))
}

/// An image with layers of these contents, which are never fetched.
fn layered(layers: &[&str], labels: Value) -> Manifest {
    let digests = Vec::from_iter(layers.iter().map(sha256));
    let config = json!({
        "os": "linux", "architecture": "amd64",
        "config": {"Entrypoint": ["/app"], "Labels": labels},
        "rootfs": {"type": "layers", "diff_ids": digests},
    });
    let mut manifest = Image::new("/app").raw_config(config.to_string()).build();
    let layer = |digest| json!({"mediaType": "application/vnd.oci.image.layer.v1.tar+gzip", "digest": digest, "size": 1});
    manifest.body["layers"] = digests.iter().map(layer).collect();
    manifest
}

#[tokio::test]
async fn each_question_lists_its_workloads_with_or_without_a_daemon() {
    let Some(scene) = Scene::for_fleet().await else { return };
    let both = |image: Image| {
        Manifest::index(["linux/amd64", "linux/arm64"].map(|it| image.clone().platform(it).build()))
    };
    for (name, manifest) in [
        ("amd64", sound_image().build()),
        ("bare", both(sound_image())),
        ("fine", both(sound_image())),
        ("old", both(sound_image().created("2020-01-01T00:00:00Z"))),
        ("root", both(sound_image().set("User", "".into()))),
    ] {
        scene.ship(name, &manifest).await;
        // An index's SBOM may hang on one of its platforms.
        if name != "bare" {
            scene.registry.push(name, &sbom_of(manifest.children.first().unwrap_or(&manifest)));
        }
    }
    let mut kept_off = pod_spec(&[&scene.registry.reference("amd64:v1")], &["pull"]);
    kept_off["nodeSelector"] = json!({"kubernetes.io/arch": "amd64"});
    scene.cluster.apply(&objects::workload("Deployment", &scene.team, "kept-off", kept_off)).await;
    let daemon = scene.daemon(&["--platforms", PLATFORMS]).await;

    for place in [&[][..], &["--addr", daemon.address()]] {
        for (flags, expected) in [
            (&["--root"][..], "root"),
            (&["--older-than", "90d"], "old"),
            (&["--older-than", "50y"], ""),
            (&["--no-sbom"], "bare"),
            (&["--missing-platform", "linux/arm64"], "amd64"),
            (&["--root", "--older-than", "90d"], "old root"),
            (&["--root", "--older-than", "90d", "-l", "app in (old, fine)"], "old"),
            (&["--root", "-l", "app!=root"], ""),
        ] {
            let code = if expected.is_empty() { 0 } else { 6 };
            let answer = listed(scene.ask(&["images"]).args(flags).args(place)).await;
            assert_eq!(answer, (code, expected.to_owned()), "{flags:?} {place:?}");
        }
    }
    let unmatched = scene.ask(&["images", "--root", "--check", "-l", "app=typo"]);
    assert_mentions(&unmatched.exits_with(5).await, &["matches no workload"]);
    let misspelt = scene.ask(&["images", "--missing-platform", "linux/amr64"]);
    assert_mentions(&misspelt.exits_with(2).await, &["arm64"]);
    let everywhere = daemon.cli(&["images", "-A", "--root", "-o", "name"]).stdout().await;
    assert_eq!(everywhere, format!("deployment.apps/root -n {}\n", scene.team));
    for (flags, named) in [(["-l", "app in ("], "--selector"), (["--older-than", "3m"], "3months")]
    {
        assert_mentions(&scene.ask(&["images"]).args(&flags).exits_with(2).await, &[named]);
    }
}

#[tokio::test]
async fn what_an_image_does_not_say_is_neither_listed_nor_passed() {
    let Some(scene) = Scene::for_fleet().await else { return };
    let image = sound_image().set("User", "app".into()).created("1970-01-01T00:00:00Z");
    scene.ship("reproducible", &image.build()).await;
    scene.registry.replace(|request| {
        (request.kind == Kind::Referrers).then_some(http::StatusCode::SERVICE_UNAVAILABLE)
    });
    for (flag, cause) in
        [("--root", "/etc/passwd"), ("--older-than=90d", "build time"), ("--no-sbom", "503")]
    {
        let warnings = scene.ask(&["images", flag, "--check"]).exits_with(5).await;
        assert_mentions(&warnings, &["Deployment/reproducible", cause]);
    }
}

#[tokio::test]
async fn a_base_is_known_by_its_layers_or_by_what_an_image_states() {
    let Some(scene) = Scene::for_fleet().await else { return };
    let base = layered(&["os", "runtime"], json!({}));
    let name = scene.registry.push_for(&["alice"], "base:1", &base);
    let states = |name: &str| json!({"org.opencontainers.image.base.name": name});
    scene.ship("by-layers", &layered(&["os", "runtime", "app"], json!({}))).await;
    scene.ship("by-name", &layered(&["last year's os", "app"], states(&name))).await;
    scene.ship("elsewhere", &layered(&["os", "app"], states("alpine:3"))).await;
    scene.ship("silent", &layered(&["other os"], json!({}))).await;
    let on = |base: &str| scene.ask(&["images", "--base", base]);

    assert_eq!(listed(on(&name)).await, (6, "by-layers by-name".into()));
    let warnings = on(&name).run().await.stderr;
    assert!(
        warnings.contains("Deployment/silent") && !warnings.contains("elsewhere"),
        "{warnings}"
    );
    assert_eq!(listed(on(&scene.registry.reference("base"))).await, (6, "by-name".into()));
    let exact = on(&format!("{name}@{}", base.digest())).args(&["-o", "name"]).run().await;
    assert_eq!((&*exact.stdout, &*exact.stderr), ("deployment.apps/by-layers\n", ""));
}

#[tokio::test]
async fn a_table_fits_the_terminal_and_a_pipe_gets_every_character() {
    let Some(scene) = Scene::for_fleet().await else { return };
    let name = "a-service-with-a-name-as-long-as-those-that-helm-makes";
    scene.ship(name, &sound_image().build()).await;
    let pinned = scene.registry.reference(&format!("pinned@{}", sha256("any")));
    scene.deploy(&scene.team, "pinned", &[&pinned], &["pull"]).await;
    let fitted = scene.ask(&["images"]).env("COLUMNS", "80").stdout().await;
    assert!(fitted.lines().all(|line| line.chars().count() <= 80), "{fitted}");
    assert_mentions(&fitted, &["makes:v1", "Ready", "ed@sha256:"]);
    assert_mentions(&scene.ask(&["images"]).stdout().await, &[&format!("/{name}:v1"), "sha256:"]);
}

#[tokio::test]
async fn a_tag_that_passes_does_not_vouch_for_another_image_that_its_pod_runs() {
    let Some(scene) = Scene::for_fleet().await else { return };
    let web = scene.ship("web", &sound_image().build()).await;
    let spec = web["spec"]["template"]["spec"].clone();
    scene
        .cluster
        .apply(&owned_by(&web, objects::workload("Pod", &scene.team, "web-a", spec)))
        .await;
    let mut pod = objects::object("Pod", &scene.team, "web-a");
    pod["status"] = json!({"containerStatuses": [{
        "name": "c0", "image": "", "ready": true, "restartCount": 0, "imageID": sha256("as root"),
    }]});
    scene.cluster.apply_to(&pod, "/status").await;
    let warnings = scene.ask(&["images", "--root", "--check"]).exits_with(5).await;
    assert_mentions(&warnings, &["Deployment/web", "another image"]);
}

#[tokio::test]
async fn a_workload_answers_for_the_pinned_pod_of_its_earlier_revision() {
    let Some(scene) = Scene::for_fleet().await else { return };
    let web = scene.ship("web", &sound_image().build()).await;
    let as_root = Manifest::image("/old");
    let old = scene.registry.push_for(&["alice"], "web:0", &as_root);
    let mut spec = web["spec"]["template"]["spec"].clone();
    spec["containers"][0]["image"] = format!("{old}@{}", as_root.digest()).into();
    scene
        .cluster
        .apply(&owned_by(&web, objects::workload("Pod", &scene.team, "web-a", spec)))
        .await;

    let listed = scene.ask(&["images", "deploy/web", "--root"]).json().await;
    assert_eq!(column(&listed["bindings"], "image"), [old], "{listed}");
    assert_eq!(listed["bindings"][0]["workload"]["name"], "web-a");
    assert_eq!(listed["bindings"][0]["owners"][0]["name"], "web");
}
