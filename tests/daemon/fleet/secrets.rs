//! `imgmeta secrets`.

use std::time::SystemTime;

use base64::prelude::*;

use super::*;

fn in_days(days: i64) -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64 + days * 86_400
}

fn jwt(days: i64) -> String {
    format!(
        "e30.{}.c2lnbmF0dXJl",
        BASE64_URL_SAFE_NO_PAD.encode(json!({"exp": in_days(days)}).to_string())
    )
}

#[tokio::test]
async fn each_pull_secret_has_its_state_its_dependents_and_its_expiry() {
    let Some(scene) = Scene::for_fleet().await else { return };
    let Scene { cluster, registry, team, .. } = &scene;
    let image =
        registry.push_for(&["alice", "bob", "token", "AWS"], "app:v1", &sound_image().build());
    let ecr = BASE64_STANDARD.encode(json!({"payload": "x", "expiration": in_days(3)}).to_string());
    let logins = [
        ("spare", "bob", password("bob")),
        ("of-account", "bob", password("bob")),
        ("revoked", "alice", "last-years-password".to_owned()),
        ("month", "token", jwt(30)),
        ("ecr", "AWS", ecr),
        ("ended", "late", jwt(-1)),
    ];
    for (name, user, password) in &logins {
        cluster.pull_secret(team, name, &docker_config(&registry.host, user, password)).await;
    }
    registry.set_password("token", &logins[3].2);
    registry.set_password("AWS", &logins[4].2);
    cluster.pull_secret(team, "foreign", &docker_config("other.example", "a", "b")).await;
    cluster.apply(&objects::secret(team, "opaque", "Opaque", "key", "value")).await;
    cluster.service_account(team, "default", &["of-account"]).await;
    for (name, secrets) in [
        ("a", &["revoked", "pull", "spare", "foreign", "absent", "opaque"][..]),
        ("b", &["month"]),
        ("c", &["ecr"]),
        ("d", &["ended", "pull"]),
    ] {
        scene.deploy(team, name, &[&image], secrets).await;
    }
    scene.deploy(&scene.other, "far", &[&image], &["theirs"]).await;
    let daemon = scene.daemon(&[]).await;

    for place in [&[][..], &["--addr", daemon.address()]] {
        let ask = |flags: &[&str]| scene.ask(&["secrets"]).args(flags).args(place);
        let list = ask(&[]).json().await;
        let states =
            column(&list["secrets"], "name").into_iter().zip(column(&list["secrets"], "status"));
        let expected = [
            ("absent", "Missing"),
            ("ecr", "Accepted"),
            ("ended", "Expired"),
            ("foreign", "Unused"),
            ("month", "Accepted"),
            ("of-account", "Hidden"),
            ("opaque", "Invalid"),
            ("pull", "Accepted"),
            ("revoked", "Rejected"),
            ("spare", "Hidden"),
        ];
        assert_eq!(Vec::from_iter(states), expected, "{list}");
        assert_eq!(list["secrets"][7]["workloads"], json!(["Deployment/a", "Deployment/d"]));
        assert_mentions(
            list["secrets"][9]["message"].as_str().unwrap(),
            &[&format!("{team}/pull")],
        );

        let failing = ask(&["--check", "-o", "name"]).run().await;
        assert_eq!(failing.stdout, "secret/absent\nsecret/ended\nsecret/opaque\nsecret/revoked\n");
        assert_eq!(failing.code, Some(6));
        let ending = ask(&["--expires-within", "7d", "-o", "name"]).stdout().await;
        assert_eq!(ending, "secret/ecr\nsecret/ended\n");
        let table = ask(&[]).stdout().await;
        assert_mentions(&table, &["in 29d"]);
        let everything = format!("{list}{table}{}", ask(&["-o", "wide"]).stdout().await);
        assert!(logins.iter().all(|(.., password)| !everything.contains(password)), "{everything}");
    }
}

#[tokio::test]
async fn a_working_secret_costs_a_daemon_no_request_and_an_outage_is_no_rejection() {
    let Some(scene) = Scene::for_fleet().await else { return };
    scene.ship("web", &sound_image().build()).await;
    let daemon = scene.daemon(&[]).await;
    scene.settled(&daemon, &scene.team, 1).await;
    scene.registry.take_requests();
    scene.ask(&["secrets", "--check", "--addr", daemon.address()]).stdout().await;
    assert_eq!(scene.registry.requests().len(), 0);

    scene.registry.fail_with(503);
    assert_mentions(
        &scene.ask(&["secrets", "--check"]).exits_with(5).await,
        &["pull could not be checked"],
    );
}

#[tokio::test]
async fn an_accounts_secret_that_a_failing_pod_hides_is_failing() {
    let Some(scene) = Scene::for_fleet().await else { return };
    let (team, image) = (&scene.team, scene.push("alice", "app:v1"));
    scene.cluster.pull_secret(team, "foreign", &docker_config("other.example", "a", "b")).await;
    scene.cluster.service_account(team, "default", &["pull"]).await;
    scene.deploy(team, "inherits", &[&image], &[]).await;
    scene.deploy(team, "replaces", &[&image], &["foreign"]).await;

    let failing = scene.ask(&["secrets", "--failing"]).json().await;
    assert_eq!(column(&failing["secrets"], "status"), ["Accepted"], "{failing}");
    let secret = &failing["secrets"][0];
    assert_eq!(secret["failingWorkloads"], json!(["Deployment/replaces"]));
    assert!(secret["message"].as_str().unwrap().starts_with("Deployment/replaces never tries it"));

    scene.cluster.delete("Deployment", team, "inherits").await;
    let failing = scene.ask(&["secrets", "--failing"]).json().await;
    assert_eq!(column(&failing["secrets"], "status"), ["Hidden"], "{failing}");
}
