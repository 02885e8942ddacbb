//! The one route to an answer: a fresh grant, else each candidate in turn, else a stale grant.

use std::{sync::Arc, time::Duration};

use futures::TryFutureExt;
use tokio::time::Instant;
use tracing::Instrument;

use super::{
    Answered, Request, Resolver,
    attempt::{Gathered, Reach},
    limits::Pass,
    query::{DigestQuery, Gap, Query, Reader},
    target::Target,
};
use crate::{
    cache::Grant,
    credentials::{Access, Candidates, Reading, Subject},
    image::{Failure, Reason, Repository},
    proto::CacheStatus,
    registry::RetryPolicy,
    support::by,
    sync::budget::Reservation,
};

/// The least that a registry must have kept a caller waiting for a stale answer to be due.
const SHORTEST_TIMEOUT: Duration = Duration::from_millis(150);
/// The tasks and buffers of a look-up that waits for a registry.
const WAITING_BYTES: usize = 16 << 10;

impl Resolver {
    pub(super) async fn ask<Q: Query>(
        self: &Arc<Self>,
        request: &Request,
        repository: &Repository,
        subject: Subject,
        query: &Q,
    ) -> Result<Answered<Q::Answer>, Failure> {
        self.ask_at(request, self.target(request, repository, subject)?, query).await
    }

    pub(super) async fn ask_at<Q: Query>(
        self: &Arc<Self>,
        request: &Request,
        target: Target,
        query: &Q,
    ) -> Result<Answered<Q::Answer>, Failure> {
        let candidates = self.candidates(request, &target, Reading::Reuse).await?;
        match self.recall(request, &target, &candidates, query) {
            Some(hit) => hit,
            // Boxed, so that a hit does not pay for the size of this future.
            None => Box::pin(self.ask_in_background(request, target, candidates, query)).await,
        }
    }

    /// The answer, if memory holds it.
    pub(super) fn recall<Q: Query>(
        &self,
        request: &Request,
        target: &Target,
        candidates: &Candidates,
        query: &Q,
    ) -> Option<Result<Answered<Q::Answer>, Failure>> {
        if !(Q::READS_CONTENT && target.is_pulled_in_two_steps()) {
            return self.recall_among(request, candidates, query);
        }
        let resolved = self.recall_among(request, candidates, &DigestQuery)?.ok()?;
        let sources = target.sources(candidates, &resolved.value).ok()?;
        let fetched = self.recall_among(&request.of_any_age(), &sources, query)?;
        Some(fetched.map(|fetched| fetched.vouched_for_by(resolved.provenance, Q::is_partial)))
    }

    /// Looks under every candidate, so that a wrong first Secret does not cost a request on each call.
    fn recall_among<Q: Query>(
        &self,
        request: &Request,
        candidates: &Candidates,
        query: &Q,
    ) -> Option<Result<Answered<Q::Answer>, Failure>> {
        let warnings = &candidates.keyring().warnings;
        candidates.iter().find_map(|access| {
            let grant = self.fresh_grant(request, access)?;
            let caveat = self.fresh_fallback(request, candidates, access)?;
            match query.answer(&Reader::new(self, &grant, None)) {
                Ok(value) => Some(Ok(Answered::new(value, &grant, CacheStatus::Hit)
                    .with_warnings(warnings.clone())
                    .with_caveat(caveat))),
                Err(Gap::Failed(failure)) => Some(Err(failure)),
                Err(Gap::Needs(_)) => None,
            }
        })
    }

    pub(super) fn fresh_grant(&self, request: &Request, access: &Access) -> Option<Grant> {
        self.cache.grant(access).filter(|grant| request.is_fresh(grant.proved()))
    }

    /// The work has a task of its own, so a caller that gives up leaves it running and hits on retry.
    async fn ask_in_background<Q: Query>(
        self: &Arc<Self>,
        request: &Request,
        target: Target,
        candidates: Candidates,
        query: &Q,
    ) -> Result<Answered<Q::Answer>, Failure> {
        let registry = target.repository.registry();
        let stale = async |cause: String| {
            let stale = self.any_stale(request, &target, &candidates, query).await?;
            Some(stale.with_warnings([&candidates.keyring().warnings[..], &[cause]].concat()))
        };
        let pass = match self.admit(request, registry) {
            Ok(pass) => pass,
            Err(shed) => {
                by(request.deadline, self.cache.recover(&candidates)).await;
                return stale(shed.message.clone()).await.ok_or(shed);
            }
        };
        let work = {
            let resolver = self.clone();
            let retry_policy = request.retry_policy();
            let unhurried = Request { deadline: None, ..request.clone() };
            let (target, candidates, query) = (target.clone(), candidates.clone(), query.clone());
            async move {
                let _pass = pass;
                resolver.pull(&unhurried, &target, candidates, &query, retry_policy).await
            }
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

    /// Counts a look-up that has missed, or sheds it.
    fn admit(&self, request: &Request, registry: &str) -> Result<(Pass, Reservation), Failure> {
        let mut reservation = self.cache.budget().account(request.scope.tenant());
        reservation.try_grow(WAITING_BYTES)?;
        Ok((self.limiter.admit(request, registry)?, reservation))
    }

    /// Among mirrors, containerd has one host name the tag's digest, and then asks each for that.
    async fn pull<Q: Query>(
        self: &Arc<Self>,
        request: &Request,
        target: &Target,
        candidates: Candidates,
        query: &Q,
        retry_policy: RetryPolicy,
    ) -> Result<Answered<Q::Answer>, Failure> {
        if !(Q::READS_CONTENT && target.is_pulled_in_two_steps()) {
            return self.try_candidates(request, target, candidates, query, retry_policy).await;
        }
        let resolve = self.try_candidates(request, target, candidates, &DigestQuery, retry_policy);
        let resolved = Box::pin(resolve).await?;
        // The tag's grant is the proof. The digest's is renewed beside it, to stay in the tiers.
        let mut request = request.of_any_age();
        if matches!(resolved.provenance.status, CacheStatus::Miss | CacheStatus::Revalidated) {
            request = request.with_max_age(self.settings.ttl);
        }
        // Read anew, since resolving may have found a Secret that was not there before.
        let target = target.pinned(&resolved);
        let sources = self.candidates(&request, &target, Reading::Reuse).await?;
        let fetched = self.try_candidates(&request, &target, sources, query, retry_policy).await?;
        Ok(fetched.vouched_for_by(resolved.provenance, Q::is_partial))
    }

    /// For a caller who cannot wait to learn which candidates are in an outage.
    pub(super) async fn any_stale<Q: Query>(
        self: &Arc<Self>,
        request: &Request,
        target: &Target,
        candidates: &Candidates,
        query: &Q,
    ) -> Option<Answered<Q::Answer>> {
        let reach = Reach::WhatIsCached;
        if !(Q::READS_CONTENT && target.is_pulled_in_two_steps()) {
            return self.stale(request, candidates, |_| true, query, reach).await;
        }
        let resolved = self.stale(request, candidates, |_| true, &DigestQuery, reach).await?;
        let sources = target.sources(candidates, &resolved.value).ok()?;
        if sources.iter().all(|access| self.cache.last_grant(access).is_none()) {
            self.cache.recover(&sources).await;
        }
        let fetched = self.stale(&request.of_any_age(), &sources, |_| true, query, reach).await?;
        Some(fetched.vouched_for_by(resolved.provenance, Q::is_partial))
    }

    /// The first candidate in an outage whose own grant is within the stale limit and whose content is cached.
    pub(super) async fn stale<Q: Query>(
        self: &Arc<Self>,
        request: &Request,
        candidates: &Candidates,
        is_in_outage: impl Fn(&Access) -> bool,
        query: &Q,
        reach: Reach,
    ) -> Option<Answered<Q::Answer>> {
        for access in candidates.iter() {
            let Some(grant) = self.stale_grant(request, access).filter(|_| is_in_outage(access))
            else {
                continue;
            };
            let gathered = &mut Gathered::new(self.client.account(access));
            if let Ok(value) = self.complete(request, &grant, query, gathered, reach).await {
                let caveat = self.fallback_caveat(candidates, access);
                return Some(Answered::new(value, &grant, CacheStatus::Stale).with_caveat(caveat));
            }
        }
        None
    }

    pub(super) fn stale_grant(&self, request: &Request, access: &Access) -> Option<Grant> {
        self.cache.last_grant(access).filter(|it| it.proved().instant.elapsed() < request.max_stale)
    }
}
