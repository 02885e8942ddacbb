//! Each candidate in turn: with the Secrets at hand, with any that are new, and after a pause.

use std::sync::Arc;

use super::{
    Answered, Request, Resolver,
    attempt::{AttemptError, Attempted, Reach},
    failures::Failures,
    fallback,
    query::Query,
    target::Target,
};
use crate::{
    cache::{Grant, Record},
    credentials::{Access, Candidates, Material, Reading, Subject},
    image::{Failure, Reason},
    registry::{Error, RetryPolicy, Verdict},
};

/// Who waits out a pause. Moving on is quicker, so at first only a candidate that is the last does.
#[derive(Clone, Copy)]
enum Waiting {
    Last(RetryPolicy),
    Each(RetryPolicy),
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Turn {
    HasGrant,
    InOrder,
    WasRefused,
}

impl Resolver {
    pub(super) async fn try_candidates<Q: Query>(
        self: &Arc<Self>,
        request: &Request,
        target: &Target,
        mut candidates: Candidates,
        query: &Q,
        retry_policy: RetryPolicy,
    ) -> Result<Answered<Q::Answer>, Failure> {
        let (mut failures, waiting) = (Failures::default(), Waiting::Last(retry_policy));
        let mut answer = self.try_each(request, &candidates, query, waiting, &mut failures).await?;
        let may_lack_login =
            !failures.is_all_outages() || candidates.keyring().unreadable.is_some();
        if answer.is_none() && request.namespace().is_some() && may_lack_login {
            // A Secret may have been created or rotated since it was last read, or not read at all.
            candidates = self.candidates(request, target, Reading::Again).await?;
            failures.retain(&candidates);
            answer = self.try_each(request, &candidates, query, waiting, &mut failures).await?;
        }
        if answer.is_none() {
            let is_down = |access: &Access| failures.met_outage(access);
            answer = self.stale(request, &candidates, is_down, query, Reach::CachesOnly).await;
        }
        if answer.is_none()
            && failures.forget_pauses(|pause| retry_policy.allows(pause, request.asked_at))
        {
            let waiting = Waiting::Each(retry_policy);
            answer = self.try_each(request, &candidates, query, waiting, &mut failures).await?;
        }
        if answer.is_none() && Q::READS_CONTENT {
            // Garbled content says nothing against a grant that has just been confirmed.
            let is_cut_off = |access: &Access| {
                failures.met_outage(access)
                    || (failures.met_mismatch(access)
                        && self.fresh_grant(request, access).is_some())
            };
            answer = self.stale(request, &candidates, is_cut_off, query, Reach::WhatIsCached).await;
        }
        if let Some(answer) = answer {
            let warnings = [candidates.keyring().warnings.clone(), failures.warnings()].concat();
            return Ok(answer.with_warnings(warnings));
        }
        let mut failure = failures.failure(&candidates);
        if matches!(failure.reason, Reason::CredentialsRejected | Reason::ImageNotFound) {
            for hint in self.keyrings.hints(candidates.keyring(), &target.repository).await {
                failure.message = format!("{}; {hint}", failure.message);
            }
        }
        Err(failure)
    }

    /// Tries those of `candidates` that have not failed yet.
    async fn try_each<Q: Query>(
        self: &Arc<Self>,
        request: &Request,
        candidates: &Candidates,
        query: &Q,
        waiting: Waiting,
        failures: &mut Failures,
    ) -> Result<Option<Answered<Q::Answer>>, Failure> {
        let queue = self.queue(request, candidates, failures).await;
        let has_fallback = candidates.iter().any(|it| self.stale_grant(request, it).is_some());
        let (mut upstream, mut partial) = (candidates.iter().last().map(Access::host), None);
        for (position, access) in queue.iter().enumerate() {
            let has_grant = self.fresh_grant(request, access).is_some();
            if !failures.calls_for(access) && !has_grant {
                continue;
            }
            let later = &queue[position + 1..];
            // A list is too long to begin again.
            let is_due =
                later.iter().all(Access::is_last_resort) || *access.subject() == Subject::Tags;
            let retry_policy = match waiting {
                Waiting::Each(retry_policy) => retry_policy,
                Waiting::Last(retry_policy) if is_due && !has_fallback => retry_policy,
                Waiting::Last(_) => RetryPolicy::Never,
            };
            if !has_fallback && upstream.take_if(|host| *host == access.host()).is_some() {
                self.client.session(access, retry_policy).await_return().await;
            }
            let attempted = self.attempt(request, access, query, retry_policy).await;
            if attempted.is_ok() {
                self.note_fallback(candidates, access, failures);
            }
            let attempted = attempted.map(|Attempted { answer, lacked }| Attempted {
                answer: answer.with_caveat(self.fallback_caveat(candidates, access)),
                lacked,
            });
            match (attempted, partial.take()) {
                // A node takes what one host lacks from the next.
                (Ok(Attempted { answer, lacked: Some(refusal) }), None)
                    if later.iter().any(|next| next.host() != access.host()) =>
                {
                    partial = Some((answer, Verdict::withdrawal(access, refusal)));
                }
                (Ok(Attempted { answer, lacked: None }), Some((_, withdrawal))) => {
                    self.cache.file(&withdrawal).await;
                    return Ok(Some(answer));
                }
                (Ok(Attempted { answer, .. }), None) => return Ok(Some(answer)),
                (Err(AttemptError::Final(failure)), None) => return Err(failure),
                (Ok(_) | Err(AttemptError::Final(_)), earlier) => partial = earlier,
                (Err(AttemptError::Candidate(error)), earlier) => {
                    let is_throttled =
                        matches!(error, Error::RateLimited { .. } | Error::QuotaReserved { .. });
                    request.note(|effort| effort.was_throttled |= is_throttled);
                    failures.push(access.clone(), error, retry_policy);
                    partial = earlier;
                }
            }
        }
        Ok(partial.map(|(answer, _)| answer))
    }

    /// The kubelet's order, but a fresh grant goes first and a recent refusal last.
    async fn queue(
        &self,
        request: &Request,
        candidates: &Candidates,
        failures: &Failures,
    ) -> Vec<Access> {
        let mut queue: Vec<_> =
            candidates.iter().filter(|access| !failures.contains(access)).cloned().collect();
        if !queue.is_empty() {
            self.cache.recover(candidates).await;
        }
        // A last resort is due or not by what the providers before it did, so they cannot wait.
        let has_last_resort = queue.iter().any(Access::is_last_resort);
        let order_matters = fallback::order_matters(candidates);
        let may_wait = |access: &Access| {
            !order_matters
                && (!has_last_resort || matches!(access.credential().material(), Material::Held(_)))
        };
        // Resolving passed over a host without `pull`, so the grant that it got must not overtake one.
        let all_resolve = queue.iter().all(|access| access.endpoint().capabilities.pull);
        let may_lead = |grant: &Grant| {
            (all_resolve || grant.digest().is_none() || self.cache.manifests(grant).is_some())
                && self.fresh_fallback(request, candidates, grant.access()).is_some()
        };
        queue.sort_by_cached_key(|access| match self.cache.record(access) {
            Some(Record::Grant(grant)) if request.is_fresh(grant.proved()) && may_lead(&grant) => {
                Turn::HasGrant
            }
            Some(refusal @ Record::Refusal { .. })
                if refusal.at().instant.elapsed() < self.settings.negative_ttl
                    && !self.is_record_fresh(request, &refusal)
                    && may_wait(access) =>
            {
                Turn::WasRefused
            }
            _ => Turn::InOrder,
        });
        queue
    }
}
