//! An API server in memory, behind a real kube client, for tests on a paused clock.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{StreamExt, channel::mpsc, stream};
use http_body_util::{BodyExt, StreamBody};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::sleep;

const WATCH_LENGTH: Duration = Duration::from_secs(60);

/// How long a request takes, and the status and body to give in place of the usual answer.
pub type Fate = (Duration, Option<(u16, Value)>);

#[derive(Clone, Default)]
pub struct ApiServer(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// By plural, namespace and name.
    objects: BTreeMap<[String; 3], Value>,
    /// Each event with its plural. A resource version is a length of this.
    events: Vec<(String, Value)>,
    watches: Vec<(String, mpsc::UnboundedSender<Value>)>,
}

impl ApiServer {
    pub fn apply(&self, object: Value) {
        self.0.lock().record("MODIFIED", object);
    }

    pub fn delete(&self, object: Value) {
        self.0.lock().record("DELETED", object);
    }

    pub fn end_watches(&self) {
        self.0.lock().watches.clear();
    }

    /// `script` gets each request's path and body. A request is read first and answered later, so
    /// that what arrives may be out of date.
    pub fn client(
        &self,
        script: impl Fn(&str, &Value) -> Fate + Send + Sync + 'static,
    ) -> kube::Client {
        let (state, script) = (self.0.clone(), Arc::new(script));
        let serve = move |request: http::Request<kube::client::Body>| {
            let (state, script) = (state.clone(), script.clone());
            async move {
                let (head, body) = request.into_parts();
                let body = serde_json::from_slice(&body.collect().await.unwrap().to_bytes());
                let (latency, scripted) = script(head.uri.path(), &body.unwrap_or_default());
                let pause = scripted
                    .as_ref()
                    .and_then(|(_, body)| body["details"]["retryAfterSeconds"].as_u64());
                let (status, values) = match scripted {
                    Some((status, body)) => (status, stream::iter([body]).boxed()),
                    None => state.lock().answer(&head.uri),
                };
                sleep(latency).await;
                let line = |value| http_body::Frame::data(Bytes::from(format!("{value}\n")));
                let body = StreamBody::new(values.map(line).map(Ok::<_, Infallible>));
                let head = http::Response::builder().status(status);
                pause
                    .into_iter()
                    .fold(head, |head, pause| head.header("retry-after", pause))
                    .body(body)
            }
        };
        kube::Client::new(tower::service_fn(serve), "default")
    }
}

impl State {
    fn record(&mut self, event: &str, mut object: Value) {
        object["metadata"]["resourceVersion"] = (self.events.len() + 1).to_string().into();
        let plural = object["kind"].as_str().unwrap().to_lowercase() + "s";
        let text = |field| object["metadata"][field].as_str().unwrap().to_owned();
        let key = [plural.clone(), text("namespace"), text("name")];
        self.objects.remove(&key);
        self.objects.extend((event != "DELETED").then(|| (key, object.clone())));
        let event = json!({ "type": event, "object": object });
        self.watches.retain(|(of, to)| *of != plural || to.unbounded_send(event.clone()).is_ok());
        self.events.push((plural, event));
    }

    fn initial_events(&self, plural: &str) -> Vec<Value> {
        let objects = self.objects.iter().filter(|(key, _)| key[0] == plural);
        let added = objects.map(|(_, object)| json!({ "type": "ADDED", "object": object }));
        added.chain([end_of_list(self.events.len())]).collect()
    }

    fn answer(&mut self, uri: &http::Uri) -> (u16, stream::BoxStream<'static, Value>) {
        let once = |status, value| (status, stream::iter([value]).boxed());
        let path: Vec<_> = uri.path().split('/').collect();
        if let [.., "namespaces", namespace, plural, name] = path[..] {
            return match self.objects.get(&[plural, namespace, name].map(String::from)) {
                Some(object) => once(200, object.clone()),
                None => {
                    once(404, json!({ "status": "Failure", "reason": "NotFound", "code": 404 }))
                }
            };
        }
        let (plural, query) = (path[path.len() - 1], uri.query().unwrap_or_default());
        if !query.contains("watch=true") {
            let items: Vec<_> =
                self.objects.iter().filter(|(key, _)| key[0] == plural).map(|one| one.1).collect();
            let metadata = json!({ "resourceVersion": self.events.len().to_string() });
            return once(200, json!({ "metadata": metadata, "items": items }));
        }
        let since =
            query.split('&').find_map(|pair| pair.strip_prefix("resourceVersion=")?.parse().ok());
        let missed = self.events[since.unwrap_or(0)..].iter().filter(|(of, _)| of == plural);
        let mut missed: Vec<_> = missed.map(|(_, event)| event.clone()).collect();
        if query.contains("sendInitialEvents=true") {
            missed = self.initial_events(plural);
        }
        let (sender, later) = mpsc::unbounded();
        self.watches.retain(|(_, to)| !to.is_closed());
        self.watches.push((plural.to_owned(), sender));
        (200, stream::iter(missed).chain(later).take_until(sleep(WATCH_LENGTH)).boxed())
    }
}

/// The bookmark that follows the last object of a streaming list.
pub fn end_of_list(version: usize) -> Value {
    let annotations = json!({ "k8s.io/initial-events-end": "true" });
    let metadata = json!({ "resourceVersion": version.to_string(), "annotations": annotations });
    json!({ "type": "BOOKMARK", "object": { "apiVersion": "v1", "kind": "", "metadata": metadata } })
}

/// A Pod, or a controller of pods. Each container is a name and an image.
pub fn workload(
    kind: &str,
    [namespace, name]: [&str; 2],
    containers: &[[&str; 2]],
    secrets: &[String],
) -> Value {
    let containers = containers.iter().map(|[name, image]| json!({ "name": name, "image": image }));
    let pod =
        json!({ "containers": Vec::from_iter(containers), "imagePullSecrets": named(secrets) });
    let spec = if kind == "Pod" { pod } else { json!({ "template": { "spec": pod } }) };
    json!({ "kind": kind, "metadata": { "namespace": namespace, "name": name }, "spec": spec })
}

pub fn named(names: &[String]) -> Value {
    names.iter().map(|name| json!({ "name": name })).collect()
}
