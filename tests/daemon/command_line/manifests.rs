//! `imgmeta pod`: its files, options and caveats.

use serde_json::{Value, json};

use super::assert_mentions;
use crate::support::{
    cluster::objects::{pod_spec, workload},
    *,
};

#[tokio::test]
async fn several_files_and_folders_are_read_in_order() {
    let (registry, folder) = (Registry::start(Auth::Anonymous), Folder::new());
    let image = registry.push("app:v1", &Manifest::image("/app"));
    for (file, name) in [("b.yml", "b"), ("a.json", "a"), ("deep/er/c.YAML", "c"), ("d.txt", "d")] {
        folder.write(file, workload("Job", "", name, pod_spec(&[&image], &[])).to_string());
    }
    folder.write("service.yaml", "kind: Service");
    folder.write("._b.yml", b"\0\x05\x16\x07\xff");
    let pod = |args: &[&str]| Cli::new(&["pod"]).args(args).current_dir(&folder);

    for (args, expected) in [
        (&["-f", "."][..], "ab"),
        (&["-Rf", "."], "abc"),
        (&["-f", "d.txt", "-f", "service.yaml", "a.json"], "da"),
    ] {
        let text = pod(args).stdout().await;
        let names = text.lines().filter_map(|line| line.strip_prefix("Job/")?.chars().next());
        assert_eq!(names.collect::<String>(), expected, "{args:?}");
    }
    let yaml = pod(&["-f", ".", "-o", "yaml"]).stdout().await;
    let documents: Vec<Value> = serde_saphyr::from_str_multiple(&yaml).unwrap();
    assert_eq!(documents.len(), 2);

    assert_mentions(&pod(&["-f", "deep"]).exits_with(2).await, &["deep", "-R"]);
    for (content, cause) in [
        ("kind: Pod\nspec: [unclosed", "invalid YAML"),
        ("kind:\u{a0}Pod\nspec: {}", "line 1 has a no-break space"),
        ("// A pod\n{\n  \"kind\": \"Pod\"\n}", "comments"),
    ] {
        folder.write("broken.yaml", content);
        assert_mentions(&pod(&["-f", "."]).exits_with(2).await, &["broken.yaml", cause]);
    }
}

#[tokio::test]
async fn caveats_image_volumes_and_options_are_shown() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), Daemon::start(&[]).await);
    let image = |platform, user| Image::new("/app").platform(platform).set("User", json!(user));
    let index = [image("linux/amd64", "1000").build(), image("linux/arm64", "0").build()];
    let app = registry.push("app:v1", &Manifest::index(index));
    let model = registry.push("model:v1", &Manifest::artifact("application/x.model", "weights"));
    let pod = |volume: &str, flags: &[&str]| {
        let mut spec = pod_spec(&[&app, &app], &[]);
        spec["containers"][1]["command"] = json!(["sh"]);
        spec["volumes"] = json!([{"name": "data", "image": {"reference": volume}}]);
        let manifest = workload("Deployment", "team", "web", spec);
        daemon.cli(&["pod", "-f", "-"]).args(flags).stdin(manifest.to_string())
    };

    let text = pod(&model, &["--all-platforms"]).stdout().await;
    assert_mentions(
        &text,
        &["PLATFORMS_DIFFER", "NODE_MAY_HOLD_OLDER", "linux/arm64 [\"/app\"] as 0"],
    );
    assert_mentions(&text, &["volume data", &format!("{model}@sha256:")]);
    assert_eq!(pod(&registry.reference("model:absent"), &[]).run().await.code, Some(3));

    let first = async |flags| pod(&model, flags).json().await["containers"][0].clone();
    assert_eq!(first(&["--all-platforms"]).await["allConfigs"][1]["user"], "0");
    assert_eq!(
        first(&["--max-age", "0s"]).await["provenance"]["cache"],
        "CACHE_STATUS_REVALIDATED"
    );
    let bare = first(&["--digests-only"]).await;
    assert!(bare["config"].is_null() && bare["digest"] != "", "{bare}");
    assert_mentions(&pod(&model, &["--skip-with-command"]).stdout().await, &["c1\n  Skipped"]);
}

#[tokio::test]
async fn a_custom_resource_is_never_an_error_and_shows_the_images_that_it_names() {
    let registry = Registry::start(Auth::Anonymous);
    let image = registry.push("app:v1", &Manifest::image("/app"));
    let pod = workload("Pod", "", "sound", pod_spec(&[&image], &[]));
    let patch = json!({"name": "prometheus", "env": [{"name": "A", "value": "b"}]});
    let sidecar = json!({"name": "sidecar", "image": image});
    let shown = async |api_version: &str, kind: &str, spec: Value| {
        let custom = json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": "x"}, "spec": spec});
        let text = Cli::new(&["pod", "-f", "-"]).stdin(format!("{custom}{pod}")).stdout().await;
        assert_mentions(&text, &["Pod/sound"]);
        text.lines()
            .filter_map(|line| line.split_once("/x, container "))
            .map(|(_, name)| name)
            .collect::<String>()
    };

    let monitoring = "monitoring.coreos.com/v1";
    assert_eq!(shown(monitoring, "Prometheus", json!({"containers": [patch]})).await, "");
    let both = json!({"containers": [patch, sidecar], "initContainers": [patch]});
    assert_eq!(shown(monitoring, "Prometheus", both).await, "sidecar");
    assert_eq!(shown("batch.volcano.sh/v1alpha1", "Job", json!({"tasks": []})).await, "");
    let template = json!({"template": {"spec": {"containers": [sidecar]}}});
    assert_eq!(shown("apps.kruise.io/v1beta1", "StatefulSet", template).await, "sidecar");
    for containers in [
        json!({"app": {"image": image}}),
        json!(["app"]),
        json!([{"image": {"repository": "app"}}]),
        json!([{"image": "{{inputs.image}}"}]),
        json!([{"image": image, "args": "--one --two"}]),
    ] {
        assert_eq!(shown("example.com/v1", "Pod", json!({"containers": containers})).await, "");
    }

    let built_in = json!({"apiVersion": "batch/v1", "kind": "Job", "spec": {"tasks": []}});
    let said = Cli::new(&["pod", "-f", "-"]).stdin(format!("{built_in}{pod}")).exits_with(2).await;
    assert_mentions(&said, &["has no containers"]);
}

#[tokio::test]
async fn a_pod_whose_images_share_no_platform_fails() {
    let registry = Registry::start(Auth::Anonymous);
    let [amd64, arm64] = ["amd64", "arm64"].map(|cpu| {
        let image = Image::new("/app").platform(&format!("linux/{cpu}")).build();
        registry.push(&format!("app:{cpu}"), &Manifest::index([image]))
    });
    let pod = workload("Pod", "", "mixed", pod_spec(&[&amd64, &arm64], &[]));
    let said = Cli::new(&["pod", "-f", "-"]).stdin(pod.to_string()).exits_with(3).await;
    assert_mentions(&said, &["Pod/mixed", "share no platform"]);
}

#[tokio::test]
async fn pod_templates_are_found_at_any_depth_of_a_custom_resource() {
    let registry = Registry::start(Auth::Anonymous);
    let image = registry.push("app:v1", &Manifest::image("/app"));
    let template = json!({"template": {"spec": pod_spec(&[&image], &[])}});
    let web = workload("Deployment", "${NAMESPACE}", "web", pod_spec(&[&image], &[]));
    let replicas = json!({"pytorchReplicaSpecs": {"Master": template, "Worker": template}});
    for (api_version, kind, field, value, expected) in [
        (
            "keda.sh/v1alpha1",
            "ScaledJob",
            "spec",
            json!({"jobTargetRef": template}),
            &["ScaledJob/x"][..],
        ),
        ("batch.volcano.sh/v1alpha1", "Job", "spec", json!({"tasks": [template]}), &["Job/x"]),
        ("template.openshift.io/v1", "Template", "objects", json!([web]), &["Template/x"]),
        ("v1", "Template", "objects", json!([web]), &["Template/x"]),
        (
            "kubeflow.org/v1",
            "PyTorchJob",
            "spec",
            replicas,
            &[
                "PyTorchJob/x at .spec.pytorchReplicaSpecs.Master.template.spec",
                "PyTorchJob/x at .spec.pytorchReplicaSpecs.Worker.template.spec",
            ],
        ),
    ] {
        let mut custom = json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": "x"}, "status": template});
        custom[field] = value;
        let text = Cli::new(&["pod", "-f", "-"]).stdin(custom.to_string()).stdout().await;
        let owners = text.lines().filter_map(|line| line.strip_suffix(", container c0"));
        assert_eq!(Vec::from_iter(owners), expected);
    }

    let metadata = json!({"name": "x", "namespace": "${NAMESPACE}"});
    let custom = json!({"apiVersion": "example.com/v1", "kind": "App", "metadata": metadata, "spec": template});
    let sound = workload("Pod", "", "sound", pod_spec(&[&image], &[]));
    let said = Cli::new(&["pod", "-f", "-"]).stdin(format!("{custom}{sound}")).exits_with(0).await;
    assert_mentions(&said, &["App/x is passed over"]);
}
