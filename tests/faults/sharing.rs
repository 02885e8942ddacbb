//! One image under many logins, and one registry under callers and warming.

use tokio::task::JoinSet;

use crate::shorthand::*;

#[tokio::test]
async fn an_image_that_sixty_logins_share_is_checked_in_parallel_and_pulled_once() {
    let (registry, daemon) = (Registry::start(Auth::Bearer), daemon(&[]).await);
    let users = numbered(60);
    let users: Vec<_> = users.iter().map(String::as_str).collect();
    let image = [registry.push_for(&users, "app:v1", &Manifest::multi_platform("/app"))];
    let gate = registry.hold(|request| request.kind == Kind::Manifest);
    let calls: Vec<JoinSet<_>> =
        users.iter().map(|user| look_up_all(&daemon, &image, &registry.login(user))).collect();
    gate.reached_by(60).await;
    gate.open();
    daemon.config(&image[0], &registry.login("mallory")).await.is_refused();
    for call in calls {
        all_succeed(call).await;
    }
    let configs = registry.count(|request| request.kind == Kind::Blob);
    assert_eq!((registry.count(Request::is_pull), configs), (2, 1));
}

#[tokio::test]
async fn a_pull_that_hangs_for_one_login_does_not_hold_up_another() {
    let daemon = daemon(&[]).await;
    let both = [Kind::Manifest, Kind::Blob].map(async |kind| {
        let (registry, image) = private_image(Auth::Basic);
        let gate = registry.hold(move |request| request.kind == kind && request.is_from("alice"));
        let _alice = look_up_all(&daemon, std::slice::from_ref(&image), &registry.login("alice"));
        gate.reached_by(1).await;
        daemon.config(&image, &registry.login("bob")).await.unwrap();
    });
    futures::future::join_all(both).await;
}

#[tokio::test]
async fn warming_leaves_callers_a_place_at_the_registry() {
    let Some(team) = Team::new().await else { return };
    let (registry, image) = public_image();
    let gate = registry.hold(|request| request.repository == "slow");
    for (name, slow) in numbered(8).iter().zip(push_many(&registry, "slow", 8)) {
        team.deploy(name, &slow).await;
    }
    let daemon = team.daemon(&registry, &["--registry-concurrency", "4"]).await;
    gate.reached_by(3).await;
    daemon.config(&image, &pod(&team.namespace, &[])).await.unwrap();
    assert_eq!(registry.count(|request| request.repository == "slow"), 3);
}
