//! `Explain`: why an image can or cannot be read.

use serde_json::json;

use crate::{
    scene::Scene,
    support::{api::*, cluster::objects, *},
};

async fn explain(daemon: &Daemon, image: &str, who: &Identity, dry_run: bool) -> ExplainResponse {
    let request = ExplainRequest { image: image.into(), identity: Some(who.clone()), dry_run };
    daemon.client().explain(request).await.unwrap().into_inner()
}

/// Each attempt as the Secret's name, or else the kind of source, and the outcome.
fn outcomes(explained: &ExplainResponse) -> Vec<String> {
    let outcome = |attempt: &Attempt| {
        let source = attempt.credential.as_ref().unwrap();
        let name = source.secret.split_once('/').map_or(&*source.kind, |(_, name)| name);
        let untried = if attempt.accepted { "accepted" } else { "untried" };
        format!("{name}: {}", attempt.failure.as_ref().map_or(untried, |failure| &failure.reason))
    };
    explained.attempts.iter().map(outcome).collect()
}

#[tokio::test]
async fn each_candidate_is_listed_in_order_with_its_key_and_outcome() {
    let Some(scene) = Scene::new().await else { return };
    let (team, image) = (&scene.team, scene.push("alice", "team/app:latest"));
    let key = format!("https://{}/team", scene.registry.host);
    scene.cluster.pull_secret(team, "expired", &docker_config(&key, "alice", "old")).await;
    scene.login(team, "good", "alice").await;
    scene.login(team, "spare", "bob").await;
    let (daemon, identity) = (scene.daemon(&[]).await, pod(team, &["good", "spare", "expired"]));

    let planned = explain(&daemon, &scene.registry.reference("team/app"), &identity, true).await;
    assert_eq!(planned.reference, image);
    assert_eq!(outcomes(&planned), ["expired: untried", "good: untried", "spare: untried"]);
    assert_eq!(planned.attempts[0].credential.as_ref().unwrap().key, key);
    assert_eq!(scene.registry.requests().len(), 0);

    let tried = explain(&daemon, &image, &identity, false).await;
    assert_eq!(
        outcomes(&tried),
        ["expired: CREDENTIALS_REJECTED", "good: accepted", "spare: untried"]
    );
    assert_eq!(scene.registry.count(|request| request.is_from("bob")), 0);
}

#[tokio::test]
async fn near_misses_get_a_hint() {
    let Some(scene) = Scene::new().await else { return };
    let (cluster, team, image) = (&scene.cluster, &scene.team, scene.push("alice", "app:v1"));
    let config = scene.registry.docker_config("alice");
    let bare = json!({&scene.registry.host: {"username": "alice", "password": password("alice")}});
    cluster.pull_secret(team, "first", &docker_config("127.0.0.1", "alice", "x")).await;
    cluster.apply(&objects::secret(team, "second", "Opaque", ".dockerconfigjson", &config)).await;
    cluster.pull_secret(team, "third", &bare.to_string()).await;
    let daemon = scene.daemon(&[]).await;

    for (secret, hint) in
        [("first", "port"), ("second", "Opaque"), ("third", "auths"), ("fourth", "not found")]
    {
        let explained = explain(&daemon, &image, &pod(team, &[secret]), false).await;
        assert_eq!(outcomes(&explained), ["anonymous: CREDENTIALS_REJECTED"]);
        let said = explained.warnings.join("\n");
        assert!(said.contains(secret) && said.contains(hint), "{secret}: {said}");
        assert!(!format!("{explained:?}").contains(&password("alice")));
    }
}
