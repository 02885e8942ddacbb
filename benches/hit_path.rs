//! What a hit costs between the router and its encoded reply, with no HTTP/2 and no socket.
//!
//!     cargo bench --features internals

#[path = "../tests/support/mod.rs"]
mod support;

use bytes::Bytes;
use criterion::{Criterion, criterion_group, criterion_main};
use imgmeta::internals::InProcess;
use prost::Message;
use serde_json::json;
use support::{Auth, Image, Manifest, Registry, api::*};
use tokio::runtime::Runtime;
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse};

/// As in the daemon.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const HEALTH_CHECK: &str = "/grpc.health.v1.Health/Check";
const GET_IMAGE_CONFIG: &str = "/imgmeta.v1.ImageMetadataService/GetImageConfig";
const RESOLVE_DIGEST: &str = "/imgmeta.v1.ImageMetadataService/ResolveDigest";
const RESOLVE_POD: &str = "/imgmeta.v1.ImageMetadataService/ResolvePod";
const FRAME_HEADER_BYTES: usize = 5;
const TENANTS: usize = 10;
const IMAGES: usize = 1000;

struct Bench<'a> {
    criterion: &'a mut Criterion,
    runtime: Runtime,
    daemon: InProcess,
}

impl Bench<'_> {
    /// Fills the cache with `requests`, checks a second pass with `is_hit`, then times them in turn.
    fn time<R: Message + Default>(
        &mut self,
        name: &str,
        path: &'static str,
        requests: &[impl Message],
        is_hit: fn(R) -> bool,
    ) {
        let frames: Vec<_> = requests.iter().map(frame).collect();
        let call = |frame: &Bytes| self.runtime.block_on(self.daemon.call(path, frame.clone()));
        frames.iter().for_each(|frame| drop(call(frame)));
        for frame in &frames {
            assert!(is_hit(R::decode(call(frame).slice(FRAME_HEADER_BYTES..)).unwrap()), "{name}");
        }
        let mut frames = frames.iter().cycle();
        self.criterion.bench_function(name, |timer| timer.iter(|| call(frames.next().unwrap())));
    }
}

fn frame(message: &impl Message) -> Bytes {
    let length = (message.encoded_len() as u32).to_be_bytes();
    [&[0][..], &length, &message.encode_to_vec()].concat().into()
}

/// Two platforms, with a reply of about 2 KB.
fn image(number: usize) -> Manifest {
    let env: Vec<_> = (0..30).map(|n| format!("SETTING_{n}={number:0>34}")).collect();
    let image = Image::new("/app").set("Env", json!(env));
    Manifest::index(["linux/amd64", "linux/arm64"].map(|on| image.clone().platform(on).build()))
}

fn hit_path(criterion: &mut Criterion) {
    let runtime = Runtime::new().unwrap();
    let daemon = runtime.block_on(InProcess::start(&["--no-cluster", "--ttl", "1h"]));
    let mut bench = Bench { criterion, runtime, daemon };

    let registry = Registry::start(Auth::Anonymous);
    let images: Vec<_> =
        (0..IMAGES).map(|n| registry.push(&format!("team/app-{n}:v1"), &image(n))).collect();
    let logins: Vec<_> = (0..TENANTS).map(|n| registry.login(&format!("tenant-{n}"))).collect();
    let mut configs: Vec<_> = images
        .iter()
        .flat_map(|image| logins.iter().map(|login| GetImageConfigRequest::new(image, login)))
        .collect();
    fastrand::Rng::with_seed(1).shuffle(&mut configs);

    let health = [HealthCheckRequest::default()];
    bench.time("health check", HEALTH_CHECK, &health, |reply: HealthCheckResponse| {
        reply.status() == tonic_health::pb::health_check_response::ServingStatus::Serving
    });

    let is_hit = |reply: GetImageConfigResponse| reply.cache() == CacheStatus::Hit;
    bench.time("GetImageConfig, one key", GET_IMAGE_CONFIG, &configs[..1], is_hit);
    bench.time("GetImageConfig, 10,000 keys", GET_IMAGE_CONFIG, &configs, is_hit);

    let (image, identity) = (images[0].clone(), Some(logins[0].clone()));
    let digest = [ResolveDigestRequest { image, identity, ..Default::default() }];
    bench.time(
        "ResolveDigest, one key",
        RESOLVE_DIGEST,
        &digest,
        |reply: ResolveDigestResponse| reply.cache() == CacheStatus::Hit,
    );

    let spec = support::cluster::objects::pod_spec(&[&images[0], &images[1], &images[2]], &[]);
    let pod_json = json!({ "spec": spec }).to_string().into();
    let pod = [ResolvePodRequest { namespace: "team".into(), pod_json, ..Default::default() }];
    bench.time("ResolvePod, three containers", RESOLVE_POD, &pod, |reply: ResolvePodResponse| {
        reply.containers.iter().filter(|one| one.cache() == CacheStatus::Hit).count() == 3
    });
}

criterion_group!(benches, hit_path);
criterion_main!(benches);
