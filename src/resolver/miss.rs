//! Runs a miss in a task of its own, and answers its caller in time.
//!
//! A caller that gives up leaves the task running, and so hits when it tries again.

use std::{sync::Arc, time::Duration};

use futures::TryFutureExt;
use tokio::time::Instant;
use tracing::Instrument;

use super::{Answered, Request, attempt::Attempts, fetch::Fetch, plan::Plan, query::Query, stale};
use crate::{
    credentials::Keyrings,
    image::{Failure, Reason},
    support::by,
};

/// The least that a registry must have kept a caller waiting for a stale answer to be due.
const SHORTEST_TIMEOUT: Duration = Duration::from_millis(150);

/// The slow path: all that a look-up needs once memory has no answer.
pub(super) struct Misses {
    pub attempts: Attempts,
    pub keyrings: Arc<Keyrings>,
    pub ttl: Duration,
}

impl Misses {
    pub async fn answer<Q: Query>(
        self: &Arc<Self>,
        request: &Request,
        plan: Plan,
        query: &Q,
    ) -> Result<Answered<Q::Answer>, Failure> {
        let registry = plan.target.repository.registry();
        let stale = async |cause: String| {
            let mut stale = stale::answer(&self.attempts, request, &plan, query).await?;
            stale.provenance.warnings.push(cause);
            Some(stale)
        };
        let permit = match self.attempts.flights().admit(request, registry) {
            Ok(permit) => permit,
            Err(shed) => {
                by(request.deadline, self.attempts.cache().recover(&plan.candidates)).await;
                return stale(shed.message.clone()).await.ok_or(shed);
            }
        };
        let fetch = self.clone().fetch(request.clone(), plan.clone(), query.clone());
        let work = async move {
            let _permit = permit;
            fetch.await
        };
        let task = tokio::spawn(work.in_current_span());
        let mut task = task.unwrap_or_else(|_| Err(Failure::stopping()));

        let is_before_deadline = |time: &Instant| request.deadline.is_none_or(|end| *time < end);
        if let Some(stale_after) = request.stale_after.filter(is_before_deadline) {
            let stale_after = stale_after.max(Instant::now() + SHORTEST_TIMEOUT);
            if let Some(result) = by(Some(stale_after), &mut task).await {
                return result;
            }
            if let Some(stale) = stale(format!("{registry} is slow to answer")).await {
                return Ok(stale);
            }
        }
        if let Some(result) = by(request.deadline, task).await {
            return result;
        }
        let late = format!("{registry} did not answer before the call's deadline");
        let failure = Reason::RegistryUnavailable
            .because(format!("{late}; the fetch goes on, so a retry may hit"));
        // Or a deadline of a millisecond would get a revoked caller an old answer from a healthy
        // registry.
        if request.asked_at.elapsed() < SHORTEST_TIMEOUT {
            return Err(failure);
        }
        stale(late).await.ok_or(failure)
    }

    async fn fetch<Q: Query>(
        self: Arc<Self>,
        mut request: Request,
        plan: Plan,
        query: Q,
    ) -> Result<Answered<Q::Answer>, Failure> {
        let retry_policy = request.retry_policy();
        request.deadline = None;
        let Self { attempts, keyrings, ttl } = &*self;
        Fetch { attempts, keyrings, request: &request, retry_policy, silent_hosts: &[] }
            .run(plan, &query, *ttl)
            .await
    }
}
