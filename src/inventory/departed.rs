//! What is known of a pod that has ended.

use std::sync::Arc;

use super::{BindingState, Inventory, Status};
use crate::{cluster::Binding, resolver::parse_image};

impl Inventory {
    /// No job keeps such a binding warm, so its image is first fetched with the pod's credentials.
    pub async fn entry_of_departed<'a>(&self, binding: &'a Binding) -> BindingState<'a> {
        let reader = self.warmer.reader();
        let query = reader.query(binding.placement(), binding.slot().is_volume);
        let fetched = match parse_image(&binding.slot().image) {
            Ok(_) if binding.slot().is_never_pulled => Ok(()),
            Ok(image) => reader.fetch(binding.scope(), &image, &query).await,
            Err(failure) => Err(failure),
        };
        let mut entry = self.entry(binding).await;
        if let Err(failure) = fetched {
            entry.image = Status::Failing(Arc::new(failure));
        }
        entry
    }

    /// Whether a binding that is pending will be read without anyone asking.
    pub fn is_warmed(&self) -> bool {
        self.warmer.is_running()
    }
}
