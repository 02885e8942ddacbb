//! The one route to an answer: a fresh grant, else each candidate in turn, else a stale grant.

use std::{sync::Arc, time::Duration};

use futures::FutureExt;
use tokio::time::{Instant, timeout_at};

use super::{
    Answered, Request, Resolver,
    attempt::{Reach, Setback},
    question::{Gap, Question, Shelf},
    trail::Trail,
};
use crate::{
    cache::Record,
    credentials::{Access, Keyring, Material, Reading, Subject},
    failure::{Failure, Reason},
    image::Repository,
    proto::CacheStatus,
};

/// The least that a registry must have kept a caller waiting for a stale answer to be due.
const SHORTEST_TIMEOUT: Duration = Duration::from_millis(150);

/// What one scope may try for one subject.
pub(super) struct Candidates {
    pub keyring: Keyring,
    pub accesses: Vec<Access>,
}

impl Resolver {
    pub(super) async fn ask<Q: Question>(
        self: &Arc<Self>,
        request: &Request,
        repository: &Repository,
        subject: Subject,
        question: &Q,
    ) -> Result<Answered<Q::Answer>, Failure> {
        let candidates = self.candidates(request, repository, &subject, Reading::Reuse).await?;
        match self.recall(request, &candidates.accesses, question) {
            Some(hit) => Ok(hit?.with_warnings(candidates.keyring.warnings)),
            // Boxed, so that a hit does not pay for the size of this future.
            None => {
                Box::pin(self.ask_in_background(request, repository, subject, question, candidates))
                    .await
            }
        }
    }

    pub(super) async fn candidates(
        &self,
        request: &Request,
        repository: &Repository,
        subject: &Subject,
        reading: Reading,
    ) -> Result<Candidates, Failure> {
        request.scope.namespace().map_or(Ok(()), |namespace| self.check_namespace(namespace))?;
        let endpoints = self.client.hosts().endpoints(repository.registry())?;
        let too_slow = || {
            Err(Reason::ClusterUnavailable
                .because("the API server did not answer before the call's deadline"))
        };
        let keyring = by(request.deadline, self.keyrings.of(&request.scope, reading))
            .await
            .unwrap_or_else(too_slow)?;
        let accesses =
            keyring.accesses(&self.keyrings, request.borrower(), endpoints, repository, subject)?;
        Ok(Candidates { keyring, accesses })
    }

    /// Looks under every candidate, so that a wrong first Secret does not cost a request on each call.
    pub(super) fn recall<Q: Question>(
        &self,
        request: &Request,
        accesses: &[Access],
        question: &Q,
    ) -> Option<Result<Answered<Q::Answer>, Failure>> {
        accesses.iter().find_map(|access| {
            let grant = self.cache.grant(access).filter(|grant| request.is_fresh(grant.proved))?;
            let shelf = Shelf {
                cache: &self.cache,
                access,
                grant: &grant,
                gathered: None,
                ttl: self.settings.ttl,
            };
            match question.answer(&shelf) {
                Ok(value) => Some(Ok(Answered::new(value, access, grant.proved, CacheStatus::Hit))),
                Err(Gap::Failed(failure)) => Some(Err(failure)),
                Err(Gap::Needs(_)) => None,
            }
        })
    }

    /// The work has a task of its own, so a caller that gives up leaves it running and hits on retry.
    async fn ask_in_background<Q: Question>(
        self: &Arc<Self>,
        request: &Request,
        repository: &Repository,
        subject: Subject,
        question: &Q,
        candidates: Candidates,
    ) -> Result<Answered<Q::Answer>, Failure> {
        let pass = self.gate.admit(request, repository.registry())?;
        let (accesses, warnings) =
            (candidates.accesses.clone(), candidates.keyring.warnings.clone());
        let work = {
            let request = Request { deadline: None, ..request.clone() };
            let (resolver, repository, question) =
                (self.clone(), repository.clone(), question.clone());
            tokio::spawn(async move {
                let _pass = pass;
                resolver.ask_registry(&request, &repository, &subject, &question, candidates).await
            })
        };
        if let Some(result) = by(request.deadline, work).await {
            return result.unwrap_or_else(|_| Err(Failure::stopping()));
        }
        let late = format!("{} did not answer before the call's deadline", repository.registry());
        // Or a deadline of a millisecond would get a revoked caller an old answer from a healthy registry.
        let is_timeout = request.asked_at.elapsed() >= SHORTEST_TIMEOUT;
        match self.stale(request, if is_timeout { &accesses } else { &[] }, question).await {
            Some(stale) => Ok(stale.with_warnings([warnings, vec![late]].concat())),
            None => Err(Reason::RegistryUnavailable
                .because(format!("{late}; the fetch goes on, so a retry may hit"))),
        }
    }

    async fn ask_registry<Q: Question>(
        self: &Arc<Self>,
        request: &Request,
        repository: &Repository,
        subject: &Subject,
        question: &Q,
        mut candidates: Candidates,
    ) -> Result<Answered<Q::Answer>, Failure> {
        let mut trail = Trail::default();
        let mut answer = self.try_each(request, &candidates.accesses, question, &mut trail).await?;
        if answer.is_none() && request.scope.namespace().is_some() && !trail.is_all_outages() {
            // A Secret may have been created or rotated since it was last read.
            candidates = self.candidates(request, repository, subject, Reading::Again).await?;
            trail.retain(&candidates.accesses);
            answer = self.try_each(request, &candidates.accesses, question, &mut trail).await?;
        }
        if answer.is_none() {
            answer = self.stale(request, &trail.in_outage(), question).await;
        }
        match answer {
            Some(answer) => {
                Ok(answer.with_warnings([candidates.keyring.warnings, trail.warnings()].concat()))
            }
            None => Err(trail.failure(&candidates)),
        }
    }

    /// Tries those of `accesses` that are not on the trail yet.
    async fn try_each<Q: Question>(
        self: &Arc<Self>,
        request: &Request,
        accesses: &[Access],
        question: &Q,
        trail: &mut Trail,
    ) -> Result<Option<Answered<Q::Answer>>, Failure> {
        let mut queue: Vec<_> =
            accesses.iter().filter(|access| !trail.contains(access)).cloned().collect();
        self.cache.recover(&queue).await;
        // A last resort is due or not by what the providers before it did, so they cannot wait.
        let has_last_resort = queue.iter().any(Access::is_last_resort);
        let may_wait = |access: &Access| {
            !has_last_resort || matches!(access.credential().material(), Material::Held(_))
        };
        // The kubelet's order, but a fresh grant goes first and a recent refusal last.
        queue.sort_by_cached_key(|access| match self.cache.record(access) {
            Some(Record::Grant(grant)) if request.is_fresh(grant.proved) => Turn::HasGrant,
            Some(refusal @ Record::Refusal { .. })
                if self.is_recent(&refusal)
                    && !self.settles(request, &refusal)
                    && may_wait(access) =>
            {
                Turn::WasRefused
            }
            _ => Turn::InOrder,
        });
        for access in queue {
            let has_grant =
                || self.cache.grant(&access).is_some_and(|grant| request.is_fresh(grant.proved));
            if !trail.calls_for(&access) && !has_grant() {
                continue;
            }
            match self.attempt(request, &access, question).await {
                Ok(answer) => return Ok(Some(answer)),
                Err(Setback::Final(failure)) => return Err(failure),
                Err(Setback::Candidate(error)) => trail.push(access, error),
            }
        }
        Ok(None)
    }

    fn is_recent(&self, refusal: &Record) -> bool {
        refusal.at().instant.elapsed() < self.settings.negative_ttl
    }

    /// The first of `accesses` whose own grant is within the stale limit and whose content is cached.
    async fn stale<Q: Question>(
        self: &Arc<Self>,
        request: &Request,
        accesses: &[Access],
        question: &Q,
    ) -> Option<Answered<Q::Answer>> {
        for access in accesses {
            let Some(grant) = self
                .cache
                .grant(access)
                .filter(|grant| grant.proved.instant.elapsed() < request.max_stale)
            else {
                continue;
            };
            if let Ok(value) = self
                .complete(request, access, &grant, question, &mut Vec::new(), Reach::CachesOnly)
                .await
            {
                return Some(Answered::new(value, access, grant.proved, CacheStatus::Stale));
            }
        }
        None
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Turn {
    HasGrant,
    InOrder,
    WasRefused,
}

/// `None` if the deadline came first.
pub(super) fn by<T>(
    deadline: Option<Instant>,
    work: impl Future<Output = T>,
) -> impl Future<Output = Option<T>> {
    match deadline {
        Some(deadline) => timeout_at(deadline, work).map(Result::ok).left_future(),
        None => work.map(Some).right_future(),
    }
}

/// When to answer a caller who waits for `timeout`, so that the answer still reaches it.
pub fn answer_by(now: Instant, timeout: Duration) -> Option<Instant> {
    now.checked_add(timeout - (timeout / 10).min(Duration::from_secs(1)))
}
