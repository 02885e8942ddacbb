//! Whether the registry has each layer of an image. No layer is read.

use futures::{StreamExt, TryStreamExt, stream};

use crate::{
    credentials::Subject,
    image::{Digest, Failure, ImageRef, ImageView, Reason, Runtime},
    resolver::{Request, Resolver, manifest_of, plan::Target, query::DigestQuery},
};

/// Of all platforms together.
const MAX_LAYERS: usize = 1024;
const MAX_CONCURRENT_CHECKS: usize = 4;

/// Fails for the first layer that a node with `runtime` could not pull.
pub(super) async fn check(
    resolver: &Resolver,
    request: &Request,
    image: &ImageRef,
    view: &ImageView,
    runtime: Runtime,
) -> Result<(), Failure> {
    let layers = layers_of(view)?;
    if layers.is_empty() {
        return Ok(());
    }
    let repository = image.repository();
    // Layers come by the route of their manifest.
    let route = resolver.target_on(runtime, request, repository, manifest_of(image))?.route;
    let checks = layers.into_iter().map(|layer| {
        let target = Target::new(route.clone(), repository, Subject::Layer(layer));
        resolver.look_up_at(request, target, &DigestQuery)
    });
    let checks = stream::iter(Vec::from_iter(checks)).buffered(MAX_CONCURRENT_CHECKS);
    checks.map_ok(drop).try_collect().await
}

fn layers_of(view: &ImageView) -> Result<Vec<Digest>, Failure> {
    let mut digests = Vec::new();
    let picks = [&view.chosen].into_iter().chain(view.others());
    for manifest in picks.filter_map(|pick| pick.manifest()) {
        for layer in manifest.layers.iter().filter(|layer| layer.is_hosted_layer()) {
            if !digests.contains(&layer.digest) {
                digests.push(layer.digest.clone());
            }
            if digests.len() > MAX_LAYERS {
                let cause =
                    format!("the image has more than the limit of {MAX_LAYERS} layers to check");
                return Err(Reason::TooLarge.because(cause));
            }
        }
    }
    Ok(digests)
}
