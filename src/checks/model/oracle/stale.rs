//! Why an answer may be stale. Each cause but the last is something that the world saw happen.

use std::time::Duration;

use super::{
    super::{
        registries::RETRY_AFTER_SECONDS,
        settings::{BEARER, Host, MAX_STALE, MIRROR},
    },
    Answer, Oracle,
};

/// A caller who will not wait this long has seen no slowness.
const SHORTEST_WAIT: Duration = Duration::from_millis(150);
/// How long admission and Gatekeeper wait for a tag to be revalidated.
const REVALIDATION_TIMEOUT: Duration = Duration::from_secs(2);
/// The longest that a look-up waits between two requests, as for a paced read of a Secret.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

impl Oracle<'_> {
    /// The event to count, or `None` if nothing excuses a stale answer.
    pub(super) fn cause_of_staleness(&self, answer: &Answer) -> Option<&'static str> {
        if self.met_outage() {
            Some("stale answer in an outage")
        } else if self.met_slowness() {
            Some("stale answer from a slow registry")
        } else if self.met_crowding() {
            Some("stale answer to a look-up that was shed")
        } else if self.world.setup.has_low_limits && says_it_was_shed(answer) {
            // The world cannot see a look-up that keeps its place and sends no request.
            Some("stale answer that only says it was shed")
        } else {
            None
        }
    }

    /// At a host of this repository, or in getting a ServiceAccount's token.
    fn met_outage(&self) -> bool {
        // A binding is stale by the warmer's last try, however long ago that was.
        let pause = Duration::from_secs(RETRY_AFTER_SECONDS);
        let since = self.started - if self.call == "ListBindings" { MAX_STALE } else { pause };
        let ledger = &self.world.ledger;
        let outages = self.hosts().filter_map(|host| ledger.last_outage_at.get(host));
        outages.chain(&ledger.last_outage).any(|at| *at >= since)
    }

    /// The caller waited for as long as it could, and a host of this repository was being asked.
    fn met_slowness(&self) -> bool {
        // The daemon keeps a tenth of a deadline for sending the reply.
        let mut timeout = self.terms.deadline.map_or(Duration::MAX, |deadline| deadline * 9 / 10);
        if matches!(self.call, "Admission" | "Gatekeeper") {
            timeout = timeout.min(REVALIDATION_TIMEOUT);
        }
        let busy_until = &self.world.processes[self.process].busy_until;
        let mut requests = self.hosts().filter_map(|host| busy_until.get(host));
        self.started.elapsed() >= timeout.max(SHORTEST_WAIT)
            && requests.any(|until| *until >= self.started)
    }

    /// Limits are low, and other look-ups were waiting for a registry or for the API server.
    fn met_crowding(&self) -> bool {
        let since = self.started - LONGEST_PAUSE;
        let requests = self.world.processes[self.process].busy_until.values();
        let mut waits = requests.chain(&self.world.cluster.last_outage);
        self.world.setup.has_low_limits && waits.any(|until| *until >= since)
    }

    fn hosts(&self) -> impl Iterator<Item = Host> {
        let (origin, _) = self.terms.repository;
        let is_mirrored = self.world.setup.has_mirror && origin == BEARER;
        [origin].into_iter().chain(is_mirrored.then_some(MIRROR))
    }
}

fn says_it_was_shed(answer: &Answer) -> bool {
    let mut warnings = answer.provenance.iter().flat_map(|provenance| &provenance.warnings);
    warnings.any(|warning| warning.contains("--max-pending"))
}
