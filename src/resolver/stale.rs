//! The stale answer: a credential's own last grant, and whatever content the caches hold.

use std::time::Duration;

use super::{
    Answered, Request,
    attempt::{Attempts, Gathered, Reach},
    fallback,
    plan::Plan,
    query::{DigestQuery, Query},
};
use crate::{
    credentials::{Access, Candidates},
    image::Failure,
};

/// For a caller who cannot wait to learn which candidates are in an outage.
pub(super) async fn answer<Q: Query>(
    attempts: &Attempts,
    request: &Request,
    plan: &Plan,
    query: &Q,
) -> Option<Answered<Q::Answer>> {
    let reach = Reach::WhatIsCached;
    let name = async {
        among(attempts, request, &plan.candidates, |_| true, &DigestQuery, reach).await.ok_or(None)
    };
    let step = plan.await_content_step::<Option<Failure>>(request, name).await.ok()?;
    let (cache, sources) = (attempts.cache(), &step.plan.candidates);
    // The caller has looked in the tiers for the plan's own candidates.
    if step.named.is_some()
        && sources.iter().all(|it| cache.stale_grant(it, Duration::MAX).is_none())
    {
        cache.recover(sources).await;
    }
    let read = among(attempts, &step.request, sources, |_| true, query, reach).await?;
    Some(step.finish(read, Q::is_partial).with_warnings(plan.warnings()))
}

/// From the first candidate in an outage whose own grant is within the stale limit, and whose
/// content is cached.
pub(super) async fn among<Q: Query>(
    attempts: &Attempts,
    request: &Request,
    candidates: &Candidates,
    is_in_outage: impl Fn(&Access) -> bool,
    query: &Q,
    reach: Reach,
) -> Option<Answered<Q::Answer>> {
    let cache = attempts.cache();
    for access in candidates.iter() {
        if !is_in_outage(access) {
            continue;
        }
        let Some(grant) = cache.stale_grant(access, request.max_stale) else { continue };
        let gathered = &mut Gathered::new(cache, access);
        if let Ok(value) = attempts.complete(request, &grant, query, gathered, reach).await {
            let caveat = fallback::caveat(cache, candidates, access);
            return Some(Answered::stale(value, &grant).with_caveat(caveat));
        }
    }
    None
}
