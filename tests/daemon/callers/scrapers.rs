//! What the admin port tells, and to whom.

use super::{AUDIENCE, Service};
use crate::{
    scene::Scene,
    support::{api::*, cluster::rbac, *},
};

const TOKEN: &str = "0123456789abcdef0123456789abcdef";
const GET_METRICS: rbac::Rule = rbac::Rule { resources: &["metrics"], ..rbac::GET_IMAGES };

async fn scrape(daemon: &Daemon, token: Option<&str>) -> Metrics {
    let port = daemon.admin_address.rsplit_once(':').unwrap().1;
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
    let request = client.get(format!("http://127.0.0.1:{port}/metrics"));
    let request = token.into_iter().fold(request, reqwest::RequestBuilder::bearer_auth);
    Metrics(request.send().await.unwrap().error_for_status().unwrap().text().await.unwrap())
}

#[tokio::test]
async fn only_a_scraper_with_the_role_or_the_token_sees_hosts_and_workloads() {
    let folder = Folder::new();
    let Some(scene) = Scene::new().await else { return };
    let flags = ["--workload-metrics", "--metrics-token-file", &folder.write("tokens", TOKEN)];
    let service = Service::warming_on(scene, &flags).await;
    let Scene { cluster, registry, team, other, .. } = &service.scene;
    let (_, caller) = service.caller(&[rbac::GET_IMAGES, GET_METRICS]).await;
    let scraper = cluster.account(&[], &[GET_METRICS]).await;
    let by_role = cluster.token(&scraper.namespace, &scraper.name, &[AUDIENCE]).await;

    for token in [TOKEN, &by_role] {
        until("hosts and workloads", async || {
            let metrics = scrape(&service.daemon, Some(token)).await;
            metrics.sum("imgmeta_registry_requests_total", &[("host", &registry.host)]) > 0.
                && metrics.sum("imgmeta_workload_image_status", &[("workload_namespace", other)])
                    > 0.
        })
        .await;
    }
    service.get(&service.with_token(Some(&caller)), team).await.unwrap();
    // The last is the scraper's own, but for the API server.
    for token in [None, Some(&TOKEN[1..]), Some(&caller), Some(&scraper.token)] {
        let metrics = scrape(&service.daemon, token).await;
        assert_eq!(metrics.sum("imgmeta_lookups_total", &[]), 1.);
        for hidden in [&registry.host, other, "method=", "imgmeta_workload_"] {
            assert!(!metrics.0.contains(hidden), "{hidden} in {}", metrics.0);
        }
    }
}

#[tokio::test]
async fn beyond_loopback_no_open_series_confirms_a_guess_at_anothers_image() {
    let (registry, folder) = (Registry::start(Auth::Bearer), Folder::new());
    let image = registry.push_for(&["alice"], "app:1", &Manifest::image("/app"));
    let flags = ["--admin-listen", "0.0.0.0:0", "--cache-dir", &folder.path("cache")];
    let daemon = Daemon::start(&flags).await;
    daemon.config(&image, &registry.login("alice")).await.unwrap();
    // So that neither guess is the first refusal.
    daemon.config(&registry.reference("app:0"), &registry.login("bob")).await.is_refused();

    let moved_by = async |guess: &str| {
        let before = scrape(&daemon, None).await.0;
        daemon.config(guess, &registry.login("bob")).await.is_refused();
        let after = scrape(&daemon, None).await.0;
        // These move with the clock, and with the scrapes' own connections.
        let restless = ["duration_seconds", r#"imgmeta_connections{state="unproven"}"#];
        let steady = after.lines().filter(|line| !restless.iter().any(|it| line.contains(it)));
        let moved = steady.filter(|line| !before.lines().any(|old| old == *line));
        let mut series =
            Vec::from_iter(moved.map(|line| line.rsplit_once(' ').unwrap().0.to_owned()));
        series.sort();
        series
    };
    let expected = [
        r#"imgmeta_errors_total{reason="CREDENTIALS_REJECTED"}"#,
        r#"imgmeta_lookups_total{rpc="GetImageConfig",result="error"}"#,
    ];
    assert_eq!(moved_by(&image).await, expected);
    assert_eq!(moved_by(&registry.reference("app:2")).await, expected);
}
