//! "Why can't it read my image?"

use std::time::Duration;

use super::{
    Request, Resolver,
    attempt::AttemptError,
    failures::{Failures, ONLY_NODE_LOGIN},
    plan::{Plan, read_keyring},
    query::DigestQuery,
};
use crate::{
    credentials::{Access, Candidates, Reading, Subject},
    image::{Endpoint, Failure, ImageRef, MirrorLogins, Reason, Repository},
    registry::RetryPolicy,
    support::by,
};

/// For one mirror.
const MAX_NOTES: usize = 4;

/// `None` for a candidate that was not tried.
pub(super) type Outcome = Option<Result<(), Failure>>;

/// What came of each credential for one reference.
pub struct Explanation {
    /// In the kubelet's order.
    pub attempts: Vec<(Access, Outcome)>,
    pub warnings: Vec<String>,
    /// For the operator: where the other value of `--mirror-credentials` would have mattered.
    pub mirror_notes: Vec<String>,
}

impl Resolver {
    /// What is wrong with a pod's pull secrets that its author can mend. Asks no registry.
    pub async fn pull_secret_faults(&self, request: &Request) -> Vec<String> {
        let keyring = read_keyring(&self.keyrings, request, Reading::Reuse).await;
        keyring.map(|keyring| keyring.faults).unwrap_or_default()
    }
}

/// Asks the registry anew with each candidate until one is accepted. No pull is spent.
pub async fn explain(
    resolver: &Resolver,
    request: &Request,
    image: &ImageRef,
    dry_run: bool,
) -> Result<Explanation, Failure> {
    let (repository, subject) = (image.repository(), Subject::Manifest(image.selector().clone()));
    let target = resolver.target(request, repository, subject)?;
    let keyring = read_keyring(&resolver.keyrings, request, Reading::Again).await?;
    let Plan { target, candidates, .. } = Plan::new(target, keyring, false)?;
    let mut warnings = candidates.keyring().near_misses(repository);
    warnings.extend(resolver.keyrings.hints(candidates.keyring(), repository).await);
    warnings.extend_from_slice(&candidates.keyring().warnings);
    warnings.extend(candidates.keyring().withheld(repository));
    warnings.extend_from_slice(&target.route.unfollowed);
    warnings.extend_from_slice(&target.route.unasked);
    for endpoint in target.route.endpoints.iter() {
        let name = endpoint.own_name(endpoint.qualified.as_ref().unwrap_or(repository));
        if endpoint.logins == MirrorLogins::Node {
            warnings.push(format!("a node asks for {name}; {ONLY_NODE_LOGIN}"));
        }
    }
    if resolver.static_image(request, image).is_some() {
        warnings.push("a static entry answers for this image, unless max_age is zero".to_owned());
    }
    let anew = request.clone().with_max_age(Duration::ZERO);
    let attempts = try_in_turn(resolver, &anew, image, &candidates, dry_run).await?;
    let mut mirror_notes = Vec::new();
    // The flag has no say over CRI-O's mirrors.
    for endpoint in
        target.route.endpoints.iter().filter(|it| it.capabilities.pull && !it.omits_origin)
    {
        mirror_notes.extend(other_setting(&candidates, endpoint, repository, &attempts));
    }
    Ok(Explanation { attempts, warnings, mirror_notes })
}

/// Each candidate, as far as the first that is accepted.
pub(super) async fn try_in_turn(
    resolver: &Resolver,
    request: &Request,
    image: &ImageRef,
    candidates: &Candidates,
    dry_run: bool,
) -> Result<Vec<(Access, Outcome)>, Failure> {
    let _permit =
        resolver.misses.attempts.flights().admit(request, image.repository().registry())?;
    let (mut attempts, mut failures, mut is_done) = (Vec::new(), Failures::default(), dry_run);
    for access in candidates.iter().cloned() {
        if is_done || !failures.calls_for(&access) {
            // Whether a last resort would be tried depends on what the providers give.
            if dry_run || !access.is_last_resort() {
                attempts.push((access, None));
            }
            continue;
        }
        let outcome = match by(
            request.deadline,
            resolver.misses.attempts.attempt(request, &access, &DigestQuery, RetryPolicy::Never),
        )
        .await
        {
            Some(Ok(_)) => Ok(()),
            Some(Err(AttemptError::Final(failure))) => Err(failure),
            Some(Err(AttemptError::Candidate(error))) => {
                let failure = Failure::from(&error);
                failures.push(access.clone(), error, RetryPolicy::Never);
                Err(failure)
            }
            None => {
                is_done = true;
                Err(Reason::RegistryUnavailable
                    .because("no answer came before the call's deadline"))
            }
        };
        is_done |= outcome.is_ok();
        attempts.push((access, Some(outcome)));
    }
    Ok(attempts)
}

/// Where the other value of `--mirror-credentials` would have changed what `endpoint` answered.
fn other_setting(
    candidates: &Candidates,
    endpoint: &Endpoint,
    repository: &Repository,
    attempts: &[(Access, Outcome)],
) -> Vec<String> {
    let Some(mirror) = endpoint.mirror(repository.registry()) else { return Vec::new() };
    let (other, logins_for) = match endpoint.takes_image_logins() {
        true => ("--mirror-credentials=host, unlike a node,", endpoint.own_name(repository)),
        false => ("--mirror-credentials=image, like a node,", repository.as_str().into()),
    };
    let (offered, otherwise) =
        (candidates.logins(&endpoint.login_name(repository)), candidates.logins(&logins_for));
    let here = || attempts.iter().filter(|(access, _)| access.mirror() == Some(mirror));
    let was_refused = |outcome: &Outcome| matches!(outcome, Some(Err(failure)) if failure.reason == Reason::CredentialsRejected);
    let accepted = here().find(|(_, outcome)| matches!(outcome, Some(Ok(()))));
    let is_dry_run = attempts.iter().all(|(_, outcome)| outcome.is_none());
    let wants_more = accepted.is_none() && here().any(|(_, outcome)| was_refused(outcome));

    let mut notes = Vec::new();
    for login in &otherwise {
        if (wants_more || is_dry_run)
            && offered.iter().all(|it| it.fingerprint() != login.fingerprint())
        {
            notes.push(format!("{other} would offer {} to the mirror {mirror}", login.origin));
        }
    }
    for login in &offered {
        let was_used = accepted
            .is_some_and(|(access, _)| access.credential().fingerprint() == login.fingerprint());
        if (was_used || is_dry_run)
            && otherwise.iter().all(|it| it.fingerprint() != login.fingerprint())
        {
            notes.push(format!("{other} would not offer {} to the mirror {mirror}", login.origin));
        }
    }
    notes.truncate(MAX_NOTES);
    let would_share_headers = !endpoint.takes_image_logins() && !endpoint.is_default;
    if wants_more && would_share_headers && !endpoint.headers.is_empty() {
        notes.push(format!(
            "{other} would send the headers of {mirror} to its token service on any host"
        ));
    }
    notes
}
