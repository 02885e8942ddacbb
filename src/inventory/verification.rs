//! What the trust policy makes of a binding, as warming last found.

use super::{entry::Status, runnable::Runnable};
use crate::{
    cluster::Binding,
    image::{Failure, Reason},
    resolver::{Answered, parse_image},
    signatures::Verification,
    warming::{JobKey, Outcome, Warmer},
};

/// `None` without a trust policy. A job's finding is remembered, so it is told only of the digest
/// that the workload's own credentials read now.
pub fn status(
    warmer: &Warmer,
    binding: &Binding,
    image: &Status<Answered<Runnable>>,
) -> Option<Status<Verification>> {
    let policy = warmer.reader().trust_policy()?;
    let unread = |failure: &Failure| {
        Status::Read(match parse_image(&binding.slot().image) {
            Ok(name) => {
                policy.verify_unread(name.repository(), Some(&binding.scope().namespace), failure)
            }
            Err(invalid) => Verification::Failed(invalid),
        })
    };
    let job = warmer.jobs().get(&JobKey::pull(binding).verify());
    let outcome = job.as_ref().map(|job| job.outcome()).unwrap_or_default();
    Some(match (outcome, image) {
        (Outcome::Failing { failure, .. }, _) => unread(&failure),
        (_, Status::Failing(failure)) if !was_served(failure) => unread(failure),
        (Outcome::Judged(judged), Status::Read(read))
            if read.value.digest.as_ref().is_some_and(|digest| *digest != judged.0) =>
        {
            job.iter().for_each(|job| warmer.jobs().recheck(job));
            Status::Pending
        }
        (Outcome::Judged(judged), Status::Read(_) | Status::Failing(_)) => {
            Status::Read(judged.1.clone())
        }
        _ if warmer.is_running() => Status::Pending,
        _ => unread(&Reason::InvalidRequest.because(
            "this daemon verifies no workload's image, since it does not warm (--no-warm)",
        )),
    })
}

/// Whether the registry gave the image, and only the pod cannot run it.
fn was_served(failure: &Failure) -> bool {
    matches!(failure.reason, Reason::NotAnImage | Reason::PlatformNotFound | Reason::RunsAsRoot)
}
