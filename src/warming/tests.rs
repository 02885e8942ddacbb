use std::{convert::Infallible, sync::Arc, time::Duration};

use super::{
    JOB_WEIGHT,
    jobs::NamespaceJobs,
    queue::{Class, JobQueue},
    scheduler::Scheduler,
};
use crate::{
    checks,
    cluster::{Cluster, Settings},
    sync::budget::Budget,
};

const DEPLOYMENTS: usize = 15_000;
const REPLICAS: usize = 10;
const NAMESPACES: usize = 1000;
const PAGE: usize = 250;

/// The object of this number in the order of a list: by namespace, then name.
fn object(plural: &str, number: usize) -> String {
    let n = if plural == "pods" { number / REPLICAS } else { number };
    let (namespace, app) = (n / (DEPLOYMENTS / NAMESPACES), format!("checkout-{n:05}"));
    let both = |one: &dyn Fn(usize) -> String| format!("[{},{}]", one(0), one(1));
    let containers = both(&|c: usize| {
        format!(
            r#"{{"name":"c{c}","image":"registry.example.com/team-{namespace}/{app}-{c}:v1.2.3"}}"#
        )
    });
    let spec = format!(r#"{{"containers":{containers},"imagePullSecrets":[{{"name":"pull"}}]}}"#);
    let metadata = |name: &str, kind: &str, owner: &str| {
        let owners =
            format!(r#"[{{"apiVersion":"apps/v1","uid":"","kind":"{kind}","name":"{owner}"}}]"#);
        format!(
            r#""metadata":{{"namespace":"team-{namespace:04}","name":"{name}","ownerReferences":{owners}}}"#
        )
    };
    let replica_set = format!("{app}-5d9c7b6f48");
    if plural == "pods" {
        let metadata = metadata(
            &format!("{replica_set}-{:05}", number % REPLICAS),
            "ReplicaSet",
            &replica_set,
        );
        let statuses =
            both(&|c: usize| format!(r#"{{"name":"c{c}","imageID":"sha256:{:064x}"}}"#, 2 * n + c));
        return format!(
            r#"{{{metadata},"spec":{spec},"status":{{"containerStatuses":{statuses}}}}}"#
        );
    }
    let metadata = match plural {
        "replicasets" => metadata(&replica_set, "Deployment", &app),
        _ => metadata(&app, "Release", "checkout"),
    };
    format!(r#"{{{metadata},"spec":{{"template":{{"spec":{spec}}}}}}}"#)
}

fn page(uri: &http::Uri) -> String {
    let plural = uri.path().rsplit('/').next().unwrap();
    let count = match plural {
        "pods" => DEPLOYMENTS * REPLICAS,
        "deployments" | "replicasets" => DEPLOYMENTS,
        _ => 0,
    };
    let token = uri.query().unwrap().split('&').find_map(|pair| pair.strip_prefix("continue="));
    let first: usize = token.map_or(0, |token| token.parse().unwrap());
    let items = Vec::from_iter((first..count).take(PAGE).map(|n| object(plural, n))).join(",");
    let token = if first + PAGE < count { (first + PAGE).to_string() } else { String::new() };
    format!(r#"{{"metadata":{{"resourceVersion":"1","continue":"{token}"}},"items":[{items}]}}"#)
}

fn resident_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
}

#[tokio::test]
#[ignore = "it measures the whole process, so it must run alone"]
async fn the_largest_cluster_fits_in_64_mib_and_the_budget_is_told_as_much() {
    let serve = |request: http::Request<kube::client::Body>| {
        let body = kube::client::Body::from(page(request.uri()).into_bytes());
        std::future::ready(Ok::<_, Infallible>(http::Response::new(body)))
    };
    let settings = Settings {
        namespaces: Vec::new(),
        watch_workloads: true,
        watch_secrets: false,
        watch_nodes: false,
    };
    let cluster = Cluster::new(
        kube::Client::new(tower::service_fn(serve), "default"),
        &settings,
        Budget::new(Some(256 << 20)),
    );
    let store = checks::store(&cluster, Default::default());
    let before = resident_bytes();

    Arc::clone(&cluster).list_once(store).await;
    let scheduler = Scheduler::new(JobQueue::new(1, None), Duration::ZERO);
    let mut namespaces = Vec::new();
    for (namespace, _) in cluster.revisions() {
        let jobs = NamespaceJobs::default();
        let bindings = cluster.bindings(&namespace);
        assert!(bindings.iter().all(|one| one.running[0].1 as usize == REPLICAS));
        jobs.reconcile(&bindings, false, &scheduler, Class::Backlog);
        namespaces.push(jobs);
    }
    let jobs: usize = namespaces.iter().map(NamespaceJobs::count).sum();
    let used = resident_bytes() - before;
    let told = cluster.weight() + jobs * JOB_WEIGHT;
    println!("{} KiB resident, {} KiB told to the budget", used >> 10, told >> 10);
    assert_eq!(jobs, 2 * DEPLOYMENTS);
    assert!(used < 64 << 20 && used.abs_diff(told) < used / 4);
}
