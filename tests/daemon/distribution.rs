//! Look-ups against CNCF distribution, with TLS and htpasswd, compared with crane.

use std::time::Duration;

use futures::future::join_all;
use serde_json::json;
use tokio::time::sleep;

use crate::support::{api::*, *};

#[tokio::test]
async fn configs_and_digests_equal_cranes_with_a_secret_from_the_api_server() {
    let Some(cluster) = Cluster::shared().await else { return };
    let Some(registry) = Distribution::start().await else { return };
    let team = cluster.namespace("team").await;
    cluster.pull_secret(&team, "pull", &registry.docker_config("bob")).await;
    let daemon = cluster.daemon(&[&team]).await.args(&registry.flags()).start().await;

    let image =
        |platform: &str| Image::new("/app").set("Cmd", json!([platform])).platform(platform);
    let pair = || ["linux/amd64", "linux/arm64"].map(image);
    let oci = registry.push("team/app:oci", &image("linux/amd64").build()).await;
    let index = registry.push("team/app:index", &Manifest::index(pair().map(Image::build))).await;
    let list = Manifest::index(pair().map(|image| image.docker().build()));
    let list = registry.push("team/app:list", &list).await;
    let mutated = registry.reference("team/app:mutated");
    registry.crane(&["mutate", &oci, "--entrypoint", "/by-crane", "--tag", &mutated]).await;

    let identity = pod(&team, &["pull"]);
    for (image, platform) in [
        (&oci, "linux/amd64"),
        (&mutated, "linux/amd64"),
        (&index, "linux/amd64"),
        (&index, "linux/arm64"),
        (&list, "linux/arm64"),
    ] {
        let request = GetImageConfigRequest::new(image, &identity);
        let request =
            GetImageConfigRequest { platform: platform.into(), include_raw: true, ..request };
        let answer = daemon.get(request).await.unwrap();
        let config = answer.config.unwrap();
        let crane = async |verb| registry.crane(&[verb, "--platform", platform, image]).await;

        assert_eq!(String::from_utf8(config.raw_config).unwrap(), crane("config").await);
        assert_eq!(String::from_utf8(config.raw_manifest).unwrap(), crane("manifest").await);
        assert_eq!(config.manifest_digest, crane("digest").await.trim());
        assert_eq!(answer.digest, registry.crane(&["digest", image]).await.trim());
        assert_eq!(daemon.digest(image, &identity).await.unwrap().digest, answer.digest);
    }
    assert_eq!(daemon.config(&mutated, &identity).await.unwrap().entrypoint(), "/by-crane");
}

#[tokio::test]
async fn only_the_tenant_with_a_login_is_answered() {
    let Some(registry) = Distribution::start().await else { return };
    let manifest = Manifest::multi_platform("/app");
    let by_tag = registry.push("team/app:v1", &manifest).await;
    let by_digest = registry.reference(&format!("team/app@{}", manifest.digest()));
    let daemon = Daemon::builder().args(&registry.flags()).args(&["--negative-ttl", "0s"]);
    let daemon = daemon.start().await;

    let wrong_password = inline(docker_config(&registry.host, "alice", "guess"));
    let callers = [registry.login("alice"), registry.login("mallory"), wrong_password, anonymous()];
    // The first round meets a cold cache, so its calls overlap with alice's fetch.
    for expected in [CacheStatus::Miss, CacheStatus::Hit] {
        for image in [&by_tag, &by_digest] {
            let mut answers = join_all(callers.iter().map(|who| daemon.config(image, who))).await;
            let alices = answers.remove(0).unwrap();
            assert_eq!((&*alices.entrypoint(), alices.cache()), ("/app", expected));
            for answer in answers {
                answer.is_refused();
            }
        }
    }
}

#[tokio::test]
async fn a_repushed_tag_shows_at_once_with_max_age_zero_and_otherwise_within_the_ttl() {
    let Some(registry) = Distribution::start().await else { return };
    let image = registry.push("team/app:v1", &Manifest::image("/old")).await;
    let with_ttl = |ttl| Daemon::builder().args(&registry.flags()).args(&["--ttl", ttl]).start();
    let (long, brief, alice) =
        (with_ttl("5m").await, with_ttl("1s").await, registry.login("alice"));
    for daemon in [&long, &brief] {
        assert_eq!(daemon.config(&image, &alice).await.unwrap().entrypoint(), "/old");
    }

    registry.push("team/app:v1", &Manifest::image("/new")).await;
    assert_eq!(long.config(&image, &alice).await.unwrap().entrypoint(), "/old");
    assert_eq!(long.fresh_config(&image, &alice).await.unwrap().entrypoint(), "/new");
    assert_eq!(long.config(&image, &alice).await.unwrap().entrypoint(), "/new");

    sleep(Duration::from_secs(1)).await;
    assert_eq!(brief.config(&image, &alice).await.unwrap().entrypoint(), "/new");
}
