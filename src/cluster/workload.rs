//! What is kept of a workload. Equal parts are shared, so a pod costs little more than its name.

use std::{
    hash::{Hash, Hasher},
    sync::Arc,
};

use super::Kind;
use super::annotations::PolicyText;
use crate::{
    credentials::PodScope,
    image::{
        Digest,
        pod::{Overrides, Placement, RevisionKey, UserRule},
    },
};

/// Bytes of memory for a distinct workload, template or scope, with its place in an interner.
const SHARED_WEIGHT: usize = 180;
/// What a text or list takes beside its content.
const ALLOCATION_WEIGHT: usize = 16;

/// A pod or a controller: what it runs, who owns it, and what its status reports.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Workload {
    pub template: Arc<Template>,
    pub owner: Option<(Kind, Box<str>)>,
    /// A pod's, if it has a controller. A StatefulSet's is the one that it last rolled out.
    pub revision: Option<RevisionKey>,
    pub current_pods: CurrentPods,
    /// One for each of the template's slots, or none if no pod status has any.
    pub reports: Box<[Report]>,
}

/// Which of an object's pods were made from its template as that is now. A pod is its own only
/// one, until somebody edits it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CurrentPods {
    All,
    Of(RevisionKey),
    Unknown,
}

/// The same for a controller and its pods, unless a webhook changed them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Template {
    pub scope: Arc<PodScope>,
    pub placement: Placement,
    /// In order. None for a finished Pod or Job or a superseded ReplicaSet, which will pull nothing.
    pub slots: Box<[Slot]>,
    /// The key of an `imgmeta/` annotation that applies to nothing.
    pub stray_annotation: Option<Box<str>>,
}

/// A container or an image volume.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Slot {
    pub image: Arc<str>,
    pub is_volume: bool,
    pub name: Box<str>,
    pub policy: Option<Arc<PolicyText>>,
    pub user: UserRule,
    /// The container's, or else the pod's.
    pub run_as_user: Option<u32>,
    /// Its pull policy is `Never`.
    pub is_never_pulled: bool,
    /// `None` for a volume.
    pub overrides: Option<Overrides>,
}

/// What a pod's status says of one container's image.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub enum Report {
    #[default]
    Nothing,
    Runs(Digest),
    CannotPull,
}

impl Workload {
    /// The bytes of memory that it holds, beside its template.
    pub fn weight(&self) -> usize {
        let owner = self.owner.as_ref().map_or(0, |(_, name)| name.len());
        let revisions = size_of_val(&self.revision) + size_of_val(&self.current_pods);
        SHARED_WEIGHT + owner + revisions + size_of_val(&*self.reports)
    }
}

impl Slot {
    /// The bytes of memory that it holds.
    pub fn weight(&self) -> usize {
        size_of::<Self>() + self.image.len() + self.name.len() + content_weight(&self.policy)
    }
}

impl Template {
    /// Stands in for that of a workload which is not tracked. Its one slot is empty.
    pub fn untracked(namespace: &str) -> Self {
        Self {
            scope: Arc::new(PodScope::new(namespace.to_owned(), String::new(), Vec::new())),
            placement: Placement::default(),
            slots: [Slot::default()].into(),
            stray_annotation: None,
        }
    }

    /// The bytes of memory that it holds, beside its scope.
    pub fn weight(&self) -> usize {
        let slots: usize = self.slots.iter().map(Slot::weight).sum();
        SHARED_WEIGHT + slots + content_weight(&(&self.placement, &self.stray_annotation))
    }

    /// The slot that stands for `slot` if that had `image`: the one of the same name, else any.
    pub fn find(&self, image: &str, slot: &Slot) -> Option<usize> {
        let wanted = (image, slot.is_volume);
        let named = self.slots.binary_search_by(|own| {
            ((&*own.image, own.is_volume), &own.name).cmp(&(wanted, &slot.name))
        });
        let any = || self.slots.binary_search_by(|own| (&*own.image, own.is_volume).cmp(&wanted));
        named.or_else(|_| any()).ok()
    }
}

/// The bytes of memory that a scope holds.
pub fn scope_weight(scope: &PodScope) -> usize {
    SHARED_WEIGHT + content_weight(scope)
}

/// Roughly the bytes behind a value, however it is nested: all that its `Hash` reads.
fn content_weight(value: &impl Hash) -> usize {
    struct Counter(usize);

    impl Hasher for Counter {
        fn write(&mut self, bytes: &[u8]) {
            self.0 += bytes.len() + ALLOCATION_WEIGHT;
        }

        fn finish(&self) -> u64 {
            self.0 as u64
        }
    }

    let mut counter = Counter(0);
    value.hash(&mut counter);
    counter.0
}
