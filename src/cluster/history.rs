//! What a revision's earlier pods were given, and whether they ran.
//!
//! The pods themselves are the record, so every replica of the daemon reads the same, before and
//! after a restart. One pod of a revision is remembered once it is gone, because a StatefulSet
//! deletes a pod before it creates the next.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use super::workload::{Report, Workload};
use crate::image::pod::{EarlierImage, RevisionKey};

/// Bytes of memory for one namespace's departed pods, which is enough for some 200 revisions.
const MAX_DEPARTED_WEIGHT: usize = 64 << 10;
/// Pods that look alike count once, so only a contrived revision comes near this.
const MAX_EARLIER_IMAGES: usize = 4096;

/// For each revision, the pod that says most among those that have ended. The longest gone is first.
#[derive(Default)]
pub struct DepartedPods {
    pods: VecDeque<DepartedPod>,
    weight: usize,
}

struct DepartedPod {
    revision: RevisionKey,
    images: Box<[EarlierImage]>,
    /// How many of its containers had started, and when it was created.
    rank: (usize, u32),
}

impl DepartedPod {
    fn weight(&self) -> usize {
        let texts = self.images.iter().map(|one| one.name.len() + one.image.len());
        size_of::<Self>() + size_of_val(&*self.images) + texts.sum::<usize>()
    }
}

impl DepartedPods {
    /// Takes a pod as it was, if it is gone or its `successor` says less. A pod that has ended has
    /// no containers in the index, and a kubelet may drop their digests before that.
    pub fn note(&mut self, pod: &Workload, created: u32, successor: Option<&Workload>) {
        let Some(revision) = pod.revision else { return };
        let says_as_much = successor
            .is_some_and(|next| !next.template.slots.is_empty() && started(next) >= started(pod));
        if pod.template.slots.is_empty() || says_as_much {
            return;
        }
        let held = self.pods.iter().position(|held| held.revision == revision);
        let held = held.and_then(|position| self.pods.remove(position));
        self.weight -= held.as_ref().map_or(0, DepartedPod::weight);
        let rank = (started(pod), created);
        let kept = match held {
            Some(held) if held.rank > rank => held,
            _ => DepartedPod { revision, images: images_of(pod, created).collect(), rank },
        };
        self.weight += kept.weight();
        self.pods.push_back(kept);
        while self.weight > MAX_DEPARTED_WEIGHT
            && let Some(oldest) = self.pods.pop_front()
        {
            self.weight -= oldest.weight();
        }
    }

    /// The bytes of memory that it holds.
    pub fn weight(&self) -> usize {
        self.weight
    }

    /// The images of `revision`'s pods, among these and the `live` ones with their times of creation.
    pub fn earlier_images<'a>(
        &self,
        live: impl Iterator<Item = (&'a Arc<Workload>, u32)>,
        revision: RevisionKey,
    ) -> Vec<EarlierImage> {
        // The index stores equal pods once.
        let mut distinct = HashMap::new();
        for (pod, created) in live.filter(|(pod, _)| pod.revision == Some(revision)) {
            let (_, latest) = distinct.entry(Arc::as_ptr(pod)).or_insert((pod, created));
            *latest = created.max(*latest);
        }
        let live = distinct.into_values().flat_map(|(pod, created)| images_of(pod, created));
        let departed = self.pods.iter().filter(|pod| pod.revision == revision);
        let departed = departed.flat_map(|pod| pod.images.iter().cloned());
        departed.chain(live).take(MAX_EARLIER_IMAGES).collect()
    }
}

/// Without those that admission never saw, or a tenant could vouch for any image with them.
fn images_of(pod: &Workload, created: u32) -> impl Iterator<Item = EarlierImage> {
    // A status says nothing of volumes, but no container starts before they are mounted.
    let has_mounted = started(pod) > 0;
    let slots = pod.template.slots.iter().enumerate().filter(|(_, slot)| !slot.is_never_pulled);
    slots.map(move |(position, slot)| {
        let report = pod.reports.get(position);
        let reported = match report {
            Some(Report::Runs(digest)) => Some(digest.clone()),
            _ => None,
        };
        EarlierImage {
            name: slot.name.clone(),
            image: slot.image.clone(),
            created,
            has_run: reported.is_some() || (slot.is_volume && has_mounted),
            reported,
            cannot_pull: report == Some(&Report::CannotPull),
        }
    })
}

/// How many of its containers have been started.
fn started(pod: &Workload) -> usize {
    pod.reports.iter().filter(|report| matches!(report, Report::Runs(_))).count()
}
