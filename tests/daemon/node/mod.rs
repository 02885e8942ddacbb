//! Answers as a node gives them. `tests/node` compares with a real one; these need what it cannot do.

mod images;
mod platforms;
mod pods;
mod rivals;
mod users;

use serde_json::{Value, json};

use crate::support::{api::*, *};

fn on(platform: &str) -> Image {
    Image::new("/app").platform(platform)
}

fn caveats(provenance: &Option<Provenance>) -> Vec<&str> {
    provenance.iter().flat_map(|known| &known.caveats).map(|caveat| &*caveat.reason).collect()
}

/// A pod that always pulls, so that its policy adds no caveat.
fn pod_of(images: &[&str]) -> Value {
    let container = |image| json!({"name": "app", "image": image, "imagePullPolicy": "Always"});
    json!({"spec": {"containers": images.iter().map(container).collect::<Vec<_>>()}})
}

fn request(pod: &Value) -> ResolvePodRequest {
    let pod_json = pod.to_string().into();
    ResolvePodRequest { namespace: "team".into(), pod_json, ..Default::default() }
}

async fn resolve(daemon: &Daemon, request: ResolvePodRequest) -> ResolvePodResponse {
    daemon.client().resolve_pod(request).await.unwrap().into_inner()
}
