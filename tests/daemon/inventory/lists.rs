//! How the workloads are first listed.

use http::{StatusCode, Uri};

use super::*;
use crate::scene::bound;

#[tokio::test]
async fn a_list_is_streamed_where_the_api_server_can_and_paged_where_it_cannot() {
    let Some(scene) = Scene::new().await else { return };
    let (cluster, team) = (&scene.cluster, &scene.team);
    let spec = pod_spec(&[&scene.push("alice", "app:v1")], &[]);
    cluster.apply(&objects::workload("StatefulSet", team, "old", spec.clone())).await;
    cluster.apply(&objects::workload("Deployment", team, "web", spec.clone())).await;
    let daemon = scene.daemon(&["--no-warm"]).await;
    bound(&daemon, team, &["Deployment/web/c0", "StatefulSet/old/c0"]).await;
    cluster.apply(&objects::workload("StatefulSet", team, "new", spec)).await;
    cluster.delete("StatefulSet", team, "old").await;
    bound(&daemon, team, &["Deployment/web/c0", "StatefulSet/new/c0"]).await;

    assert_eq!(cluster.count(&scene.account, "list", "statefulsets"), 0);
    assert_eq!(cluster.count(&scene.account, "list", "deployments"), 2, "one for each namespace");
    let errors = daemon.metric("imgmeta_watch_errors_total", &[("kind", "Deployment")]).await;
    assert_eq!(errors, 0.);
}

#[tokio::test]
async fn a_list_that_expires_before_it_can_be_watched_is_warned_of() {
    let answer = async |uri: Uri| match uri.query().unwrap_or_default() {
        query if query.contains("sendInitialEvents") => Err(StatusCode::UNPROCESSABLE_ENTITY),
        query if query.contains("watch=true") => Err(StatusCode::GONE),
        _ => Ok(r#"{"metadata": {"resourceVersion": "1"}, "items": []}"#),
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let server = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());
    let kubeconfig = json!({
        "current-context": "old",
        "contexts": [{"name": "old", "context": {"cluster": "old"}}],
        "clusters": [{"name": "old", "cluster": {"server": server}}],
    });
    let folder = Folder::new();
    let daemon =
        Daemon::start(&["--kubeconfig", &folder.write("config", kubeconfig.to_string())]).await;
    assert_eq!(daemon.logged("expired before it could be watched").await["level"], "WARN");
}
