//! "Why can't it read my image?"

use std::{sync::Arc, time::Duration};

use super::{Request, Resolver, attempt::Setback, failures::Failures, query::WhichDigest};
use crate::{
    credentials::{Access, Reading, Subject},
    model::{Failure, ImageRef, Reason},
    support::by,
};

pub struct Explanation {
    /// In the kubelet's order. The outcome is `None` for a candidate that was not tried.
    pub attempts: Vec<(Access, Option<Result<(), Failure>>)>,
    pub warnings: Vec<String>,
}

impl Resolver {
    /// Asks the registry anew with each candidate until one is accepted. No pull is spent.
    pub async fn explain(
        self: &Arc<Self>,
        request: &Request,
        image: &ImageRef,
        dry_run: bool,
    ) -> Result<Explanation, Failure> {
        let (repository, subject) =
            (image.repository(), Subject::Manifest(image.selector().clone()));
        let candidates = self.candidates(request, repository, &subject, Reading::Again).await?;
        let mut warnings = candidates.keyring().near_misses(repository);
        warnings.extend_from_slice(&candidates.keyring().warnings);
        if self.is_static(request, image) {
            warnings
                .push("a static entry answers for this image, unless max_age is zero".to_owned());
        }
        let _pass = self.limiter.admit(request, repository.registry())?;
        let request = request.clone().with_max_age(Duration::ZERO);
        let (mut attempts, mut failures, mut is_done) = (Vec::new(), Failures::default(), dry_run);
        for access in candidates.iter().cloned() {
            if is_done || !failures.calls_for(&access) {
                // Whether a last resort would be tried depends on what the providers give.
                if dry_run || !access.is_last_resort() {
                    attempts.push((access, None));
                }
                continue;
            }
            let outcome =
                match by(request.deadline, self.attempt(&request, &access, &WhichDigest)).await {
                    Some(Ok(_)) => Ok(()),
                    Some(Err(Setback::Final(failure))) => Err(failure),
                    Some(Err(Setback::Candidate(error))) => {
                        let failure = Failure::from(&error);
                        failures.push(access.clone(), error);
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
        Ok(Explanation { attempts, warnings })
    }
}
