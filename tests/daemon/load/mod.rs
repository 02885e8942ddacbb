//! One tenant's heavy load beside a quiet tenant's. The ignored tests move hundreds of megabytes:
//! `scripts/release-check` runs them.

mod cache_space;
mod connections;
mod memory_limit;
mod objects;

use serde_json::json;

use crate::support::*;

const MIB: usize = 1 << 20;
const SBOM: &str = "application/spdx+json";

/// Text that does not compress.
fn noise(bytes: usize) -> String {
    let block: String =
        std::iter::repeat_with(fastrand::alphanumeric).take(bytes.min(100_000)).collect();
    let mut noise = block.repeat(bytes.div_ceil(block.len()));
    noise.truncate(bytes);
    noise
}

fn image_with_labels(platform: &str, count: usize, bytes: usize) -> Manifest {
    let noise = noise(bytes);
    let values = noise.as_bytes().chunks(bytes / count).map(String::from_utf8_lossy);
    let labels: serde_json::Map<_, _> =
        values.enumerate().map(|(n, v)| (format!("l{n}"), json!(v))).collect();
    Image::new("/app").platform(platform).set("Labels", labels.into()).build()
}

async fn artifact(
    daemon: &Daemon,
    reference: &str,
    identity: &api::Identity,
) -> Result<(), tonic::Status> {
    let request = api::GetArtifactRequest {
        reference: reference.into(),
        identity: Some(identity.clone()),
        max_bytes: 16 << 20,
        ..Default::default()
    };
    daemon.client().get_artifact(request).await.map(drop)
}
