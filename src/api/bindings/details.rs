//! The parts of a binding that `ListBindings` works out only when it is asked to.

use super::message;
use crate::{
    api::convert::invalid,
    image::{Failure, Platform},
    inventory::BindingState,
    proto,
};

const MAX_PLATFORMS: usize = 16;

/// What a caller wants beyond the usual fields.
pub struct Details {
    platforms: Vec<Platform>,
    has_layers: bool,
    pub has_pull_secrets: bool,
}

impl TryFrom<proto::BindingDetails> for Details {
    type Error = Failure;

    fn try_from(details: proto::BindingDetails) -> Result<Self, Failure> {
        if details.platforms.len() > MAX_PLATFORMS {
            return Err(invalid(format!("details.platforms exceeds the limit of {MAX_PLATFORMS}")));
        }
        let platforms = details.platforms.iter().map(|text| text.parse::<Platform>());
        Ok(Self {
            platforms: platforms.collect::<Result<_, _>>().map_err(invalid)?,
            has_layers: details.layers,
            has_pull_secrets: details.pull_secrets,
        })
    }
}

impl Details {
    pub fn message(&self, entry: BindingState) -> proto::Binding {
        let missing = self.platforms.iter().filter(|node| entry.lacks(node));
        let missing_platforms = missing.map(ToString::to_string).collect();
        let layers = match &entry.description {
            Some(image) if self.has_layers => image.lineage.layers.clone(),
            _ => Vec::new(),
        };
        proto::Binding { missing_platforms, layers, ..message::whole(entry) }
    }
}
