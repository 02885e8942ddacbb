//! What a look-up asks for, and of which endpoints.

use super::{Request, Resolver};
use crate::{
    credentials::{Candidates, Reading, Subject},
    model::{Digest, Failure, Reason, Repository, Selector},
    registry::Endpoints,
    support::by,
};

/// Its endpoints stay the same through a look-up, even if `--hosts-dir` changes meanwhile.
#[derive(Clone)]
pub(super) struct Target {
    pub endpoints: Endpoints,
    pub repository: Repository,
    pub subject: Subject,
}

impl Target {
    /// Whether the host that resolves the tag may not be the one that serves its content.
    pub fn is_pulled_in_two_steps(&self) -> bool {
        matches!(self.subject, Subject::Manifest(Selector::Tag(_)))
            && self.endpoints.iter().filter(|endpoint| endpoint.capabilities.pull).count() > 1
    }

    pub fn pinned(&self, digest: &Digest) -> Self {
        Self { subject: Subject::Manifest(Selector::Digest(digest.clone())), ..self.clone() }
    }

    /// Where the keyring of `resolvers` may fetch `digest`. Each needs a grant of its own, so that
    /// what one host lets a credential read is never filed under another host.
    pub fn sources(&self, resolvers: &Candidates, digest: &Digest) -> Result<Candidates, Failure> {
        let subject = Subject::Manifest(Selector::Digest(digest.clone()));
        Candidates::new(resolvers.keyring().clone(), &self.endpoints, &self.repository, &subject)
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
        Ok(Target { endpoints, repository: repository.clone(), subject })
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
        Candidates::new(keyring, &target.endpoints, &target.repository, &target.subject)
    }
}
