//! Each image of a pod, as an admission webhook needs it.

use std::{borrow::Cow, sync::Arc, time::Duration};

use bytes::Bytes;

use super::{Answered, ConfigQuery, Configs, Others, Pick, Request, Resolver, parse_image};
use crate::{
    image::{
        Caveat, CaveatReason, Digest, Failure, ImageRef, InvalidImage, Platform, Reason, Selector,
        pod::{Container, Placement, PodImage, PullPolicy, UserRule},
    },
    proto::CacheStatus,
};

/// What was read of one image of a pod. Containers that name the same image share it.
pub struct ImageRead {
    image: ImageRef,
    /// `None` for a static entry that states none.
    digest: Option<Digest>,
    /// `None` where only the digest was asked for.
    configs: Option<Configs>,
}

/// What one container or image volume makes of its image.
#[derive(Default)]
pub struct ResolvedImage {
    /// Empty for a static entry that states none.
    pub digest: String,
    pub pinned_reference: String,
    /// The preferred platform's, encoded. Empty for an artifact.
    pub config: Bytes,
    /// Those of the other platforms that the pod may land on.
    pub others: Vec<Pick>,
    pub offered: Vec<Platform>,
    /// `None` where only the digest was asked for, or any node will do.
    pub runs_on: Option<Vec<Platform>>,
    pub command: Vec<String>,
    pub platforms_agree: bool,
    pub caveats: Vec<Caveat>,
}

impl Resolver {
    /// The images to compare for a pod: one for each platform that it may land on.
    pub fn query_for(&self, placement: &Placement) -> ConfigQuery {
        let any = self.for_preferred_node();
        ConfigQuery {
            platforms: placement.platforms(&any.platforms),
            is_required: true,
            unknown_nodes: any.unknown_nodes.map(|_| placement.clone()),
            others: Others::Wanted,
            ..any
        }
    }

    /// Without `query`, only the digest is resolved. See also [`Self::pull_caveat`].
    pub async fn pod_image(
        self: &Arc<Self>,
        request: &Request,
        named: &PodImage<'_>,
        query: Option<&ConfigQuery>,
    ) -> Result<Answered<ImageRead>, Failure> {
        if named.image.parse::<Digest>().is_ok() {
            return Err(Reason::InvalidReference.because(
                "this is an image ID, which only a node that holds the image can resolve",
            ));
        }
        let image = parse_image(named.image)?;
        let request = match named.policy {
            PullPolicy::Always => Cow::Owned(request.clone().with_max_age(Duration::ZERO)),
            _ => Cow::Borrowed(request),
        };
        let Some(query) = query else {
            let answered = Box::pin(self.digest(&request, &image)).await?;
            return Ok(answered.map(|digest| ImageRead {
                image,
                digest: Some(digest),
                configs: None,
            }));
        };
        let query = named
            .container
            .map_or_else(|| Cow::Owned(query.for_volume()), |_| Cow::Borrowed(query));
        let answered = self.config(&request, &image, &query).await?;
        Ok(answered.map(|configs| ImageRead {
            image,
            digest: configs.digest.clone(),
            configs: Some(configs),
        }))
    }

    /// Fails if the registry names a digest for a tag, and then definitely refuses that digest.
    /// containerd asks for both, and a proxy with an old tag answers them differently.
    pub async fn check_digest_is_served(
        self: &Arc<Self>,
        request: &Request,
        read: &Answered<ImageRead>,
    ) -> Result<(), Failure> {
        let ImageRead { image, digest: Some(digest), .. } = &read.value else { return Ok(()) };
        let is_from_registry =
            !matches!(read.provenance.status, CacheStatus::Stale | CacheStatus::Static);
        if !is_from_registry || matches!(image.selector(), Selector::Digest(_)) {
            return Ok(());
        }
        let pinned = parse_image(&image.pinned(&digest.to_string()))?;
        match self.registry_digest(&request.briefly(), &pinned).await {
            Err(failure) if !failure.reason.is_transient() => {
                let message = format!("{image} names a digest that cannot be pulled: {failure}");
                Err(Failure { message, ..failure })
            }
            _ => Ok(()),
        }
    }

    /// What a node's own store may change, whether or not the registry has the image.
    pub fn pull_caveat(named: &PodImage, is_static: bool) -> Option<Caveat> {
        match named.policy {
            PullPolicy::Never => Some(CaveatReason::NeverPulled.because(
                "the pull policy is Never: a node runs the copy that it has, and pinning may stop the pod",
            )),
            PullPolicy::IfNotPresent if !is_static && !named.image.contains('@') => {
                Some(CaveatReason::NodeMayHoldOlder.because(
                    "a node that has this tag runs its own copy, unless the digest is pinned",
                ))
            }
            _ => None,
        }
    }
}

impl ImageRead {
    /// Fails if a node could pull the image for `named`, but not start it.
    pub fn resolve(&self, named: &PodImage) -> Result<ResolvedImage, Failure> {
        let pinned = ResolvedImage::pinned(&self.image, self.digest.as_ref());
        let Some(configs) = &self.configs else { return Ok(pinned) };
        let chosen = &configs.chosen;
        let is_other = |pick: &&Pick| !pick.is_artifact && !Arc::ptr_eq(&pick.image, &chosen.image);
        let runs_anywhere =
            configs.index.is_none() && (named.container.is_none() || chosen.platform().is_none());
        let is_command_unknown =
            configs.is_partial && named.container.is_some_and(|it| !it.has_command());
        let mut resolved = ResolvedImage {
            config: if chosen.is_artifact { Bytes::new() } else { chosen.encode() },
            others: configs.all.iter().filter(is_other).cloned().collect(),
            offered: configs.platforms.clone(),
            runs_on: if runs_anywhere { None } else { Some(configs.runs_on.clone()) },
            platforms_agree: !is_command_unknown,
            caveats: configs.caveats.clone(),
            ..pinned
        };
        if let Some(container) = named.container {
            configs.check_user(named.user)?;
            resolved.run(container, named.user, chosen, &self.image)?;
        }
        Ok(resolved)
    }
}

impl ResolvedImage {
    fn pinned(image: &ImageRef, digest: Option<&Digest>) -> Self {
        let digest = digest.map(Digest::to_string).unwrap_or_default();
        let pinned_reference =
            if digest.is_empty() { image.to_string() } else { image.pinned(&digest) };
        Self { digest, pinned_reference, ..Self::default() }
    }

    /// Works out the command, and whether it would start and be the same on every platform.
    fn run(
        &mut self,
        container: &Container,
        user: UserRule,
        chosen: &Pick,
        image: &ImageRef,
    ) -> Result<(), Failure> {
        let is_windows = |pick: &Pick| pick.platform().is_some_and(Platform::is_windows);
        let starts_with_line = |pick: &Pick| pick.image.process.is_args_escaped && is_windows(pick);
        let process = &chosen.image.process;
        self.command = container.effective_command(&self.config, starts_with_line(chosen));
        if self.command.is_empty() {
            return Err(Reason::InvalidRequest.because(format!(
                "the container has no command, and {image} has no entrypoint or cmd"
            )));
        }
        if self.command.iter().any(|word| word.contains('\0')) {
            return Err(InvalidImage::Command.into());
        }
        if let Some(defect) = container.defect(process, user).filter(|_| !is_windows(chosen)) {
            return Err(defect.into());
        }

        let mut differences = Vec::new();
        for other in &self.others {
            let is_same = container.has_command()
                || (other.image.process.words == process.words
                    && starts_with_line(other) == starts_with_line(chosen))
                || container.effective_command(&other.encode(), starts_with_line(other))
                    == self.command;
            self.platforms_agree &= is_same;
            let settings = container.differences([process, &other.image.process], user);
            for setting in (!is_same).then_some("command").into_iter().chain(settings) {
                if !differences.contains(&setting) {
                    differences.push(setting);
                }
            }
        }
        if !differences.is_empty() {
            let message =
                ["the platforms that the pod may land on differ in ", &differences.join(", ")];
            self.caveats.push(CaveatReason::PlatformsDiffer.because(message.concat()));
        }
        Ok(())
    }
}
