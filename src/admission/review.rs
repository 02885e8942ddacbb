//! From a change and its images' look-ups to a decision.

use std::sync::Arc;

use super::{
    Change, Decision, GroupKind, MAX_REFUSALS, ObjectKind, PodPart, Rules, Webhook, affinity,
    change::Scheduling,
    inherited::{InheritedPins, PinClaim, PinState, pinnable_digest},
    patch::{Operation, path},
    update::OldPod,
};
use crate::{
    image::{
        CacheStatus, CaveatReason, Failure, Platform, Reason, platform_list,
        pod::{EarlierPods, Pod, PodImage, PullPolicy, RevisionKey},
    },
    resolver::pod::{Lookup, PodResolution},
    signatures::Verification,
};

/// What a template has where Istio's injector will put the proxy's image.
const ISTIO_PLACEHOLDER: &str = "auto";

/// A change that admission has a say in.
pub struct Review<'r> {
    rules: &'r Rules,
    webhook: Webhook,
    kind: ObjectKind,
    pod: Arc<Pod>,
    old: Option<OldPod>,
    /// The kind of the pod's controller, if the pod is left unpinned for that operator's sake.
    unpinned_for: Option<&'r GroupKind>,
    /// `None` unless the affinity is to be narrowed, which it cannot be once the pod exists.
    scheduling: Option<Scheduling>,
    /// That of a new pod which names a controller.
    revision: Option<RevisionKey>,
    /// Whether that controller is also who creates the pod.
    is_from_controller: bool,
    earlier: EarlierPods,
    inherited: InheritedPins,
}

impl<'r> Review<'r> {
    /// `None` for a change with no image to look up.
    pub fn of(
        rules: &'r Rules,
        webhook: Webhook,
        change: &Change,
    ) -> Result<Option<Self>, Failure> {
        let head = change.head()?;
        let is_exempt = match change.kind {
            // A patch would never reach the static pod behind a mirror pod.
            ObjectKind::Pod => change.keeps_images()? || head.is_mirror_pod(change.user),
            // An owned workload is a copy, and its author has heard of the original.
            ObjectKind::Template => {
                !webhook.judges() || head.controller().is_some() || change.keeps_template()?
            }
        };
        if is_exempt {
            return Ok(None);
        }
        let pod = Pod::parse(change.object)?;
        let is_pod = change.kind == ObjectKind::Pod;
        if is_pod && rules.platforms && change.old.is_none() {
            change.check_terms()?;
        }
        // Each of a new template's images is pulled anew, whether it has changed or not.
        let old = if is_pod { change.old.map(OldPod::parse).transpose()? } else { None };
        let patches = is_pod && webhook.patches();
        let is_from_controller = head.is_from_controller(change.user);
        let operated = head.controller().filter(|_| is_from_controller && patches);
        let unpinned_for =
            operated.and_then(|owner| rules.unpinned_owners.iter().find(|kind| owner.is(kind)));
        let narrows = patches && rules.platforms && old.is_none();
        Ok(Some(Self {
            rules,
            webhook,
            kind: change.kind,
            revision: if is_pod && old.is_none() { head.revision() } else { None },
            is_from_controller,
            earlier: EarlierPods::default(),
            inherited: InheritedPins::default(),
            pod: Arc::new(pod),
            old,
            unpinned_for,
            scheduling: if narrows { Some(Scheduling::of(change.object)?) } else { None },
        }))
    }

    /// The kind whose operator the pod's author must be, for the pod to stay unpinned.
    pub fn unpinned_for(&self) -> Option<&'r GroupKind> {
        self.unpinned_for
    }

    /// For a pod whose author is not the controller that it names after all.
    pub fn disown(&mut self) {
        (self.unpinned_for, self.is_from_controller) = (None, false);
    }

    pub fn revision(&self) -> Option<RevisionKey> {
        self.revision
    }

    /// Takes what is known of the pods that [`Self::revision`] has had.
    pub fn follow(&mut self, earlier: EarlierPods) {
        if self.pins() {
            self.inherited = InheritedPins::new(&self.pod, &earlier);
        }
        self.earlier = earlier;
    }

    /// Whether a kubelet cannot pull a digest that the pod inherits, so that no grant should stand for it.
    pub fn doubts_a_pin(&self) -> bool {
        self.inherited.references().any(|pin| self.earlier.cannot_pull(pin))
    }

    /// The pod whose images are to be looked up: this one, with the pins that it inherits.
    pub fn pod_to_read(&self) -> Arc<Pod> {
        self.inherited.apply_to(&self.pod)
    }

    /// Takes up or drops inherited pins by what was read. If any changes, the pod must be read again.
    pub fn revise_pins(&mut self, resolution: &PodResolution) -> bool {
        self.inherited.revise(resolution)
    }

    /// Whether a controller creates this pod, and each of its images carries on what its revision ran.
    pub fn is_replacement(&self, resolution: &PodResolution) -> bool {
        let is_served = |lookup: Option<&Lookup>| lookup.is_some_and(|it| it.read.is_some());
        self.revision.is_some()
            && resolution.images().all(|(image, lookup)| self.has_run(image, is_served(lookup)))
    }

    pub fn is_update(&self) -> bool {
        self.old.is_some()
    }

    /// Whether `image` must be looked up. Under `Never` the node's copy runs, whatever the registry has,
    /// but that is no way round a signature.
    pub fn is_judged(&self, image: &PodImage) -> bool {
        let is_placeholder = self.kind == ObjectKind::Template
            && matches!(image.image.trim(), "" | ISTIO_PLACEHOLDER);
        let is_kept = self.old.as_ref().is_some_and(|old| old.image_of(image) == Some(image.image));
        (image.policy != PullPolicy::Never || self.rules.signed)
            && !is_placeholder
            && !is_kept
            && self.lost_pin(image).is_none()
    }

    /// `resolution` has a look-up for each image that [`Self::is_judged`].
    pub fn decide(&self, resolution: &PodResolution) -> Decision {
        let mut decision = Decision::new(self.webhook, self.kind);
        let common = resolution.common_platforms();
        for (image, lookup) in resolution.images() {
            if let Some(lookup) = lookup {
                let is_pulled = image.policy != PullPolicy::Never;
                if lookup.stands_for(image) {
                    self.pin(image, lookup, &mut decision);
                }
                if self.judge_signatures(image, lookup, &mut decision) && is_pulled {
                    self.judge(image, lookup, &common, &mut decision);
                }
            } else if let Some(pinned) = self.lost_pin(image) {
                decision.patch.push(Operation::add(path(image), pinned));
            }
        }
        if common.is_empty() {
            self.judge_platforms(resolution, &mut decision);
        } else if let Some(scheduling) = &self.scheduling {
            decision.patch.extend(narrow(scheduling, resolution, &common));
        }
        decision
    }

    /// The decision where no image could be looked up at all.
    pub fn decide_unread(&self, failure: &Failure) -> Decision {
        let mut decision = Decision::new(self.webhook, self.kind);
        let mut images = self.pod.spec.images().filter(|image| self.is_judged(image));
        let is_waived = self.is_from_controller
            && images.all(|image| match self.rules.signed {
                true => self.has_run_digest(&image, failure),
                false => self.has_run(&image, false),
            });
        decision.judge_unverified(self.rules, self.whole_pod(), failure, is_waived);
        decision
    }

    fn pin(&self, image: &PodImage, lookup: &Lookup, decision: &mut Decision) {
        if let Some(pin) = self.inherited.get(image) {
            // Where the tag is gone too, a node may still hold the image, and knows it by this digest.
            let is_on_nodes = lookup.read.is_none() && self.earlier.ran(&pin.reference);
            let is_kept = match pin.state {
                PinState::Spare => false,
                PinState::Used => true,
                PinState::Dropped => is_on_nodes,
            };
            let warning = match (pin.claim, pin.state) {
                (PinClaim::LastResort, PinState::Used) => Some(
                    "the tag can no longer be pulled, so this pod gets an earlier pod's digest",
                ),
                (PinClaim::Given, PinState::Dropped) if !is_kept => {
                    Some("the digest of this revision's earlier pods can no longer be pulled")
                }
                _ => None,
            };
            if let Some(text) = warning {
                decision.warn_of_patch(&PodPart::of(image), text);
            }
            if is_kept {
                return decision.patch.push(Operation::add(path(image), &*pin.reference));
            }
        }
        let Some(read) = &lookup.read else { return };
        let status = read.provenance.status;
        // A preloaded image may be on the node under its tag alone.
        if !self.pins() || image.image.contains('@') || status == CacheStatus::Static {
            return;
        }
        if read.provenance.keeps_tag {
            let text = "not pinned, since some nodes might not find that digest; see `imgmeta get`";
            return decision.warn_of_patch(&PodPart::of(image), text);
        }
        let Some(digest) = read.value.digest() else { return };
        decision.patch.push(Operation::add(path(image), format!("{}@{digest}", image.image)));
        if status == CacheStatus::Stale {
            let text = "pinned to the registry's last answer, so a recent push may be missing";
            decision.warn_of_patch(&PodPart::of(image), text);
        }
    }

    /// False if it has refused the image, so that nothing more need be said of it.
    fn judge_signatures(&self, image: &PodImage, lookup: &Lookup, decision: &mut Decision) -> bool {
        let failure = match &lookup.verification {
            _ if !self.rules.signed => return true,
            None | Some(Verification::Exempt) => return true,
            Some(Verification::Verified(_)) if self.will_be_pinned(image, lookup) => return true,
            Some(Verification::Verified(_)) => &Reason::NotSigned.because(
                "the image is signed, but its tag could not be pinned and may move; name its digest",
            ),
            Some(Verification::Failed(failure)) => failure,
        };
        let is_waived = self.has_run_digest(image, failure);
        decision.judge_unverified(self.rules, PodPart::of(image), failure, is_waived);
        !self.rules.refuse_unverified(failure.reason)
    }

    /// Whether the pod will name the digest that was read. Where nothing is enforced or patched,
    /// whether it would.
    fn will_be_pinned(&self, image: &PodImage, lookup: &Lookup) -> bool {
        let can_be_pinned = pinnable_digest(lookup).is_some();
        let is_final = self.kind == ObjectKind::Pod && self.webhook.refuses();
        image.image.contains('@') || (can_be_pinned && (self.pins() || !is_final))
    }

    /// A replacement is spared only an outage, and only for the very digest that its revision ran.
    /// A key that has been withdrawn must stop new pods.
    fn has_run_digest(&self, image: &PodImage, failure: &Failure) -> bool {
        failure.reason.is_transient()
            && self.is_from_controller
            && image.image.contains('@')
            && self.earlier.ran(image.image)
    }

    fn judge(
        &self,
        image: &PodImage,
        lookup: &Lookup,
        nodes: &[Platform],
        decision: &mut Decision,
    ) {
        let subject = PodPart::of(image);
        if let Some(read) = &lookup.read {
            if read.provenance.status == CacheStatus::Stale {
                decision.notes.push("the registry's last answer was used".to_owned());
            }
            decision.notes.extend_from_slice(&read.provenance.warnings);
            let caveats = read.value.view().into_iter().flat_map(|view| &view.caveats);
            for caveat in caveats.filter(|caveat| is_for_author(caveat.reason)) {
                decision.warn(&subject, &format!("{}: {}", caveat.reason.as_str(), caveat.message));
            }
        }
        let Err(failure) = lookup.launch(image, nodes) else { return };
        match failure.reason {
            // Said once, of the whole pod.
            Reason::PlatformNotFound if self.rules.platforms => {}
            // It has no command, which a later webhook may yet give it.
            Reason::InvalidRequest if self.webhook.patches() || !self.rules.pullable => {
                decision.warn(&subject, &failure.message);
            }
            _ => {
                let is_waived = self.has_run(image, lookup.read.is_some());
                decision.judge(self.rules, subject, &failure, is_waived);
            }
        }
    }

    /// For a pod whose images share no platform with its nodes.
    fn judge_platforms(&self, resolution: &PodResolution, decision: &mut Decision) {
        let lookups = || resolution.images().filter_map(|(_, lookup)| lookup);
        if lookups().next().is_none() {
            return;
        }
        let failure = no_common_platform(resolution);
        if self.rules.platforms {
            decision.refuse(self.whole_pod(), failure, self.is_replacement(resolution));
        } else if lookups().all(|lookup| lookup.failure.is_none()) {
            decision.warn(&self.whole_pod(), &format!("{}: {failure}", failure.reason.as_str()));
        }
    }

    fn pins(&self) -> bool {
        self.rules.pin
            && self.kind == ObjectKind::Pod
            && self.webhook.patches()
            && self.unpinned_for.is_none()
    }

    fn has_run(&self, image: &PodImage, is_served: bool) -> bool {
        self.is_from_controller && self.earlier.is_carried_on_by(image, is_served)
    }

    fn whole_pod(&self) -> PodPart {
        PodPart::of_pod(self.pod.spec.images().filter(|image| self.is_judged(image)))
    }

    fn lost_pin(&self, image: &PodImage) -> Option<&str> {
        if self.pins() { self.old.as_ref()?.lost_pin(image) } else { None }
    }
}

/// The other caveats are about what the daemon knows, or hold for most pods.
fn is_for_author(caveat: CaveatReason) -> bool {
    matches!(caveat, CaveatReason::AmbiguousImage | CaveatReason::LayersEncrypted)
}

/// Keeps the pod to the platforms that its images share.
fn narrow(
    scheduling: &Scheduling,
    resolution: &PodResolution,
    common: &[Platform],
) -> Option<Operation> {
    let mut views =
        resolution.images().filter_map(|(_, lookup)| lookup?.read.as_ref()?.value.view());
    let is_known = views.any(|view| !view.chosen.is_artifact);
    // The kubelet would fail such a pod, and its controller make another at once.
    let is_scheduled = scheduling.node_name.as_ref().is_some_and(|name| !name.is_empty());
    if !is_known || is_scheduled {
        return None;
    }
    affinity::narrow(&scheduling.affinity, &scheduling.node_selector, common)
}

fn no_common_platform(resolution: &PodResolution) -> Failure {
    let nodes = platform_list(resolution.node_platforms.iter());
    let mut message = format!("it may land on {nodes}, and its images share none of those");
    let offers = resolution.images().filter_map(|(image, lookup)| {
        let lookup = lookup?;
        let offer = match &lookup.failure {
            Some(failure) if failure.reason == Reason::PlatformNotFound => failure.message.clone(),
            _ => format!(
                "it offers {}",
                platform_list(lookup.read.as_ref()?.value.view()?.platforms.iter())
            ),
        };
        Some(format!("; {}: {offer}", PodPart::of(image).label))
    });
    message.extend(offers.take(MAX_REFUSALS));
    Reason::PlatformNotFound.because(message)
}
