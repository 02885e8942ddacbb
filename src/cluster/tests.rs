mod bursts;
mod limits;

use std::{
    convert::Infallible,
    sync::atomic::{AtomicU16, Ordering},
};

use futures::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::*;
use crate::{
    checks::{
        self,
        api_server::{ApiServer, end_of_list, workload},
    },
    image::Digest,
};

/// Each request is refused with the status in the third value, unless that is zero.
fn watched() -> (ApiServer, Arc<Cluster>, Arc<AtomicU16>) {
    let (server, status) = (ApiServer::default(), Arc::new(AtomicU16::new(0)));
    let refusal = status.clone();
    let client = server.client(move |_, _| {
        let code = refusal.load(Ordering::Relaxed);
        (Duration::from_millis(1), (code > 0).then(|| (code, json!({ "code": code }))))
    });
    (server, follow(client), status)
}

fn follow(client: kube::Client) -> Arc<Cluster> {
    follow_within(client, None)
}

fn follow_within(client: kube::Client, memory_limit: Option<u64>) -> Arc<Cluster> {
    let settings = Settings {
        namespaces: Vec::new(),
        watch_workloads: true,
        watch_secrets: false,
        watch_nodes: false,
    };
    let cluster = Cluster::new(client, &settings, Budget::new(memory_limit));
    tokio::spawn(cluster.clone().watch(checks::store(&cluster, Default::default())));
    cluster
}

async fn bound_after(seconds: u64, cluster: &Cluster) -> Vec<String> {
    sleep(Duration::from_secs(seconds)).await;
    cluster.bindings("team").iter().map(|one| format!("{}/{}", one.name, one.slot().name)).collect()
}

fn own(object: &mut Value, kind: &str, name: &str) {
    object["metadata"]["ownerReferences"] =
        json!([{ "kind": kind, "name": name, "apiVersion": "apps/v1", "uid": "" }]);
}

/// A pod of the ReplicaSet `web-1`, with one container.
fn pod(name: &str, image: &str, image_id: &str) -> Value {
    let mut pod = workload("Pod", ["team", name], &[["app", image]], &[]);
    pod["status"] = json!({ "containerStatuses": [{ "name": "app", "imageID": image_id }] });
    own(&mut pod, "ReplicaSet", "web-1");
    pod
}

fn deploy(server: &ApiServer, image: &str) {
    let mut replicas = workload("ReplicaSet", ["team", "web-1"], &[["app", image]], &[]);
    own(&mut replicas, "Deployment", "web");
    server.apply(replicas);
    server.apply(workload("Deployment", ["team", "web"], &[["app", image]], &[]));
}

type Requests = Arc<Mutex<Vec<(Instant, String)>>>;

/// Serves 40 Deployments in pages of 5, and no streaming list. `refuse` gets the number and query of
/// each request for them, and may give a status. Each refusal asks for a wait of 3 s.
fn paged(refuse: fn(usize, &str) -> Option<u16>) -> (Arc<Cluster>, Requests) {
    let requests = Requests::default();
    let log = requests.clone();
    let serve = move |request: http::Request<kube::client::Body>| {
        let query = request.uri().query().unwrap_or_default().to_owned();
        let is_stream = query.contains("sendInitialEvents");
        let is_ours = request.uri().path().ends_with("deployments") && !is_stream;
        log.lock().extend(is_ours.then(|| (Instant::now(), query.clone())));
        let refusal = refuse(log.lock().len(), &query).filter(|_| is_ours);
        let refusal = if is_stream { Some(422) } else { refusal };
        async move {
            let token = query.split('&').find_map(|pair| pair.strip_prefix("continue="));
            let first = token.map_or(if is_ours { 0 } else { 40 }, |token| token.parse().unwrap());
            let deployment =
                |n| workload("Deployment", ["team", &format!("d{n}")], &[["c", "a"]], &[]);
            let items = Vec::from_iter((first..40).take(5).map(deployment));
            let token = if first + 5 < 40 { (first + 5).to_string() } else { String::new() };
            let metadata = json!({ "resourceVersion": "1", "continue": token });
            let body = match (refusal, query.contains("watch=true")) {
                (Some(_), _) => "refused".to_owned(),
                (None, true) => std::future::pending().await,
                (None, false) => json!({ "metadata": metadata, "items": items }).to_string(),
            };
            let response = http::Response::builder().status(refusal.unwrap_or(200));
            Ok::<_, Infallible>(response.header("retry-after", "3").body(body).unwrap())
        }
    };
    let service = tower::ServiceBuilder::new()
        .map_response(|response: http::Response<String>| {
            response.map(|body| kube::client::Body::from(body.into_bytes()))
        })
        .service_fn(serve);
    (follow(kube::Client::new(service, "default")), requests)
}

fn is_first_page(query: &str) -> bool {
    !query.contains("watch=true") && !query.contains("continue=")
}

#[tokio::test(start_paused = true)]
async fn a_pod_is_bound_only_for_what_its_owner_lacks() {
    let (server, cluster, _) = watched();
    let owner = workload("StatefulSet", ["team", "db"], &[["app", "a"]], &[]);
    let mut pod = workload("Pod", ["team", "db-0"], &[["app", "a"], ["proxy", "p"]], &[]);
    own(&mut pod, "StatefulSet", "db");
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

#[tokio::test(start_paused = true)]
async fn bindings_stand_through_the_denials_of_each_restart() {
    let (server, cluster, status) = watched();
    server.apply(workload("Job", ["team", "old"], &[["c", "a"]], &[]));
    assert_eq!(bound_after(1, &cluster).await, ["old/c"]);
    let revision = cluster.revision("team");
    for _ in 0..10 {
        server.end_watches();
        for code in [503, 403] {
            status.store(code, Ordering::Relaxed);
            sleep(Duration::from_secs(3)).await;
        }
        assert!(cluster.blind_spots(|_| true).iter().any(|spot| spot.contains("jobs is down")));
        status.store(0, Ordering::Relaxed);
        sleep(Duration::from_secs(15)).await;
    }
    assert_eq!(cluster.revision("team"), revision, "not even for a moment");
    server.apply(workload("Job", ["team", "new"], &[["c", "a"]], &[]));
    assert_eq!(bound_after(1, &cluster).await, ["new/c", "old/c"]);
    assert_eq!(cluster.blind_spots(|_| true), [""; 0]);

    status.store(403, Ordering::Relaxed);
    server.end_watches();
    assert!(bound_after(30, &cluster).await.is_empty());
    assert!(cluster.blind_spots(|_| true).contains(&"RBAC forbids list or watch on jobs".into()));
    status.store(0, Ordering::Relaxed);
    assert_eq!(bound_after(16, &cluster).await, ["new/c", "old/c"]);
}

#[tokio::test(start_paused = true)]
async fn a_throttled_list_waits_as_told_and_goes_on_from_its_token() {
    let (cluster, requests) = paged(|number, _| number.is_multiple_of(4).then_some(429));
    assert_eq!(bound_after(60, &cluster).await.len(), 40);
    let requests = requests.lock();
    assert_eq!(requests.iter().filter(|(_, query)| is_first_page(query)).count(), 1);
    for refused in [3, 7] {
        let ((at, query), (next_at, next_query)) = (&requests[refused], &requests[refused + 1]);
        assert_eq!((query, (*next_at - *at).as_secs()), (next_query, 3));
    }
}

#[tokio::test(start_paused = true)]
async fn an_expired_token_or_version_is_followed_by_a_new_list() {
    // The third page, and then the first watch.
    let (cluster, requests) = paged(|number, _| [3, 12].contains(&number).then_some(410));
    assert_eq!(bound_after(60, &cluster).await.len(), 40);
    let requests = requests.lock();
    assert!(requests[11].1.contains("watch=true"));
    assert_eq!(requests.iter().filter(|(_, query)| is_first_page(query)).count(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_list_that_keeps_expiring_before_its_watch_is_made_ever_more_rarely() {
    let (cluster, requests) = paged(|_, query| query.contains("watch=true").then_some(410));
    assert_eq!(bound_after(3600, &cluster).await.len(), 40);
    let requests = requests.lock();
    let lists = Vec::from_iter(requests.iter().filter(|(_, query)| is_first_page(query)));
    let waits = Vec::from_iter(lists.windows(2).map(|pair| (pair[1].0 - pair[0].0).as_secs()));
    assert_eq!(waits[5..12], [16, 32, 64, 128, 256, 300, 300]);
}

/// Answers a streaming list of Deployments with `events`, and then ends it or leaves it open. A
/// paged list has the Deployment `paged`. Gives what is bound after half a minute.
async fn bound_by_stream(events: &[Value], stays_open: bool) -> Vec<String> {
    let lines: String = events.iter().map(|event| format!("{event}\n")).collect();
    let serve = move |request: http::Request<kube::client::Body>| {
        let query = request.uri().query().unwrap_or_default();
        let is_ours = request.uri().path().ends_with("deployments");
        let (text, stays_open) = if is_ours && query.contains("sendInitialEvents=true") {
            (lines.clone(), stays_open)
        } else if is_ours && is_first_page(query) {
            let items = [workload("Deployment", ["team", "paged"], &[["c", "a"]], &[])];
            (json!({ "metadata": { "resourceVersion": "1" }, "items": items }).to_string(), false)
        } else {
            (String::new(), true)
        };
        let frame = Ok::<_, Infallible>(http_body::Frame::data(bytes::Bytes::from(text)));
        let rest = stream::pending().take(usize::from(stays_open));
        let body = http_body_util::StreamBody::new(stream::iter([frame]).chain(rest));
        std::future::ready(Ok::<_, Infallible>(http::Response::new(body)))
    };
    bound_after(30, &follow(kube::Client::new(tower::service_fn(serve), "default"))).await
}

#[tokio::test(start_paused = true)]
async fn a_streaming_list_counts_only_if_it_is_whole_and_otherwise_gives_way_to_pages() {
    let added = |name| {
        let object = workload("Deployment", ["team", name], &[["c", "a"]], &[]);
        json!({ "type": "ADDED", "object": object })
    };
    let whole = [added("first"), end_of_list(1), added("later")];
    assert_eq!(bound_by_stream(&whole, true).await, ["first/c", "later/c"]);

    let old_etcd = json!({ "type": "ERROR", "object": { "status": "Failure", "code": 500 } });
    assert_eq!(bound_by_stream(&[old_etcd], false).await, ["paged/c"]);
    for stays_open in [false, true] {
        assert_eq!(bound_by_stream(&[added("first")], stays_open).await, ["paged/c"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_role_that_may_not_watch_is_not_listed_again_and_again() {
    let (cluster, requests) = paged(|_, query| query.contains("watch=true").then_some(403));
    assert!(bound_after(600, &cluster).await.is_empty());
    assert_eq!(requests.lock().iter().filter(|(_, query)| is_first_page(query)).count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_first_list_that_fails_says_why() {
    let (_server, cluster, status) = watched();
    status.store(401, Ordering::Relaxed);
    assert!(cluster.is_listing());
    let failure = cluster.check_listed().await.unwrap_err();
    assert!(!cluster.is_listing(), "an API server that fails would keep the daemon out of service");
    assert!(failure.message.contains("401") && failure.retry_after.is_none(), "{failure:?}");
}

#[tokio::test(start_paused = true)]
async fn each_form_of_image_id_is_counted_under_the_pods_highest_owner() {
    let (server, cluster, _) = watched();
    let [old, new] = [b"old", b"new"].map(|content| Digest::sha256(content));
    deploy(&server, "app:v1");
    let ids = [
        format!("docker.io/library/app@{old}"),
        format!("docker-pullable://example.com:5000/other/name@{old}"),
        format!("docker://{old}"),
        old.to_string(),
        hex::encode(old.hash()),
        "no digest".to_owned(),
        String::new(),
    ];
    for (n, id) in ids.iter().enumerate() {
        server.apply(pod(&format!("web-{n}"), "app:v1", id));
    }
    server.apply(pod("pinned", &format!("app:v1@{new}"), &format!("app@{new}")));
    let mut finished = pod("finished", "app:v1", &new.to_string());
    finished["status"]["phase"] = "Succeeded".into();
    server.apply(finished);

    assert_eq!(bound_after(1, &cluster).await, ["web/app"]);
    let [web] = &cluster.bindings("team")[..] else { unreachable!() };
    assert_eq!(web.running.len(), 2);
    assert!(web.running.contains(&(old, 5)) && web.running.contains(&(new, 1)));
}

#[tokio::test(start_paused = true)]
async fn the_pods_of_one_template_share_all_but_their_names() {
    let (server, cluster, _) = watched();
    deploy(&server, "app:v1");
    for name in ["a", "b"] {
        server.apply(pod(name, "app:v1", &Digest::sha256(b"").to_string()));
    }
    assert_eq!(bound_after(1, &cluster).await, ["web/app"]);
    let [a, b, web] =
        [(Kind::Pod, "a"), (Kind::Pod, "b"), (Kind::Deployment, "web")].map(|(kind, name)| {
            match cluster.watched_item("team", kind, name) {
                Some(Item::Workload(workload)) => workload,
                _ => panic!("{name} is missing"),
            }
        });
    assert!(Arc::ptr_eq(&a, &b) && Arc::ptr_eq(&a.template, &web.template));
}

#[tokio::test(start_paused = true)]
async fn a_containers_own_policy_comes_before_the_general_one() {
    let (server, cluster, _) = watched();
    let containers = ["a", "b", "c", "d"].map(|name| [name, "app"]);
    let mut web = workload("Deployment", ["team", "web"], &containers, &[]);
    web["metadata"]["annotations"] =
        json!({ "imgmeta/policy": "semver:1.x\n", "imgmeta/policy.b": "", "other": "x" });
    web["spec"]["template"]["metadata"] =
        json!({ "annotations": { "imgmeta/policy.c": "numerical", "imgmeta/policy": "created" } });
    server.apply(web);
    bound_after(1, &cluster).await;
    let bindings = cluster.bindings("team");
    let rules = bindings.iter().map(|one| one.slot().policy.as_ref().map(|text| &*text.rule));
    let general = Some("semver:1.x");
    assert_eq!(Vec::from_iter(rules), [general, Some(""), Some("numerical"), general]);
}
