//! What every call begins and ends with: the caller's checks, then the metrics.

use std::{sync::Arc, time::Duration};

use futures::FutureExt;
use tokio::time::Instant;

use super::{
    Service,
    caller::{Caller, Proof},
    convert::{duration, invalid},
};
use crate::{
    cluster::{Kind, Permission},
    credentials::{PodScope, Scope, is_namespace_name},
    failure::{Failure, Reason},
    metrics::{self, Rpc},
    proto::{self, identity::Source},
    resolver::{Answered, Request, answer_by},
    text::excerpt,
};

#[derive(Clone)]
pub struct Call {
    pub caller: Caller,
    pub began: Instant,
    pub deadline: Option<Instant>,
}

impl Call {
    pub fn record_error(&self, rpc: Rpc) {
        metrics::lookup(rpc, None, self.began.elapsed());
    }

    /// Runs a look-up and counts it. As an `async fn`, this would hold the large future twice.
    pub fn counted<T>(
        &self,
        rpc: Rpc,
        lookup: impl Future<Output = Result<Answered<T>, Failure>>,
    ) -> impl Future<Output = Result<Answered<T>, Failure>> {
        lookup.inspect(move |result| {
            let status = result.as_ref().ok().map(|answered| answered.provenance.status);
            metrics::lookup(rpc, status, self.began.elapsed());
        })
    }
}

impl Service {
    pub(super) fn begin<T>(&self, request: tonic::Request<T>) -> (Call, T) {
        let began = Instant::now();
        let timeout = request
            .metadata()
            .get("grpc-timeout")
            .and_then(|value| parse_timeout(value.to_str().ok()?));
        // Without the router's word on who this is, the caller has proved nothing.
        let caller = match &self.authentication {
            None => Caller::Local,
            Some(authentication) => request
                .extensions()
                .get()
                .cloned()
                .unwrap_or_else(|| Caller::Remote(authentication.clone(), Proof::None)),
        };
        (
            Call { caller, began, deadline: timeout.and_then(|timeout| answer_by(began, timeout)) },
            request.into_inner(),
        )
    }

    pub(super) async fn admit(
        &self,
        call: &Call,
        identity: Option<proto::Identity>,
        freshness: Option<proto::Freshness>,
    ) -> Result<Request, Failure> {
        let scope = self.scope(call, identity, Permission::GET_IMAGES).await?;
        let freshness = freshness.unwrap_or_default();
        Ok(self
            .request(call, scope)
            .with_max_age(duration("max_age", freshness.max_age)?.unwrap_or(Duration::MAX))
            .with_max_stale(duration("max_stale", freshness.max_stale)?.unwrap_or(Duration::MAX)))
    }

    pub(super) fn request(&self, call: &Call, scope: Scope) -> Request {
        let mut request = self.resolver.request(scope, call.caller.asker());
        request.deadline = call.deadline;
        request
    }

    /// The only way from a message to a scope, so no look-up can come before the caller's checks.
    pub(super) async fn scope(
        &self,
        call: &Call,
        identity: Option<proto::Identity>,
        permission: Permission,
    ) -> Result<Scope, Failure> {
        match identity.and_then(|identity| identity.source) {
            None => call.caller.authenticate().await.map(|()| Scope::None),
            Some(Source::DockerConfig(config)) => {
                call.caller.authenticate().await.map(|()| Scope::Inline(config))
            }
            Some(Source::Pod(pod)) => {
                self.enter(&call.caller, permission, &pod.namespace).await?;
                Ok(Scope::Pod(Arc::new(PodScope::new(
                    pod.namespace,
                    pod.service_account,
                    pod.pull_secrets,
                ))))
            }
            Some(Source::Workload(workload)) => {
                self.enter(&call.caller, permission, &workload.namespace).await?;
                let kind = Kind::of_workload(&workload.kind).ok_or_else(|| {
                    let kinds = Kind::WORKLOADS.map(Kind::name).join(", ");
                    invalid(format!(
                        "the workload kind \"{}\" is not one of {kinds}",
                        excerpt(&workload.kind)
                    ))
                })?;
                Box::pin(self.workloads()?.cluster.scope_of(
                    &workload.namespace,
                    kind,
                    &workload.name,
                ))
                .await
                .map(Scope::Pod)
            }
        }
    }

    /// A request's namespace is a claim until this has passed.
    pub(super) async fn enter(
        &self,
        caller: &Caller,
        permission: Permission,
        namespace: &str,
    ) -> Result<(), Failure> {
        if is_namespace_name(namespace) {
            caller.authorize(permission, Some(namespace)).await?;
        } else {
            caller.authenticate().await?;
        }
        self.resolver.check_namespace(namespace)
    }

    pub(super) fn workloads(&self) -> Result<&super::Workloads, Failure> {
        self.workloads.as_ref().ok_or_else(|| {
            Reason::NoCluster.because("workloads need a cluster: run in one or set --kubeconfig")
        })
    }
}

fn parse_timeout(header: &str) -> Option<Duration> {
    let (count, unit) = header.split_at_checked(header.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(count.parse().ok()?)
}
