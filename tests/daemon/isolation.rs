//! One caller's access never becomes another's.

use crate::support::{api::*, *};

#[tokio::test]
async fn other_callers_are_refused_while_a_tenants_fetch_is_under_way_and_after_it() {
    for auth in [Auth::Basic, Auth::Bearer] {
        let (registry, manifest) = (Registry::start(auth), Manifest::multi_platform("/app"));
        let by_tag = registry.push_for(&["alice"], "a/app:v1", &manifest);
        let by_digest = registry.push("a/app", &manifest);
        let child = registry.push("a/app", &manifest.children[0]);
        registry.allow("bob", "b/app");
        let daemon = Daemon::start(&["--registry-timeout", "1m", "--negative-ttl", "0s"]).await;

        let alice = registry.login("alice");
        let wrong_password = inline(docker_config(&registry.host, "alice", "guess"));
        // The same bytes as alice's login, split elsewhere.
        let shifted = inline(docker_config(&registry.host, "alicea", &password("alice")[1..]));
        let others = [registry.login("bob"), wrong_password, shifted, anonymous()];
        let all_are_refused = async || {
            for identity in &others {
                for image in [&by_tag, &by_digest, &child] {
                    daemon.config(image, identity).await.is_refused();
                    daemon.digest(image, identity).await.is_refused();
                }
            }
        };

        let gate = registry.hold(|request| request.kind == Kind::Blob && request.status == 200);
        let (answer, ()) = tokio::join!(daemon.config(&by_tag, &alice), async {
            gate.reached_by(1).await;
            all_are_refused().await;
            gate.open();
        });
        assert_eq!(answer.unwrap().entrypoint(), "/app");
        all_are_refused().await;
        assert_eq!(daemon.config(&by_tag, &alice).await.unwrap().cache(), CacheStatus::Hit);
    }
}

#[tokio::test]
async fn a_known_digest_opens_nothing_in_another_repository_or_registry() {
    let (registry, private) = (Registry::start(Auth::Basic), Manifest::image("/private"));
    let image = registry.push_for(&["alice"], "a/app:v1", &private);
    let daemon = Daemon::start(&[]).await;
    daemon.config(&image, &registry.login("alice")).await.unwrap();

    // Bob's own repositories claim to hold alice's manifest, but cannot produce her config.
    let elsewhere = Registry::start(Auth::Basic);
    let claim = Manifest { blobs: vec![], ..private.clone() };
    for (registry, name) in [(&registry, "b/app:v1"), (&elsewhere, "a/app:v1")] {
        let image = registry.push_for(&["bob"], name, &claim);
        daemon.config(&image, &registry.login("bob")).await.unwrap_err();
        assert_eq!(registry.count(|r| r.is_from("bob") && r.kind == Kind::Blob), 1);
    }
}

#[tokio::test]
async fn a_token_alone_proves_nothing() {
    let registry = Registry::start(Auth::Bearer);
    let image = registry.push_for(&["alice", "bob"], "app:v1", &Manifest::image("/app"));
    let daemon = Daemon::start(&[]).await;
    daemon.config(&image, &registry.login("alice")).await.unwrap();

    // A refusal that still names the digest must not lead to the cached content.
    registry.hook(async |request, mut response| {
        if request.kind == Kind::Manifest {
            *response.status_mut() = http::StatusCode::FORBIDDEN;
        }
        response
    });
    daemon.config(&image, &registry.login("bob")).await.is_refused();
    assert!(registry.count(|r| r.kind == Kind::Token && r.is_from("bob") && r.status == 200) > 0);
}

#[tokio::test]
async fn anonymous_is_tried_only_when_no_credential_matches() {
    let (registry, daemon) = (Registry::start(Auth::Bearer), Daemon::start(&[]).await);
    let image = registry.push("public:v1", &Manifest::image("/app"));
    registry.make_public("public");

    let unrelated = inline(docker_config("other.test", "alice", &password("alice")));
    assert_eq!(daemon.config(&image, &unrelated).await.unwrap().credential().kind, "anonymous");
    assert_eq!(registry.count(|request| request.user.is_some()), 0);

    // As on a node, an expired login breaks a public image, even one that is cached.
    daemon.config(&image, &registry.login("expired")).await.is_refused();
}
