//! What the look-ups for a pod came to.

use std::sync::Arc;

use crate::{
    image::{
        Digest, Failure, ImageRef, ImageView, Platform, Reason,
        pod::{Launch, PodImage, PullPolicy, runs_anywhere},
    },
    resolver::Answered,
    signatures::Verification,
};

/// What was read of one image.
pub struct ImageRead {
    pub(super) image: ImageRef,
    content: ReadContent,
}

enum ReadContent {
    View(Arc<ImageView>),
    Digest(String),
}

impl ImageRead {
    pub fn of_view(image: ImageRef, view: Arc<ImageView>) -> Self {
        Self { image, content: ReadContent::View(view) }
    }

    pub(super) fn of_digest(image: ImageRef, digest: &Digest) -> Self {
        Self { image, content: ReadContent::Digest(digest.to_string()) }
    }

    /// `None` where only the digest was read.
    pub fn view(&self) -> Option<&ImageView> {
        match &self.content {
            ReadContent::View(view) => Some(view),
            ReadContent::Digest(_) => None,
        }
    }

    /// `None` for a static entry that states none.
    pub fn digest(&self) -> Option<&str> {
        match &self.content {
            ReadContent::View(view) if view.digest.is_none() => None,
            ReadContent::View(view) => Some(&view.digest_text),
            ReadContent::Digest(digest) => Some(digest),
        }
    }
}

impl Answered<ImageRead> {
    pub fn pinned_reference(&self) -> String {
        match self.value.digest() {
            Some(digest) => self.provenance.pinned_reference(&self.value.image, digest),
            None => self.value.image.to_string(),
        }
    }
}

/// One image's look-up. It has both parts where the digest is known, but no node can use the image.
pub struct Lookup {
    pub read: Option<Answered<ImageRead>>,
    pub failure: Option<Failure>,
    /// `None` without a trust policy.
    pub verification: Option<Verification>,
}

impl Lookup {
    /// Whether the node runs what was read. Under the pull policy `Never` it runs its own copy, unless
    /// the image is verified, which pins it.
    pub fn stands_for(&self, named: &PodImage) -> bool {
        named.policy != PullPolicy::Never
            || matches!(self.verification, Some(Verification::Verified(_)))
    }

    pub(super) fn read(read: Answered<ImageRead>) -> Self {
        Self { read: Some(read), failure: None, verification: None }
    }

    pub(super) fn failed(failure: Failure) -> Self {
        Self { read: None, failure: Some(failure), verification: None }
    }

    /// How `nodes` would start `named`. Fails if they could not pull the image, or not start it.
    pub fn launch(&self, named: &PodImage, nodes: &[Platform]) -> Result<Launch, Failure> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        let Some(read) = &self.read else { return Ok(Launch::default()) };
        let Some(view) = read.value.view() else { return Ok(Launch::default()) };
        Launch::of(named, &read.value.image, view, nodes)
    }

    /// The platforms that the image leaves the pod, unless it restricts none.
    fn runs_on(&self, named: &PodImage) -> Option<&[Platform]> {
        if let Some(failure) = &self.failure {
            return if failure.reason == Reason::PlatformNotFound { Some(&[]) } else { None };
        }
        let view = self.read.as_ref()?.value.view()?;
        if runs_anywhere(view, named.overrides()) { None } else { Some(&view.runs_on) }
    }
}

/// Each image of a pod, with its look-up.
pub struct PodResolution<'p> {
    /// With a position in `lookups`, unless the image was not wanted.
    images: Vec<(PodImage<'p>, Option<usize>)>,
    lookups: Vec<Lookup>,
    /// The platforms that the pod may land on, whatever its images.
    pub node_platforms: Arc<[Platform]>,
}

impl<'p> PodResolution<'p> {
    pub(super) fn new(
        images: Vec<(PodImage<'p>, Option<usize>)>,
        lookups: Vec<Lookup>,
        node_platforms: Arc<[Platform]>,
    ) -> Self {
        Self { images, lookups, node_platforms }
    }

    /// In the pod's order. An image that was not wanted has no look-up.
    pub fn images(&self) -> impl Iterator<Item = (&PodImage<'p>, Option<&Lookup>)> {
        self.images.iter().map(|(named, position)| (named, position.map(|at| &self.lookups[at])))
    }

    pub fn lookups_mut(&mut self) -> impl Iterator<Item = &mut Lookup> {
        self.lookups.iter_mut()
    }

    /// Each failed look-up, with the image that it was for.
    pub fn failures_mut(&mut self) -> impl Iterator<Item = (&'p str, &mut Failure)> {
        let images = &self.images;
        self.lookups.iter_mut().enumerate().filter_map(move |(at, lookup)| {
            let (named, _) = images.iter().find(|(_, position)| *position == Some(at))?;
            Some((named.image, lookup.failure.as_mut()?))
        })
    }

    /// The platforms that the pod may land on, and on which every image that was read runs.
    pub fn common_platforms(&self) -> Vec<Platform> {
        let mut restrictions = self.images().filter_map(|(named, lookup)| lookup?.runs_on(named));
        let mut common = restrictions.next().unwrap_or(&self.node_platforms).to_vec();
        for runs_on in restrictions {
            common.retain(|node| runs_on.contains(node));
        }
        common
    }
}
