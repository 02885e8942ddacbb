//! Runs a miss in a task of its own, and answers its caller in time.
//!
//! A caller that gives up leaves the task running, and so hits when it tries again.

use std::{sync::Arc, time::Duration};

use futures::TryFutureExt;
use parking_lot::Mutex;
use tokio::time::Instant;
use tracing::Instrument;

use super::{
    Answered, Effort, Request,
    attempt::Attempts,
    cached,
    fetch::Fetch,
    plan::Plan,
    query::Query,
    request::REVALIDATION_TIMEOUT,
    stale,
    waits::{Party, Waits},
};
use crate::{
    credentials::{Access, Keyrings, Material},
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
            // The fetch may have its answer, and only be storing it.
            if let Some(Ok(fresh)) = cached::answer(self.attempts.cache(), request, &plan, query) {
                return Some(fresh);
            }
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
        let mut watched = request.clone();
        let effort = watched.effort.get_or_insert_default().clone();
        effort.lock().waits = Waits::since(request.asked_at);
        effort.lock().waits.switch_to(Party::Registry);
        let fetch = self.clone().fetch(watched, plan.clone(), query.clone());
        let work = async move {
            let _permit = permit;
            fetch.await
        };
        let task = tokio::spawn(work.in_current_span());
        let mut task = task.unwrap_or_else(|_| Err(Failure::stopping()));

        let is_before_deadline = |time: &Instant| request.deadline.is_none_or(|end| *time < end);
        let mut stale_after = request.stale_after;
        while let Some(time) = stale_after.take().filter(is_before_deadline) {
            let time = time.max(Instant::now() + SHORTEST_TIMEOUT);
            if let Some(result) = by(Some(time), &mut task).await {
                return result;
            }
            let taken = self.time_taken_by(registry, &effort);
            if taken < REVALIDATION_TIMEOUT {
                stale_after = Some(Instant::now() + REVALIDATION_TIMEOUT - taken);
            } else if let Some(stale) = stale(format!("{registry} is slow to answer")).await {
                return Ok(stale);
            }
        }
        if let Some(result) = by(request.deadline, task).await {
            return result;
        }
        let late = self.lateness(request, &plan, &effort);
        let message = format!("{}; the fetch goes on, so a retry may hit", late.message);
        let failure = late.reason.because(message);
        // Or a deadline of a millisecond would get a revoked caller an old answer from a healthy
        // registry.
        if request.asked_at.elapsed() < SHORTEST_TIMEOUT {
            return Err(failure);
        }
        stale(late.message).await.ok_or(failure)
    }

    /// How long the registry has kept this look-up waiting, or all of them.
    fn time_taken_by(&self, registry: &str, effort: &Mutex<Effort>) -> Duration {
        let own = effort.lock().waits.time_of(Party::Registry);
        own.max(self.attempts.flights().silence_of(registry))
    }

    /// Names the party that took most of the time of a call whose deadline has come.
    fn lateness(&self, request: &Request, plan: &Plan, effort: &Mutex<Effort>) -> Failure {
        let registry = plan.target.repository.registry();
        let mut slowest = effort.lock().waits.slowest();
        if self.time_taken_by(registry, effort) > request.asked_at.elapsed() / 2 {
            slowest = Party::Registry;
        }
        match slowest {
            Party::Queue => Reason::Overloaded.because(format!(
                "the call's time went in the daemon's own queue for {registry} \
                 (--registry-concurrency, --namespace-concurrency)"
            )),
            Party::Tier => Reason::Overloaded
                .because("the call's time went in waiting for the disk cache or Valkey"),
            Party::Secrets => self.keyrings.lateness(),
            Party::Earlier if request.namespace().is_some() => Reason::Overloaded
                .because("the call's time went in reading its Secrets, or in its earlier look-ups"),
            Party::Registry | Party::Earlier => match plan.candidates.iter().find(awaits_login) {
                Some(access) => Reason::ProviderFailed.because(format!(
                    "{} gave no login before the call's deadline",
                    access.credential().origin
                )),
                None => Reason::RegistryUnavailable
                    .because(format!("{registry} did not answer before the call's deadline")),
            },
        }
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

fn awaits_login(access: &&Access) -> bool {
    match access.credential().material() {
        Material::Issued(provider) => provider.is_awaited(&access.lookup_name()),
        Material::Held(_) => false,
    }
}
