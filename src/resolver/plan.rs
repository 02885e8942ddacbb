//! Which hosts a look-up asks, with which credentials, and in how many steps.

use std::{borrow::Cow, sync::Arc};

use super::{Answered, Provenance, Request};
use crate::{
    credentials::{Candidates, Keyring, Keyrings, Reading, Step, Subject},
    image::{Digest, Endpoint, Failure, Reason, Repository, Selector},
    registry::PullRoute,
    support::by,
};

/// One subject, and one scope's candidates for it.
///
/// Among mirrors, containerd pulls in two steps: one host says which digest a tag names, and then
/// each is asked for that digest. Such a plan is for the first step. Whoever follows a plan asks it for
/// its [`ContentStep`], and so need not know which kind it is. Its endpoints stay the same throughout, even if `--hosts-dir` changes meanwhile.
#[derive(Clone)]
pub(super) struct Plan {
    pub target: Target,
    pub candidates: Candidates,
    /// Whether `candidates` only name the digest, whose content may come from another host.
    has_second_step: bool,
}

/// The step that reads content: a plan's only step, or its second.
pub(super) struct ContentStep<'a> {
    pub plan: Cow<'a, Plan>,
    pub request: Cow<'a, Request>,
    /// How an earlier step learnt the digest.
    pub named: Option<Provenance>,
}

impl ContentStep<'_> {
    /// The whole look-up's answer, given this step's.
    pub fn finish<T>(self, read: Answered<T>, is_partial: fn(&T) -> bool) -> Answered<T> {
        match self.named {
            Some(named) => read.vouched_for_by(named, is_partial),
            None => read,
        }
    }
}

/// What is asked for, and by which route.
#[derive(Clone)]
pub(super) struct Target {
    pub route: PullRoute,
    pub repository: Repository,
    subject: Subject,
    step: Step,
}

impl Target {
    pub fn new(route: PullRoute, repository: &Repository, subject: Subject) -> Self {
        let step = Step::Resolve { failed_pulls: 0 };
        Self { route, repository: repository.clone(), subject, step }
    }

    pub fn at_only(&self, endpoint: &Arc<Endpoint>) -> Self {
        let route = PullRoute { endpoints: [endpoint.clone()].into(), ..self.route.clone() };
        Self { route, ..self.clone() }
    }

    fn candidates(&self, keyring: Keyring) -> Result<Candidates, Failure> {
        Candidates::new(keyring, &self.route.endpoints, &self.repository, &self.subject, &self.step)
    }

    /// Whether the host that resolves the name may not be the one that serves its content.
    fn may_change_hosts(&self) -> bool {
        let mut sources = self.route.endpoints.iter().filter(|endpoint| endpoint.is_fetched_from());
        match self.subject {
            _ if self.route.stays_at_first_endpoint => false,
            Subject::Manifest(Selector::Tag(_)) => sources.count() > 1,
            Subject::Manifest(Selector::Digest(_)) => sources.any(|it| !it.capabilities.pull),
            Subject::Tags | Subject::Referrers(_) | Subject::Detached(_) | Subject::Layer(_) => {
                false
            }
        }
    }
}

impl Plan {
    pub fn new(target: Target, keyring: Keyring, reads_content: bool) -> Result<Self, Failure> {
        let candidates = target.candidates(keyring)?;
        let has_second_step = reads_content && target.may_change_hosts();
        Ok(Self { target, candidates, has_second_step })
    }

    /// The plan without its first login, if `failure` ends only one pull and the kubelet has another
    /// login. That may be let in at another host, whose tag names another image.
    pub fn next_pull(&self, failure: &Failure) -> Option<Self> {
        let Target { route, subject, step: Step::Resolve { failed_pulls }, .. } = &self.target
        else {
            return None;
        };
        let fails_pull = match failure.reason {
            Reason::PlatformNotFound => true,
            // containerd pulls much that it then cannot run.
            Reason::NotAnImage => route.stays_at_first_endpoint,
            _ => false,
        };
        let is_tag = matches!(subject, Subject::Manifest(Selector::Tag(_)));
        if !fails_pull || !is_tag || !self.candidates.has_further_pull() {
            return None;
        }
        let mut next = self.clone();
        next.target.step = Step::Resolve { failed_pulls: failed_pulls + 1 };
        next.update(self.candidates.keyring().clone()).ok()?;
        Some(next)
    }

    /// Takes a keyring that was read again.
    pub fn update(&mut self, keyring: Keyring) -> Result<(), Failure> {
        self.candidates = self.target.candidates(keyring)?;
        Ok(())
    }

    /// `name` says which digest the subject names. It is called only if that is a step of its own.
    pub fn content_step<'a>(
        &'a self,
        request: &'a Request,
        name: impl FnOnce() -> Option<Answered<Digest>>,
    ) -> Option<ContentStep<'a>> {
        let named = if self.has_second_step { Some(name()?) } else { None };
        self.step_after(request, named).ok()
    }

    /// The same where naming the digest may have to wait.
    pub async fn await_content_step<'a, E: From<Failure>>(
        &'a self,
        request: &'a Request,
        name: impl Future<Output = Result<Answered<Digest>, E>>,
    ) -> Result<ContentStep<'a>, E> {
        let named = if self.has_second_step { Some(name.await?) } else { None };
        Ok(self.step_after(request, named)?)
    }

    /// For fetching, which leaves out the logins that a node would not get that far with.
    pub fn resume_at(&mut self, named: &Provenance, keyring: Keyring) -> Result<(), Failure> {
        self.target.step = Step::Fetch { resolved_by: Some(named.origin.clone()) };
        self.update(keyring)
    }

    /// What was passed over, such as a missing Secret or an unknown key in a node's file.
    pub fn warnings(&self) -> Vec<String> {
        [&*self.candidates.keyring().warnings, &*self.target.route.unfollowed].concat()
    }

    /// Each host needs a grant of its own for the digest, so that what one lets a credential read is
    /// never kept under another.
    fn step_after<'a>(
        &'a self,
        request: &'a Request,
        named: Option<Answered<Digest>>,
    ) -> Result<ContentStep<'a>, Failure> {
        let Some(Answered { value: digest, provenance }) = named else {
            return Ok(ContentStep {
                plan: Cow::Borrowed(self),
                request: Cow::Borrowed(request),
                named: None,
            });
        };
        let subject = Subject::Manifest(Selector::Digest(digest));
        let target =
            Target { subject, step: Step::Fetch { resolved_by: None }, ..self.target.clone() };
        Ok(ContentStep {
            plan: Cow::Owned(Self::new(target, self.candidates.keyring().clone(), false)?),
            request: Cow::Owned(request.of_any_age()),
            named: Some(provenance),
        })
    }
}

/// The request's keyring, if it can be had before the deadline.
pub(super) async fn read_keyring(
    keyrings: &Keyrings,
    request: &Request,
    reading: Reading,
) -> Result<Keyring, Failure> {
    by(request.deadline, keyrings.of(&request.scope, reading))
        .await
        .unwrap_or_else(|| Err(keyrings.lateness()))
}
