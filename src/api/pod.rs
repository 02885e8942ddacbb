//! `ResolvePod`.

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
        CacheStatus, Caveat, Failure, Pick, Platform, Reason,
        pod::{Container, Launch, Pod, PodImage, Role, RunsAs},
    },
    metrics::Rpc,
    proto,
    resolver::{
        Answered, Request,
        pod::{ImageRead, Lookup, PodLookups, PodOptions, PodResolution},
    },
    support::excerpt,
};

const MAX_REPLY_BYTES: usize = 16 << 20;
/// The reservation for a request's length covers this many.
const ORDINARY_CONTAINERS: usize = 16;
/// A container and its look-up, while a registry is waited for.
const CONTAINER_BYTES: usize = 1 << 10;
const NO_CLUSTER: &str =
    "the pod's pull secrets were not read, since there is no cluster (--kubeconfig)";

/// One operation's question about a pod.
pub(super) struct PodCall<'a> {
    pub call: &'a Call,
    pub rpc: Rpc,
    pub namespace: &'a str,
    /// The pod has been created already, whatever its metadata says.
    pub is_update: bool,
    pub freshness: Option<proto::Freshness>,
    pub options: PodOptions,
}

impl Api {
    pub async fn resolve_pod(
        &self,
        call: &Call,
        message: proto::ResolvePodRequest,
    ) -> Result<proto::ResolvePodResponse, Failure> {
        let reserved = call.reserve_json(&message.pod_json).await;
        reserved.inspect_err(|_| call.count_error(Rpc::ResolvePod))?;
        let pod = match message.pod {
            None => Pod::parse(&message.pod_json),
            Some(_) if !message.pod_json.is_empty() => {
                Err(invalid("set pod or pod_json, not both"))
            }
            Some(pod) => Pod::parse(json(Kind::StructValue(pod)).to_string().as_bytes()),
        };
        let pod = pod.inspect_err(report).inspect_err(|_| call.count_error(Rpc::ResolvePod))?;
        let question = PodCall {
            call,
            rpc: Rpc::ResolvePod,
            namespace: &message.namespace,
            is_update: false,
            freshness: message.freshness,
            options: PodOptions {
                digests_only: message.digests_only,
                checks_layers: message.check_layers,
                ..Default::default()
            },
        };
        let skips = message.skip_with_command;
        let is_wanted =
            |image: &PodImage| !(skips && image.container.is_some_and(Container::has_command));
        let (_, resolution) = self.resolve_images(&question, &pod, is_wanted).await?;
        let mut reply = pod_reply(&resolution, message.all_platforms)?;
        if message.digests_only {
            reply.platforms.clear();
            reply.no_common_platform = false;
        } else if let Some(warning) = self.unknown_nodes_warning() {
            for provenance in reply.containers.iter_mut().filter_map(|one| one.provenance.as_mut())
            {
                provenance.warnings.push(warning.clone());
            }
        }
        Ok(reply)
    }

    /// `None` without a cluster, and where the nodes' platforms are known.
    pub(super) fn unknown_nodes_warning(&self) -> Option<String> {
        let cluster = &self.workloads.as_ref()?.cluster;
        let are_known = self.resolver.nodes().are_known();
        if are_known { None } else { Some(cluster.unknown_nodes_warning()) }
    }

    /// Checks the caller, and reads the wanted images with the pod's own credentials.
    pub(super) async fn resolve_images<'p>(
        &self,
        question: &PodCall<'_>,
        pod: &'p Pod,
        is_wanted: impl Fn(&PodImage) -> bool,
    ) -> Result<(Request, PodResolution<'p>), Failure> {
        let PodCall { call, rpc, options, .. } = *question;
        let resolve = async {
            let scope = scope_of(question.namespace, pod, question.is_update)?;
            let misses_secrets = self.workloads.is_none() && !scope.pull_secrets.is_empty();
            let scope = self.checks.authorize_pod(&call.caller, scope).await?;
            let request = self.request(call, scope, question.freshness)?;
            let unusual = pod.spec.images().count().saturating_sub(ORDINARY_CONTAINERS);
            if unusual > 0 {
                call.memory.reserve_more(unusual * CONTAINER_BYTES)?;
            }
            let on_end = &|status| call.count(rpc, status);
            let lookups =
                PodLookups { resolver: &self.resolver, request: &request, options, on_end };
            let mut resolution = lookups.resolve(&pod.spec, is_wanted).await;
            if misses_secrets {
                resolution.lookups_mut().for_each(note_unread_secrets);
            }
            Ok((request, resolution))
        };
        observed(rpc.name(), resolve).await.inspect_err(|_| call.count_error(rpc))
    }
}

fn note_unread_secrets(lookup: &mut Lookup) {
    if let Some(read) = &mut lookup.read {
        read.provenance.warnings.push(NO_CLUSTER.to_owned());
    }
    lookup.failure = lookup.failure.take().map(blame_unread_secrets);
}

/// For a scope whose pull secrets were not read, for lack of a cluster.
pub(super) fn blame_unread_secrets(failure: Failure) -> Failure {
    match failure.reason {
        Reason::CredentialsRejected => {
            Reason::NoCluster.because(format!("{failure}; {NO_CLUSTER}"))
        }
        _ => failure,
    }
}

/// The reply's containers, then its volumes, are in the order of the pod's `images`.
pub(super) fn pod_reply(
    resolution: &PodResolution,
    all_platforms: bool,
) -> Result<proto::ResolvePodResponse, Failure> {
    let common = resolution.common_platforms();
    let mut reply = proto::ResolvePodResponse {
        platforms: platform_names(&common),
        no_common_platform: common.is_empty(),
        ..Default::default()
    };
    // Counted as it grows, since many containers could each copy one huge command.
    let mut bytes = 0;
    for (named, lookup) in resolution.images() {
        let mut resolved = match lookup {
            Some(lookup) => container_reply(named, lookup, &common, all_platforms)
                .unwrap_or_else(|failure| failed_container(named, failure)),
            None => proto::ResolvedContainer { skipped: true, ..Default::default() },
        };
        resolved.name = named.name.to_owned();
        resolved.image = named.image.to_owned();
        resolved.verification = lookup.and_then(|it| it.verification.as_ref()).map(Into::into);
        bytes += resolved.encoded_len();
        if bytes > MAX_REPLY_BYTES {
            let cause = "the configs of the pod's containers together exceed the limit of 16 MiB";
            return Err(Reason::TooLarge.because(cause)).inspect_err(report);
        }
        match named.role {
            Role::Volume => reply.volumes.push(resolved),
            _ => reply.containers.push(resolved),
        }
    }
    Ok(reply)
}

/// Without its name and image.
fn container_reply(
    named: &PodImage,
    lookup: &Lookup,
    nodes: &[Platform],
    all_platforms: bool,
) -> Result<proto::ResolvedContainer, Failure> {
    let launch = lookup.launch(named, nodes)?;
    let Some(read) = &lookup.read else { return Ok(proto::ResolvedContainer::default()) };
    let of_policy = named.pull_caveat(read.provenance.status == CacheStatus::Static);
    Ok(image_reply(read, launch, of_policy, all_platforms))
}

/// What a reply says of an image that was read. `of_policy` is its pull policy's caveat.
pub(super) fn image_reply(
    read: &Answered<ImageRead>,
    launch: Launch,
    of_policy: Option<Caveat>,
    all_platforms: bool,
) -> proto::ResolvedContainer {
    let mut resolved = proto::ResolvedContainer {
        command: launch.command,
        platforms_agree: launch.platforms_agree,
        uid: launch.runs_as.and_then(RunsAs::uid),
        uid_in_passwd: launch.runs_as == Some(RunsAs::Named),
        ..Default::default()
    };
    resolved.digest = read.value.digest().unwrap_or_default().to_owned();
    resolved.pinned_reference = read.pinned_reference();
    let view = read.value.view();
    if let Some(view) = view {
        resolved.platforms = platform_names(&view.platforms);
        if !view.chosen.is_artifact {
            resolved.config = view.config.clone();
            if all_platforms {
                resolved.all_configs.push(view.config.clone());
                resolved.all_configs.extend(view.others().map(Pick::encode));
            }
        }
    }
    let of_image = view.into_iter().flat_map(|view| view.caveats.iter().cloned());
    let caveats = of_policy.into_iter().chain(of_image).chain(launch.caveat);
    resolved.provenance = Some(with_caveats(read.provenance.clone().into(), caveats));
    resolved
}

fn failed_container(named: &PodImage, failure: Failure) -> proto::ResolvedContainer {
    report(&failure);
    let caveat = named.caveat_of_failure(&failure);
    let provenance = caveat.map(|caveat| with_caveats(proto::Provenance::default(), [caveat]));
    proto::ResolvedContainer { failure: Some(failure.into()), provenance, ..Default::default() }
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
