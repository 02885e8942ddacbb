//! What a look-up asks for, and of which endpoints.

use std::sync::Arc;

use super::{Answered, Request, Resolver};
use crate::{
    credentials::{Candidates, Reading, Step, Subject},
    image::{Digest, Endpoint, Failure, Reason, Repository, Selector},
    registry::Endpoints,
    support::by,
};

/// Its endpoints stay the same through a look-up, even if `--hosts-dir` changes meanwhile.
#[derive(Clone)]
pub(super) struct Target {
    pub endpoints: Endpoints,
    pub repository: Repository,
    pub subject: Subject,
    step: Step,
}

impl Target {
    /// Whether the host that resolves the name may not be the one that serves its content.
    pub fn is_pulled_in_two_steps(&self) -> bool {
        let mut sources = self.endpoints.iter().filter(|endpoint| endpoint.is_fetched_from());
        match self.subject {
            Subject::Manifest(Selector::Tag(_)) => sources.count() > 1,
            Subject::Manifest(Selector::Digest(_)) => sources.any(|it| !it.capabilities.pull),
            Subject::Tags | Subject::Referrers(_) => false,
        }
    }

    /// The second step, once the first has come to `resolved`.
    pub fn pinned(&self, resolved: &Answered<Digest>) -> Self {
        let subject = Subject::Manifest(Selector::Digest(resolved.value.clone()));
        let step = Step::Fetch { resolved_by: Some(resolved.provenance.origin.clone()) };
        Self { subject, step, ..self.clone() }
    }

    pub fn at_only(&self, endpoint: &Arc<Endpoint>) -> Self {
        Self { endpoints: [endpoint.clone()].into(), ..self.clone() }
    }

    /// Where the keyring of `resolvers` may fetch `digest`. Each needs a grant of its own, so that
    /// what one host lets a credential read is never filed under another host.
    pub fn sources(&self, resolvers: &Candidates, digest: &Digest) -> Result<Candidates, Failure> {
        let subject = Subject::Manifest(Selector::Digest(digest.clone()));
        let (keyring, step) = (resolvers.keyring().clone(), Step::Fetch { resolved_by: None });
        Candidates::new(keyring, &self.endpoints, &self.repository, &subject, &step)
    }
}

impl Resolver {
    pub(super) fn target(
        &self,
        request: &Request,
        repository: &Repository,
        subject: Subject,
    ) -> Result<Target, Failure> {
        request.namespace().map_or(Ok(()), |namespace| self.check_namespace(namespace))?;
        let endpoints = self.client.hosts().endpoints(repository.registry())?;
        Ok(Target { endpoints, repository: repository.clone(), subject, step: Step::Resolve })
    }

    pub(super) async fn candidates(
        &self,
        request: &Request,
        target: &Target,
        reading: Reading,
    ) -> Result<Candidates, Failure> {
        let too_slow = || {
            Err(Reason::ClusterUnavailable
                .because("the API server did not answer before the call's deadline"))
        };
        let keyring = by(request.deadline, self.keyrings.of(&request.scope, reading))
            .await
            .unwrap_or_else(too_slow)?;
        Candidates::new(
            keyring,
            &target.endpoints,
            &target.repository,
            &target.subject,
            &target.step,
        )
    }
}
