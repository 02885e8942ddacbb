//! Admission: reads what a change to a pod needs judged, and has `admission` decide.

use super::{Api, Call, pod::PodCall, report};
use crate::{
    admission::{
        Change, Decision, Facts, MAX_REFUSALS, ObjectKind, PodPart, Review, Rules, Sealer, Webhook,
        lost_affinity,
    },
    image::{Failure, Reason},
    metrics::{self, Rpc},
    proto,
    resolver::{
        self, Request, parse_image,
        pod::{PodOptions, PodResolution},
    },
    support::{excerpt, printable},
};

impl Api {
    /// [`Api::admit_pod`] with facts: `/mutate` writes and seals them, and `/validate` checks the seal.
    pub async fn admit_with_facts(
        &self,
        call: &Call,
        rules: &Rules,
        webhook: Webhook,
        change: Change<'_>,
        sealer: &Sealer,
    ) -> Result<Decision, Failure> {
        // A pod that cannot be parsed is left to `admit_pod`, which says why.
        let is_sealable = change.kind == ObjectKind::Pod
            && matches!(webhook, Webhook::Mutate | Webhook::Validate)
            && call.reserve_json(change.object).await.is_ok()
            && call.reserve_json(change.old.unwrap_or_default()).await.is_ok();
        if is_sealable
            && webhook == Webhook::Validate
            && !sealer.keys.is_empty()
            && let Some(failure) =
                sealer.check(&change).ok().and_then(|sealed| sealed.refusal(false))
        {
            let mut decision = Decision::new(webhook, change.kind);
            decision.refuse(PodPart::of_pod([]), failure, false);
            record(webhook, &change, &decision);
            return Ok(decision);
        }
        let mut decision = self.admit_pod(call, rules, webhook, change).await?;
        if is_sealable && webhook == Webhook::Mutate {
            let facts = std::mem::take(&mut decision.facts);
            let stamp = sealer.stamp(&change, &decision.patch, facts);
            decision.patch.extend(stamp.unwrap_or_default());
        }
        Ok(decision)
    }

    /// Fails only if the request is malformed, or its caller may not name the namespace.
    pub async fn admit_pod(
        &self,
        call: &Call,
        rules: &Rules,
        webhook: Webhook,
        change: Change<'_>,
    ) -> Result<Decision, Failure> {
        let reserved = async {
            call.reserve_json(change.object).await?;
            call.reserve_json(change.old.unwrap_or_default()).await
        };
        if let Err(failure) = reserved.await {
            return self.admit_unparsed(rules, webhook, change, failure);
        }
        let mut decision = match Review::of(rules, webhook, &change) {
            Ok(Some(mut review)) => match self
                .decide(call, rules, webhook, &change, &mut review)
                .await
            {
                Ok(decision) => decision,
                Err(failure) if self.is_callers_fault(&failure, &change) => return Err(failure),
                Err(failure) => review.decide_unread(&failure),
            },
            Ok(None) => Decision::new(webhook, change.kind),
            Err(failure) if failure.reason != Reason::InvalidRequest => {
                Decision::for_unread(rules, webhook, change.kind, &failure)
            }
            // A later webhook may yet complete the pod, and a workload may be of any shape.
            Err(_) if !webhook.judges() || change.kind == ObjectKind::Template => {
                return Ok(Decision::new(webhook, change.kind));
            }
            Err(failure) => return Err(failure),
        };
        if webhook.patches() && rules.platforms {
            decision.patch.extend(lost_affinity(&change)?);
        }
        record(webhook, &change, &decision);
        Ok(decision)
    }

    /// The decision on an object that has too many values to be parsed.
    fn admit_unparsed(
        &self,
        rules: &Rules,
        webhook: Webhook,
        change: Change<'_>,
        failure: Failure,
    ) -> Result<Decision, Failure> {
        if !matches!(failure.reason, Reason::TooLarge | Reason::Overloaded) {
            return Err(failure);
        }
        if change.kind == ObjectKind::Pod && change.keeps_images()? {
            return Ok(Decision::new(webhook, change.kind));
        }
        let decision = Decision::for_unread(rules, webhook, change.kind, &failure);
        record(webhook, &Change { object: &[], old: None, ..change }, &decision);
        Ok(decision)
    }

    /// The decision on a review that was too large to read, of which nothing is known.
    pub fn admit_unread(&self, rules: &Rules, webhook: Webhook, failure: &Failure) -> Decision {
        let change = Change {
            namespace: "",
            user: "",
            kind: ObjectKind::Pod,
            is_dry_run: false,
            object: &[],
            old: None,
        };
        let decision = Decision::for_unread(rules, webhook, change.kind, failure);
        record(webhook, &change, &decision);
        decision
    }

    async fn decide(
        &self,
        call: &Call,
        rules: &Rules,
        webhook: Webhook,
        change: &Change<'_>,
        review: &mut Review<'_>,
    ) -> Result<Decision, Failure> {
        // Any ServiceAccount can name an owner. A doubt goes to the operator, which a pin would upset.
        if let (Some(owner), Some(workloads)) = (review.unpinned_for(), &self.workloads) {
            let (reviewer, kind) = (&workloads.operators, (&*owner.group, &*owner.kind));
            if let Ok(false) = reviewer.is_operator(change.user, kind, change.namespace).await {
                review.disown();
            }
        }
        // None of this reaches a caller that `resolve_images` goes on to refuse.
        if let (Some(revision), Some(workloads)) = (review.revision(), &self.workloads) {
            review.follow(workloads.cluster.earlier_pods(change.namespace, revision).await);
        }
        let question = PodCall {
            call,
            rpc: Rpc::Admission,
            namespace: change.namespace,
            is_update: review.is_update(),
            freshness: if review.doubts_a_pin() { Some(just_checked()) } else { None },
            options: PodOptions {
                digests_only: false,
                // A pin lasts for the pod's life, so it must not be that of a tag which has moved.
                revalidates_tags: true,
                checks_digests: rules.pullable,
                checks_layers: false,
                is_for_pinning: true,
            },
        };
        let mut pod;
        // A pin changes its state at most twice.
        let (request, mut resolution) = loop {
            pod = review.pod_to_read();
            let read =
                self.resolve_images(&question, &pod, |image| review.is_judged(image)).await?;
            if !review.revise_pins(&read.1) {
                break read;
            }
        };
        resolution.failures_mut().for_each(|(_, failure)| report(failure));
        if webhook.judges() && rules.pullable {
            self.add_hints(&request, &mut resolution).await;
        }
        let mut decision = review.decide(&resolution);
        if webhook == Webhook::Mutate {
            decision.facts = Facts::of(&resolution, review.is_replacement(&resolution));
        }
        // A refusal has named them already.
        if webhook.judges()
            && decision.refusals.is_empty()
            && resolution.images().any(|(_, lookup)| lookup.is_some())
        {
            for fault in self.resolver.pull_secret_faults(&request).await {
                decision.warn(&PodPart::of_pod([]), &fault);
            }
        }
        Ok(decision)
    }

    fn is_callers_fault(&self, failure: &Failure, change: &Change) -> bool {
        match failure.reason {
            Reason::InvalidRequest | Reason::CallerUnknown => true,
            Reason::NamespaceNotAllowed => self.resolver.check_namespace(change.namespace).is_ok(),
            _ => false,
        }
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

/// Has the registry asked again. A `max_age` of zero would also pass over static entries.
fn just_checked() -> proto::Freshness {
    let max_age = prost_types::Duration { seconds: 0, nanos: 1 };
    proto::Freshness { max_age: Some(max_age), max_stale: None }
}

/// Counts the pod, and logs and counts each refusal, real or would-be.
fn record(webhook: Webhook, change: &Change, decision: &Decision) {
    if change.kind == ObjectKind::Pod {
        metrics::http::admission(webhook.name(), decision.outcome());
    }
    for note in &decision.notes {
        tracing::debug!(namespace = excerpt(change.namespace), note = %printable(note), "admission");
    }
    if !webhook.judges() || decision.refusals.is_empty() {
        return;
    }
    let workload = change.workload();
    for refusal in &decision.refusals {
        let object = match change.kind {
            ObjectKind::Template => "template",
            ObjectKind::Pod if refusal.is_waived => "replacement",
            ObjectKind::Pod => "pod",
        };
        let verb = if decision.is_enforced(refusal) { "refused" } else { "would refuse" };
        tracing::warn!(
            mode = webhook.mode(),
            object,
            namespace = excerpt(change.namespace),
            workload,
            image = refusal.subject.image,
            reason = refusal.failure.reason.as_str(),
            error = %printable(&refusal.failure.message),
            dry_run = change.is_dry_run,
            "admission {verb} a pod",
        );
        if !change.is_dry_run {
            metrics::http::admission_refusal(webhook.mode(), object, refusal.failure.reason);
        }
    }
}
