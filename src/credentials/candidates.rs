//! What one scope may try for one subject, in order.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{Access, Credential, Keyring, Material, Origin, Subject};
use crate::image::{Endpoint, Failure, Reason, Repository, Selector};

const MAX_CANDIDATES: usize = 128;

/// Comes from one keyring, and cannot be extended, joined or collected into. So two workloads'
/// credentials never meet in one look-up.
#[derive(Clone, Debug)]
pub struct Candidates {
    keyring: Keyring,
    accesses: SmallVec<[Access; 2]>,
}

/// Which half of a pull the candidates are for.
#[derive(Clone, Debug)]
pub enum Step {
    Resolve,
    /// Content by digest. `resolved_by` is the login that named it, if that is known.
    Fetch {
        resolved_by: Option<Arc<Origin>>,
    },
}

impl Candidates {
    /// Each endpoint in turn, and at each the kubelet's order. Where mirrors take the image's
    /// logins, each login has its turn at every endpoint, as the kubelet makes one pull with each.
    pub fn new(
        keyring: Keyring,
        endpoints: &[Arc<Endpoint>],
        repository: &Repository,
        subject: &Subject,
        step: &Step,
    ) -> Result<Self, Failure> {
        let (mut accesses, tenant) = (SmallVec::<[Access; 2]>::new(), keyring.owner().tenant());
        for (position, endpoint) in endpoints.iter().enumerate() {
            let withheld = keyring.owner().is_stranger() && endpoint.carries_credentials();
            let serves = match step {
                Step::Resolve => resolves(endpoint, subject, position + 1 == endpoints.len()),
                Step::Fetch { .. } => endpoint.is_fetched_from(),
            };
            if withheld || !serves {
                continue;
            }
            let credentials = keyring.credentials(&endpoint.login_name(repository));
            if credentials.len() > MAX_CANDIDATES {
                return Err(Reason::TooLarge.because(format!(
                    "more than the limit of {MAX_CANDIDATES} credentials match {repository}"
                )));
            }
            let any_matched = !credentials.is_empty();
            let any_held = credentials.iter().any(|c| matches!(c.material(), Material::Held(_)));
            let access = |credential, is_last_resort| {
                Access::new(endpoint, repository, subject, credential, is_last_resort, tenant)
            };
            accesses.extend(credentials.into_iter().map(|credential| access(credential, false)));
            if !any_held {
                accesses.push(access(keyring.anonymous(), any_matched));
            }
        }
        if accesses.is_empty() {
            return Err(Reason::RegistryNotAllowed.because(format!(
                "--hosts-dir leaves this call no endpoint for {}: none has the capability, or each holds \
                 the daemon's credentials and the call names no namespace",
                repository.registry()
            )));
        }
        if endpoints.len() > 1 && endpoints.iter().all(|endpoint| endpoint.takes_image_logins) {
            one_pull_for_each_login(&mut accesses, step);
        }
        Ok(Self { keyring, accesses })
    }

    /// What this keyring holds for `name`, a `host/path`, to be described. None of it is tried.
    pub fn logins(&self, name: &str) -> SmallVec<[Arc<Credential>; 2]> {
        self.keyring.credentials(name)
    }

    /// The same candidates in another order. Equals keep theirs.
    pub fn sorted_by_key<K: Ord>(&self, key: impl FnMut(&Access) -> K) -> Self {
        let mut sorted = self.clone();
        sorted.accesses.sort_by_cached_key(key);
        sorted
    }

    pub fn iter(&self) -> std::slice::Iter<'_, Access> {
        self.accesses.iter()
    }

    pub fn keyring(&self) -> &Keyring {
        &self.keyring
    }
}

/// A pull whose login could not resolve the name never gets as far as fetching.
fn one_pull_for_each_login(accesses: &mut SmallVec<[Access; 2]>, step: &Step) {
    let login = |access: &Access| access.credential().fingerprint();
    let order: SmallVec<[_; 4]> = accesses.iter().map(login).collect();
    let turn = |access: &Access| order.iter().position(|other| *other == login(access));
    accesses.sort_by_key(turn);
    if let Step::Fetch { resolved_by: Some(origin) } = step {
        let first = accesses.iter().find(|it| it.credential().origin == *origin).and_then(turn);
        accesses.retain(|access| turn(access) >= first);
    }
}

fn resolves(endpoint: &Endpoint, subject: &Subject, is_upstream: bool) -> bool {
    let can = endpoint.capabilities;
    match subject {
        Subject::Manifest(Selector::Tag(_)) => can.resolve && can.pull,
        Subject::Manifest(Selector::Digest(_)) => can.pull,
        // A mirror lists only what it happens to hold, and a list must be complete.
        Subject::Tags => is_upstream,
        Subject::Referrers(_) => can.referrers || is_upstream,
    }
}
