//! `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY`.

use base64::{Engine, engine::general_purpose::STANDARD};
use tonic::Code;

use crate::{
    stand_ins::{Internet, assert_mentions},
    support::*,
};

#[tokio::test]
async fn the_proxy_carries_registry_traffic_and_none_of_the_api_servers() {
    let Some(cluster) = Cluster::shared().await else { return };
    let internet = Internet::start().await;
    let registry = internet.registry("registry.example");
    let image = registry.push_for(&["alice"], "app:1", &Manifest::image("/app"));
    let namespace = cluster.namespace("proxy").await;
    cluster.pull_secret(&namespace, "pull", &registry.docker_config("alice")).await;

    let daemon = internet.attach(cluster.daemon(&[&namespace]).await).start().await;
    let answer = daemon.config(&image, &pod(&namespace, &["pull"])).await.unwrap();
    assert_eq!(answer.credential().secret, format!("{namespace}/pull"));
    assert_eq!(internet.hosts(), ["registry.example"]);
}

#[tokio::test]
async fn no_proxy_exempts_a_host_by_name_or_range() {
    let internet = Internet::start().await;
    let registry = Registry::start_tls(Auth::Anonymous, &internet.ca);
    let by_address = registry.push("app:1", &Manifest::image("/app"));
    let by_name = by_address.replace("127.0.0.1", "localhost");
    let outside = internet.registry("registry.example");
    let proxied = outside.push_for(&["alice"], "app:1", &Manifest::image("/app"));

    let daemon = internet.daemon().env("NO_PROXY", "localhost, 127.0.0.0/8").start().await;
    for image in [by_address, by_name, proxied] {
        daemon.config(&image, &outside.login("alice")).await.unwrap();
    }
    assert_eq!(internet.hosts(), ["registry.example"]);
}

#[tokio::test]
async fn a_proxys_login_goes_to_the_proxy_alone() {
    let internet = Internet::start().await;
    let registry = internet.registry("registry.example");
    let image = registry.push_for(&["alice"], "app:1", &Manifest::image("/app"));
    let proxy = format!("http://operator:hunter2@{}", internet.proxy);
    let daemon = internet.daemon().env("HTTPS_PROXY", &proxy).args(&["--log-level", "trace"]);
    let daemon = daemon.start().await;

    daemon.config(&image, &registry.login("alice")).await.unwrap();
    assert_mentions(&internet.heads()[0], &[&STANDARD.encode("operator:hunter2")]);
    assert_eq!(registry.count(|request| request.header("proxy-authorization").is_some()), 0);

    let error = daemon.config("unrouted.example/app:1", &anonymous()).await;
    let error = error.fails_with(Code::Unavailable, "REGISTRY_UNAVAILABLE");
    assert_mentions(&error, &["unrouted.example"]);
    assert!(!error.contains("hunter2") && !daemon.process.output().contains("hunter2"));
}
