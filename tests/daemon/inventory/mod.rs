//! Warming under load, and the inventory.

mod drift;
mod fairness;
mod feed;
mod lists;
mod load;
mod metrics;
mod newer;
mod restart;
mod rows;
mod status;
mod streams;

use serde_json::{Value, json};
use tonic::Streaming;

use crate::{
    scene::Scene,
    support::{
        api::{watch_bindings_response::Event, *},
        cluster::objects::{self, owned_by, pod_spec},
        *,
    },
};

impl Scene {
    /// A pod of `owner` in `namespace`, with the status that a kubelet would give its one container.
    async fn run_pod(&self, owner: &Value, name: &str, mut status: Value) {
        let (namespace, spec) =
            (owner["metadata"]["namespace"].as_str().unwrap(), &owner["spec"]["template"]["spec"]);
        let pod = objects::workload("Pod", namespace, name, spec.clone());
        self.cluster.apply(&owned_by(owner, pod)).await;
        (status["name"], status["image"]) = ("c0".into(), spec["containers"][0]["image"].clone());
        (status["ready"], status["restartCount"]) = (false.into(), 0.into());
        let mut pod = objects::object("Pod", namespace, name);
        pod["status"] = json!({"containerStatuses": [status]});
        self.cluster.apply_to(&pod, "/status").await;
    }

    /// In `team`, with the Secret `pull`.
    async fn annotated(&self, name: &str, images: &[&str], annotations: Value) {
        let spec = pod_spec(images, &["pull"]);
        let mut workload = objects::workload("Deployment", &self.team, name, spec);
        workload["metadata"]["annotations"] = annotations;
        self.cluster.apply(&workload).await;
    }

    /// Deploys `images` as `name-0` and so on, each with up to 500 containers and the Secret `pull`.
    async fn deploy_all(&self, namespace: &str, name: &str, images: &[String]) {
        for (n, images) in images.chunks(500).enumerate() {
            let images = Vec::from_iter(images.iter().map(String::as_str));
            self.deploy(namespace, &format!("{name}-{n}"), &images, &["pull"]).await;
        }
    }
}

fn running(digest: &str) -> Value {
    json!({"imageID": format!("example.com/any/name@{digest}"), "state": {"running": {}}})
}

/// The workloads that match, in order.
async fn matching(daemon: &Daemon, namespace: &str, filter: BindingFilter) -> Vec<String> {
    let (namespace, filter) = (namespace.into(), Some(filter));
    let mut request = ListBindingsRequest { namespace, filter, page_size: 1, ..<_>::default() };
    let mut names = Vec::new();
    loop {
        let page = daemon.client().list_bindings(request.clone()).await.unwrap().into_inner();
        names.extend(page.bindings.into_iter().map(|binding| binding.workload.unwrap().name));
        if page.next_page_token.is_empty() {
            return names;
        }
        request.page_token = page.next_page_token;
    }
}

/// Waits until the first binding of `namespace` is as wanted.
async fn first_binding(daemon: &Daemon, namespace: &str, is: impl Fn(&Binding) -> bool) -> Binding {
    eventually("a binding", async || {
        daemon.bindings(namespace).await.ok()?.into_iter().next().filter(&is)
    })
    .await
}

async fn gauge(daemon: &Daemon, state: &str) -> usize {
    daemon.metric("imgmeta_bindings", &[("state", state)]).await as usize
}

async fn watch(
    daemon: &Daemon,
    namespace: &str,
    filter: BindingFilter,
) -> Streaming<WatchBindingsResponse> {
    let request = WatchBindingsRequest { namespace: namespace.into(), filter: Some(filter) };
    daemon.client().watch_bindings(request).await.unwrap().into_inner()
}

/// Up to and with the first message for which `is_last` holds.
async fn read_until(
    stream: &mut Streaming<WatchBindingsResponse>,
    is_last: impl Fn(Event, &Binding) -> bool,
) -> Vec<WatchBindingsResponse> {
    let mut messages = Vec::new();
    loop {
        let message = next(stream).await.unwrap().unwrap();
        let is_done = is_last(message.event(), &message.binding.clone().unwrap_or_default());
        messages.push(message);
        if is_done {
            return messages;
        }
    }
}
