//! The finished result of reading one digest for one set of platforms.

use std::ops::Deref;

use bytes::Bytes;

use super::{CaveatReason, Digest, Pick, Selection, Words};

/// A [`Selection`], with what every reply takes from it worked out once. A digest never changes,
/// so a view needs no invalidation.
#[derive(Debug)]
pub struct ImageView {
    selection: Selection,
    /// Empty for a static entry that states none.
    pub digest_text: String,
    /// The chosen image's config, in the form that replies carry.
    pub config: Bytes,
    /// The chosen image's entrypoint and cmd.
    pub words: Words,
}

impl ImageView {
    pub fn new(mut selection: Selection) -> Self {
        let is_encrypted = |pick: &Pick| pick.image.process.has_encrypted_layer;
        if is_encrypted(&selection.chosen) || selection.all.iter().any(is_encrypted) {
            let message = "a layer is encrypted, so only a node that holds its key can pull it";
            selection.caveats.push(CaveatReason::LayersEncrypted.because(message));
        }
        let config = selection.chosen.encode();
        Self {
            digest_text: selection.digest.as_ref().map(Digest::to_string).unwrap_or_default(),
            words: Words::of(&config),
            config,
            selection,
        }
    }

    /// The bytes that it keeps alive, even after the cache has let go of its images.
    pub fn weight(&self) -> usize {
        let picks =
            if self.all.is_empty() { std::slice::from_ref(&self.chosen) } else { &self.all };
        let words = self.words.entrypoint.iter().chain(&self.words.cmd);
        size_of::<Self>()
            + self.config.len()
            + self.index.as_ref().map_or(0, |index| index.weight())
            + picks.iter().map(|pick| size_of_val(pick) + pick.image.weight()).sum::<usize>()
            + words.map(|word| size_of_val(word) + word.len()).sum::<usize>()
            + self.caveats.iter().map(|caveat| caveat.message.len()).sum::<usize>()
    }
}

impl Deref for ImageView {
    type Target = Selection;

    fn deref(&self) -> &Selection {
        &self.selection
    }
}
