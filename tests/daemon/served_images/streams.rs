//! Layers are checked, never held whole, and stay out of admission's way.

use std::convert::Infallible;

use axum::body::Body;
use bytes::Bytes;
use futures::{StreamExt, future::join_all, stream};
use reqwest::Method;
use sha2::{Digest, Sha256};

use super::{OneLayer, path, send};
use crate::support::*;

const MIB: usize = 1 << 20;

/// Makes the registry answer each blob's GET with these chunks, and no length.
fn serve_chunks<S>(it: &OneLayer, chunks: impl Fn() -> S + Send + Sync + 'static)
where
    S: futures::Stream<Item = Bytes> + Send + 'static,
{
    it.scene.registry.replace(move |request| {
        let is_layer = request.kind == Kind::Blob && request.status != 401;
        is_layer.then(|| Body::from_stream(chunks().map(Ok::<_, Infallible>)))
    });
}

#[tokio::test]
async fn a_wrong_layer_never_arrives_whole_even_by_range_or_without_a_length() {
    let Some(it) = OneLayer::of(MIB, &[]).await else { return };
    let mut wrong = it.layer.clone();
    wrong[MIB / 2] ^= 1;
    let stated = wrong.clone();
    it.scene.registry.replace(move |request| {
        (request.kind == Kind::Blob && request.status == 200).then(|| stated.clone())
    });
    let ask = |range| send(it.puller.request(Method::GET, &it.blob).header("range", range));
    assert!(it.puller.get(&it.blob).await.bytes().await.is_err());
    assert!(ask("bytes=0-400000").await.bytes().await.is_err());
    assert_eq!(ask("bytes=0-9").await.status(), 502);

    serve_chunks(&it, move || stream::iter([Bytes::from(wrong.clone())]));
    assert!(it.puller.get(&it.blob).await.bytes().await.is_err());
    serve_chunks(&it, || stream::iter([Bytes::from("a short page")]));
    assert_eq!(it.puller.refusal(&it.blob).await, "502 UNAVAILABLE DIGEST_MISMATCH");
    let counted = it.daemon.metric("imgmeta_errors_total", &[("reason", "DIGEST_MISMATCH")]).await;
    assert_eq!(counted, 5.);

    it.scene.registry.clear_hook();
    assert!(it.puller.bytes(&it.blob).await == it.layer);
}

#[tokio::test]
async fn a_layer_larger_than_the_memory_limit_passes_through() {
    const CHUNKS: usize = 300;
    let Some(it) = OneLayer::of(MIB, &["--memory-limit", "256MiB"]).await else { return };
    it.puller.bytes(&it.blob).await;
    let chunk = Bytes::from(it.layer.clone());
    let hash = (0..CHUNKS).fold(Sha256::new(), |hash, _| hash.chain_update(&chunk)).finalize();
    serve_chunks(&it, move || stream::repeat(chunk.clone()).take(CHUNKS));
    let before = it.daemon.peak_bytes();

    let name = path(&it.scene.team, &it.scene.registry.host, "app");
    let mut reply = it.puller.get(&format!("{name}/blobs/sha256:{}", hex::encode(hash))).await;
    let mut length = 0;
    while let Some(chunk) = reply.chunk().await.unwrap() {
        length += chunk.len();
    }
    assert_eq!(length, CHUNKS * MIB);
    let growth = it.daemon.peak_bytes().saturating_sub(before);
    assert!(growth < 32 << 20, "{growth}");
}

#[tokio::test]
async fn stalled_layers_hold_up_neither_look_ups_nor_another_namespace() {
    /// What one namespace may have under way with this memory limit.
    const SHARE: usize = 16;
    let flags = ["--memory-limit", "256MiB", "--registry-concurrency", "2", "--max-calls", "24"];
    let Some(it) = OneLayer::of(MIB, &flags).await else { return };
    let OneLayer { scene, daemon, puller, .. } = &it;
    let start = Bytes::from(it.layer[..MIB / 2].to_vec());
    let stalled = sha256(&it.layer);
    scene.registry.replace(move |request| {
        let chunks = stream::iter([Ok::<_, Infallible>(start.clone())]).chain(stream::pending());
        (request.reference == stalled && request.status == 200).then(|| Body::from_stream(chunks))
    });
    let under_way = join_all((0..SHARE).map(|_| puller.get(&it.blob))).await;
    assert!(under_way.iter().all(|reply| reply.status() == 200));
    let waiting = Vec::from_iter((0..12).map(|_| {
        let (puller, blob) = (puller.clone(), it.blob.clone());
        tokio::spawn(async move { puller.get(&blob).await.status() })
    }));
    until("the rest to wait", async || daemon.metric("imgmeta_streams", &[]).await == 28.).await;

    let other = super::image_of(b"other");
    let image = scene.registry.push_for(&["alice"], "lib:v1", &other);
    scene.login(&scene.other, "pull", "alice").await;
    let own = pod(&scene.team, &["pull"]);
    assert_eq!(daemon.digest(&image, &own).await.unwrap().digest, other.digest());
    let name = path(&scene.other, &scene.registry.host, "lib");
    assert_eq!(puller.bytes(&format!("{name}/blobs/{}", sha256("other"))).await, b"other");
    assert!(waiting.iter().all(|pull| !pull.is_finished()));

    drop(under_way);
    for pull in waiting {
        assert_eq!(pull.await.unwrap(), 200);
    }
    until("the streams to end", async || daemon.metric("imgmeta_streams", &[]).await == 0.).await;
}
