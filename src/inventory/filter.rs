//! Which bindings a caller wants.

use super::entry::BindingState;
use crate::{
    cluster::Binding,
    image::{Digest, Failure, ImageRef, Name, Reason, Selector},
    proto::{self, BindingStatus, VerificationStatus},
    resolver::invalid_reference,
};

/// Which bindings a caller wants. A binding must meet every part that is set.
pub struct InventoryFilter {
    name: Option<Name>,
    digest: Option<Digest>,
    status: BindingStatus,
    only_drifted: bool,
    only_outdated: bool,
    only_unsigned: bool,
}

impl TryFrom<proto::BindingFilter> for InventoryFilter {
    type Error = Failure;

    fn try_from(filter: proto::BindingFilter) -> Result<Self, Failure> {
        let invalid = |message: String| Reason::InvalidRequest.because(message);
        let name = match filter.image.as_str() {
            "" => None,
            text => Some(Name::parse(text).map_err(|error| invalid_reference(text, &error))?),
        };
        let digest = match filter.digest.as_str() {
            "" => None,
            text => Some(
                text.parse::<Digest>()
                    .map_err(|error| invalid(format!("filter.digest: {error}")))?,
            ),
        };
        Ok(Self {
            name,
            digest,
            status: BindingStatus::try_from(filter.status)
                .map_err(|_| invalid(format!("filter.status: {} is no status", filter.status)))?,
            only_drifted: filter.drifted,
            only_outdated: filter.outdated,
            only_unsigned: filter.unsigned,
        })
    }
}

impl InventoryFilter {
    /// As far as can be told without a look at the cache.
    pub fn may_match(&self, binding: &Binding) -> bool {
        let is_named = |name: &Name| {
            written(binding).is_some_and(|image| match name {
                Name::Repository(repository) => repository == image.repository(),
                Name::Image(wanted) => {
                    wanted.repository() == image.repository()
                        && wanted.tag().is_none_or(|tag| image.tag() == Some(tag))
                }
            })
        };
        self.name.as_ref().is_none_or(is_named)
            && !(self.only_drifted && binding.running.is_empty())
            && !(self.only_outdated && binding.slot().policy.is_none())
    }

    /// The rest, for a binding that may match.
    pub fn matches(&self, entry: &BindingState) -> bool {
        let has = |digest: &Digest| {
            entry.names(digest)
                || entry.binding.running.iter().any(|(running, _)| running == digest)
                || written(entry.binding).is_some_and(|image| pin(&image) == Some(digest))
        };
        let in_name = if let Some(Name::Image(image)) = &self.name { pin(image) } else { None };
        self.digest.iter().chain(in_name).all(has)
            && [BindingStatus::Unspecified, entry.status()].contains(&self.status)
            && (!self.only_unsigned
                || entry
                    .verification()
                    .is_some_and(|it| it.status() == VerificationStatus::Unverified))
            && (!self.only_drifted || entry.has_drifted())
            && (!self.only_outdated || entry.newer().is_some())
    }
}

fn written(binding: &Binding) -> Option<ImageRef> {
    binding.slot().image.parse().ok()
}

fn pin(image: &ImageRef) -> Option<&Digest> {
    if let Selector::Digest(digest) = image.selector() { Some(digest) } else { None }
}
