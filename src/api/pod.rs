//! `ResolvePod`.

use std::sync::Arc;

use futures::{FutureExt, StreamExt, stream};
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
    image::{
        Failure, Platform, Reason,
        pod::{Container, Pod, PodImage, PullPolicy, Role},
    },
    metrics::Rpc,
    proto::{self, CacheStatus},
    resolver::{Answered, ConfigQuery, ImageRead, Pick, Request, Resolver},
    support::excerpt,
};

/// So that no pod fills its namespace's queue by itself, which would pass for an outage.
const MAX_CONCURRENT_LOOKUPS: usize = 32;
const MAX_REPLY_BYTES: usize = 16 << 20;
const NO_CLUSTER: &str =
    "the pod's pull secrets were not read, since there is no cluster (--kubeconfig)";

#[derive(Clone, Copy, Default)]
pub struct PodOptions {
    pub digests_only: bool,
    pub all_platforms: bool,
    pub freshness: Option<proto::Freshness>,
    /// Ask the registry what each tag names now.
    pub revalidates_tags: bool,
    /// Also ask for the digest that each tag names, as a node does.
    pub checks_digests: bool,
    /// The pod has been created already, whatever its metadata says.
    pub is_update: bool,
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
    query: ConfigQuery,
    misses_secrets: bool,
}

type Read = Result<Answered<ImageRead>, Failure>;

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
        let options = PodOptions { digests_only, all_platforms, freshness, ..Default::default() };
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
            let scope = scope_of(namespace, pod, options.is_update)?;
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
            };
            let mut distinct: Vec<PodImage> = Vec::new();
            for named in pod.spec.images() {
                if is_wanted(&named) && !distinct.iter().any(|other| is_read_alike(other, &named)) {
                    distinct.push(named);
                }
            }
            let reads = lookups.read_all(&distinct).await;
            lookups.reply(|named| {
                let position = distinct.iter().position(|other| is_read_alike(other, named))?;
                reads.get(position).filter(|_| is_wanted(named))
            })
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
    /// In the same order.
    async fn read_all(&self, images: &[PodImage<'_>]) -> Vec<Read> {
        let mut lookups = Vec::new();
        for (position, named) in images.iter().enumerate() {
            let lookup = self.call.counted(self.options.rpc(), self.read(named));
            lookups.push(lookup.map(move |read| (position, read)));
        }
        // Unordered, so that one slow registry keeps no other image from starting.
        let mut reads: Vec<_> =
            stream::iter(lookups).buffer_unordered(MAX_CONCURRENT_LOOKUPS).collect().await;
        reads.sort_unstable_by_key(|(position, _)| *position);
        reads.into_iter().map(|(_, read)| read).collect()
    }

    async fn read(&self, named: &PodImage<'_>) -> Read {
        let query = if self.options.digests_only { None } else { Some(&self.query) };
        let request = if self.options.revalidates_tags && !named.image.contains('@') {
            &self.request.revalidating()
        } else {
            &self.request
        };
        let read = self.resolver.pod_image(request, named, query).await?;
        if self.options.checks_digests {
            Box::pin(self.resolver.check_digest_is_served(&self.request, &read)).await?;
        }
        Ok(read)
    }

    /// `read` is `None` for an image that was not wanted.
    fn outcome(&self, named: &PodImage, read: Option<&Read>) -> Outcome {
        let blank = proto::ResolvedContainer {
            name: named.name.to_owned(),
            image: named.image.to_owned(),
            ..Default::default()
        };
        let read = match read {
            None => return (proto::ResolvedContainer { skipped: true, ..blank }, None),
            Some(Err(failure)) => return self.failed(named, failure.clone(), blank),
            Some(Ok(read)) => read,
        };
        let value = match read.value.resolve(named) {
            Ok(value) => value,
            Err(failure) => return self.failed(named, failure, blank),
        };
        let mut provenance = read.provenance.clone();
        provenance.warnings.extend(self.misses_secrets.then(|| NO_CLUSTER.to_owned()));
        let of_policy = Resolver::pull_caveat(named, provenance.status == CacheStatus::Static);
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

    fn reply<'r>(
        &self,
        read_of: impl Fn(&PodImage) -> Option<&'r Read>,
    ) -> Result<proto::ResolvePodResponse, Failure> {
        let mut reply = proto::ResolvePodResponse::default();
        let mut common: Option<Vec<Platform>> = None;
        // Counted as it grows, since many containers could each copy one huge command.
        let mut bytes = 0;
        for named in self.pod.spec.images() {
            let (resolved, runs_on) = self.outcome(&named, read_of(&named));
            bytes += resolved.encoded_len();
            if bytes > MAX_REPLY_BYTES {
                return Err(Reason::TooLarge.because(
                    "the configs of the pod's containers together exceed the limit of 16 MiB",
                ));
            }
            match (&mut common, runs_on) {
                (Some(common), Some(runs_on)) => common.retain(|node| runs_on.contains(node)),
                (None, runs_on) => common = runs_on,
                (Some(_), None) => {}
            }
            match named.role {
                Role::Volume => reply.volumes.push(resolved),
                _ => reply.containers.push(resolved),
            }
        }
        if !self.options.digests_only {
            let common = common.as_deref().unwrap_or(&self.query.platforms);
            reply.platforms = platform_names(common);
            reply.no_common_platform = common.is_empty();
        }
        Ok(reply)
    }
}

/// Whether one look-up serves both.
fn is_read_alike(one: &PodImage, other: &PodImage) -> bool {
    let how = |named: &PodImage| (named.policy == PullPolicy::Always, named.role == Role::Volume);
    one.image == other.image && how(one) == how(other)
}

fn scope_of(namespace: &str, pod: &Pod, is_update: bool) -> Result<PodScope, Failure> {
    let namespace = match (namespace, pod.metadata.namespace.as_str()) {
        (namespace, "") | ("", namespace) => namespace,
        (asked, own) if asked == own => asked,
        (asked, own) => {
            let (asked, own) = (excerpt(asked), excerpt(own));
            return Err(invalid(format!("the request names namespace {asked}, and the pod {own}")));
        }
    };
    let account = pod.spec.service_account().to_owned();
    let scope = PodScope::new(namespace.to_owned(), account, pod.spec.pull_secrets());
    Ok(if is_update || pod.exists() { scope.for_existing_pod() } else { scope })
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
