//! What admission makes of a pod: which images to pin, where it may run, and whether it may at all.
//!
//! Only images that the request adds or changes are looked at, so that an edit of a label restarts
//! nothing. A second pass over a patched pod changes nothing. Nothing here does I/O.

mod affinity;
mod change;
mod decision;
mod patch;

pub use change::Change;
use change::Scheduling;
pub use decision::{Decision, MAX_REFUSALS, Rules};
use patch::{Operation, path};

use crate::{
    image::{
        CacheStatus, Failure, Platform, Reason, platform_list,
        pod::{Pod, PodImage, PullPolicy, Role},
    },
    resolver::pod::{Lookup, PodResolution},
    support::excerpt,
};

/// A change that admission has a say in.
pub struct Review {
    rules: Rules,
    pod: Pod,
    old: Option<Pod>,
    /// `None` unless the affinity is to be narrowed, which it cannot be once the pod exists.
    scheduling: Option<Scheduling>,
}

impl Review {
    /// `None` for a change that is admitted as it is.
    pub fn of(rules: Rules, change: &Change) -> Result<Option<Self>, Failure> {
        // A patch would never reach the static pod behind a mirror pod.
        if change.keeps_images()? || change.is_mirror_pod()? {
            return Ok(None);
        }
        let pod = Pod::parse(change.pod)?;
        let old = change.old.map(Pod::parse).transpose()?;
        let scheduling =
            if rules.platforms && old.is_none() { Some(change.scheduling()?) } else { None };
        Ok(Some(Self { rules, pod, old, scheduling }))
    }

    pub fn pod(&self) -> &Pod {
        &self.pod
    }

    /// Whether `image` must be looked up. Under `Never` the node's copy runs, whatever the registry has.
    pub fn is_judged(&self, image: &PodImage) -> bool {
        self.is_new(image) && image.policy != PullPolicy::Never
    }

    /// `resolution` has a look-up for each image that [`Self::is_judged`].
    pub fn decide(&self, resolution: &PodResolution) -> Decision {
        let mut decision = Decision::new(self.rules);
        let common = resolution.common_platforms();
        for (image, lookup) in resolution.images() {
            if let Some(lookup) = lookup {
                self.judge(image, lookup, &common, &mut decision);
            } else if let Some(pinned) = self.lost_pin(image) {
                decision.patch.push(Operation::add(path(image), pinned));
            } else if self.rules.pin && self.is_new(image) && !image.image.contains('@') {
                decision.warn(&label(image), "NEVER_PULLED: not pinned, since the policy is Never");
            }
        }
        if self.rules.platforms && common.is_empty() {
            decision.refuse("the pod", &no_common_platform(resolution));
        } else if let Some(scheduling) = &self.scheduling {
            decision.patch.extend(narrow(scheduling, resolution, &common));
        }
        decision
    }

    fn judge(
        &self,
        image: &PodImage,
        lookup: &Lookup,
        nodes: &[Platform],
        decision: &mut Decision,
    ) {
        let subject = label(image);
        let read = lookup.read.as_ref();
        // A preloaded image may be on the node under its tag alone.
        let is_static = read.is_some_and(|read| read.provenance.status == CacheStatus::Static);
        let digest = read.and_then(|read| read.value.digest());
        match digest {
            Some(digest) if self.rules.pin && !is_static && !image.image.contains('@') => {
                decision
                    .patch
                    .push(Operation::add(path(image), format!("{}@{digest}", image.image)));
            }
            _ => decision.warn_of(&subject, image.pull_caveat(is_static).as_ref()),
        }
        if let Some(read) = read {
            decision.warn_of(&subject, read.value.view().iter().flat_map(|view| &view.caveats));
            decision.pass_on(&subject, &read.provenance);
        }
        match lookup.launch(image, nodes) {
            Ok(launch) => decision.warn_of(&subject, launch.caveat.as_ref()),
            // It can be pulled, but has no command.
            Err(failure) if failure.reason == Reason::InvalidRequest => {
                decision.warn(&subject, &failure.message);
            }
            Err(failure) => decision.judge(&subject, &failure),
        }
    }

    fn is_new(&self, image: &PodImage) -> bool {
        self.before(image) != Some(image.image) && self.lost_pin(image).is_none()
    }

    /// The pinned reference that an update takes the digest off. `kubectl apply` of the pod's own
    /// manifest would otherwise move it to the tag's new image.
    fn lost_pin(&self, image: &PodImage) -> Option<&str> {
        let before = self.before(image)?;
        let (tag, _) = before.split_once('@')?;
        if self.rules.pin && tag == image.image { Some(before) } else { None }
    }

    /// What the same container or volume named before this update.
    fn before(&self, image: &PodImage) -> Option<&str> {
        let mut images = self.old.as_ref()?.spec.images();
        images.find(|old| old.role == image.role && old.name == image.name).map(|old| old.image)
    }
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
        Some(format!("; {}: {offer}", label(image)))
    });
    message.extend(offers.take(MAX_REFUSALS));
    Reason::PlatformNotFound.because(message)
}

fn label(image: &PodImage) -> String {
    let kind = if image.role == Role::Volume { "volume" } else { "container" };
    format!("{kind} {}", excerpt(image.name))
}
