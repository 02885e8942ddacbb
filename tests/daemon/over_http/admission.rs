//! What admission decides, asked directly.

use serde_json::{Value, json};

use super::client::*;
use crate::support::{cluster::objects, *};

const ALL: [&str; 2] = ["--admit", "pin,platforms,pullable"];

async fn start(flags: &[&str]) -> (Registry, Daemon, Http) {
    let daemon = Daemon::start(&[&LISTEN[..], flags].concat()).await;
    let http = Http::plain(&daemon);
    (Registry::start(Auth::Bearer), daemon, http)
}

fn pod_of(images: &[&str]) -> Value {
    objects::workload("Pod", "team", "web", objects::pod_spec(images, &[]))
}

fn image_of(pod: &Value, n: usize) -> &str {
    pod["spec"]["containers"][n]["image"].as_str().unwrap()
}

#[tokio::test]
async fn every_kind_of_image_is_pinned_as_spelled_and_a_second_pass_changes_nothing() {
    let (registry, daemon, http) = start(&ALL).await;
    let (app, data) =
        (Manifest::multi_platform("/app"), Manifest::artifact("application/x.data", "x"));
    publish(&registry, "app:latest", &app);
    let (untagged, volume) = (registry.reference("app"), publish(&registry, "data:1", &data));
    let mut pod = pod_of(&[&untagged, &registry.reference("preloaded:dev")]);
    pod["spec"]["containers"][1]["imagePullPolicy"] = "Never".into();
    pod["spec"]["initContainers"] =
        json!([{"name": "init", "image": format!("{untagged}:latest")}]);
    pod["spec"]["volumes"] =
        json!([{"name": "tmp", "emptyDir": {}}, {"name": "data", "image": {"reference": volume}}]);

    let first = http.admit(&pod, None).await;
    let spec = &first.pod["spec"];
    assert_eq!(image_of(&first.pod, 0), format!("{untagged}@{}", app.digest()), "{first:?}");
    assert_eq!(spec["initContainers"][0]["image"], format!("{untagged}:latest@{}", app.digest()));
    assert_eq!(spec["volumes"][1]["image"]["reference"], format!("{volume}@{}", data.digest()));
    assert_eq!(image_of(&first.pod, 1), image_of(&pod, 1));
    assert!(
        first.warnings.contains("c1: NEVER_PULLED") && !first.warnings.contains("OLDER"),
        "{first:?}"
    );
    assert_eq!(registry.count(|request| request.repository == "preloaded"), 0);

    assert_eq!(http.admit(&first.pod, None).await.pod, first.pod);
    for result in ["patched", "unchanged"] {
        assert_eq!(daemon.metric("imgmeta_admissions_total", &[("result", result)]).await, 1.);
    }
    assert!(daemon.metric("imgmeta_lookups_total", &[("rpc", "Admission")]).await >= 6.);
}

#[tokio::test]
async fn an_update_keeps_its_pin_and_only_a_new_image_is_looked_up() {
    let (registry, _daemon, http) = start(&[ALL[0], ALL[1], "--ttl", "1ms"]).await;
    let image = publish(&registry, "app:1", &Manifest::image("/old"));
    let (unpinned, moved) = (pod_of(&[&image]), Manifest::image("/new"));
    let live = http.admit(&unpinned, None).await.pod;
    publish(&registry, "app:1", &moved);
    registry.take_requests();

    let mut applied = live.clone();
    applied["spec"]["containers"][0]["image"] = image.as_str().into();
    assert_eq!(http.admit(&applied, Some(&live)).await.pod, live);
    assert_eq!(http.admit(&unpinned, Some(&unpinned)).await.pod, unpinned);
    assert!(registry.requests().is_empty());

    let next = publish(&registry, "app:2", &moved);
    let updated = http.admit(&pod_of(&[&next]), Some(&unpinned)).await.pod;
    assert_eq!(updated, pod_of(&[&format!("{next}@{}", moved.digest())]));
}

#[tokio::test]
async fn platforms_narrows_to_what_is_shared_and_refuses_a_pod_with_nothing() {
    let (registry, _daemon, http) = start(&["--admit", "platforms"]).await;
    let only =
        |name, platform| publish(&registry, name, &Image::new("/app").platform(platform).build());
    let (amd, arm) = (only("amd:1", "linux/amd64"), only("arm:1", "linux/arm64"));
    let root_on_arm = [("linux/amd64", "1000"), ("linux/arm64", "0")].map(|(platform, user)| {
        Image::new("/app").platform(platform).set("User", user.into()).build()
    });
    let both = publish(&registry, "both:1", &Manifest::index(root_on_arm));
    let architectures = |admitted: &Admitted| {
        let affinity = &admitted.pod["spec"]["affinity"]["nodeAffinity"];
        let terms =
            &affinity["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"];
        terms[0]["matchExpressions"][1]["values"].clone()
    };

    let wide = http.admit(&pod_of(&[&both]), None).await;
    assert_eq!((architectures(&wide), image_of(&wide.pod, 0)), (json!(["amd64", "arm64"]), &*both));
    assert!(
        wide.warnings.contains("PLATFORMS_DIFFER") && wide.warnings.contains("NODE_MAY_HOLD_OLDER"),
        "{wide:?}"
    );
    assert_eq!(architectures(&http.admit(&pod_of(&[&both, &arm]), None).await), json!(["arm64"]));

    let mut selected = pod_of(&[&amd]);
    selected["spec"]["nodeSelector"] = json!({"kubernetes.io/arch": "arm64"});
    for pod in [pod_of(&[&amd, &arm]), selected] {
        let refusal = http.admit(&pod, None).await.refusal.unwrap();
        assert!(
            refusal.contains("PLATFORM_NOT_FOUND") && refusal.contains("linux/arm64"),
            "{refusal}"
        );
    }

    let mut scheduled = pod_of(&[&amd]);
    scheduled["spec"]["nodeName"] = "node".into();
    assert_eq!(http.admit(&scheduled, None).await.pod, scheduled);
}

#[tokio::test]
async fn only_pullable_refuses_a_missing_image_and_one_that_cannot_run_is_still_pinned() {
    for (steps, refuses) in [("pin", false), ("pin,pullable", true)] {
        let (registry, _daemon, http) =
            start(&["--admit", steps, "--admit-on-outage", "deny"]).await;
        let idle = Image::new("").set("Entrypoint", Value::Null).build();
        let image = publish(&registry, "app:1", &idle);
        let admitted = http.admit(&pod_of(&[&image]), None).await;
        assert_eq!(
            image_of(&admitted.pod, 0),
            format!("{image}@{}", idle.digest()),
            "{admitted:?}"
        );

        let typo = http.admit(&pod_of(&[&registry.reference("app:2")]), None).await;
        assert_eq!(typo.refusal.is_some(), refuses);
        assert!(typo.refusal.unwrap_or(typo.warnings).contains("IMAGE_NOT_FOUND"));
    }
}

#[tokio::test]
async fn an_outage_is_the_flags_to_decide_for_an_unknown_image_alone() {
    for action in ["allow", "deny"] {
        let (registry, _daemon, http) =
            start(&[ALL[0], ALL[1], "--admit-on-outage", action, "--ttl", "1ms"]).await;
        let known = pod_of(&[&publish(&registry, "app:1", &Manifest::image("/app"))]);
        let pinned = http.admit(&known, None).await.pod;
        registry.fail_with(503);

        // The second is reinvocation, which names a digest that the registry was never asked for.
        for pod in [&known, &pinned] {
            let stale = http.admit(pod, None).await;
            assert!(stale.pod == pinned && stale.refusal.is_none(), "{stale:?}");
            assert!(stale.warnings.contains("last answer"), "{stale:?}");
        }
        let other_pin = format!("{}@{}", image_of(&known, 0), sha256("other"));
        for unknown in [pod_of(&[&registry.reference("app:2")]), pod_of(&[&other_pin])] {
            let admitted = http.admit(&unknown, None).await;
            assert_eq!((&admitted.pod, admitted.refusal.is_some()), (&unknown, action == "deny"));
            assert!(admitted.refusal.unwrap_or(admitted.warnings).contains("REGISTRY_UNAVAILABLE"));
        }
    }
}

#[tokio::test]
async fn templates_and_mirror_pods_are_left_alone() {
    let (registry, _daemon, http) = start(&ALL).await;
    let image = publish(&registry, "app:1", &Manifest::image("/app"));
    let set = objects::workload("ReplicaSet", "team", "web", objects::pod_spec(&[&image], &[]));
    let admitted = http.admit(&set, None).await;
    assert!(admitted.pod == set && admitted.warnings.contains("only pods"), "{admitted:?}");

    let mut pod = pod_of(&[&image]);
    pod["metadata"]["annotations"] = json!({"kubernetes.io/config.mirror": "x"});
    for (user, is_patched) in [("system:node:n", false), ("tenant", true)] {
        let mut review = review(&pod, None);
        review["request"]["userInfo"] = json!({"username": user});
        let (_, reply) = http.post("/admission", &review).await;
        assert_eq!(reply["response"]["patch"].is_string(), is_patched, "{reply}");
    }
}
