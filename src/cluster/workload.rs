//! What is kept of a workload. Equal parts are shared, so a pod costs little more than its name.

use std::sync::Arc;

use super::Kind;
use crate::{
    credentials::PodScope,
    image::{
        Digest,
        pod::{Overrides, Placement, UserRule},
    },
};

/// A pod or a controller: what it runs, who owns it, and what its status reports.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Workload {
    pub template: Arc<Template>,
    pub owner: Option<(Kind, Box<str>)>,
    /// One for each of the template's slots, or none if no pod status has any.
    pub reports: Box<[Report]>,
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
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Slot {
    pub image: Arc<str>,
    pub is_volume: bool,
    pub name: Box<str>,
    pub policy: Option<Arc<PolicyText>>,
    pub user: UserRule,
    /// `None` for a volume.
    pub overrides: Option<Overrides>,
}

/// A tag policy as its annotations spell it.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PolicyText {
    pub rule: String,
    pub pattern: String,
    pub extract: String,
}

/// What a pod's status says of one container's image.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub enum Report {
    #[default]
    Nothing,
    Runs(Digest),
    CannotPull,
}

impl Template {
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
