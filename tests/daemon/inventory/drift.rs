//! What pods run, against what their references name. `tests/node` has the same with a real kubelet.

use super::*;

#[tokio::test]
async fn running_digests_are_counted_and_told_only_within_their_namespace() {
    let Some(scene) = Scene::new().await else { return };
    let (team, other) = (&scene.team, &scene.other);
    let platforms = ["linux/amd64", "linux/s390x"];
    let index = Manifest::index(platforms.map(|p| Image::new("/app").platform(p).build()));
    let (image, old) = (scene.registry.push_for(&["alice"], "app:v1", &index), sha256("old"));
    for namespace in [team, other] {
        scene.login(namespace, "pull", "alice").await;
    }
    let web = scene.deploy(team, "web", &[&image], &["pull"]).await;
    scene.deploy(other, "idle", &[&image], &["pull"]).await;
    // As containerd, CRI-O on a platform that was never read, and a side-loaded image report it.
    let current = [index.digest(), index.children[1].digest(), sha256(index.children[0].config())];
    for (n, digest) in current.iter().enumerate() {
        scene.run_pod(&web, &format!("current-{n}"), running(digest)).await;
    }
    let daemon = scene.daemon(&[]).await;
    let binding = first_binding(&daemon, team, |one| one.status() == BindingStatus::Ready).await;
    assert_eq!((binding.running.len(), binding.drifted), (3, false));

    for name in ["old-0", "old-1"] {
        scene.run_pod(&web, name, running(&old)).await;
    }
    let two = RunningImage { digest: old.clone(), count: 2, drifted: true };
    assert!(first_binding(&daemon, team, |one| one.running.contains(&two)).await.drifted);
    let idle = scene.settled(&daemon, other, 1).await.remove(0);
    assert_eq!((idle.running, idle.drifted), (vec![], false));

    let by_digest = |digest: &str| BindingFilter { digest: digest.into(), ..<_>::default() };
    assert_eq!(matching(&daemon, "", by_digest(&old)).await, ["web"]);
    assert_eq!(matching(&daemon, other, by_digest(&old)).await, [""; 0]);
    assert_eq!(matching(&daemon, "", by_digest(&current[1])).await, ["idle", "web"]);
    let drifted = BindingFilter { drifted: true, ..<_>::default() };
    assert_eq!(matching(&daemon, "", drifted).await, ["web"]);
}

#[tokio::test]
async fn a_pod_that_runs_a_newer_push_has_the_tag_looked_up_again() {
    let Some(scene) = Scene::new().await else { return };
    let (team, image) = (&scene.team, scene.push("alice", "app:v1"));
    scene.login(team, "pull", "alice").await;
    let web = scene.deploy(team, "web", &[&image], &["pull"]).await;
    let daemon = scene.daemon(&["--ttl", "1h"]).await;
    scene.settled(&daemon, team, 1).await;

    let new = Manifest::image("/new");
    scene.registry.push("app:v1", &new);
    scene.run_pod(&web, "new", running(&new.digest())).await;
    assert!(!first_binding(&daemon, team, |one| one.digest == new.digest()).await.drifted);
}
