//! What admission decides, asked directly. The modules ask through a real API server.

mod judging;
mod modes;
mod revisions;
mod site;

use serde_json::{Value, json};

use super::client::*;
use crate::{
    scene::Scene,
    support::{cluster::objects, *},
};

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
    assert_eq!(first.warnings.matches("imgmeta: ").count(), 1, "{first:?}");
    assert!(
        first.warnings.contains("volume data: AMBIGUOUS_IMAGE: it is an artifact"),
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
    let (registry, _daemon, http) =
        start(&["--admit", "platforms", "--platforms", "linux/amd64,linux/arm64"]).await;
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
    assert_eq!(wide.warnings, "[]", "its author can do nothing about these caveats");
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
            assert_eq!(stale.warnings.contains("last answer"), *pod == known, "{stale:?}");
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
    assert!(admitted.pod == set && admitted.warnings == "[]", "{admitted:?}");

    let mut pod = pod_of(&[&image]);
    pod["metadata"]["annotations"] = json!({"kubernetes.io/config.mirror": "x"});
    for (user, is_patched) in [("system:node:n", false), ("tenant", true)] {
        let mut review = review(&pod, None);
        review["request"]["userInfo"] = json!({"username": user});
        let (_, reply) = http.post("/admission", &review).await;
        assert_eq!(reply["response"]["patch"].is_string(), is_patched, "{reply}");
    }
}

#[tokio::test]
async fn a_tag_is_revalidated_by_head_so_that_a_moved_one_is_not_pinned() {
    let (registry, _daemon, http) = start(&ALL).await;
    let pod = pod_of(&[&publish(&registry, "app:1", &Manifest::image("/old"))]);
    http.admit(&pod, None).await;
    let moved = Manifest::image("/new");
    let pinned = format!("{}@{}", publish(&registry, "app:1", &moved), moved.digest());
    assert_eq!(image_of(&http.admit(&pod, None).await.pod, 0), pinned);

    // Pods that arrive while a HEAD is under way all share the next one.
    registry.take_requests();
    registry.hook(|_, response| async {
        tokio::time::sleep(std::time::Duration::from_millis(500)).await;
        response
    });
    for admitted in futures::future::join_all((0..20).map(|_| http.admit(&pod, None))).await {
        assert_eq!(image_of(&admitted.pod, 0), pinned);
    }
    let requests = registry.take_requests();
    assert!(requests.len() < 10 && requests.iter().all(Request::is_head), "{requests:?}");

    let _hung = registry.hold(|_| true);
    let stale = http.admit(&pod, None).await;
    assert_eq!(image_of(&stale.pod, 0), pinned);
    assert!(stale.warnings.contains("a recent push may be missing"), "{stale:?}");
}

#[tokio::test]
async fn revalidation_leaves_a_static_entry_standing() {
    let folder = Folder::new();
    let entries = "images: [{image: '127.0.0.1:1/app:1', config: {Entrypoint: [/app]}}]";
    let file = folder.write("static.yaml", entries);
    let (_registry, _daemon, http) =
        start(&[ALL[0], ALL[1], "--admit-on-outage", "deny", "--static-images", &file]).await;
    let admitted = http.admit(&pod_of(&["127.0.0.1:1/app:1"]), None).await;
    assert_eq!((&admitted.refusal, image_of(&admitted.pod, 0)), (&None, "127.0.0.1:1/app:1"));
}

#[tokio::test]
async fn pullable_refuses_a_blocked_image_a_digest_that_is_not_served_and_a_root_user() {
    let (registry, _daemon, http) = start(&ALL).await;
    let pod_for = |name| pod_of(&[&publish(&registry, name, &Manifest::image(name))]);
    registry.replace(|request| match (&*request.repository, request.kind) {
        ("blocked", Kind::Manifest) => {
            let error = json!({"code": "PROJECTPOLICYVIOLATION", "message": "not signed"});
            Some((http::StatusCode::PRECONDITION_FAILED, axum::Json(json!({"errors": [error]}))))
        }
        ("proxied", Kind::Manifest) if request.reference.starts_with("sha256:") => {
            Some((http::StatusCode::NOT_FOUND, axum::Json(json!({"errors": []}))))
        }
        _ => None,
    });
    let mut root = pod_for("root:1");
    root["spec"]["securityContext"] = json!({"runAsNonRoot": true});
    for (pod, reason, cause) in [
        (pod_for("blocked:1"), "IMAGE_BLOCKED", "not signed"),
        (pod_for("proxied:1"), "IMAGE_NOT_FOUND", "names a digest that cannot be pulled"),
        (root, "RUNS_AS_ROOT", "runAsNonRoot"),
    ] {
        let refusal = http.admit(&pod, None).await.refusal.unwrap_or_default();
        assert!(refusal.contains(reason) && refusal.contains(cause), "{reason}: {refusal}");
    }
}

#[tokio::test]
async fn a_pod_past_a_limit_is_refused_once_duplicates_are_dropped() {
    let Some(scene) = Scene::new().await else { return };
    let daemon = scene.daemon(&[LISTEN[0], LISTEN[1], "--admit", "pin"]).await;
    let (http, app) = (Http::plain(&daemon), Manifest::image("/app"));
    let numbered = |prefix: &str, count| Vec::from_iter((0..count).map(|n| format!("{prefix}{n}")));
    scene.registry.push_tags("app", numbered("", 257), &app);
    let image = publish(&scene.registry, "app:0", &app);
    let pod = |images: &[String], secrets: &[String]| {
        let [images, secrets] =
            [images, secrets].map(|all| Vec::from_iter(all.iter().map(String::as_str)));
        objects::workload("Pod", &scene.team, "web", objects::pod_spec(&images, &secrets))
    };
    let (one, tags) = ([image.clone()], numbered(&scene.registry.reference("app:"), 257));

    let repeated_secret = pod(&one, &vec!["pull".into(); 65]);
    for within in [repeated_secret, pod(&vec![image; 257], &[]), pod(&tags[..256], &[])] {
        // 256 look-ups can outlast the default timeout on a busy machine.
        let admitted = http.review("/admission?timeout=2m", &review(&within, None)).await;
        let containers = admitted.pod["spec"]["containers"].as_array().unwrap();
        let is_pinned = |it: &Value| it["image"].as_str().unwrap().ends_with(&app.digest());
        assert!(containers.iter().all(is_pinned), "{}", admitted.warnings);
    }
    let past = [pod(&one, &numbered("pull-", 65)), pod(&tags, &[])];
    for pod in &past {
        assert!(http.admit(pod, None).await.refusal.unwrap().contains("TOO_LARGE"));
        assert_eq!(http.admit(pod, Some(pod)).await.refusal, None, "an edit of a label");
    }
}

#[tokio::test]
async fn an_existing_pod_gets_no_pull_secret_that_its_account_gained_later() {
    let Some(scene) = Scene::new().await else { return };
    let daemon = scene.daemon(&[LISTEN[0], LISTEN[1], "--admit", "pullable"]).await;
    let (http, team) = (Http::plain(&daemon), scene.team.as_str());
    let pod = |image: &str| objects::workload("Pod", team, "web", objects::pod_spec(&[image], &[]));
    let old = pod(&publish(&scene.registry, "public:1", &Manifest::image("/app")));
    let mut new = pod(&scene.push("alice", "private:1"));
    scene.login(team, "pull", "alice").await;
    scene.cluster.service_account(team, "default", &["pull"]).await;

    until("a new pod to be admitted", async || http.admit(&new, None).await.refusal.is_none())
        .await;
    let refusal = http.admit(&new, Some(&old)).await.refusal.unwrap();
    assert!(refusal.contains("only when a pod is created"), "{refusal}");
    new["metadata"]["resourceVersion"] = "7".into();
    let stored = daemon.resolve_pod(team, &new).await.unwrap().remove(0);
    assert_eq!(stored.failure.unwrap().reason, "CREDENTIALS_REJECTED");
}

#[tokio::test]
async fn a_pod_is_judged_only_on_the_platforms_that_all_its_images_really_run_on() {
    let flags = [ALL[0], ALL[1], "--platforms", "linux/amd64,linux/arm64"];
    let (registry, _daemon, http) = start(&flags).await;
    let on = |platform, user: &str| {
        Image::new("/app").platform(platform).set("User", user.into()).build()
    };
    let push = |name, images: &[Manifest]| publish(&registry, name, &Manifest::index(images));
    let root_on_arm = push("app:1", &[on("linux/amd64", "1000"), on("linux/arm64", "0")]);
    let amd64_only = push("app:2", &[on("linux/amd64", "1000")]);
    let old_arm = push("app:3", &[on("linux/amd64", "1000"), on("linux/arm/v7", "1000")]);
    for images in [&[&*root_on_arm, &amd64_only][..], &[&old_arm]] {
        let mut pod = pod_of(images);
        pod["spec"]["securityContext"] = json!({"runAsNonRoot": true});
        let admitted = http.admit(&pod, None).await;
        let affinity = admitted.pod["spec"]["affinity"].to_string();
        assert!(affinity.contains("amd64") && !affinity.contains("arm64"), "{admitted:?}");
    }
}

#[tokio::test]
async fn a_lone_image_for_no_node_is_refused_without_a_command_and_in_an_update_too() {
    let (registry, _daemon, http) =
        start(&["--admit", "platforms", "--platforms", "linux/amd64"]).await;
    let arm = || Image::new("/app").platform("linux/arm64");
    let idle = publish(&registry, "app:1", &arm().set("Entrypoint", Value::Null).build());
    let (old, new) = (pod_of(&["any:1"]), pod_of(&[&publish(&registry, "app:2", &arm().build())]));
    for admitted in [http.admit(&pod_of(&[&idle]), None).await, http.admit(&new, Some(&old)).await]
    {
        let refusal = admitted.refusal.unwrap_or_default();
        assert!(refusal.contains("c0") && refusal.contains("offers linux/arm64"), "{refusal}");
    }
}
