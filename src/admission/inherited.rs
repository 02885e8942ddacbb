//! One digest for a revision: a new pod inherits the digests of the revision's earlier pods.

use std::sync::Arc;

use crate::{
    image::{
        CacheStatus,
        pod::{EarlierPods, Pod, PodImage, PullPolicy, Role},
    },
    resolver::pod::{Lookup, PodResolution},
};

/// The pins that a pod inherits.
#[derive(Default)]
pub struct InheritedPins(Vec<InheritedPin>);

/// The reference that one container or volume last had.
pub struct InheritedPin {
    role: Role,
    position: usize,
    pub reference: Arc<str>,
    pub claim: PinClaim,
    pub state: PinState,
    /// Whether the tag names an index, once it has been read.
    replaces_index: bool,
}

/// When an earlier digest is taken in place of the tag.
#[derive(Clone, Copy, PartialEq)]
pub enum PinClaim {
    /// At once: admission gave it.
    Given,
    /// If the tag has moved or is gone: a kubelet reported it for a pod that was not pinned. The tag
    /// is read first, because it tells whether this image may be pinned at all.
    Reported,
    /// Only if the tag is gone, since the pull policy asks for its newest image.
    LastResort,
}

/// A pin goes through these in order.
#[derive(Clone, Copy, PartialEq)]
pub enum PinState {
    Spare,
    Used,
    /// The registry has definitely refused it, or it would not serve.
    Dropped,
}

impl InheritedPins {
    /// The pull policy `Never` asks for whatever the node has.
    pub fn new(pod: &Pod, earlier: &EarlierPods) -> Self {
        let images = pod.spec.images().filter(|named| named.policy != PullPolicy::Never);
        let inherit = |named: PodImage| {
            let (reference, claim) = match earlier.last_pin(&named) {
                Some(pin) => (pin.clone(), PinClaim::Given),
                None => (earlier.last_reported(&named)?, PinClaim::Reported),
            };
            let claim =
                if named.policy == PullPolicy::IfNotPresent { claim } else { PinClaim::LastResort };
            Some(InheritedPin {
                role: named.role,
                position: named.position,
                reference,
                claim,
                state: if claim == PinClaim::Given { PinState::Used } else { PinState::Spare },
                replaces_index: false,
            })
        };
        Self(images.filter_map(inherit).collect())
    }

    pub fn get(&self, named: &PodImage) -> Option<&InheritedPin> {
        self.0.iter().find(|pin| pin.is_for(named))
    }

    pub fn references(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|pin| &*pin.reference)
    }

    /// `pod` with each pin that is used. It is copied only if there is such a pin.
    pub fn apply_to(&self, pod: &Arc<Pod>) -> Arc<Pod> {
        let mut pod = pod.clone();
        for pin in self.0.iter().filter(|pin| pin.state == PinState::Used) {
            Arc::make_mut(&mut pod).spec.set_image(pin.role, pin.position, &pin.reference);
        }
        pod
    }

    /// Takes up or drops each pin by what was read of its image, and says whether any changed.
    pub fn revise(&mut self, resolution: &PodResolution) -> bool {
        let mut has_changed = false;
        for (named, lookup) in resolution.images() {
            let pin = self.0.iter_mut().find(|pin| pin.is_for(named));
            if let (Some(pin), Some(lookup)) = (pin, lookup) {
                let before = pin.state;
                pin.revise(lookup);
                has_changed |= pin.state != before;
            }
        }
        has_changed
    }
}

impl InheritedPin {
    fn is_for(&self, named: &PodImage) -> bool {
        self.role == named.role && self.position == named.position
    }

    /// An outage ends no pin, or a scale-up would mix versions just when nothing can be checked.
    fn revise(&mut self, lookup: &Lookup) {
        let is_refused = lookup.read.is_none()
            && lookup.failure.as_ref().is_some_and(|failure| !failure.reason.is_transient());
        let view = lookup.read.as_ref().and_then(|read| read.value.view());
        match self.state {
            PinState::Spare if is_refused || self.has_tag_moved(lookup) => {
                self.replaces_index = view.is_some_and(|view| view.index.is_some());
                self.state = PinState::Used;
            }
            // CRI-O may report one platform's manifest, which other nodes could not run.
            PinState::Used
                if is_refused
                    || (self.replaces_index && view.is_some_and(|view| view.index.is_none())) =>
            {
                self.state = PinState::Dropped;
            }
            _ => {}
        }
    }

    fn has_tag_moved(&self, tag: &Lookup) -> bool {
        let has_moved = |digest: &str| !self.reference.ends_with(digest);
        self.claim == PinClaim::Reported && pinnable_digest(tag).is_some_and(has_moved)
    }
}

/// `None` for a preloaded image, which may be on the node under its tag alone, and where some nodes
/// might not find the digest.
pub fn pinnable_digest(lookup: &Lookup) -> Option<&str> {
    let read = lookup.read.as_ref()?;
    let keeps_tag = read.provenance.keeps_tag || read.provenance.status == CacheStatus::Static;
    if keeps_tag { None } else { read.value.digest() }
}
