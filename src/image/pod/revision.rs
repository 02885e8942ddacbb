//! A revision: the pods that one controller makes from one version of its template.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use super::PodImage;
use crate::image::Digest;

/// The label by which a StatefulSet, a DaemonSet and their like tell their revisions apart.
/// A ReplicaSet or a Job has just one.
pub const REVISION_LABEL: &str = "controller-revision-hash";

/// Why a container waits when the kubelet has tried to pull its image, and failed.
pub const PULL_FAILURES: [&str; 2] = ["ErrImagePull", "ImagePullBackOff"];

/// Names a revision within its namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RevisionKey(u64);

/// What is known of the pods that a revision has had.
#[derive(Default)]
pub struct EarlierPods {
    pub images: Vec<EarlierImage>,
    /// Set where it may have run without the daemon seeing it.
    pub may_have_run_unseen: bool,
}

/// One container or image volume of an earlier pod.
#[derive(Clone)]
pub struct EarlierImage {
    pub name: Box<str>,
    pub image: Arc<str>,
    /// When the pod was created, in Unix seconds.
    pub created: u32,
    pub has_run: bool,
    /// What its kubelet says that it runs.
    pub reported: Option<Digest>,
    /// Whether its kubelet says that it cannot pull the image.
    pub cannot_pull: bool,
}

impl RevisionKey {
    /// From the controller's API version and uid, and the pod's [`REVISION_LABEL`].
    pub fn new(api_version: &str, uid: &str, label: &str) -> Self {
        let group = api_version.split_once('/').map_or("", |(group, _)| group);
        let mut hasher = DefaultHasher::new();
        (group, uid, label).hash(&mut hasher);
        Self(hasher.finish())
    }
}

impl EarlierPods {
    /// `named`'s tag with the digest that it was last given. The last, so that once a digest has
    /// had to be replaced, later pods follow its successor.
    pub fn last_pin(&self, named: &PodImage) -> Option<&Arc<str>> {
        let pins = self.of(named).filter(|earlier| split(&earlier.image).1.is_some());
        let pins = pins.filter(|earlier| split(&earlier.image).0 == named.image);
        pins.max_by_key(|earlier| (earlier.created, &earlier.image)).map(|earlier| &earlier.image)
    }

    /// `named`'s tag with the digest that the last of its unpinned pods runs.
    pub fn last_reported(&self, named: &PodImage) -> Option<Arc<str>> {
        let unpinned = self.of(named).filter(|earlier| *earlier.image == *named.image);
        let pins = unpinned.filter_map(|earlier| Some((earlier.created, earlier.as_reported()?)));
        pins.max().map(|(_, pin)| pin.into())
    }

    /// Whether an earlier pod ran this very reference.
    pub fn ran(&self, reference: &str) -> bool {
        self.images.iter().any(|earlier| earlier.has_run && *earlier.image == *reference)
    }

    pub fn cannot_pull(&self, reference: &str) -> bool {
        self.images.iter().any(|earlier| earlier.cannot_pull && *earlier.image == *reference)
    }

    /// Whether `named` carries on what the revision ran: the same reference, or the same tag with
    /// or without a pin. Another digest counts only if it `is_served`, as one from admission is.
    pub fn is_carried_on_by(&self, named: &PodImage, is_served: bool) -> bool {
        let (tag, digest) = split(named.image);
        let is_same = |earlier: &EarlierImage| {
            *earlier.image == *named.image
                || (split(&earlier.image).0 == tag && (digest.is_none() || is_served))
                || earlier.as_reported().is_some_and(|pin| pin == named.image)
        };
        self.may_have_run_unseen
            || self.of(named).any(|earlier| earlier.has_run && is_same(earlier))
    }

    fn of<'a>(&'a self, named: &PodImage) -> impl Iterator<Item = &'a EarlierImage> {
        self.images.iter().filter(|earlier| *earlier.name == *named.name)
    }
}

impl EarlierImage {
    /// `None` if it names a digest itself.
    fn as_reported(&self) -> Option<String> {
        let digest = self.reported.as_ref().filter(|_| !self.image.contains('@'))?;
        Some(format!("{}@{digest}", self.image))
    }
}

/// Into what comes before the `@`, and the digest.
fn split(reference: &str) -> (&str, Option<&str>) {
    reference.split_once('@').map_or((reference, None), |(tag, digest)| (tag, Some(digest)))
}
