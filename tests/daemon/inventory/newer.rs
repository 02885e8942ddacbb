//! The tag that a workload's policy annotation prefers.

use super::*;

#[tokio::test]
async fn a_policy_is_applied_with_the_workloads_own_credentials_and_follows_a_push() {
    let Some(scene) = Scene::new().await else { return };
    let (registry, team) = (&scene.registry, &scene.team);
    let [old, current, _] =
        ["1.4.0", "1.4.2", "1.5.0"].map(|tag| scene.push("alice", &format!("app:{tag}")));
    let (plain, foreign) = (scene.push("alice", "plain:1.0.0"), scene.push("bob", "foreign:1.4.0"));
    scene.push("bob", "foreign:1.4.9");
    scene.login(team, "pull", "alice").await;
    let policy = json!({"imgmeta/policy.c0": "semver:~1.4"});
    scene.annotated("a-old", &[&old, &plain], policy.clone()).await;
    scene.annotated("b-current", &[&current], policy.clone()).await;
    scene.annotated("c-foreign", &[&foreign], policy).await;
    scene.annotated("d-bad", &[&old], json!({"imgmeta/policy": "semver:soon"})).await;
    let daemon = scene.daemon(&["--ttl", "1h"]).await;

    let bindings = eventually("every policy to be tried", async || {
        let bindings = daemon.bindings(team).await.ok().filter(|all| all.len() == 5)?;
        bindings.iter().all(|one| one.status() != BindingStatus::Pending).then_some(bindings)
    });
    let [outdated, plain, current, foreign, bad] = &bindings.await[..] else { unreachable!() };
    assert_eq!(
        outdated.newer,
        Some(NewerImage { tag: "1.4.2".into(), digest: current.digest.clone() })
    );
    for binding in [plain, current, foreign, bad] {
        assert_eq!(binding.newer, None);
    }
    assert_eq!(foreign.policy_failure.as_ref().unwrap().reason, "CREDENTIALS_REJECTED");
    assert!(bad.policy_failure.as_ref().unwrap().message.contains("semver:soon"));
    assert_eq!(bad.status(), BindingStatus::Ready);
    let lists = |repository: &str| {
        registry.count(|r| r.kind == Kind::Tags && r.status == 200 && r.repository == repository)
    };
    assert_eq!((lists("app"), lists("plain")), (1, 0));
    let only_outdated = || BindingFilter { outdated: true, ..<_>::default() };
    assert_eq!(matching(&daemon, team, only_outdated()).await, ["a-old"]);

    let (image, identity) = (scene.push("alice", "app:1.4.3"), Some(pod(team, &["pull"])));
    daemon.client().invalidate(InvalidateRequest { image, identity }).await.unwrap();
    until("the push", async || matching(&daemon, team, only_outdated()).await.len() == 2).await;
}

#[tokio::test]
async fn a_choice_goes_with_the_secret_that_it_was_read_with() {
    let Some(scene) = Scene::new().await else { return };
    let (team, image) = (&scene.team, scene.push("alice", "app:1.0.0"));
    scene.push("alice", "app:2.0.0");
    scene.login(team, "pull", "alice").await;
    scene.annotated("web", &[&image], json!({"imgmeta/policy": "semver:*"})).await;
    let daemon = scene.daemon(&["--ttl", "1h", "--secret-ttl", "100ms"]).await;
    first_binding(&daemon, team, |one| one.newer.is_some()).await;

    scene.cluster.delete("Secret", team, "pull").await;
    assert_eq!(first_binding(&daemon, team, |one| one.digest.is_empty()).await.newer, None);
}

/// The tag that `newer` has for each of the `count` bindings of `team`, once all have been tried.
async fn newer_tags(scene: &Scene, count: usize) -> Vec<String> {
    let daemon = scene.daemon(&[]).await;
    let bindings = eventually("every policy to be tried", async || {
        let bindings = daemon.bindings(&scene.team).await.ok().filter(|all| all.len() == count)?;
        bindings.iter().all(|one| one.status() != BindingStatus::Pending).then_some(bindings)
    });
    let tag = |binding: Binding| {
        assert_eq!(binding.policy_failure, None);
        binding.newer.unwrap_or_default().tag
    };
    bindings.await.into_iter().map(tag).collect()
}

#[tokio::test]
async fn a_reference_to_one_image_of_the_chosen_index_is_not_outdated() {
    let Some(scene) = Scene::new().await else { return };
    let registry = &scene.registry;
    let [old, new] = ["1.4.0", "1.4.2"].map(|tag| {
        let amd64 = Image::new(tag).platform("linux/amd64").build();
        let pinned = format!("lib:{tag}@{}", amd64.digest());
        let alone = registry.push_for(&["alice"], &format!("lib:amd64-{tag}"), &amd64);
        registry.push(&format!("lib:{tag}"), &Manifest::index([amd64]));
        [registry.reference(&pinned), alone]
    });
    scene.login(&scene.team, "pull", "alice").await;
    let images = [&*new[0], &new[1], &old[0], &old[1]];
    scene.annotated("web", &images, json!({"imgmeta/policy": "semver:~1.4"})).await;
    assert_eq!(newer_tags(&scene, 4).await, ["", "", "1.4.2", "1.4.2"]);
}

#[tokio::test]
async fn a_tie_in_build_time_never_moves_a_workload() {
    let Some(scene) = Scene::new().await else { return };
    let push = |tag: &str, year: u32| {
        let image = Image::new(tag).created(&format!("{year}-01-01T00:00:00Z")).build();
        (scene.registry.push_for(&["alice"], &format!("app:{tag}"), &image), image.digest())
    };
    let (older, _) = push("build-0099", 1979);
    let [_, (running, digest), _] =
        ["build-0100", "build-0102", "build-0103"].map(|tag| push(tag, 1980));
    push(&digest.replace(':', "-"), 2030);
    let pinned = format!("{}@{digest}", scene.registry.reference("app"));
    scene.login(&scene.team, "pull", "alice").await;
    scene
        .annotated("web", &[&running, &pinned, &older], json!({"imgmeta/policy": "created"}))
        .await;
    assert_eq!(newer_tags(&scene, 3).await, ["", "", "build-0103"]);
}

#[tokio::test]
async fn a_custom_resource_with_a_built_in_kinds_name_does_not_stand_for_its_pods() {
    let Some(scene) = Scene::new().await else { return };
    let [image, _] = ["app:1.4.0", "app:1.4.2"].map(|name| scene.push("alice", name));
    let spec = pod_spec(&[&image], &["pull"]);
    scene.login(&scene.team, "pull", "alice").await;
    let namesake = objects::workload("StatefulSet", &scene.team, "db", spec.clone());
    let mut owner = scene.cluster.apply(&namesake).await;
    owner["apiVersion"] = "apps.kruise.io/v1beta1".into();
    let mut pod = owned_by(&owner, objects::workload("Pod", &scene.team, "db-0", spec));
    pod["metadata"]["annotations"] = json!({"imgmeta/policy": "semver:~1.4"});
    scene.cluster.apply(&pod).await;
    assert_eq!(newer_tags(&scene, 2).await, ["1.4.2", ""]);
}

#[tokio::test]
async fn an_image_of_the_index_in_use_is_not_newer() {
    let Some(scene) = Scene::new().await else { return };
    let [amd64, arm64] = [("amd64", 1), ("arm64", 2)].map(|(cpu, day)| {
        let image = Image::new("/app").platform(&format!("linux/{cpu}"));
        let image = image.created(&format!("2024-01-0{day}T00:00:00Z")).build();
        scene.registry.push(&format!("app:1.0.0-{cpu}"), &image);
        image
    });
    let index = scene.registry.push_for(&["alice"], "app:1.0.0", &Manifest::index([amd64, arm64]));
    scene.login(&scene.team, "pull", "alice").await;
    let policies = json!({"imgmeta/policy.c0": "created", "imgmeta/policy.c1": "alphabetical"});
    scene.annotated("web", &[&index, &index], policies).await;
    assert_eq!(newer_tags(&scene, 2).await, ["", ""]);
}
