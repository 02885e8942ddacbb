//! Every container of a pod, as an admission webhook needs them.

use std::{sync::Arc, time::Duration};

use super::{Answered, Others, Pick, Request, Resolver, WhichConfig, parse_image};
use crate::model::{
    Failure, ImageRef, Reason, Selector,
    pod::{Container, PodSpec},
};

pub struct ResolvedContainer {
    pub pinned_reference: String,
    pub pick: Pick,
    pub command: Vec<String>,
    pub platforms_agree: bool,
}

impl Resolver {
    /// The images to compare for `pod`: one for each platform that it may land on.
    pub fn query_for(&self, pod: &PodSpec) -> WhichConfig {
        let any = self.for_every_node();
        // A pod that no node matches is the scheduler's to report.
        match pod.platforms(&any.platforms).filter(|platforms| !platforms.is_empty()) {
            Some(platforms) => {
                WhichConfig { platforms: platforms.into(), is_required: true, ..any }
            }
            None => any,
        }
    }

    pub fn for_every_node(&self) -> WhichConfig {
        WhichConfig { others: Others::Wanted, ..self.for_preferred_node() }
    }

    pub async fn container(
        self: &Arc<Self>,
        request: &Request,
        container: &Container,
        query: &WhichConfig,
    ) -> Result<Answered<ResolvedContainer>, Failure> {
        let image = parse_image(&container.image)?;
        let max_age =
            if is_always_pulled(container, &image) { Duration::ZERO } else { Duration::MAX };
        let answered = self.config(&request.clone().with_max_age(max_age), &image, query).await?;
        let mut commands = answered.value.all.iter().map(|pick| {
            let words = pick.image.summary();
            container.effective_command(&words.entrypoint, &words.cmd)
        });
        let command = commands.next().filter(|command| !command.is_empty()).ok_or_else(|| {
            Reason::InvalidRequest.because(format!(
                "the container has no command, and {image} has no entrypoint or cmd"
            ))
        })?;
        let platforms_agree = commands.all(|other| other == command);
        Ok(answered.map(|configs| ResolvedContainer {
            pinned_reference: configs
                .digest
                .map_or_else(|| image.to_string(), |digest| image.pinned(&digest.to_string())),
            pick: configs.chosen,
            command,
            platforms_agree,
        }))
    }
}

/// With the API server's default, for a manifest that has not been through it.
fn is_always_pulled(container: &Container, image: &ImageRef) -> bool {
    match container.image_pull_policy.as_str() {
        "" => image.tag() == Some("latest") && matches!(image.selector(), Selector::Tag(_)),
        policy => policy == "Always",
    }
}
