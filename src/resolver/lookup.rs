//! The one route to an answer: a fresh grant, else each candidate in turn, else a stale grant.

use std::{sync::Arc, time::Duration};

use tracing::Instrument;

use super::{
    Answered, Request, Resolver,
    attempt::{Reach, Setback},
    failures::Failures,
    query::{Gap, Query, Reader},
};
use crate::{
    cache::{Grant, Record},
    credentials::{Access, Candidates, Material, Reading, Subject},
    model::{Failure, Reason, Repository, proto::CacheStatus},
    support::by,
};

/// The least that a registry must have kept a caller waiting for a stale answer to be due.
const SHORTEST_TIMEOUT: Duration = Duration::from_millis(150);

impl Resolver {
    pub(super) async fn ask<Q: Query>(
        self: &Arc<Self>,
        request: &Request,
        repository: &Repository,
        subject: Subject,
        query: &Q,
    ) -> Result<Answered<Q::Answer>, Failure> {
        let candidates = self.candidates(request, repository, &subject, Reading::Reuse).await?;
        match self.recall(request, &candidates, query) {
            Some(hit) => hit,
            // Boxed, so that a hit does not pay for the size of this future.
            None => {
                Box::pin(self.ask_in_background(request, repository, subject, query, candidates))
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
        request.namespace().map_or(Ok(()), |namespace| self.check_namespace(namespace))?;
        let endpoints = self.client.hosts().endpoints(repository.registry())?;
        let too_slow = || {
            Err(Reason::ClusterUnavailable
                .because("the API server did not answer before the call's deadline"))
        };
        let keyring = by(request.deadline, self.keyrings.of(&request.scope, reading))
            .await
            .unwrap_or_else(too_slow)?;
        Candidates::new(keyring, endpoints, repository, subject)
    }

    /// Looks under every candidate, so that a wrong first Secret does not cost a request on each call.
    pub(super) fn recall<Q: Query>(
        &self,
        request: &Request,
        candidates: &Candidates,
        query: &Q,
    ) -> Option<Result<Answered<Q::Answer>, Failure>> {
        let warnings = &candidates.keyring().warnings;
        candidates.iter().find_map(|access| {
            let grant = self.fresh_grant(request, access)?;
            match query.answer(&Reader::new(self, &grant, None)) {
                Ok(value) => {
                    Some(Ok(Answered::new(value, &grant, CacheStatus::Hit)
                        .with_warnings(warnings.clone())))
                }
                Err(Gap::Failed(failure)) => Some(Err(failure)),
                Err(Gap::Needs(_)) => None,
            }
        })
    }

    fn fresh_grant(&self, request: &Request, access: &Access) -> Option<Grant> {
        self.cache.grant(access).filter(|grant| request.is_fresh(grant.proved()))
    }

    /// The work has a task of its own, so a caller that gives up leaves it running and hits on retry.
    async fn ask_in_background<Q: Query>(
        self: &Arc<Self>,
        request: &Request,
        repository: &Repository,
        subject: Subject,
        query: &Q,
        candidates: Candidates,
    ) -> Result<Answered<Q::Answer>, Failure> {
        let pass = self.limiter.admit(request, repository.registry())?;

        let work = {
            let request = Request { deadline: None, ..request.clone() };
            let (resolver, repository, query) = (self.clone(), repository.clone(), query.clone());
            let candidates = candidates.clone();
            let work = async move {
                let _pass = pass;
                resolver.ask_registry(&request, &repository, &subject, &query, candidates).await
            };
            tokio::spawn(work.in_current_span())
        };
        if let Some(result) = by(request.deadline, work).await {
            return result.unwrap_or_else(|_| Err(Failure::stopping()));
        }
        let late = format!("{} did not answer before the call's deadline", repository.registry());
        // Or a deadline of a millisecond would get a revoked caller an old answer from a healthy registry.
        let is_timeout = request.asked_at.elapsed() >= SHORTEST_TIMEOUT;
        match self.stale(request, &candidates, |_| is_timeout, query).await {
            Some(stale) => {
                Ok(stale.with_warnings([&candidates.keyring().warnings[..], &[late]].concat()))
            }
            None => Err(Reason::RegistryUnavailable
                .because(format!("{late}; the fetch goes on, so a retry may hit"))),
        }
    }

    async fn ask_registry<Q: Query>(
        self: &Arc<Self>,
        request: &Request,
        repository: &Repository,
        subject: &Subject,
        query: &Q,
        mut candidates: Candidates,
    ) -> Result<Answered<Q::Answer>, Failure> {
        let mut failures = Failures::default();
        let mut answer = self.try_each(request, &candidates, query, &mut failures).await?;
        if answer.is_none() && request.namespace().is_some() && !failures.is_all_outages() {
            // A Secret may have been created or rotated since it was last read.
            candidates = self.candidates(request, repository, subject, Reading::Again).await?;
            failures.retain(&candidates);
            answer = self.try_each(request, &candidates, query, &mut failures).await?;
        }
        if answer.is_none() {
            answer =
                self.stale(request, &candidates, |access| failures.met_outage(access), query).await;
        }
        match answer {
            Some(answer) => Ok(answer.with_warnings(
                [candidates.keyring().warnings.clone(), failures.warnings()].concat(),
            )),
            None => Err(failures.failure(&candidates)),
        }
    }

    /// Tries those of `candidates` that have not failed yet.
    async fn try_each<Q: Query>(
        self: &Arc<Self>,
        request: &Request,
        candidates: &Candidates,
        query: &Q,
        failures: &mut Failures,
    ) -> Result<Option<Answered<Q::Answer>>, Failure> {
        let mut queue: Vec<_> =
            candidates.iter().filter(|access| !failures.contains(access)).cloned().collect();
        if !queue.is_empty() {
            self.cache.recover(candidates).await;
        }
        // A last resort is due or not by what the providers before it did, so they cannot wait.
        let has_last_resort = queue.iter().any(Access::is_last_resort);
        let may_wait = |access: &Access| {
            !has_last_resort || matches!(access.credential().material(), Material::Held(_))
        };
        // The kubelet's order, but a fresh grant goes first and a recent refusal last.
        queue.sort_by_cached_key(|access| match self.cache.record(access) {
            Some(Record::Grant(grant)) if request.is_fresh(grant.proved()) => Turn::HasGrant,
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
            if !failures.calls_for(&access) && self.fresh_grant(request, &access).is_none() {
                continue;
            }
            match self.attempt(request, &access, query).await {
                Ok(answer) => return Ok(Some(answer)),
                Err(Setback::Final(failure)) => return Err(failure),
                Err(Setback::Candidate(error)) => failures.push(access, error),
            }
        }
        Ok(None)
    }

    fn is_recent(&self, refusal: &Record) -> bool {
        refusal.at().instant.elapsed() < self.settings.negative_ttl
    }

    /// The first candidate in an outage whose own grant is within the stale limit and whose content is cached.
    async fn stale<Q: Query>(
        self: &Arc<Self>,
        request: &Request,
        candidates: &Candidates,
        is_in_outage: impl Fn(&Access) -> bool,
        query: &Q,
    ) -> Option<Answered<Q::Answer>> {
        for access in candidates.iter() {
            let grant = self.cache.last_grant(access).filter(|_| is_in_outage(access));
            if let Some(grant) =
                grant.filter(|grant| grant.proved().instant.elapsed() < request.max_stale)
                && let Ok(value) =
                    self.complete(request, &grant, query, &mut Vec::new(), Reach::CachesOnly).await
            {
                return Some(Answered::new(value, &grant, CacheStatus::Stale));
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
