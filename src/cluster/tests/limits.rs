//! What a tenant's objects can make the daemon keep.

use super::*;
use crate::cluster::untracked::{MAX_CONTAINERS, MAX_OBJECT_BYTES, MAX_OBJECT_VALUES};

fn watched_within(memory_limit: u64) -> (ApiServer, Arc<Cluster>) {
    let server = ApiServer::default();
    let client = server.client(|_, _| (Duration::ZERO, None));
    (server, follow_within(client, Some(memory_limit)))
}

/// With this many containers, each of an image of its own.
fn deployment(namespace: &str, name: &str, containers: usize) -> Value {
    let names = Vec::from_iter((0..containers).map(|n| format!("{name}-{n}")));
    let containers = Vec::from_iter(names.iter().map(|name| [name.as_str(); 2]));
    workload("Deployment", [namespace, name], &containers, &[])
}

/// The message of each binding of an untracked workload.
async fn untracked(cluster: &Cluster, namespace: &str) -> Vec<String> {
    sleep(Duration::from_secs(1)).await;
    let bindings = cluster.bindings(namespace);
    bindings.iter().filter_map(|binding| Some(binding.untracked()?.message)).collect()
}

#[tokio::test(start_paused = true)]
async fn a_workload_past_a_limit_says_which_and_the_watch_goes_on() {
    let with = |field: &str, value: Value| {
        let mut object = deployment("team", "big", 1);
        object["spec"]["template"]["spec"][field] = value;
        object
    };
    let mut annotated = deployment("team", "big", 100);
    annotated["metadata"]["annotations"] = json!({ "imgmeta/policy": "x".repeat(100_000) });
    let cases = [
        (with("x", "x".repeat(MAX_OBJECT_BYTES).into()), "its JSON exceeds 4 MiB"),
        (with("x", vec![0; MAX_OBJECT_VALUES].into()), "more than 100000 values"),
        (deployment("team", "big", MAX_CONTAINERS + 1), "more than 1024 containers"),
        (annotated, "tag policies exceed 1 MiB"),
        (with("imagePullSecrets", json!([{ "name": "x".repeat(1 << 20) }])), "exceed 1 MiB"),
        (with("containers", 7.into()), "the wrong type"),
    ];
    for (object, cause) in cases {
        let (server, cluster) = watched_within(256 << 20);
        server.apply(object);
        server.apply(deployment("team", "small", 1));
        let [message] = &untracked(&cluster, "team").await[..] else { panic!("{cause}") };
        assert!(message.starts_with("Deployment big is not tracked") && message.contains(cause));
        let failure = cluster.scope_of("team", Kind::Deployment, "big").await.unwrap_err();
        assert!(failure.message.contains(cause), "{failure:?}");
        assert_eq!(cluster.blind_spots(|_| true), [""; 0]);

        server.apply(deployment("team", "big", 1));
        assert_eq!(bound_after(1, &cluster).await, ["big/big-0", "small/small-0"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_namespace_keeps_to_its_share_and_gets_it_back() {
    let (server, cluster) = watched_within(8 << 20);
    let objects = Vec::from_iter((0..30).map(|n| deployment("loud", &format!("d{n}"), 100)));
    objects.iter().for_each(|object| server.apply(object.clone()));
    server.apply(deployment("team", "small", 1));
    let messages = untracked(&cluster, "loud").await;
    assert!((18..28).contains(&messages.len()), "{}", messages.len());
    assert!(messages.iter().all(|message| message.contains("--memory-limit")));
    assert_eq!(bound_after(0, &cluster).await, ["small/small-0"]);

    let [kept, rest @ ..] = &objects[..] else { unreachable!() };
    rest.iter().for_each(|object| server.delete(object.clone()));
    server.apply(objects[29].clone());
    assert_eq!(untracked(&cluster, "loud").await, [""; 0]);

    [kept, &objects[29]].into_iter().for_each(|object| server.delete(object.clone()));
    server.delete(deployment("team", "small", 1));
    assert!(bound_after(1, &cluster).await.is_empty());
    assert_eq!(cluster.weight(), 0);
}

#[tokio::test(start_paused = true)]
async fn pods_that_share_one_large_template_still_count_for_their_bindings() {
    let (server, cluster) = watched_within(8 << 20);
    let names = Vec::from_iter((0..200).map(|n| format!("c{n}")));
    let containers = Vec::from_iter(names.iter().map(|name| [name, "app"]));
    for n in 0..60 {
        server.apply(workload("Pod", ["team", &format!("p{n}")], &containers, &[]));
    }
    assert!(bound_after(1, &cluster).await.len() < 5500);
}

#[tokio::test(start_paused = true)]
async fn past_a_thousand_untracked_objects_a_warning_stands_for_the_rest() {
    let (server, cluster) = watched_within(1 << 20);
    for n in 0..1500 {
        server.apply(deployment("team", &format!("d{n}"), 1));
    }
    assert_eq!(untracked(&cluster, "team").await.len(), 1000);
    assert!(cluster.blind_spots(|_| true)[0].starts_with("team has so many"));
    assert_eq!(cluster.blind_spots(|namespace| namespace != "team"), [""; 0]);
    let failure = cluster.scope_of("team", Kind::Deployment, "d999").await.unwrap_err();
    assert_eq!(failure.reason, Reason::Overloaded);
}
