use std::sync::atomic::{AtomicU16, Ordering};

use serde_json::json;
use tokio::time::sleep;

use super::*;
use crate::{
    checks::{
        self,
        api_server::{ApiServer, workload},
    },
    credentials,
    support::Secret,
};

/// Each request is refused with the status in the third value, unless that is zero.
fn watched() -> (ApiServer, Arc<Cluster>, Arc<AtomicU16>) {
    let (server, status) = (ApiServer::default(), Arc::new(AtomicU16::new(0)));
    let refusal = status.clone();
    let client = server.client(move |_, _| {
        let code = refusal.load(Ordering::Relaxed);
        (Duration::from_millis(1), (code > 0).then(|| (code, json!({ "code": code }))))
    });
    let settings = Settings { namespaces: Vec::new(), watch_workloads: true, watch_secrets: false };
    let (cluster, (secret_ttl, max_stale)) = (Cluster::new(client, &settings), Default::default());
    let (keyrings, _) =
        checks::keyrings(credentials::Settings { secret_ttl, max_stale }, None, &Secret::default());
    tokio::spawn(cluster.clone().watch(keyrings));
    (server, cluster, status)
}

async fn bound_after(seconds: u64, cluster: &Cluster) -> Vec<String> {
    sleep(Duration::from_secs(seconds)).await;
    cluster.bindings("team").iter().map(|one| format!("{}/{}", one.name, one.container)).collect()
}

#[tokio::test(start_paused = true)]
async fn a_pod_is_bound_only_for_what_its_owner_lacks() {
    let (server, cluster, _) = watched();
    let owner = workload("StatefulSet", ["team", "db"], &[["app", "a"]], &[]);
    let mut pod = workload("Pod", ["team", "db-0"], &[["app", "a"], ["proxy", "p"]], &[]);
    pod["metadata"]["ownerReferences"] =
        json!([{ "kind": "StatefulSet", "name": "db", "apiVersion": "", "uid": "" }]);
    server.apply(owner.clone());
    server.apply(pod);
    assert_eq!(bound_after(1, &cluster).await, ["db-0/proxy", "db/app"]);
    server.delete(owner);
    assert_eq!(bound_after(1, &cluster).await, ["db-0/app", "db-0/proxy"]);
}

#[tokio::test(start_paused = true)]
async fn bindings_stand_through_an_outage_but_not_a_lasting_denial() {
    let (server, cluster, status) = watched();
    let [old, new] = ["old", "new"].map(|name| workload("Job", ["team", name], &[["c", "a"]], &[]));
    server.apply(old.clone());
    assert_eq!(bound_after(1, &cluster).await, ["old/c"]);
    status.store(503, Ordering::Relaxed);
    server.end_watches();
    server.delete(old);
    server.apply(new);
    assert_eq!(bound_after(600, &cluster).await, ["old/c"]);
    status.store(0, Ordering::Relaxed);
    assert_eq!(bound_after(10, &cluster).await, ["new/c"]);
    status.store(403, Ordering::Relaxed);
    assert!(bound_after(600, &cluster).await.is_empty());
}
