//! Watching workloads, and the binding that each container keeps to its own credentials.

use serde_json::json;
use tonic::Code;

use crate::{
    scene::{Scene, bound, names},
    support::{
        api::*,
        cluster::{
            objects::{self, owned_by, pod_spec},
            rbac,
        },
        *,
    },
};

const KINDS: [&str; 7] =
    ["CronJob", "DaemonSet", "Deployment", "Job", "Pod", "ReplicaSet", "StatefulSet"];

#[tokio::test]
async fn every_kind_of_workload_is_bound_and_serves_as_an_identity_until_it_goes() {
    let Some(scene) = Scene::new().await else { return };
    let (cluster, team) = (&scene.cluster, &scene.team);
    let image = scene.push("alice", "app:v1");
    scene.login(team, "pull", "alice").await;
    cluster.grant(&scene.account.user(), "", &rbac::WATCH_NODES).await;
    let daemon = scene.daemon(&[]).await;
    for kind in KINDS {
        cluster.apply(&objects::workload(kind, team, "web", pod_spec(&[&image], &["pull"]))).await;
    }

    let bindings = scene.settled(&daemon, team, KINDS.len()).await;
    assert_eq!(names(&bindings), KINDS.map(|kind| format!("{kind}/web/c0")));
    for binding in &bindings {
        let identity =
            Identity { source: binding.workload.clone().map(identity::Source::Workload) };
        let answer = daemon.config(&image, &identity).await.unwrap();
        assert_eq!((&binding.image, &binding.digest), (&image, &answer.digest));
        assert_eq!(binding.credential().secret, format!("{team}/pull"));
    }
    let requests = cluster.requests(&scene.account);
    assert!(requests.iter().all(|r| r.resource != "secrets" || r.verb == "get"), "{requests:?}");
    assert_eq!(daemon.metric("imgmeta_watch_errors_total", &[]).await, 0.);

    for kind in KINDS {
        cluster.delete(kind, team, "web").await;
    }
    bound(&daemon, team, &[]).await;
    let gone = daemon.config(&image, &workload(team, "Deployment", "web")).await;
    gone.fails_with(Code::NotFound, "WORKLOAD_NOT_FOUND");
}

#[tokio::test]
async fn without_a_namespace_flag_the_whole_cluster_is_watched() {
    let Some(scene) = Scene::new().await else { return };
    let daemon = scene.cluster.daemon(&[]).await.args(&["--no-warm"]);
    let daemon = daemon.args(&["--plain-http", &scene.registry.host]).start().await;
    let (later, image) = (scene.cluster.namespace("later").await, scene.push("alice", "app:v1"));
    scene.deploy(&later, "web", &[&image], &[]).await;

    bound(&daemon, &later, &["Deployment/web/c0"]).await;
    assert!(daemon.bindings("").await.unwrap().iter().any(|binding| binding.image == image));
    assert_eq!(scene.registry.requests().len(), 0, "--no-warm fetches nothing");
}

#[tokio::test]
async fn owned_objects_fold_into_their_owner_but_injected_images_count() {
    let Some(scene) = Scene::new().await else { return };
    let (cluster, team) = (&scene.cluster, &scene.team);
    let [app, init, old, done, mesh, debug] = ["app", "init", "old", "done", "mesh", "debug"]
        .map(|name| scene.push("alice", &format!("{name}:v1")));
    scene.login(team, "pull", "alice").await;
    let object = |kind, name, spec| objects::workload(kind, team, name, spec);
    let spec = |images: &[&str]| {
        let mut spec = pod_spec(images, &["pull"]);
        spec["initContainers"] = json!([{"name": "init", "image": init}]);
        spec
    };

    let deployment = cluster.apply(&object("Deployment", "web", spec(&[&app]))).await;
    let current = owned_by(&deployment, object("ReplicaSet", "web-2", spec(&[&app])));
    let current = cluster.apply(&current).await;
    let mut superseded = owned_by(&deployment, object("ReplicaSet", "web-1", spec(&[&old])));
    superseded["spec"]["replicas"] = 0.into();
    cluster.apply(&superseded).await;
    cluster.apply(&owned_by(&current, object("Pod", "plain", spec(&[&app])))).await;
    cluster.apply(&owned_by(&current, object("Pod", "meshed", spec(&[&app, &mesh])))).await;
    let mut debugged = objects::object("Pod", team, "meshed");
    debugged["spec"] = json!({"ephemeralContainers": [{"name": "debug", "image": debug}]});
    cluster.apply_to(&debugged, "/ephemeralcontainers").await;
    cluster.apply(&object("Pod", "finished", spec(&[&done]))).await;
    let mut finished = objects::object("Pod", team, "finished");
    finished["status"] = json!({"phase": "Succeeded"});
    cluster.apply_to(&finished, "/status").await;

    let daemon = scene.daemon(&[]).await;
    let bindings = scene.settled(&daemon, team, 4).await;
    let mut images: Vec<_> = bindings.iter().map(|binding| &binding.image).collect();
    images.sort();
    assert_eq!(images, [&app, &debug, &init, &mesh]);
    assert!(names(&bindings).contains(&"Deployment/web/c0".into()), "{:?}", names(&bindings));
    assert_eq!(scene.registry.count(|r| ["old", "done"].contains(&&*r.repository)), 0);
    // A folded object can still be named.
    daemon.config(&app, &workload(team, "Pod", "plain")).await.unwrap();
}

#[tokio::test]
async fn bindings_come_in_pages() {
    let Some(scene) = Scene::new().await else { return };
    let image = scene.push("alice", "app:v1");
    for namespace in [&scene.team, &scene.other] {
        scene.deploy(namespace, "a", &[&image, &image, &image], &[]).await;
        scene.deploy(namespace, "b", &[&image], &[]).await;
    }
    let daemon = scene.daemon(&["--no-warm"]).await;
    let all =
        eventually("8 bindings", async || daemon.bindings("").await.ok().filter(|b| b.len() == 8));
    let all = all.await;

    let (mut request, mut pages) = (ListBindingsRequest { page_size: 3, ..<_>::default() }, vec![]);
    while pages.is_empty() || !request.page_token.is_empty() {
        let page = daemon.client().list_bindings(request.clone()).await.unwrap().into_inner();
        request.page_token = page.next_page_token;
        pages.push(page.bindings);
    }
    assert_eq!(pages.iter().map(Vec::len).collect::<Vec<_>>(), [3, 3, 2]);
    assert_eq!(pages.concat(), all);
    assert_eq!(daemon.bindings(&scene.team).await.unwrap().len(), 4);

    request.page_token = "?".into();
    daemon
        .client()
        .list_bindings(request)
        .await
        .fails_with(Code::InvalidArgument, "INVALID_REQUEST");
}

/// Two workloads share a sidecar image. Their objects arrive in each of the 24 possible orders.
async fn logins_stay_with_their_workload(scene: &Scene, places: [(&str, &str); 2]) {
    let daemon = scene.daemon(&["--secret-ttl", "100ms", "--warm-rate", "1000"]).await;
    let orders = (0..256).map(|n| [n & 3, n >> 2 & 3, n >> 4 & 3, n >> 6]);
    let orders = orders.filter(|order| (0..4).all(|step| order.contains(&step)));
    let mut expected = std::collections::HashMap::new();
    for (round, order) in orders.enumerate() {
        let users = [format!("alice{round}"), format!("bob{round}")];
        let sidecar = users.each_ref().map(|user| scene.push(user, &format!("sidecar{round}:v1")));
        for step in order {
            let (user, (namespace, secret)) = (&users[step / 2], places[step / 2]);
            let (own, secret) =
                (scene.push(user, &format!("{user}:v1")), format!("{secret}{round}"));
            if step % 2 == 0 {
                scene.login(namespace, &secret, user).await;
            } else {
                scene.deploy(namespace, user, &[&own, &sidecar[0]], &[&secret]).await;
            }
            expected.insert(user.clone(), format!("{namespace}/{secret}"));
        }
    }

    // Each list reads every Secret again, so polling it would take the CPU that warming needs.
    let ready = async || daemon.metric("imgmeta_bindings", &[("state", "ready")]).await;
    for rounds in 1..=24 {
        until("more bindings to heal", async || ready().await >= f64::from(rounds * 4)).await;
    }
    let bindings = eventually("every binding to heal", async || {
        let bindings = daemon.bindings("").await.ok()?;
        (bindings.iter().filter(|b| !b.digest.is_empty()).count() == 24 * 4).then_some(bindings)
    });
    for binding in bindings.await {
        assert_eq!(binding.credential().secret, expected[&binding.workload.as_ref().unwrap().name]);
    }
    for request in scene.registry.requests() {
        let own = request.user.as_ref().is_none_or(|user| *user == request.repository);
        assert!(own || request.repository.starts_with("sidecar"), "{request:?}");
    }
}

#[tokio::test]
async fn two_namespaces_with_same_named_secrets_never_swap_logins() {
    let Some(scene) = Scene::new().await else { return };
    logins_stay_with_their_workload(&scene, [(&scene.team, "pull"), (&scene.other, "pull")]).await;
}

#[tokio::test]
async fn two_workloads_in_one_namespace_never_swap_logins() {
    let Some(scene) = Scene::new().await else { return };
    logins_stay_with_their_workload(&scene, [(&scene.team, "a"), (&scene.team, "b")]).await;
}

#[tokio::test]
async fn a_workload_without_a_secret_is_refused_until_its_service_account_is_patched() {
    let Some(scene) = Scene::new().await else { return };
    let (team, other, image) = (&scene.team, &scene.other, scene.push("alice", "app:v1"));
    scene.login(team, "pull", "alice").await;
    scene.login(other, "wrong", "bob").await;
    scene.deploy(team, "owner", &[&image], &["pull"]).await;
    let daemon = scene.daemon(&["--secret-ttl", "1h", "--negative-ttl", "1h"]).await;
    let digest = scene.settled(&daemon, team, 1).await.remove(0).digest;

    scene.deploy(other, "bare", &[&image], &[]).await;
    scene.deploy(other, "explicit", &[&image], &["wrong"]).await;
    for binding in scene.settled(&daemon, other, 2).await {
        assert_eq!(binding.failure.unwrap().reason, "CREDENTIALS_REJECTED");
        assert_eq!(binding.digest, "");
    }

    scene.login(other, "patched", "alice").await;
    scene.cluster.service_account(other, "default", &["patched"]).await;
    let [bare, explicit] = eventually("the binding to heal", async || {
        let bindings: [_; 2] = daemon.bindings(other).await.unwrap().try_into().unwrap();
        (bindings[0].digest == digest).then_some(bindings)
    })
    .await;
    assert_eq!((&bare.failure, &bare.credential().secret), (&None, &format!("{other}/patched")));
    assert_eq!(explicit.digest, "", "a spec that lists a Secret does not get the account's");
}

#[tokio::test]
async fn a_forbidden_kind_gives_one_warning_and_the_rest_goes_on() {
    let Some(scene) = Scene::new().await else { return };
    let (cluster, team, image) = (&scene.cluster, &scene.team, scene.push("alice", "app:v1"));
    let jobs = rbac::Rule { resources: &["jobs"], ..rbac::WATCH_BATCH };
    let rules = [rbac::READ_SECRETS, rbac::WATCH_CORE, rbac::WATCH_APPS, jobs];
    let account = cluster.account(&[team], &rules).await;
    cluster.grant(&account.user(), "", &rbac::WATCH_NODES).await;
    scene.login(team, "pull", "alice").await;
    for kind in ["CronJob", "Job"] {
        cluster.apply(&objects::workload(kind, team, "web", pod_spec(&[&image], &["pull"]))).await;
    }
    let daemon = account.daemon().args(&["--plain-http", &scene.registry.host]).start().await;

    assert_eq!(names(&scene.settled(&daemon, team, 1).await), ["Job/web/c0"]);
    let forbidden = [("kind", "CronJob"), ("reason", "forbidden")];
    until("a retry", async || daemon.metric("imgmeta_watch_errors_total", &forbidden).await >= 2.)
        .await;
    assert_eq!(daemon.metric("imgmeta_watch_up", &[("kind", "CronJob")]).await, 0.);
    assert_eq!(daemon.metric("imgmeta_watch_up", &[("kind", "Job")]).await, 1.);
    let warnings: Vec<_> = daemon.logs().into_iter().filter(|log| log["level"] == "WARN").collect();
    let [warning] = &warnings[..] else { panic!("{warnings:?}") };
    assert!(warning.to_string().to_lowercase().contains("cronjob"), "{warning}");

    cluster.grant(&account.user(), team, &[rbac::WATCH_BATCH]).await;
    bound(&daemon, team, &["CronJob/web/c0", "Job/web/c0"]).await;
}

#[tokio::test]
async fn a_scanner_learns_each_new_digest_once() {
    use watch_bindings_response::Event;

    let Some(scene) = Scene::new().await else { return };
    let team = &scene.team;
    let (v1, v2) = (scene.push("alice", "app:v1"), scene.push("alice", "app:v2"));
    scene.login(team, "pull", "alice").await;
    scene.deploy(team, "a", &[&v1], &["pull"]).await;
    scene.deploy(team, "b", &[&v1], &["pull"]).await;
    let daemon = scene.daemon(&[]).await;
    scene.settled(&daemon, team, 2).await;

    let request = WatchBindingsRequest { namespace: team.clone(), ..Default::default() };
    let mut stream = daemon.client().watch_bindings(request).await.unwrap().into_inner();
    let mut to_scan = Vec::new();
    let mut read_until = async |done: &dyn Fn(Event, &Binding) -> bool| loop {
        let message = next(&mut stream).await.unwrap().unwrap();
        let (event, binding) = (message.event(), message.binding.unwrap_or_default());
        assert!(binding.workload.as_ref().is_none_or(|workload| workload.namespace == *team));
        to_scan.extend(message.new_digest.then(|| binding.image.clone()));
        if done(event, &binding) {
            return;
        }
    };
    read_until(&|event, _| event == Event::Synced).await;

    scene.deploy(&scene.other, "unseen", &[&v2], &[]).await;
    for name in ["a", "b"] {
        scene.deploy(team, name, &[&v2], &["pull"]).await;
        read_until(&|event, binding| {
            let ours = event == Event::Set && binding.workload.as_ref().unwrap().name == name;
            ours && binding.image == v2 && !binding.digest.is_empty()
        })
        .await;
    }
    scene.cluster.delete("Deployment", team, "a").await;
    read_until(&|event, binding| event == Event::Removed && binding.image == v2).await;
    assert_eq!(to_scan, [v1, v2]);
}

#[tokio::test]
async fn a_secret_created_after_its_workload_heals_the_binding() {
    let Some(scene) = Scene::new().await else { return };
    let (team, image) = (&scene.team, scene.push("alice", "app:v1"));
    scene.deploy(team, "web", &[&image], &["pull"]).await;
    let daemon = scene.daemon(&[]).await;
    assert!(scene.settled(&daemon, team, 1).await[0].failure.is_some());

    // No call is made for it: only the registry is watched.
    scene.login(team, "pull", "alice").await;
    until("a pull", async || scene.registry.count(Request::is_pull) > 0).await;
}
