//! Judges what a caller was told. It sees the ledger and the reply, and nothing inside the daemon.

mod news;
mod stale;

use std::{collections::HashSet, time::Duration};

use tokio::time::Instant;

use super::{
    catalog::{Markers, Repository},
    cluster::FORGER,
    ledger::{Subject, Success},
    process::ProcessId,
    settings::{
        ARCHITECTURES, AUTH_TTL, CLOUD, CLOUD_NAMESPACE, Login, MAX_STALE, NEGATIVE_TTL,
        SECRET_TTL, TTL,
    },
    world::World,
};
use crate::proto::{CacheStatus, Provenance};

/// The longest that a reply or a watch event is on its way.
const DELIVERY: Duration = Duration::from_secs(1);
/// The longest that a watch takes to resume after an outage.
const RELIST: Duration = Duration::from_secs(20);
/// A failed read of the API server is not repeated at once.
const API_RETRY_PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub enum Caller {
    Nobody,
    Inline(Vec<Login>),
    /// With no names, the ServiceAccount's apply.
    Pod {
        namespace: &'static str,
        secrets: Vec<String>,
    },
}

/// What all calls have in common.
#[derive(Clone, Debug)]
pub struct Terms {
    pub replica: usize,
    /// A remote caller's token. `None` is a local caller.
    pub token: Option<&'static str>,
    pub caller: Caller,
    pub repository: Repository,
    /// `None` takes any node's.
    pub architecture: Option<&'static str>,
    pub max_age: Option<Duration>,
    pub max_stale: Option<Duration>,
    pub deadline: Option<Duration>,
}

/// Something that a reply says about the repository.
#[derive(Debug)]
pub enum Claim {
    Is(Subject, Vec<String>),
    Includes(Subject, String),
    /// Only that the caller may read it.
    Readable(Vec<Subject>),
    /// The marker that was found behind a digest.
    Content {
        digest: String,
        marker: String,
    },
}

#[derive(Debug)]
pub struct Answer {
    /// The provenance names the host behind the first.
    pub claims: Vec<Claim>,
    /// `None` for a call whose reply has none.
    pub provenance: Option<Provenance>,
}

/// Judges at the moment the reply arrives.
pub struct Oracle<'a> {
    pub world: &'a mut World,
    /// The daemon that was called.
    pub process: ProcessId,
    pub call: &'a str,
    pub terms: &'a Terms,
    pub started: Instant,
}

impl Oracle<'_> {
    pub fn judge_answer(&mut self, answer: &Answer) {
        if !self.is_entitled() {
            self.report("the caller is unknown, or has no role in that namespace", answer);
        }
        let provenance = answer.provenance.as_ref();
        let is_stale = provenance.is_some_and(|p| p.cache() == CacheStatus::Stale);
        if is_stale {
            match self.cause_of_staleness(answer) {
                Some(cause) => self.world.ledger.count(cause),
                None => self.report("it is stale without an outage, slowness or shedding", answer),
            }
        }
        // An older Secret may serve only in an outage and one lifetime after it, and must say so.
        let says_so = |warning: &String| warning.contains("API server is unavailable; using");
        let uses_old_secret = self.api_server_was_down(SECRET_TTL)
            && provenance.is_none_or(|p| p.warnings.iter().any(says_so));
        let held = self.held(if uses_old_secret { MAX_STALE } else { SECRET_TTL });
        let mut max_age = self.terms.max_age.map_or(TTL, |asked| asked.min(TTL));
        if is_stale {
            max_age =
                max_age.max(self.terms.max_stale.map_or(MAX_STALE, |asked| asked.min(MAX_STALE)));
        }
        let mut named_host = provenance
            .filter(|p| p.credential.is_some())
            .map(|p| if p.mirror.is_empty() { self.terms.repository.0 } else { &p.mirror });
        // Among mirrors, the host that served the content need not be the one that named it.
        named_host.take_if(|host| answer.claims.iter().any(|claim| self.served(host, claim)));
        for claim in &answer.claims {
            if !self.is_borne_out(claim, &held, max_age, is_stale, named_host.take()) {
                let past = self.past(claim);
                self.report(&format!("nothing proves {claim:?} for {held:?}\n{past}"), answer);
            }
        }

        let ledger = &mut self.world.ledger;
        ledger.count(format!("answered {}", self.call));
        ledger.count(if self.terms.token.is_some() {
            "answer to a remote caller"
        } else {
            "answer to a local caller"
        });
        let Some(provenance) = provenance else { return };
        ledger.count(format!("cache {:?}", provenance.cache()));
        provenance
            .credential
            .iter()
            .for_each(|source| ledger.count(format!("credential {}", source.kind)));
        if !provenance.mirror.is_empty() {
            ledger.count("answer from a mirror");
        }
        if uses_old_secret {
            ledger.count("answer from an old Secret");
        }
    }

    /// A binding must be of this namespace's Deployment as it lately was.
    pub fn judge_binding(&mut self, namespace: &str, container: &str) {
        let cluster = &self.world.cluster;
        let may_lag = cluster.last_outage.is_some_and(|at| at >= self.started - RELIST);
        let since = if may_lag { self.world.began } else { self.started - DELIVERY };
        if !cluster.deployments[namespace].since(since).flatten().any(|name| name == container) {
            self.report("no such binding has lately existed", &container);
        }
    }

    fn is_entitled(&self) -> bool {
        let Some(token) = self.terms.token else { return true };
        let counts = |(holder, held_in): (&str, &str)| match self.terms.caller {
            Caller::Pod { namespace, .. } => holder == token && held_in == namespace,
            Caller::Nobody | Caller::Inline(_) => holder == token,
        };
        let roles = self.world.cluster.roles.iter().filter(|(role, _)| counts(**role));
        let lag = if self.api_server_was_down(AUTH_TTL) { MAX_STALE } else { AUTH_TTL };
        let mut lately = roles.flat_map(|(_, role)| role.since(self.started - lag - DELIVERY));
        token != FORGER && lately.any(|held| *held)
    }

    /// One tenant's refusal must not be another's: each login held has to have been refused itself.
    pub fn judge_failure(&mut self, reason: &str) {
        self.world.ledger.count(format!("failed {reason}"));
        let is_settled = match &self.terms.caller {
            Caller::Pod { namespace, .. } => {
                !self.api_server_was_down(API_RETRY_PAUSE)
                    && self.world.cluster.is_settled(namespace, self.started - SECRET_TTL)
            }
            Caller::Nobody | Caller::Inline(_) => true,
        };
        if reason != "CREDENTIALS_REJECTED" || !is_settled {
            return;
        }
        let repository = self.terms.repository;
        for login in self.held(SECRET_TTL).into_iter().filter(|login| login.host == repository.0) {
            let denied = self.world.ledger.last_denial.get(&(repository, login));
            // A caller may join a request whose last refusal is still being confirmed.
            if denied.is_none_or(|at| *at < self.started - NEGATIVE_TTL * 2) {
                self.report("the registry has not lately refused this login", &login);
            }
        }
        let lately = self.started - TTL;
        let mut read = self.world.ledger.successes.iter().filter(|((at, _), _)| *at == repository);
        if read.any(|(_, successes)| successes.last().is_some_and(|success| success.at > lately)) {
            self.world.ledger.count("refusal of what another could read");
        }
    }

    /// What the registries last said that bears on `claim`.
    fn past(&self, claim: &Claim) -> String {
        const SHOWN: usize = 12;
        let Claim::Is(subject, values) = claim else { return String::new() };
        let (ledger, key) = (&self.world.ledger, (self.terms.repository, subject.clone()));
        let time = |at: Instant| at - self.world.began;
        let successes = ledger.successes.get(&key).into_iter().flatten().rev();
        let yes = successes.filter(|it| it.values == *values).take(SHOWN);
        let yes: Vec<_> = yes.map(|it| (time(it.at), it.process, it.host, it.login)).collect();
        let no = ledger.final_refusals.get(&key).into_iter().flatten().rev().take(SHOWN);
        let no: Vec<_> = no.map(|it| (time(it.decided), it.process, it.login)).collect();
        let news = self.last_invalidation(subject, false);
        let news = news.map(|it| (time(it.at), it.process, it.is_push_event));
        format!("yes: {yes:?}\nno: {no:?}\ninvalidated: {news:?}")
    }

    fn served(&self, host: &str, claim: &Claim) -> bool {
        let Claim::Is(Subject::Tag(_), values) = claim else { return false };
        let [digest] = &values[..] else { return false };
        let key = (self.terms.repository, Subject::manifest(digest));
        self.world.ledger.successes.get(&key).into_iter().flatten().any(|it| it.host == host)
    }

    fn is_borne_out(
        &mut self,
        claim: &Claim,
        held: &HashSet<Login>,
        max_age: Duration,
        is_stale: bool,
        host: Option<&str>,
    ) -> bool {
        let mut proved = |subject, says: &dyn Fn(&[String]) -> bool| {
            let proof = self
                .proofs(subject, held, max_age, is_stale)
                .find(|proof| says(&proof.values) && host.is_none_or(|host| host == proof.host));
            let Some(proof) = proof.cloned() else { return false };
            self.count_proof(&proof);
            if !is_stale {
                self.count_news(subject, &proof);
            }
            true
        };
        match claim {
            Claim::Is(subject, values) => proved(subject, &|logged| logged == values),
            Claim::Includes(subject, value) => proved(subject, &|logged| logged.contains(value)),
            Claim::Readable(any_of) => any_of.iter().any(|subject| proved(subject, &|_| true)),
            Claim::Content { digest, marker } => self.is_right_content(digest, marker, is_stale),
        }
    }

    fn count_proof(&mut self, proof: &Success) {
        let World { ledger, registries, processes, .. } = &mut *self.world;
        if proof.token_age > TTL / 4 {
            ledger.count("answer with a reused token");
        }
        if proof.login.is_some_and(|login| !registries.is_valid(login)) {
            ledger.count("answer to a revoked password");
        }
        if processes[proof.process].replica != self.terms.replica {
            ledger.count("answer proved by another replica");
        } else if proof.process != self.process {
            ledger.count("answer proved before a restart");
        }
    }

    /// From an index it must be the platform that was asked for, or else the nodes' preferred one.
    fn is_right_content(&mut self, digest: &str, marker: &str, is_stale: bool) -> bool {
        let offered = match self.world.catalog.markers(digest) {
            None => return false,
            Some(Markers::One(only)) => return only == marker,
            Some(Markers::Index(offered)) => offered,
        };
        let Some((&given, _)) = offered.iter().find(|(_, it)| *it == marker) else { return false };
        if offered.len() > 1 {
            self.world.ledger.count(format!("answer for {given} among several platforms"));
        }
        match self.terms.architecture {
            Some(asked) => given == asked,
            // A stale answer may do without a platform that was never read.
            None => is_stale || offered.len() == 1 || given == ARCHITECTURES[0],
        }
    }

    /// The successes that this caller may rest on, newest first. The registries themselves check
    /// the age of every token, so none of these rests on a password that is older than that.
    fn proofs<'a>(
        &'a self,
        subject: &'a Subject,
        held: &'a HashSet<Login>,
        max_age: Duration,
        is_stale: bool,
    ) -> impl Iterator<Item = &'a Success> {
        let (ledger, key) = (&self.world.ledger, (self.terms.repository, subject.clone()));
        let invalidated = self.last_invalidation(subject, is_stale);
        let oldest = (self.started - max_age).max(invalidated.map_or(self.world.began, |it| it.at));
        let refusals = ledger.final_refusals.get(&key).map_or(&[][..], Vec::as_slice);
        let is_withdrawn = move |success: &Success| {
            let mut later =
                refusals.iter().rev().take_while(|refusal| refusal.decided > success.at);
            later.any(|refusal| self.withdraws(refusal, success))
        };
        let successes = ledger.successes.get(&key).into_iter().flatten().rev();
        successes
            .take_while(move |success| success.at >= oldest)
            .filter(|success| success.login.is_none_or(|login| held.contains(&login)))
            .filter(move |success| !is_withdrawn(success))
    }

    /// The logins that the caller had during the call, or at most `lag` before it.
    fn held(&self, lag: Duration) -> HashSet<Login> {
        match &self.terms.caller {
            Caller::Nobody => HashSet::new(),
            Caller::Inline(logins) => logins.iter().copied().collect(),
            Caller::Pod { namespace, secrets } => {
                let mut held = self.world.cluster.ever_held(namespace, secrets, self.started - lag);
                held.extend((*namespace == CLOUD_NAMESPACE).then_some(CLOUD));
                held
            }
        }
    }

    fn api_server_was_down(&self, within: Duration) -> bool {
        self.world.cluster.last_outage.is_some_and(|at| at >= self.started - within)
    }

    fn report(&mut self, fault: &str, evidence: &dyn std::fmt::Debug) {
        let Self { process, call, terms, started, .. } = self;
        let (from, to) = (*started - self.world.began, self.world.began.elapsed());
        let violation = format!(
            "{call} to process {process} from {from:?} to {to:?}: {fault}\n{terms:?}\n{evidence:?}"
        );
        self.world.ledger.violations.push(violation);
    }
}
