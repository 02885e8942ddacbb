//! `--base`: whether an image is built on another, by what it states and by its layers.

use std::collections::{BTreeSet, HashMap, HashSet};

use prost::Message;

use super::choice::Judgement;
use crate::{
    cli::{Error, bindings, session::ApiClient},
    image::{ImageRef, Name, Reason, Repository, Selector},
    proto::{Binding, GetImageConfigRequest, Identity, ImageConfig},
};

/// A private base is tried as this many workloads, each with another login.
const MAX_IDENTITIES: usize = 8;

/// The image that others may be built on.
pub struct BaseImage {
    name: Name,
    /// By platform. Empty where it has no image.
    layers: HashMap<String, Vec<String>>,
    /// Its own and its platforms'.
    digests: HashSet<String>,
    /// Why some platform's layers are unknown.
    unread: Option<String>,
}

impl BaseImage {
    /// Reads it for each platform that `bindings` describe.
    pub async fn read(
        session: &ApiClient,
        name: &Name,
        bindings: &[Binding],
    ) -> Result<Self, Error> {
        let (repository, image) = match name {
            Name::Repository(repository) => (repository, repository.to_string()),
            Name::Image(image) => (image.repository(), image.to_string()),
        };
        let mut base = Self {
            name: name.clone(),
            layers: HashMap::new(),
            digests: pin_of(name).into_iter().collect(),
            unread: None,
        };
        let identities = identities(repository, bindings);
        let platforms = bindings.iter().map(|binding| &binding.platform);
        for platform in BTreeSet::from_iter(platforms.filter(|platform| !platform.is_empty())) {
            let mut cause = None;
            for identity in &identities {
                let request = session.request(GetImageConfigRequest {
                    image: image.clone(),
                    identity: identity.clone(),
                    platform: platform.clone(),
                    ..Default::default()
                })?;
                let layers = match session.client.clone().get_image_config(request).await {
                    Ok(reply) => {
                        let reply = reply.into_inner();
                        let config = ImageConfig::decode(reply.config).unwrap_or_default();
                        base.digests.extend([reply.digest, config.manifest_digest]);
                        config.layers.into_iter().map(|layer| layer.digest).collect()
                    }
                    Err(status)
                        if bindings::reason_of(&status) == Some(Reason::PlatformNotFound) =>
                    {
                        Vec::new()
                    }
                    Err(status) => {
                        cause = Some(status.message().to_owned());
                        continue;
                    }
                };
                base.layers.insert(platform.clone(), layers);
                cause = None;
                break;
            }
            base.unread = base.unread.or(cause);
        }
        base.digests.remove("");
        Ok(base)
    }

    pub fn judge(&self, binding: &Binding) -> Judgement {
        let layers = self.layers.get(&binding.platform);
        let has_layers =
            layers.is_some_and(|own| !own.is_empty() && binding.layers.starts_with(own));
        if has_layers || self.is_stated_by(binding) {
            return Judgement::Listed;
        }
        if let Some(cause) = bindings::why_unread(binding) {
            return Judgement::Unchecked(cause);
        }
        let is_exact = pin_of(&self.name).is_some();
        let cause = match (&self.name, &self.unread) {
            // A tag may have named other layers before, but a digest never has.
            _ if is_exact && layers.is_some() => return Judgement::Passed,
            (Name::Image(_), Some(cause)) if layers.is_none() => {
                format!("the layers of the base could not be read: {cause}")
            }
            _ if !binding.base_name.is_empty() => return Judgement::Passed,
            (Name::Image(_), _) => {
                "it names no base, and may have an earlier push of that tag; name the base by digest to settle it".into()
            }
            (Name::Repository(_), _) => "it names no base; give a tag or digest to compare layers".into(),
        };
        Judgement::Unchecked(cause)
    }

    fn is_stated_by(&self, binding: &Binding) -> bool {
        let stated = Name::parse(&binding.base_name).ok();
        let mut digests = stated.as_ref().and_then(pin_of).into_iter();
        if self.digests.contains(&binding.base_digest)
            || digests.any(|digest| self.digests.contains(&digest))
        {
            return true;
        }
        let Ok(stated) = binding.base_name.parse::<ImageRef>() else { return false };
        match &self.name {
            Name::Repository(repository) => repository == stated.repository(),
            Name::Image(image) => {
                matches!(image.selector(), Selector::Tag(_))
                    && image.repository() == stated.repository()
                    && image.tag() == stated.tag()
            }
        }
    }
}

fn pin_of(name: &Name) -> Option<String> {
    let Name::Image(image) = name else { return None };
    let Selector::Digest(digest) = image.selector() else { return None };
    Some(digest.to_string())
}

/// Nobody, and then workloads that pull from the same registry.
fn identities(base: &Repository, bindings: &[Binding]) -> Vec<Option<Identity>> {
    let is_neighbour = |binding: &&Binding| {
        let image = binding.image.parse::<ImageRef>();
        binding.failure.is_none()
            && image.is_ok_and(|image| image.repository().registry() == base.registry())
    };
    let mut seen = HashSet::new();
    let neighbours = bindings.iter().filter(is_neighbour);
    let neighbours = neighbours.filter(|binding| {
        seen.insert((bindings::namespace(binding), bindings::credential(binding)))
    });
    let neighbours = neighbours.take(MAX_IDENTITIES).map(bindings::identity);
    [None].into_iter().chain(neighbours).collect()
}
