//! The look-ups behind a decision. Each is `ResolvePod`'s or `Explain`'s, with their caller checks.

use serde_json::Value;

use super::{Rules, change::Change, patch::path};
use crate::{
    api::{Api, Call, pod::PodOptions},
    image::{
        Failure, Platform, Reason,
        pod::{Pod, PodImage},
    },
    metrics::Rpc,
    proto::{self, ResolvedContainer, identity::Source},
};

type Filter<'a> = &'a (dyn Fn(&PodImage) -> bool + Sync);

pub struct Reading {
    /// One for each of the pod's images, in their order.
    pub images: Vec<ResolvedContainer>,
    pub platforms: Vec<Platform>,
    pub no_common_platform: bool,
}

impl From<proto::ResolvePodResponse> for Reading {
    fn from(reply: proto::ResolvePodResponse) -> Self {
        Self {
            images: reply.containers.into_iter().chain(reply.volumes).collect(),
            platforms: reply.platforms.iter().filter_map(|name| name.parse().ok()).collect(),
            no_common_platform: reply.no_common_platform,
        }
    }
}

impl Api {
    pub(super) async fn read_pod(
        &self,
        call: &Call,
        change: &Change<'_>,
        pod: &Pod,
        rules: Rules,
        is_wanted: Filter<'_>,
    ) -> Result<Reading, Failure> {
        // A pin lasts for the pod's life, so it must not be that of a tag which has since moved.
        let options = PodOptions {
            revalidates_tags: true,
            checks_digests: rules.pullable,
            ..options(change)
        };
        let reply = self.resolve_images(call, change.namespace, pod, options, is_wanted).await?;
        let mut reading = Reading::from(reply);
        self.recall_pins_by_tag(call, change, pod, &mut reading).await?;
        if rules.pin {
            self.add_digests(call, change, pod, &mut reading).await?;
        }
        Ok(reading)
    }

    /// During an outage, `app:1@DIGEST` is known if `app:1` last named that digest. Otherwise
    /// reinvocation would refuse the very pin that the first pass made.
    async fn recall_pins_by_tag(
        &self,
        call: &Call,
        change: &Change<'_>,
        pod: &Pod,
        reading: &mut Reading,
    ) -> Result<(), Failure> {
        let unknown = failed(pod, reading, |image, reason| {
            reason.is_transient() && image.image.contains('@')
        });
        if unknown.is_empty() {
            return Ok(());
        }
        let is_unknown = |image: &PodImage| unknown.contains(&path(image));
        let by_tag = {
            let mut json: Value = change.read()?;
            for image in pod.spec.images().filter(is_unknown) {
                if let Some((field, (tag, _))) =
                    json.pointer_mut(&path(&image)).zip(image.image.split_once('@'))
                {
                    *field = tag.into();
                }
            }
            Pod::parse(json.to_string().as_bytes())?
        };
        let again = self.digests(call, change, &by_tag, &is_unknown).await?;
        for ((image, resolved), again) in pod.spec.images().zip(&mut reading.images).zip(again) {
            let pin = image.image.split_once('@').map(|(_, pin)| pin);
            if is_unknown(&image) && digest(&again) == pin {
                *resolved = again;
            }
        }
        Ok(())
    }

    /// An image that the registry has is pinned even if it cannot run, since its tag may move.
    async fn add_digests(
        &self,
        call: &Call,
        change: &Change<'_>,
        pod: &Pod,
        reading: &mut Reading,
    ) -> Result<(), Failure> {
        use Reason::*;
        let unread = failed(pod, reading, |_, reason| {
            matches!(reason, InvalidRequest | NotAnImage | PlatformNotFound | RunsAsRoot)
        });
        if unread.is_empty() {
            return Ok(());
        }
        let again = self.digests(call, change, pod, &|image| unread.contains(&path(image))).await?;
        for (resolved, again) in reading.images.iter_mut().zip(again) {
            if digest(&again).is_some() {
                resolved.digest = again.digest;
                resolved.provenance = again.provenance;
            }
        }
        Ok(())
    }

    async fn digests(
        &self,
        call: &Call,
        change: &Change<'_>,
        pod: &Pod,
        is_wanted: Filter<'_>,
    ) -> Result<Vec<ResolvedContainer>, Failure> {
        let options = PodOptions { digests_only: true, ..options(change) };
        let reply = self.resolve_images(call, change.namespace, pod, options, is_wanted).await?;
        Ok(Reading::from(reply).images)
    }

    /// What `Explain` adds to a failure, such as a Secret whose key nearly matches.
    pub(super) async fn hints(
        &self,
        call: &Call,
        namespace: &str,
        pod: &Pod,
        image: &str,
    ) -> Vec<String> {
        let source = Source::Pod(proto::PodIdentity {
            namespace: namespace.to_owned(),
            service_account: pod.spec.service_account().to_owned(),
            pull_secrets: pod.spec.pull_secrets(),
        });
        let identity = self.workloads.is_some().then_some(proto::Identity { source: Some(source) });
        let request = proto::ExplainRequest { image: image.to_owned(), identity, dry_run: true };
        self.explain(call, request).await.map(|reply| reply.warnings).unwrap_or_default()
    }
}

fn options(change: &Change) -> PodOptions {
    let is_update = change.old.is_some();
    PodOptions { is_update, counted_as: Some(Rpc::Admission), ..Default::default() }
}

pub fn digest(resolved: &ResolvedContainer) -> Option<&str> {
    Some(resolved.digest.as_str()).filter(|digest| !digest.is_empty())
}

pub fn failure(resolved: &ResolvedContainer) -> Option<Failure> {
    let failure = resolved.failure.as_ref()?;
    Some(Reason::named(&failure.reason)?.because(&failure.message))
}

/// The paths of the images whose failure `matches`.
fn failed(
    pod: &Pod,
    reading: &Reading,
    matches: impl Fn(&PodImage, Reason) -> bool,
) -> Vec<String> {
    let path_if_failed = |(image, resolved): (PodImage, _)| {
        matches(&image, failure(resolved)?.reason).then(|| path(&image))
    };
    pod.spec.images().zip(&reading.images).filter_map(path_if_failed).collect()
}
