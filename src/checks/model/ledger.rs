//! What the registries saw and said, in the simulation's own terms.

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use tokio::time::Instant;

use super::{
    catalog::Repository,
    process::ProcessId,
    settings::{Host, Login},
};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Subject {
    Tag(String),
    Digest(String),
    TagList,
    Referrers(String),
    Blob(String),
}

impl Subject {
    pub fn manifest(name: &str) -> Self {
        if name.starts_with("sha256:") { Self::Digest(name.into()) } else { Self::Tag(name.into()) }
    }
}

/// A registry's yes.
#[derive(Clone, Debug)]
pub struct Success {
    pub process: ProcessId,
    pub at: Instant,
    pub host: Host,
    /// `None` is anonymous.
    pub login: Option<Login>,
    /// How long before this the password was last checked.
    pub token_age: Duration,
    /// The digest, the tags or the referrers' digests.
    pub values: Vec<String>,
}

/// A no that leaves the daemon nothing more to try with that login.
pub struct FinalRefusal {
    pub process: ProcessId,
    pub login: Login,
    pub decided: Instant,
    pub delivered: Instant,
}

/// An announced push, of one tag or of the whole repository.
pub struct Invalidation {
    pub process: ProcessId,
    /// Otherwise it is a call of `Invalidate`.
    pub is_push_event: bool,
    pub repository: Repository,
    pub tag: Option<String>,
    pub at: Instant,
}

#[derive(Default)]
pub struct Ledger {
    pub successes: HashMap<(Repository, Subject), Vec<Success>>,
    pub final_refusals: HashMap<(Repository, Subject), Vec<FinalRefusal>>,
    /// When each login was last told no in any way.
    pub last_denial: HashMap<(Repository, Login), Instant>,
    pub invalidations: Vec<Invalidation>,
    /// When a daemon last met an outage at each host.
    pub last_outage_at: HashMap<Host, Instant>,
    /// When one last met an outage of the API server that keeps it from any registry.
    pub last_outage: Option<Instant>,
    pub violations: Vec<String>,
    pub tally: BTreeMap<String, u64>,
}

impl Ledger {
    pub fn count(&mut self, event: impl Into<String>) {
        *self.tally.entry(event.into()).or_default() += 1;
    }
}
