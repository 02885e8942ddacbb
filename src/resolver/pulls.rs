//! The kubelet's pulls of one image, one with each login, each answered from memory if it can be.

use super::{
    Answered, Request, Resolver, cached,
    plan::{Plan, Target, read_keyring},
    query::Query,
    stale,
};
use crate::{
    credentials::Reading,
    image::{Failure, Reason},
};

/// How far a look-up goes when memory has no fresh answer.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Depth {
    /// No further. It then fails as [`not_cached`].
    Fresh,
    /// To a stale answer, and then fails the same.
    Stale,
    Registry,
}

pub(super) fn not_cached() -> Failure {
    Reason::RegistryUnavailable.because("no answer is cached")
}

/// The answer along one route.
pub(super) async fn answer<Q: Query>(
    resolver: &Resolver,
    request: &Request,
    target: Target,
    query: &Q,
    depth: Depth,
) -> Result<Answered<Q::Answer>, Failure> {
    let keyring = read_keyring(&resolver.keyrings, request, Reading::Reuse).await?;
    let doubt = target.route.caveat.clone();
    let mut plan = Plan::new(target, keyring, Q::READS_CONTENT)?;
    let mut first_failure = None;
    let failure = loop {
        let result = match cached::answer(&resolver.cache, request, &plan, query) {
            Some(hit) => hit,
            // Boxed, so that a hit does not pay for the size of this future.
            None => Box::pin(miss(resolver, request, &plan, query, depth)).await,
        };
        let failure = match result {
            Ok(answered) => return Ok(answered.despite(doubt)),
            Err(failure) => failure,
        };
        match plan.next_pull(&failure) {
            Some(next) => plan = next,
            // A pull that met an outage might have succeeded.
            None if failure.reason.is_transient() => break failure,
            None => break first_failure.unwrap_or(failure),
        }
        first_failure.get_or_insert(failure);
    };
    match doubt {
        Some(doubt) if depth == Depth::Registry => {
            Err(Failure { message: format!("{failure}; {}", doubt.message), ..failure })
        }
        _ => Err(failure),
    }
}

async fn miss<Q: Query>(
    resolver: &Resolver,
    request: &Request,
    plan: &Plan,
    query: &Q,
    depth: Depth,
) -> Result<Answered<Q::Answer>, Failure> {
    let misses = &resolver.misses;
    match depth {
        Depth::Fresh => Err(not_cached()),
        Depth::Stale => {
            stale::answer(&misses.attempts, request, plan, query).await.ok_or_else(not_cached)
        }
        Depth::Registry => misses.answer(request, plan.clone(), query).await,
    }
}
