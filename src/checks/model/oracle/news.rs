//! Which refusals, invalidations and push events a daemon must have heard of.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    super::{
        ledger::{FinalRefusal, Invalidation, Subject, Success},
        process::ProcessId,
        settings::{CLOUD, TTL},
    },
    DELIVERY, Oracle,
};

/// The longest that a push event waits to be acted on.
const PUSH_DELAY: Duration = Duration::from_millis(300);
/// The same, once its repository has had `FLOOD` events within two grant lifetimes.
const PUSH_DELAY_IN_FLOOD: Duration = Duration::from_secs(6);
const FLOOD: usize = 10;

impl Oracle<'_> {
    /// Whether this daemon must know what `source` learnt at `at`. Honest tiers carry it to the
    /// other replica and past a restart, unless `source` was killed before it could write.
    fn has_heard(&self, source: ProcessId, at: Instant) -> bool {
        if source == self.process {
            return at < self.started;
        }
        let passed_on = at + DELIVERY;
        !self.world.setup.has_hostile_tiers
            && passed_on < self.started
            && self.world.processes[source].killed.is_none_or(|killed| passed_on < killed)
    }

    pub(super) fn withdraws(&self, refusal: &FinalRefusal, success: &Success) -> bool {
        let is_own = refusal.process == self.process;
        // Replicas do not share what is said to their own cloud identity. And a replica drops only
        // a grant that it holds, not one that is still on its way.
        let is_shared = refusal.login != CLOUD && success.at + DELIVERY < refusal.decided;
        Some(refusal.login) == success.login
            && (is_own || is_shared)
            && self.has_heard(refusal.process, refusal.delivered)
    }

    /// The latest that an answer about `subject` must respect. A push event ends freshness, but
    /// leaves stale answers alone.
    pub(super) fn last_invalidation(
        &self,
        subject: &Subject,
        is_stale: bool,
    ) -> Option<&Invalidation> {
        let covers = |tag: &Option<String>| match (subject, tag) {
            (Subject::Digest(_) | Subject::Blob(_), _) | (Subject::Referrers(_), Some(_)) => false,
            (Subject::Tag(asked), Some(tag)) => asked == tag,
            (Subject::TagList, _) | (_, None) => true,
        };
        self.world.ledger.invalidations.iter().rev().find(|one| {
            one.repository == self.terms.repository
                && covers(&one.tag)
                && !(one.is_push_event && is_stale)
                && self.has_heard(one.process, one.at + self.delay_of(one))
        })
    }

    fn delay_of(&self, invalidation: &Invalidation) -> Duration {
        if !invalidation.is_push_event {
            return Duration::ZERO;
        }
        let lately = invalidation.at - TTL * 2..=invalidation.at;
        let events = self.world.ledger.invalidations.iter().filter(|one| {
            one.is_push_event
                && one.repository == invalidation.repository
                && lately.contains(&one.at)
        });
        if events.count() < FLOOD { PUSH_DELAY } else { PUSH_DELAY_IN_FLOOD }
    }

    /// Counts where a fresh answer could have rested on an older proof, but for some news.
    pub(super) fn count_news(&mut self, subject: &Subject, proof: &Success) {
        let Some(news) = self.last_invalidation(subject, false) else { return };
        let (is_push_event, source) = (news.is_push_event, news.process);
        let ended = self.started - TTL..news.at;
        let successes = &self.world.ledger.successes[&(self.terms.repository, subject.clone())];
        if !successes.iter().any(|old| old.login == proof.login && ended.contains(&old.at)) {
            return;
        }
        if is_push_event {
            self.world.ledger.count("push event ended freshness");
        }
        if self.world.processes[source].replica != self.terms.replica {
            self.world.ledger.count("another replica ended freshness");
        }
    }
}
