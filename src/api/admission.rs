//! Admission: reads what a change to a pod needs judged, and has `admission` decide.

use super::{Api, Call, pod::PodCall, report};
use crate::{
    admission::{Change, Decision, MAX_REFUSALS, Review, Rules},
    image::{Failure, Reason},
    metrics::{self, Rpc},
    resolver::{
        self, Request, parse_image,
        pod::{PodOptions, PodResolution},
    },
};

impl Api {
    /// Fails only if the request is malformed, or its caller may not name the namespace.
    pub async fn admit_pod(
        &self,
        call: &Call,
        rules: Rules,
        change: Change<'_>,
    ) -> Result<Decision, Failure> {
        let failure = match self.decide(call, rules, &change).await {
            Ok(decision) => {
                metrics::http::admission(decision.outcome());
                return Ok(decision);
            }
            Err(failure) => failure,
        };
        let is_served = self.resolver.check_namespace(change.namespace).is_ok();
        match failure.reason {
            Reason::InvalidRequest | Reason::CallerUnknown => Err(failure),
            Reason::NamespaceNotAllowed if is_served => Err(failure),
            _ => Ok(Decision::for_unread_pod(rules, &failure)),
        }
    }

    async fn decide(
        &self,
        call: &Call,
        rules: Rules,
        change: &Change<'_>,
    ) -> Result<Decision, Failure> {
        let Some(review) = Review::of(rules, change)? else { return Ok(Decision::new(rules)) };
        let question = PodCall {
            call,
            rpc: Rpc::Admission,
            namespace: change.namespace,
            is_update: change.old.is_some(),
            freshness: None,
            options: PodOptions {
                digests_only: false,
                // A pin lasts for the pod's life, so it must not be that of a tag which has moved.
                revalidates_tags: true,
                checks_digests: rules.pullable,
                is_for_pinning: true,
            },
        };
        let resolve = self.resolve_images(&question, review.pod(), |image| review.is_judged(image));
        let (request, mut resolution) = resolve.await?;
        resolution.failures_mut().for_each(|(_, failure)| report(failure));
        if rules.pullable {
            self.add_hints(&request, &mut resolution).await;
        }
        Ok(review.decide(&resolution))
    }

    /// Adds what `Explain` would say of each refusal, such as a Secret whose key nearly matches.
    async fn add_hints(&self, request: &Request, resolution: &mut PodResolution<'_>) {
        let mut refusals: Vec<_> = resolution.failures_mut().collect();
        refusals.retain(|(_, failure)| {
            matches!(failure.reason, Reason::CredentialsRejected | Reason::ImageNotFound)
        });
        refusals.truncate(MAX_REFUSALS);
        for (image, failure) in refusals {
            let Ok(image) = parse_image(image) else { continue };
            let Ok(explanation) = resolver::explain(&self.resolver, request, &image, true).await
            else {
                continue;
            };
            for hint in explanation.warnings {
                if !failure.message.contains(&hint) {
                    failure.message = format!("{failure}; {hint}");
                }
            }
        }
    }
}
