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
