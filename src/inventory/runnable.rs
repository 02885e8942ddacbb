//! What the inventory tells of an image.

use std::sync::Arc;

use crate::{
    cluster::{Binding, Kind},
    image::{
        Caveat, CaveatReason, ConfigQuery, Digest, Failure, ImageRef, ImageView, Index, Nodes,
        Platform, Reason, Selection, platform_list, pod::runs_anywhere,
    },
    resolver::Answered,
    warming::check_runnable,
};

/// An image that its pod could run, cut down to what a binding shows.
pub struct Runnable {
    /// `None` only for a static entry that states none.
    pub digest: Option<Digest>,
    pub caveats: Vec<Caveat>,
    /// The nodes that can run it, if some that its pod may land on cannot.
    pub only_on: Option<Vec<Platform>>,
    index: Option<Arc<Index>>,
    /// The manifest and config of each image that was read.
    parts: Vec<Digest>,
}

impl Runnable {
    pub fn of(
        answered: Answered<Arc<ImageView>>,
        nodes: &Nodes,
        query: &ConfigQuery,
        image: &ImageRef,
        binding: &Binding,
    ) -> Result<Answered<Self>, Failure> {
        let Answered { value: view, mut provenance } = answered;
        let rule = binding.user_rule();
        let runs_anywhere = runs_anywhere(&view, binding.slot().overrides);
        check_runnable(&view, query, rule, runs_anywhere)?;
        if let Some(overrides) = binding.slot().overrides {
            overrides.check(rule, image, &view)?;
        }
        let narrowed = nodes.narrowed(binding.placement());
        if !runs_anywhere {
            provenance.warnings.extend(narrowed.warnings(&view));
        }
        // Each of its Nodes gets a pod, so nothing can steer it to those that suit the image.
        if binding.kind == Kind::DaemonSet && narrowed.warning.is_none() && !runs_anywhere {
            let mut lacked = narrowed.lacked_by(&view);
            lacked.retain(|platform| nodes.is_seen(platform));
            if !lacked.is_empty() {
                return Err(Reason::PlatformNotFound.because(format!(
                    "the DaemonSet has Nodes of {}, for which the image has nothing",
                    platform_list(lacked.iter())
                )));
            }
        }
        let is_restricted = !runs_anywhere && view.runs_on.len() < query.platforms.len();
        let only_on = if is_restricted { Some(view.runs_on.clone()) } else { None };
        let Selection { digest, index, all, caveats, .. } = Selection::clone(&view);
        // Some of its pods would not start, which a client that knows no caveats must see too.
        let unread = caveats.iter().filter(|one| one.reason == CaveatReason::PlatformUnread);
        provenance.warnings.extend(unread.map(|caveat| caveat.message.to_string()));
        let summaries = all.iter().map(|pick| pick.image.summary());
        let parts = summaries.flat_map(|one| [one.manifest_digest, one.config_digest]);
        let parts = parts.filter_map(|digest| digest.parse().ok()).collect();
        let value = Self { digest, caveats, only_on, index, parts };
        Ok(Answered { value, provenance })
    }

    /// Whether a runtime may report `digest` for this image: as its index, a manifest or a config.
    pub fn is_known_as(&self, digest: &Digest) -> bool {
        let entries = self.index.iter().flat_map(|index| &index.entries);
        let listed = entries.filter_map(|entry| entry.digest.as_ref().ok());
        self.digest.iter().chain(&self.parts).chain(listed).any(|own| own == digest)
    }
}
