//! What admission makes of a pod: which images to pin, where it may run, and whether it may at all.
//!
//! Only images that the request adds or changes are looked at, so that an edit of a label restarts
//! nothing. A second pass over a patched pod changes nothing.

mod affinity;
mod change;
mod decision;
mod patch;
mod reading;

pub use change::Change;
use change::Placement;
pub use decision::Decision;
use patch::{Operation, path};
use reading::Reading;

use super::{Api, Call};
use crate::{
    image::{
        Failure, Platform, Reason,
        pod::{Pod, PodImage, PullPolicy, Role},
    },
    metrics,
    proto::{self, CacheStatus},
    support::excerpt,
};

#[derive(Clone, Copy, Debug)]
pub struct Rules {
    pub pin: bool,
    pub platforms: bool,
    pub pullable: bool,
    /// Whether to refuse a pod with an image that could not be judged.
    pub deny_on_outage: bool,
}

impl Api {
    /// Fails only if the request is malformed, or its caller may not name the namespace.
    pub async fn admit_pod(
        &self,
        call: &Call,
        rules: Rules,
        change: Change<'_>,
    ) -> Result<Decision, Failure> {
        let mut decision = Decision::new(rules);
        if let Err(failure) = self.decide(call, rules, &change, &mut decision).await {
            let is_served = self.resolver.check_namespace(change.namespace).is_ok();
            match failure.reason {
                Reason::InvalidRequest | Reason::CallerUnknown => return Err(failure),
                Reason::NamespaceNotAllowed if is_served => return Err(failure),
                _ => decision.judge("the pod", &failure),
            }
        }
        metrics::http::admission(decision.outcome());
        Ok(decision)
    }

    async fn decide(
        &self,
        call: &Call,
        rules: Rules,
        change: &Change<'_>,
        decision: &mut Decision,
    ) -> Result<(), Failure> {
        if change.keeps_images()? {
            return Ok(());
        }
        let pod = Pod::parse(change.pod)?;
        let old = change.old.map(Pod::parse).transpose()?;
        // A patch would never reach the static pod behind it.
        if change.is_mirror_pod()? {
            return Ok(());
        }
        let before = |image: &PodImage| {
            let mut images = old.as_ref()?.spec.images();
            images.find(|old| old.role == image.role && old.name == image.name).map(|old| old.image)
        };
        // `kubectl apply` of the pod's own manifest would otherwise move it to the tag's new image.
        let lost_pin = |image: &PodImage| {
            before(image)
                .filter(|old| old.split_once('@').is_some_and(|(tag, _)| tag == image.image))
        };
        let is_new = |image: &PodImage| {
            before(image) != Some(image.image) && !(rules.pin && lost_pin(image).is_some())
        };
        // Under `Never` the node's copy runs, whatever the registry has.
        let is_wanted = |image: &PodImage| is_new(image) && image.policy != PullPolicy::Never;

        let reading = self.read_pod(call, change, &pod, rules, &is_wanted).await?;
        for (image, resolved) in pod.spec.images().zip(&reading.images) {
            if is_wanted(&image) {
                let is_pinned = rules.pin && pin(&image, resolved, decision);
                decision.pass_on(&label(&image), resolved.provenance.as_ref(), is_pinned);
                if let Some(failure) = reading::failure(resolved) {
                    let hints = self.hints(call, change.namespace, &pod, image.image);
                    judge(&label(&image), failure, hints, decision).await;
                }
            } else if let Some(pinned) = lost_pin(&image).filter(|_| rules.pin) {
                decision.patch.push(Operation::add(path(&image), pinned));
            } else if rules.pin && is_new(&image) && !image.image.contains('@') {
                decision
                    .warn(&label(&image), "NEVER_PULLED: not pinned, since the policy is Never");
            }
        }
        // Affinity cannot change once the pod exists.
        if rules.platforms && old.is_none() {
            self.place(&pod, &change.placement()?, &reading, decision);
        }
        Ok(())
    }

    fn place(&self, pod: &Pod, spec: &Placement, reading: &Reading, decision: &mut Decision) {
        if reading.no_common_platform {
            let nodes = self.node_platforms(pod);
            let nodes: Vec<_> = nodes.iter().map(Platform::as_str).collect();
            let nodes = nodes.join(", ");
            let message = format!("its images share no platform that it may land on: {nodes}");
            return decision.refuse("the pod", &Reason::PlatformNotFound.because(message));
        }
        let is_known = reading.images.iter().any(|image| !image.config.is_empty());
        // The kubelet would fail such a pod, and its controller make another at once.
        let is_scheduled = spec.node_name.as_ref().is_some_and(|name| !name.is_empty());
        if is_known && !is_scheduled && !reading.platforms.is_empty() {
            let narrowed =
                affinity::narrow(&spec.affinity, &spec.node_selector, &reading.platforms);
            decision.patch.extend(narrowed);
        }
    }
}

/// Whether the image now names a digest.
fn pin(image: &PodImage, resolved: &proto::ResolvedContainer, decision: &mut Decision) -> bool {
    if image.image.contains('@') {
        return true;
    }
    // A preloaded image may be on the node under its tag alone.
    let is_static =
        resolved.provenance.as_ref().is_some_and(|it| it.cache() == CacheStatus::Static);
    let Some(digest) = reading::digest(resolved).filter(|_| !is_static) else { return false };
    decision.patch.push(Operation::add(path(image), format!("{}@{digest}", image.image)));
    true
}

async fn judge(
    subject: &str,
    mut failure: Failure,
    hints: impl Future<Output = Vec<String>>,
    decision: &mut Decision,
) {
    // It can be pulled, but has no command.
    if failure.reason == Reason::InvalidRequest {
        return decision.warn(subject, &failure.message);
    }
    let may_lack_login =
        matches!(failure.reason, Reason::CredentialsRejected | Reason::ImageNotFound);
    if may_lack_login && decision.is_refused_for(failure.reason) && decision.has_room_for_refusal()
    {
        for hint in hints.await {
            if !failure.message.contains(&hint) {
                failure.message = format!("{failure}; {hint}");
            }
        }
    }
    decision.judge(subject, &failure);
}

fn label(image: &PodImage) -> String {
    let kind = if image.role == Role::Volume { "volume" } else { "container" };
    format!("{kind} {}", excerpt(image.name))
}
