//! Which hosts a look-up asks, with which credentials, and in how many steps.

use std::sync::Arc;

use super::{Answered, Request};
use crate::{
    credentials::{Candidates, Keyring, Keyrings, Reading, Step, Subject},
    image::{Digest, Endpoint, Failure, Reason, Repository, Selector},
    registry::Endpoints,
    support::by,
};

/// One subject, and one scope's candidates for it.
///
/// Among mirrors, containerd pulls in two steps: one host says which digest a tag names, and then
/// each is asked for that digest. Such a plan is for the first step, and [`Plan::second_step`]
/// gives the other. Its endpoints stay the same throughout, even if `--hosts-dir` changes meanwhile.
#[derive(Clone)]
pub(super) struct Plan {
    pub target: Target,
    pub candidates: Candidates,
    /// Whether `candidates` only name the digest, whose content may come from another host.
    pub has_second_step: bool,
}

/// What is asked for, and of which endpoints.
#[derive(Clone)]
pub(super) struct Target {
    pub endpoints: Endpoints,
    pub repository: Repository,
    subject: Subject,
    step: Step,
}

impl Target {
    pub fn new(endpoints: Endpoints, repository: &Repository, subject: Subject) -> Self {
        Self { endpoints, repository: repository.clone(), subject, step: Step::Resolve }
    }

    pub fn at_only(&self, endpoint: &Arc<Endpoint>) -> Self {
        Self { endpoints: [endpoint.clone()].into(), ..self.clone() }
    }

    fn candidates(&self, keyring: Keyring) -> Result<Candidates, Failure> {
        Candidates::new(keyring, &self.endpoints, &self.repository, &self.subject, &self.step)
    }

    /// Whether the host that resolves the name may not be the one that serves its content.
    fn may_change_hosts(&self) -> bool {
        let mut sources = self.endpoints.iter().filter(|endpoint| endpoint.is_fetched_from());
        match self.subject {
            Subject::Manifest(Selector::Tag(_)) => sources.count() > 1,
            Subject::Manifest(Selector::Digest(_)) => sources.any(|it| !it.capabilities.pull),
            Subject::Tags | Subject::Referrers(_) => false,
        }
    }
}

impl Plan {
    pub fn new(target: Target, keyring: Keyring, reads_content: bool) -> Result<Self, Failure> {
        let candidates = target.candidates(keyring)?;
        let has_second_step = reads_content && target.may_change_hosts();
        Ok(Self { target, candidates, has_second_step })
    }

    /// Takes a keyring that was read again.
    pub fn update(&mut self, keyring: Keyring) -> Result<(), Failure> {
        self.candidates = self.target.candidates(keyring)?;
        Ok(())
    }

    /// Where the same keyring may hold the content of `digest`. Each host needs a grant of its own,
    /// so that what one lets a credential read is never kept under another.
    pub fn second_step(&self, digest: &Digest) -> Result<Self, Failure> {
        self.for_digest(digest, Step::Fetch { resolved_by: None })
    }

    /// The same for fetching, which leaves out the logins that a node would not get that far with.
    pub fn second_step_after(&self, resolved: &Answered<Digest>) -> Result<Self, Failure> {
        let resolved_by = Some(resolved.provenance.origin.clone());
        self.for_digest(&resolved.value, Step::Fetch { resolved_by })
    }

    /// What the keyring passed over, such as a missing Secret.
    pub fn warnings(&self) -> Vec<String> {
        self.candidates.keyring().warnings.clone()
    }

    fn for_digest(&self, digest: &Digest, step: Step) -> Result<Self, Failure> {
        let subject = Subject::Manifest(Selector::Digest(digest.clone()));
        let target = Target { subject, step, ..self.target.clone() };
        let candidates = target.candidates(self.candidates.keyring().clone())?;
        Ok(Self { target, candidates, has_second_step: false })
    }
}

/// The request's keyring, if it can be had before the deadline.
pub(super) async fn read_keyring(
    keyrings: &Keyrings,
    request: &Request,
    reading: Reading,
) -> Result<Keyring, Failure> {
    by(request.deadline, keyrings.of(&request.scope, reading)).await.unwrap_or_else(|| {
        Err(Reason::ClusterUnavailable
            .because("the API server did not answer before the call's deadline"))
    })
}
