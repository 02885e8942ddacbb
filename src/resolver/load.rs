//! Taking a hit from the disk or Valkey, as warming does after a restart.

use std::sync::Arc;

use super::{
    Answered, Request, Resolver, cached,
    plan::{Plan, read_keyring},
    routes::Routes,
    stale,
};
use crate::{
    credentials::Reading,
    image::{ConfigQuery, ImageRef, ImageView},
};

/// Brings an image into memory, and answers if that makes it a hit. Asks no registry.
pub async fn load_config(
    resolver: &Resolver,
    request: &Request,
    image: &ImageRef,
    query: &ConfigQuery,
) -> Option<Answered<Arc<ImageView>>> {
    if resolver.static_image(request, image).is_some() {
        return resolver.peek_config(request, image, query, false).await.ok()?;
    }
    let target = Routes::new(resolver, request, image, query.runtimes()).into_single()?;
    let keyring = read_keyring(&resolver.keyrings, request, Reading::Reuse).await.ok()?;
    let plan = Plan::new(target, keyring, true).ok()?;
    let cache = &resolver.cache;
    cache.recover(&plan.candidates).await;
    if plan.candidates.iter().any(|access| cache.is_full_for(access)) {
        return None;
    }
    // Only for its effect: it reads the content behind a fresh grant from the tiers.
    let only_fresh = Request { max_stale: request.max_age, ..request.clone() };
    stale::answer(&resolver.misses.attempts, &only_fresh, &plan, query).await?;
    cached::answer(cache, request, &plan, query)?.ok()
}
