//! The hit: a fresh grant, and then the content that it opens. Nothing here waits.

use super::{
    Answered, Request, fallback,
    plan::Plan,
    query::{DigestQuery, Query},
};
use crate::{
    cache::Cache,
    image::{Failure, ReadError},
};

/// The answer, if memory holds it.
pub(super) fn answer<Q: Query>(
    cache: &Cache,
    request: &Request,
    plan: &Plan,
    query: &Q,
) -> Option<Result<Answered<Q::Answer>, Failure>> {
    let step =
        plan.content_step(request, || answer_step(cache, request, plan, &DigestQuery)?.ok())?;
    let read = answer_step(cache, &step.request, &step.plan, query)?;
    Some(read.map(|read| step.finish(read, Q::is_partial)))
}

/// Looks under every candidate, so that a wrong first Secret does not cost a request on each call.
fn answer_step<Q: Query>(
    cache: &Cache,
    request: &Request,
    plan: &Plan,
    query: &Q,
) -> Option<Result<Answered<Q::Answer>, Failure>> {
    plan.candidates.iter().find_map(|access| {
        let grant = request.fresh_grant(cache, access)?;
        let caveat = fallback::fresh(cache, request, &plan.candidates, access)?;
        match query.recall(cache, request, &grant) {
            Ok(value) => {
                let hit = Answered::hit(value, &grant);
                Some(Ok(hit.with_warnings(plan.warnings()).with_caveat(caveat)))
            }
            Err(ReadError::Failed(failure)) => Some(Err(failure)),
            Err(ReadError::Missing(_)) => None,
        }
    })
}
