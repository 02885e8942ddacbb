//! `ResolvePod`.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use futures::{FutureExt, future::try_join_all};
use prost::Message;
use prost_types::value::Kind;
use serde_json::Value;

use super::{
    Api,
    call::{Call, observed},
    convert::{invalid, platform_names, with_caveats},
    report,
};
use crate::{
    credentials::PodScope,
    metrics::Rpc,
    model::{
        Failure, Platform, Reason,
        pod::{Container, Pod, PodImage, Role},
        proto::{self, CacheStatus},
    },
    resolver::{Answered, Pick, Request, Resolver, WhichConfig},
    support::excerpt,
};

const MAX_REPLY_BYTES: usize = 16 << 20;
const NO_CLUSTER: &str =
    "the pod's pull secrets were not read, since there is no cluster (--kubeconfig)";

#[derive(Clone, Copy, Default)]
pub struct PodOptions {
    pub digests_only: bool,
    pub all_platforms: bool,
    pub freshness: Option<proto::Freshness>,
    /// `None` is `ResolvePod`.
    pub counted_as: Option<Rpc>,
}

/// What the look-ups for one pod share.
struct Lookups<'a> {
    resolver: &'a Arc<Resolver>,
    call: &'a Call,
    pod: &'a Pod,
    options: PodOptions,
    request: Request,
    query: WhichConfig,
    misses_secrets: bool,
    /// Counted as each answer arrives, since 256 containers could each copy one huge command.
    reply_bytes: AtomicUsize,
}

/// An image's answer, and the platforms that it runs on, if that is known.
type Outcome = (proto::ResolvedContainer, Option<Vec<Platform>>);

impl Api {
    pub async fn resolve_pod(
        &self,
        call: &Call,
        message: proto::ResolvePodRequest,
    ) -> Result<proto::ResolvePodResponse, Failure> {
        let pod = match message.pod {
            None => Pod::parse(&message.pod_json),
            Some(_) if !message.pod_json.is_empty() => {
                Err(invalid("set pod or pod_json, not both"))
            }
            Some(pod) => Pod::parse(json(Kind::StructValue(pod)).to_string().as_bytes()),
        };
        let pod = pod.inspect_err(report).inspect_err(|_| call.count_error(Rpc::ResolvePod))?;
        let proto::ResolvePodRequest { digests_only, all_platforms, freshness, .. } = message;
        let options = PodOptions { digests_only, all_platforms, freshness, counted_as: None };
        let skips = message.skip_with_command;
        let is_wanted =
            |image: &PodImage| !(skips && image.container.is_some_and(Container::has_command));
        self.resolve_images(call, &message.namespace, &pod, options, is_wanted).await
    }

    /// The reply's containers, then its volumes, are in the order of the pod's `images`.
    pub async fn resolve_images(
        &self,
        call: &Call,
        namespace: &str,
        pod: &Pod,
        options: PodOptions,
        is_wanted: impl Fn(&PodImage) -> bool,
    ) -> Result<proto::ResolvePodResponse, Failure> {
        let resolve = async {
            let scope = scope_of(namespace, pod)?;
            let misses_secrets = self.workloads.is_none() && !scope.pull_secrets.is_empty();
            let scope = self.checks.authorize_pod(&call.caller, scope).await?;
            let lookups = Lookups {
                resolver: &self.resolver,
                call,
                pod,
                options,
                request: self.request(call, scope, options.freshness)?,
                query: self.resolver.query_for(&pod.spec.placement()),
                misses_secrets,
                reply_bytes: AtomicUsize::new(0),
            };
            let mut each = Vec::new();
            for image in pod.spec.images() {
                let lookup = lookups.image(image, is_wanted(&image));
                each.push(lookup.map(|outcome| lookups.within_limit(outcome)));
            }
            let outcomes = try_join_all(each).await?;
            Ok(lookups.reply(outcomes))
        };
        observed(options.rpc().name(), resolve)
            .await
            .inspect_err(|_| call.count_error(options.rpc()))
    }

    /// The platforms that `pod` may land on, whatever its images.
    pub fn node_platforms(&self, pod: &Pod) -> Arc<[Platform]> {
        self.resolver.query_for(&pod.spec.placement()).platforms
    }
}

impl PodOptions {
    fn rpc(&self) -> Rpc {
        self.counted_as.unwrap_or(Rpc::ResolvePod)
    }
}

impl Lookups<'_> {
    async fn image(&self, named: PodImage<'_>, is_wanted: bool) -> Outcome {
        let (name, image) = (named.name.to_owned(), named.image.to_owned());
        let blank = proto::ResolvedContainer { name, image, ..Default::default() };
        if !is_wanted {
            return (proto::ResolvedContainer { skipped: true, ..blank }, None);
        }
        let query = (!self.options.digests_only).then_some(&self.query);
        let lookup = self.resolver.pod_image(&self.request, &self.pod.spec, &named, query);
        let Answered { value, mut provenance } =
            match self.call.counted(self.options.rpc(), lookup).await {
                Ok(answered) => answered,
                Err(failure) => return self.failed(&named, failure, blank),
            };
        provenance.warnings.extend(self.misses_secrets.then(|| NO_CLUSTER.to_owned()));
        let of_policy = Resolver::pull_caveat(&named, provenance.status == CacheStatus::Static);
        let mut all_configs = Vec::new();
        if self.options.all_platforms && !value.config.is_empty() {
            all_configs.push(value.config.clone());
            all_configs.extend(value.others.iter().map(Pick::encode));
        }
        let resolved = proto::ResolvedContainer {
            digest: value.digest,
            pinned_reference: value.pinned_reference,
            command: value.command,
            platforms_agree: value.platforms_agree,
            config: value.config,
            all_configs,
            platforms: platform_names(&value.offered),
            provenance: Some(with_caveats(
                provenance.into(),
                of_policy.into_iter().chain(value.caveats),
            )),
            ..blank
        };
        (resolved, value.runs_on)
    }

    fn failed(
        &self,
        named: &PodImage,
        mut failure: Failure,
        blank: proto::ResolvedContainer,
    ) -> Outcome {
        if self.misses_secrets && failure.reason == Reason::CredentialsRejected {
            failure = Reason::NoCluster.because(format!("{failure}; {NO_CLUSTER}"));
        }
        report(&failure);
        // A node that holds the image may run it all the same.
        let provenance = Resolver::pull_caveat(named, false)
            .filter(|_| failure.reason != Reason::InvalidReference)
            .map(|caveat| with_caveats(proto::Provenance::default(), [caveat]));
        let runs_on = (failure.reason == Reason::PlatformNotFound).then(Vec::new);
        (proto::ResolvedContainer { failure: Some(failure.into()), provenance, ..blank }, runs_on)
    }

    fn within_limit(&self, outcome: Outcome) -> Result<Outcome, Failure> {
        let bytes = outcome.0.encoded_len();
        if self.reply_bytes.fetch_add(bytes, Ordering::Relaxed) + bytes > MAX_REPLY_BYTES {
            return Err(Reason::TooLarge.because(
                "the configs of the pod's containers together exceed the limit of 16 MiB",
            ));
        }
        Ok(outcome)
    }

    fn reply(&self, outcomes: Vec<Outcome>) -> proto::ResolvePodResponse {
        let mut reply = proto::ResolvePodResponse::default();
        let mut common = self.query.platforms.to_vec();
        for (named, (resolved, runs_on)) in self.pod.spec.images().zip(outcomes) {
            common.retain(|node| runs_on.as_ref().is_none_or(|runs_on| runs_on.contains(node)));
            match named.role {
                Role::Volume => reply.volumes.push(resolved),
                _ => reply.containers.push(resolved),
            }
        }
        if !self.options.digests_only {
            (reply.platforms, reply.no_common_platform) =
                (platform_names(&common), common.is_empty());
        }
        reply
    }
}

fn scope_of(namespace: &str, pod: &Pod) -> Result<PodScope, Failure> {
    let namespace = match (namespace, pod.metadata.namespace.as_str()) {
        (namespace, "") | ("", namespace) => namespace,
        (asked, own) if asked == own => asked,
        (asked, own) => {
            let (asked, own) = (excerpt(asked), excerpt(own));
            return Err(invalid(format!("the request names namespace {asked}, and the pod {own}")));
        }
    };
    let account = pod.spec.service_account().to_owned();
    Ok(PodScope::new(namespace.to_owned(), account, pod.spec.pull_secrets()))
}

/// prost has already bounded the depth.
fn json(kind: Kind) -> Value {
    let of = |value: prost_types::Value| value.kind.map_or(Value::Null, json);
    match kind {
        Kind::NullValue(_) => Value::Null,
        Kind::NumberValue(number) => number.into(),
        Kind::StringValue(text) => text.into(),
        Kind::BoolValue(flag) => flag.into(),
        Kind::StructValue(object) => {
            object.fields.into_iter().map(|(key, value)| (key, of(value))).collect()
        }
        Kind::ListValue(list) => list.values.into_iter().map(of).collect(),
    }
}
