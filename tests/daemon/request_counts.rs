//! The exact cost of each kind of look-up, for a multi-platform image behind token authentication.

use crate::support::{api::*, *};

/// The requests since the last call, as `METHOD Kind STATUS`.
fn cost(registry: &Registry) -> Vec<String> {
    let requests = registry.take_requests();
    requests.iter().map(|r| format!("{} {:?} {}", r.method, r.kind, r.status)).collect()
}

#[tokio::test]
async fn each_look_up_costs_the_fewest_requests_that_prove_access() {
    const TOKEN: &str = "POST Token 200";
    const PULL: &str = "GET Manifest 200";
    const HEAD: &str = "HEAD Manifest 200";
    const CONFIG: &str = "GET Blob 200";

    let (registry, daemon) = (Registry::start(Auth::Bearer), Daemon::start(&[]).await);
    let push = |name| registry.push_for(&["alice", "bob"], name, &Manifest::multi_platform(name));
    let (image, new_repository, new_tag) = (push("app:v1"), push("other:v1"), push("app:v2"));
    let (alice, bob) = (registry.login("alice"), registry.login("bob"));

    daemon.config(&image, &alice).await.unwrap();
    assert_eq!(cost(&registry), ["GET Ping 401", TOKEN, PULL, PULL, CONFIG], "first contact");

    daemon.config(&new_repository, &alice).await.unwrap();
    assert_eq!(cost(&registry), [TOKEN, PULL, PULL, CONFIG], "new repository on a known host");

    daemon.config(&new_tag, &alice).await.unwrap();
    assert_eq!(cost(&registry), [PULL, PULL, CONFIG], "new tag");

    assert_eq!(daemon.config(&image, &bob).await.unwrap().cache(), CacheStatus::Miss);
    assert_eq!(cost(&registry), [TOKEN, HEAD], "same image, another credential");

    assert_eq!(
        daemon.fresh_config(&image, &alice).await.unwrap().cache(),
        CacheStatus::Revalidated
    );
    assert_eq!(cost(&registry), [HEAD], "revalidation");

    assert_eq!(daemon.config(&image, &alice).await.unwrap().cache(), CacheStatus::Hit);
    assert_eq!(daemon.digest(&image, &bob).await.unwrap().cache(), CacheStatus::Hit);
    assert_eq!(cost(&registry), [""; 0], "hit");
}
