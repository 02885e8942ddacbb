//! `ResolvePod`.

use std::sync::atomic::{AtomicUsize, Ordering};

use futures::{FutureExt, future::try_join_all};
use prost::Message;

use super::{
    Api,
    call::{Call, observed},
    convert::invalid,
    report,
};
use crate::{
    credentials::PodScope,
    metrics::Rpc,
    model::{
        Failure, Reason,
        pod::{Container, Pod},
        proto,
    },
    resolver::{Request, WhichConfig},
    support::{excerpt, without_bom},
};

const MAX_CONTAINERS: usize = 256;
const MAX_REPLY_BYTES: usize = 16 << 20;
const NO_CLUSTER: &str =
    "the pod's pull secrets were not read, since there is no cluster (--kubeconfig)";

impl Api {
    pub async fn resolve_pod(
        &self,
        call: &Call,
        message: proto::ResolvePodRequest,
    ) -> Result<proto::ResolvePodResponse, Failure> {
        let resolved = observed("ResolvePod", self.containers(call, message)).await;
        let containers = resolved.inspect_err(|_| call.count_error(Rpc::ResolvePod))?;
        Ok(proto::ResolvePodResponse { containers, ..Default::default() })
    }

    async fn containers(
        &self,
        call: &Call,
        message: proto::ResolvePodRequest,
    ) -> Result<Vec<proto::ResolvedContainer>, Failure> {
        let pod = parse(&message.pod_json)?;
        let namespace = match (message.namespace.as_str(), pod.metadata.namespace.as_str()) {
            (namespace, "") | ("", namespace) => namespace,
            (asked, own) if asked == own => asked,
            (asked, own) => {
                return Err(invalid(format!(
                    "the request names namespace {}, and the pod {}",
                    excerpt(asked),
                    excerpt(own)
                )));
            }
        };

        let scope = PodScope::new(
            namespace.to_owned(),
            pod.spec.service_account().to_owned(),
            pod.spec.pull_secrets(),
        );
        let misses_secrets = self.workloads.is_none() && !scope.pull_secrets.is_empty();
        let request =
            self.request(call, self.checks.authorize_pod(&call.caller, scope).await?, None)?;
        let query = self.resolver.query_for(&pod.spec);
        // Counted as each one arrives, since 256 containers could each copy one huge command.
        let reply_bytes = AtomicUsize::new(0);
        let within_limit = |resolved: proto::ResolvedContainer| {
            let bytes = resolved.encoded_len();
            if reply_bytes.fetch_add(bytes, Ordering::Relaxed) + bytes > MAX_REPLY_BYTES {
                return Err(Reason::TooLarge.because(
                    "the configs of the pod's containers together exceed the limit of 16 MiB",
                ));
            }
            Ok(resolved)
        };
        let containers = pod.spec.containers().map(|container| {
            self.container(call, &request, container, &query, misses_secrets).map(within_limit)
        });
        try_join_all(containers).await
    }

    async fn container(
        &self,
        call: &Call,
        request: &Request,
        container: &Container,
        query: &WhichConfig,
        misses_secrets: bool,
    ) -> proto::ResolvedContainer {
        let name = container.name.clone();
        match call
            .counted(Rpc::ResolvePod, self.resolver.container(request, container, query))
            .await
        {
            Ok(mut answered) => {
                answered.provenance.warnings.extend(misses_secrets.then(|| NO_CLUSTER.to_owned()));
                proto::ResolvedContainer {
                    name,
                    failure: None,
                    pinned_reference: answered.value.pinned_reference,
                    command: answered.value.command,
                    platforms_agree: answered.value.platforms_agree,
                    config: answered.value.pick.encode(false),
                    provenance: Some(answered.provenance.into()),
                    ..Default::default()
                }
            }
            Err(mut failure) => {
                if misses_secrets && failure.reason == Reason::CredentialsRejected {
                    failure = Reason::NoCluster.because(format!("{failure}; {NO_CLUSTER}"));
                }
                report(&failure);
                proto::ResolvedContainer {
                    name,
                    failure: Some(failure.into()),
                    ..Default::default()
                }
            }
        }
    }
}

fn parse(json: &[u8]) -> Result<Pod, Failure> {
    let json = without_bom(json);
    let pod: Pod = serde_json::from_slice(json)
        .map_err(|error| invalid(format!("the pod is unreadable: {}", fault(json, &error))))?;
    match pod.spec.containers().count() {
        _ if !matches!(pod.kind.as_str(), "" | "Pod") => {
            Err(invalid(format!("pod_json is a {}, not a Pod", excerpt(&pod.kind))))
        }
        0 => Err(invalid("pod_json has no spec.containers")),
        count if count > MAX_CONTAINERS => Err(Reason::TooLarge
            .because(format!("the pod has more than the limit of {MAX_CONTAINERS} containers"))),
        _ => Ok(pod),
    }
}

/// Names the field but not its value, as serde's own message would: arguments may hold a password.
fn fault(json: &[u8], error: &serde_json::Error) -> String {
    let traced =
        serde_path_to_error::deserialize::<_, Pod>(&mut serde_json::Deserializer::from_slice(json));
    let (Err(traced), true) = (traced, error.is_data()) else {
        return format!("invalid JSON at line {} column {}", error.line(), error.column());
    };
    let wants_string = error
        .to_string()
        .rsplit(", expected ")
        .next()
        .is_some_and(|rest| rest.starts_with("a string"));
    let advice = if wants_string { "must be a string; quote it" } else { "has the wrong type" };
    format!("{} {advice}", excerpt(&traced.path().to_string()))
}
