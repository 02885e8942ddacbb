//! Change first, judge last.

use serde_json::{Value, json};

use super::{
    super::client::publish,
    site::{Site, TENANT},
};
use crate::support::{
    cluster::{objects, rbac::Rule},
    *,
};

#[tokio::test]
async fn a_pod_is_judged_as_the_other_webhooks_have_left_it() {
    let Some(site) = Site::start("enabled", &[]).await else { return };
    let _injector = site.add_injector().await;
    let scene = &site.scene;
    let (proxy, pinned) = site.push("proxy:1", "proxy");
    // Istio's own placeholder would be looked up on Docker Hub.
    let placeholder = scene.registry.reference("proxy:auto");
    let missing = scene.registry.reference("proxy:2");
    let injected = async |image: &str, path: &str, value: Value| {
        let mut pod = site.pod("web", image);
        let patch = json!([{"op": "add", "path": path, "value": value}]);
        pod["metadata"]["annotations"] = json!({"patch": patch.to_string()});
        site.try_as(TENANT, &pod).await
    };

    let filled = injected(&placeholder, "/spec/containers/0/image", json!(proxy)).await;
    assert_eq!((filled.image(), &*filled.warnings), (&*pinned, ""));
    let unfilled = site.try_as(TENANT, &site.pod("web", &placeholder)).await;
    assert!(unfilled.is_refused_for("IMAGE_NOT_FOUND"), "{unfilled:?}");
    let sidecar = json!({"name": "sidecar", "image": missing});
    let broken = injected(&proxy, "/spec/containers/-", sidecar).await;
    assert!(broken.is_refused_for("container sidecar: IMAGE_NOT_FOUND"), "{broken:?}");

    let private = scene.push("alice", "private:1");
    scene.login(&scene.team, "pull", "alice").await;
    let lent = injected(&private, "/spec/imagePullSecrets", objects::names(&["pull"])).await;
    assert!(
        lent.image().starts_with(&format!("{private}@")) && lent.warnings.is_empty(),
        "{lent:?}"
    );
}

#[tokio::test]
async fn set_image_debug_and_image_volumes_are_pinned_and_judged() {
    let Some(site) = Site::start("enabled", &[]).await else { return };
    let (first, _) = site.push("app:1", "first");
    let (next, pinned) = site.push("app:2", "next");
    let missing = site.scene.registry.reference("app:3");
    let pod = site.create_as(TENANT, &site.pod("web", &first)).await.object;

    for (subresource, list, name) in
        [("", "containers", "c0"), ("/ephemeralcontainers", "ephemeralContainers", "debug")]
    {
        let set = |image| json!({"spec": {list: [{"name": name, "image": image}]}});
        let refused = site.patch(&pod, subresource, &set(&missing)).await;
        assert!(refused.is_refused_for("IMAGE_NOT_FOUND"), "{refused:?}");
        let changed = site.patch(&pod, subresource, &set(&next)).await;
        assert_eq!(changed.object["spec"][list][0]["image"], pinned, "{changed:?}");
    }

    let mounting = async |image: &str| {
        let mut pod = site.pod("mounting", &first);
        pod["spec"]["volumes"] = json!([{"name": "data", "image": {"reference": image}}]);
        site.try_as(TENANT, &pod).await
    };
    assert!(mounting(&missing).await.is_refused_for("volume data: IMAGE_NOT_FOUND"));
    assert_eq!(mounting(&next).await.object["spec"]["volumes"][0]["image"]["reference"], pinned);
}

#[tokio::test]
async fn a_pod_with_a_node_name_is_pinned_and_judged_but_gets_no_affinity() {
    let Some(site) = Site::start("enabled", &[]).await else { return };
    let (image, pinned) = site.push("app:1", "app");
    let on_node = async |image: &str| {
        let mut pod = site.pod("web", image);
        pod["spec"]["nodeName"] = "node".into();
        site.try_as(TENANT, &pod).await
    };
    let admitted = on_node(&image).await;
    assert_eq!((admitted.image(), &admitted.object["spec"]["affinity"]), (&*pinned, &Value::Null));
    assert!(on_node(&format!("{image}0")).await.is_refused_for("IMAGE_NOT_FOUND"));
}

#[tokio::test]
async fn a_second_apply_of_a_pod_changes_nothing_on_either_side() {
    let Some(kubectl) = tools::find("kubectl") else { return };
    let Some(site) = Site::start("enabled", &[]).await else { return };
    let scene = &site.scene;
    let edit_pods = Rule { group: "", resources: &["pods"], verbs: &["create", "get", "patch"] };
    let tenant = scene.cluster.account(&[&scene.team], &[edit_pods]).await;
    let zone = json!({"matchExpressions": [{"key": "zone", "operator": "In", "values": ["a"]}]});
    let required =
        json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [zone]}});

    for (name, side) in [("client", "--server-side=false"), ("server", "--server-side=true")] {
        let (image, pinned) = site.push("app:1", name);
        let mut pod = site.pod(name, &image);
        pod["spec"]["affinity"] = json!({"nodeAffinity": required});
        pod["spec"]["volumes"] = json!([{"name": "data", "image": {"reference": image}}]);
        let apply = async || {
            let apply =
                ["--kubeconfig", &tenant.kubeconfig, "apply", side, "--validate=false", "-f-"];
            Cli::program(&kubectl).args(&apply).stdin(pod.to_string()).json().await["spec"].take()
        };
        let first = apply().await;
        assert_eq!(first["containers"][0]["image"], pinned);
        assert!(first["affinity"].to_string().contains("kubernetes.io/arch"), "{first}");
        site.push("app:1", "moved");
        assert_eq!(apply().await, first, "{side}");
    }
}

#[tokio::test]
async fn an_operator_bundle_runs_on_any_node_and_an_ordinary_program_does_not() {
    let Some(site) = Site::start("enabled", &[]).await else { return };
    let on_arm = async |name, image: Image| {
        let init = publish(&site.scene.registry, name, &image.platform("linux/amd64").build());
        let mut pod = site.pod("unpack", &site.push("opm:1", "opm").0);
        pod["spec"]["nodeSelector"] = json!({"kubernetes.io/arch": "arm64"});
        pod["spec"]["initContainers"] =
            json!([{"name": "pull", "image": init, "command": ["/util/cpb", "/bundle"]}]);
        site.try_as(TENANT, &pod).await
    };
    let data = || Image::new("").set("Entrypoint", Value::Null);
    let labels = json!({"operators.operatorframework.io.bundle.mediatype.v1": "registry+v1"});
    let bundle = on_arm("bundle:1", data().set("Labels", labels)).await;
    assert_eq!((bundle.status, &*bundle.warnings), (201, ""), "{bundle:?}");
    assert!(!bundle.object["spec"]["affinity"].to_string().contains("amd64"), "{bundle:?}");
    let module = Image::new("/app.wasm").platform("wasip1/wasm").build();
    let module = site.pod("module", &publish(&site.scene.registry, "module:1", &module));
    assert_eq!(site.try_as(TENANT, &module).await.status, 201);
    for (name, image) in [("program:1", Image::new("/app")), ("program:2", data())] {
        assert!(on_arm(name, image).await.is_refused_for("PLATFORM_NOT_FOUND"), "{name}");
    }
}
