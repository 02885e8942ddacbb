//! One digest for a revision: a new pod inherits the pins of the revision's earlier pods.

use std::sync::Arc;

use crate::{
    image::pod::{EarlierPods, Pod, PodImage, PullPolicy, Role},
    resolver::pod::PodResolution,
};

/// The pins that a pod inherits.
#[derive(Default)]
pub struct InheritedPins(Vec<InheritedPin>);

/// The reference that one container or volume was last given.
pub struct InheritedPin {
    role: Role,
    position: usize,
    pub reference: Arc<str>,
    /// Whether the registry has definitely refused it.
    pub is_gone: bool,
}

impl InheritedPins {
    /// `Always` asks for the tag's newest image, and `Never` for whatever the node has.
    pub fn new(pod: &Pod, earlier: &EarlierPods) -> Self {
        let images = pod.spec.images().filter(|named| named.policy == PullPolicy::IfNotPresent);
        let inherit = |named: PodImage| {
            let reference = earlier.last_pin(&named)?.clone();
            Some(InheritedPin {
                role: named.role,
                position: named.position,
                reference,
                is_gone: false,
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

    /// `pod` with each pin that is not gone. It is copied only if there is such a pin.
    pub fn apply_to(&self, pod: &Arc<Pod>) -> Arc<Pod> {
        let mut pod = pod.clone();
        for pin in self.0.iter().filter(|pin| !pin.is_gone) {
            Arc::make_mut(&mut pod).spec.set_image(pin.role, pin.position, &pin.reference);
        }
        pod
    }

    /// Marks the pins that `resolution` was refused, and says whether there are any. An outage
    /// ends no pin, or a scale-up would mix versions just when nothing can be checked.
    pub fn mark_gone(&mut self, resolution: &PodResolution) -> bool {
        let mut is_any_gone = false;
        for (named, lookup) in resolution.images() {
            let Some(lookup) = lookup.filter(|lookup| lookup.read.is_none()) else { continue };
            if lookup.failure.as_ref().is_some_and(|failure| !failure.reason.is_transient())
                && let Some(pin) = self.0.iter_mut().find(|pin| pin.is_for(named))
            {
                pin.is_gone = true;
                is_any_gone = true;
            }
        }
        is_any_gone
    }
}

impl InheritedPin {
    fn is_for(&self, named: &PodImage) -> bool {
        self.role == named.role && self.position == named.position
    }
}
