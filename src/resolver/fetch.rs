//! The miss: each candidate of a plan in turn, until one is accepted.

use std::time::Duration;

use super::{
    Answered, Request,
    attempt::{AttemptError, Attempted, Attempts, Reach},
    failures::Failures,
    fallback,
    plan::{Plan, read_keyring},
    query::{DigestQuery, Query},
    stale,
    waits::Party,
};
use crate::{
    cache::{Grant, Record},
    credentials::{Access, Candidates, Keyrings, Material, Reading, Subject},
    image::{CacheStatus, Failure, Reason},
    registry::{Error, RetryPolicy, Verdict},
};

/// One look-up's way through its candidates.
pub(super) struct Fetch<'a> {
    pub attempts: &'a Attempts,
    pub keyrings: &'a Keyrings,
    pub request: &'a Request,
    pub retry_policy: RetryPolicy,
    /// Those that timed out in an earlier step. Waiting for one again would use up a caller's time.
    pub silent_hosts: &'a [String],
}

/// Who waits out a pause that a registry asks for.
#[derive(Clone, Copy, PartialEq)]
enum Waiting {
    /// Moving on is quicker, so at first only a candidate that is the last does.
    Last,
    Each,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum TryOrder {
    HasGrant,
    InOrder,
    WasRefused,
    WasSilent,
}

impl Fetch<'_> {
    /// `ttl` is the daemon's own lifetime for a grant.
    pub async fn run<Q: Query>(
        &self,
        plan: Plan,
        query: &Q,
        ttl: Duration,
    ) -> Result<Answered<Q::Answer>, Failure> {
        let mut failures = Failures::default();
        let mut first_step = plan.clone();
        let name =
            async { Box::pin(self.step(&mut first_step, &DigestQuery, &mut failures)).await };
        let step = plan.await_content_step(self.request, name).await?;
        let mut last_step = Plan::clone(&step.plan);
        let mut request = Request::clone(&step.request);
        if let Some(named) = &step.named {
            last_step.resume_at(named, first_step.candidates.keyring().clone())?;
            // The tag's grant is the proof. The digest's is renewed beside it, to stay in the tiers.
            if matches!(named.status, CacheStatus::Miss | CacheStatus::Revalidated) {
                request = request.with_max_age(ttl);
            }
        }
        let fetch = Fetch { request: &request, silent_hosts: &failures.silent_hosts(), ..*self };
        let read = fetch.step(&mut last_step, query, &mut Failures::default()).await?;
        Ok(step.finish(read, Q::is_partial))
    }

    async fn step<Q: Query>(
        &self,
        plan: &mut Plan,
        query: &Q,
        failures: &mut Failures,
    ) -> Result<Answered<Q::Answer>, Failure> {
        if let Some(answer) = self.search(plan, query, failures).await? {
            return Ok(answer.with_warnings([plan.warnings(), failures.warnings()].concat()));
        }
        let mut failure = failures.failure(&plan.candidates);
        if matches!(failure.reason, Reason::CredentialsRejected | Reason::ImageNotFound) {
            let keyring = plan.candidates.keyring();
            let hints = self.keyrings.hints(keyring, &plan.target.repository);
            let hints = self.request.wait_for(Party::Secrets, hints).await;
            for hint in plan.target.route.unasked.iter().chain(&hints) {
                failure.message = format!("{}; {hint}", failure.message);
            }
        }
        Err(failure)
    }

    /// Goes through the candidates again for as long as something may have changed their luck.
    async fn search<Q: Query>(
        &self,
        plan: &mut Plan,
        query: &Q,
        failures: &mut Failures,
    ) -> Result<Option<Answered<Q::Answer>>, Failure> {
        let Self { attempts, request, .. } = *self;
        let mut may_reread = request.namespace().is_some();
        let mut waiting = Waiting::Last;
        loop {
            if let Some(answer) = self.try_each(plan, query, waiting, failures).await? {
                return Ok(Some(answer));
            }
            // A Secret may have been created or rotated since it was last read, or not read at all.
            let may_lack_login =
                !failures.is_all_outages() || plan.candidates.keyring().unreadable.is_some();
            if std::mem::take(&mut may_reread) && may_lack_login {
                let reread = read_keyring(self.keyrings, request, Reading::Again);
                plan.update(request.wait_for(Party::Secrets, reread).await?)?;
                failures.retain(&plan.candidates);
                continue;
            }
            let is_down = |access: &Access| failures.met_outage(access);
            let stale = stale::among(
                attempts,
                request,
                &plan.candidates,
                is_down,
                query,
                Reach::CachesOnly,
            );
            if let Some(stale) = stale.await {
                return Ok(Some(stale));
            }
            let fits = |pause| self.retry_policy.allows(pause, request.asked_at);
            if waiting == Waiting::Each || !failures.forget_pauses(fits) {
                break;
            }
            waiting = Waiting::Each;
        }
        if !Q::READS_CONTENT {
            return Ok(None);
        }
        // Garbled content says nothing against a grant that has just been confirmed.
        let is_cut_off = |access: &Access| {
            failures.met_outage(access)
                || (failures.met_mismatch(access)
                    && request.fresh_grant(attempts.cache(), access).is_some())
        };
        let reach = Reach::WhatIsCached;
        Ok(stale::among(attempts, request, &plan.candidates, is_cut_off, query, reach).await)
    }

    /// Tries those of the plan's candidates that have not failed yet.
    async fn try_each<Q: Query>(
        &self,
        plan: &Plan,
        query: &Q,
        waiting: Waiting,
        failures: &mut Failures,
    ) -> Result<Option<Answered<Q::Answer>>, Failure> {
        let Self { attempts, request, .. } = *self;
        let cache = attempts.cache();
        let candidates = &plan.candidates;
        let stays = plan.target.route.stays_at_first_endpoint;
        if candidates.iter().all(|access| failures.contains(access)) {
            return Ok(None);
        }
        request.wait_for(Party::Tier, cache.recover(candidates)).await;
        let ordered = self.in_order(candidates, failures);
        let untried: Vec<_> = ordered.iter().filter(|access| !failures.contains(access)).collect();
        let has_stale_answer =
            candidates.iter().any(|access| cache.stale_grant(access, request.max_stale).is_some());
        let mut upstream = candidates.iter().last().map(Access::host);
        let mut partial = None;
        for (position, &access) in untried.iter().enumerate() {
            if !failures.calls_for(access) && request.fresh_grant(cache, access).is_none() {
                continue;
            }
            if stays && fallback::is_past_dead_end(cache, request, candidates, access, failures) {
                continue;
            }
            let later = &untried[position + 1..];
            // A list is too long to begin again.
            let is_last_chance = later.iter().all(|next| next.is_last_resort())
                || *access.subject() == Subject::Tags;
            let retry_policy = if waiting == Waiting::Each || (is_last_chance && !has_stale_answer)
            {
                self.retry_policy
            } else {
                RetryPolicy::Never
            };
            if !has_stale_answer && upstream.take_if(|host| *host == access.host()).is_some() {
                attempts.await_host(access, retry_policy).await;
            }
            let Attempted { answer, lacked } = match attempts
                .attempt(request, access, query, retry_policy)
                .await
            {
                Ok(attempted) => attempted,
                Err(AttemptError::Final(failure)) if partial.is_none() => return Err(failure),
                Err(AttemptError::Final(_)) => continue,
                Err(AttemptError::Candidate(error)) => {
                    let is_throttled =
                        matches!(error, Error::RateLimited { .. } | Error::QuotaReserved { .. });
                    request.note(|effort| effort.was_throttled |= is_throttled);
                    failures.push(access.clone(), error, retry_policy);
                    continue;
                }
            };
            fallback::note(cache, candidates, access, failures);
            let answer = answer.with_caveat(fallback::caveat(cache, candidates, access));
            match (lacked, &partial) {
                // containerd takes what one host lacks from the next.
                (Some(refusal), None)
                    if !stays && later.iter().any(|it| !it.shares_place(access)) =>
                {
                    partial = Some((answer, Verdict::withdrawal(access, refusal)));
                }
                (Some(_), Some(_)) => {}
                (None, Some((_, withdrawal))) => {
                    cache.store(withdrawal).await;
                    return Ok(Some(answer));
                }
                (_, None) => return Ok(Some(answer)),
            }
        }
        Ok(partial.map(|(answer, _)| answer))
    }

    /// The kubelet's order, but a fresh grant goes first and a recent refusal or timeout last.
    fn in_order(&self, candidates: &Candidates, failures: &Failures) -> Candidates {
        let request = self.request;
        let cache = self.attempts.cache();
        let untried = || candidates.iter().filter(|access| !failures.contains(access));
        // A last resort is due or not by what the providers before it did, so they cannot wait.
        let has_last_resort = untried().any(Access::is_last_resort);
        let order_matters = fallback::order_matters(candidates);
        let may_wait = |access: &Access| {
            !order_matters
                && (!has_last_resort || matches!(access.credential().material(), Material::Held(_)))
        };
        // Resolving passed over a host without `pull`, so the grant that it got must not overtake one.
        let all_pull = untried().all(|access| access.endpoint().capabilities.pull);
        let may_lead = |grant: &Grant| {
            (all_pull || grant.digest().is_none() || cache.manifests(grant).is_some())
                && fallback::fresh(cache, request, candidates, grant.access()).is_some()
        };
        candidates.sorted_by_key(|access| match cache.record(access) {
            Some(Record::Grant(grant)) if request.is_fresh(grant.proved()) && may_lead(&grant) => {
                TryOrder::HasGrant
            }
            _ if self.silent_hosts.iter().any(|host| host == access.host()) => TryOrder::WasSilent,
            Some(refusal @ Record::Refusal { .. })
                if refusal.at().instant.elapsed() < request.negative_ttl
                    && !request.accepts(&refusal)
                    && may_wait(access) =>
            {
                TryOrder::WasRefused
            }
            _ => TryOrder::InOrder,
        })
    }
}
