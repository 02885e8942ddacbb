//! What one scope may try for one subject, in order.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{Access, Credential, DOCKER_CONFIG_SOURCE, Keyring, Material, Origin, Subject};
use crate::image::{Endpoint, Failure, MirrorLogins, Reason, Repository, Selector};

const MAX_CANDIDATES: usize = 128;

/// Comes from one keyring, and cannot be extended, joined or collected into. So two workloads'
/// credentials never meet in one look-up.
#[derive(Clone, Debug)]
pub struct Candidates {
    keyring: Keyring,
    accesses: SmallVec<[Access; 2]>,
    has_further_pull: bool,
}

/// Which half of a pull the candidates are for.
#[derive(Clone, Debug)]
pub enum Step {
    /// The pulls with the first `failed_pulls` logins are over, and their logins are left out.
    Resolve { failed_pulls: usize },
    /// Content by digest. `resolved_by` is the login that named it, if that is known.
    Fetch { resolved_by: Option<Arc<Origin>> },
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
            let repository = endpoint.qualified.as_ref().unwrap_or(repository);
            let is_upstream =
                endpoints.get(position + 1).is_none_or(|next| next.qualified != endpoint.qualified);
            let withheld = keyring.owner().is_stranger() && endpoint.carries_credentials();
            let serves = match step {
                Step::Resolve { .. } => resolves(endpoint, subject, is_upstream),
                Step::Fetch { .. } => endpoint.is_fetched_from(),
            };
            if withheld || !serves {
                continue;
            }
            let (credentials, otherwise) = logins_at(&keyring, endpoint, repository);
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
                accesses.push(access(otherwise, any_matched));
            }
        }
        if accesses.is_empty() {
            return Err(Reason::RegistryNotAllowed.because(format!(
                "--hosts-dir leaves this call no endpoint for {}: none has the capability, or each holds \
                 the daemon's credentials and the call names no namespace",
                repository.registry()
            )));
        }
        let mut has_further_pull = false;
        if endpoints.len() > 1 && endpoints.iter().all(|it| it.logins != MirrorLogins::OwnName) {
            let logins = keyring.credentials(repository.as_str());
            one_pull_for_each_login(&mut accesses, &logins, step);
            has_further_pull =
                matches!(step, Step::Resolve { failed_pulls } if failed_pulls + 1 < logins.len());
        }
        Ok(Self { keyring, accesses, has_further_pull })
    }

    /// Whether the kubelet has another login after the first of these, which may lead to another host.
    pub fn has_further_pull(&self) -> bool {
        self.has_further_pull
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

/// The logins that reach `endpoint` from the kubelet, and what is presented when there is none.
fn logins_at(
    keyring: &Keyring,
    endpoint: &Endpoint,
    repository: &Repository,
) -> (SmallVec<[Arc<Credential>; 2]>, Arc<Credential>) {
    let mut offered = match endpoint.logins {
        MirrorLogins::Node => SmallVec::new(),
        _ => keyring.credentials(&endpoint.login_name(repository)),
    };
    let is_renamed = endpoint.authority.is_some() || endpoint.path.is_some();
    let of_node = match endpoint.logins {
        MirrorLogins::Node => keyring.node_login(&endpoint.own_name(repository)),
        MirrorLogins::Image if is_renamed => keyring.node_login(&endpoint.own_name(repository)),
        MirrorLogins::Image | MirrorLogins::OwnName => None,
    };
    // Logins by host, as in k3s's `registries.yaml`, are the runtime's and not the kubelet's.
    if of_node.is_some() && endpoint.mirror(repository.registry()).is_some() {
        offered.retain(|login| !is_nodes(login));
    }
    (offered, of_node.unwrap_or_else(|| keyring.anonymous()))
}

fn is_nodes(login: &Credential) -> bool {
    login.origin.kind == DOCKER_CONFIG_SOURCE
}

/// Orders by the pull that reaches each access first. One whose login could not resolve the name
/// never gets as far as fetching.
fn one_pull_for_each_login(
    accesses: &mut SmallVec<[Access; 2]>,
    logins: &[Arc<Credential>],
    step: &Step,
) {
    let first_pull = if let Step::Resolve { failed_pulls } = step { *failed_pulls } else { 0 };
    let pull = |access: &Access| {
        if access.endpoint().logins == MirrorLogins::Node {
            return first_pull;
        }
        let own = access.credential().fingerprint();
        let position = logins.iter().position(|login| login.fingerprint() == own);
        position.or_else(|| logins.iter().position(|login| is_nodes(login))).unwrap_or(logins.len())
    };
    accesses.retain(|access| pull(access) >= first_pull);
    accesses.sort_by_key(pull);
    if let Step::Fetch { resolved_by: Some(origin) } = step {
        let first = accesses.iter().find(|it| it.credential().origin == *origin).map_or(0, pull);
        accesses.retain(|access| pull(access) >= first);
    }
}

fn resolves(endpoint: &Endpoint, subject: &Subject, is_upstream: bool) -> bool {
    let can = endpoint.capabilities;
    match subject {
        Subject::Manifest(Selector::Tag(_)) => can.resolve && can.pull,
        Subject::Manifest(Selector::Digest(_)) | Subject::Layer(_) => can.pull,
        // A mirror lists only what it happens to hold, and a list must be complete.
        Subject::Tags => is_upstream,
        Subject::Referrers(_) | Subject::Detached(_) => can.referrers || is_upstream,
    }
}
