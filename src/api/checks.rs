//! The caller checks: the only way from a message to a scope that the resolver accepts.

use std::sync::Arc;

use super::{Caller, convert::invalid, no_cluster};
use crate::{
    cluster::{Cluster, Kind, Permission},
    credentials::{Authority, Authorized, PodScope, Scope, is_namespace_name},
    image::Failure,
    proto::{self, identity::Source},
    resolver::Resolver,
    support::excerpt,
};

/// Decides whether a caller may use a scope. Only it can authorise one for a call.
pub struct CallerChecks {
    authority: Authority,
    resolver: Arc<Resolver>,
    cluster: Option<Arc<Cluster>>,
}

impl CallerChecks {
    pub fn new(
        authority: Authority,
        resolver: Arc<Resolver>,
        cluster: Option<Arc<Cluster>>,
    ) -> Self {
        Self { authority, resolver, cluster }
    }

    pub async fn authorize(
        &self,
        caller: &Caller,
        permission: Permission,
        identity: Option<proto::Identity>,
    ) -> Result<Authorized<Scope>, Failure> {
        let scope = match identity.and_then(|identity| identity.source) {
            None => caller.authorize_anywhere(permission).await.map(|()| Scope::None)?,
            Some(Source::DockerConfig(config)) => {
                caller.authorize_anywhere(permission).await.map(|()| Scope::Inline(config))?
            }
            Some(Source::Pod(proto::PodIdentity { namespace, service_account, pull_secrets })) => {
                self.enter(caller, permission, &namespace).await?;
                Scope::Pod(Arc::new(PodScope::new(namespace, service_account, pull_secrets)))
            }
            Some(Source::Workload(workload)) => {
                self.enter(caller, permission, &workload.namespace).await?;
                Scope::Pod(Box::pin(self.scope_of(workload)).await?)
            }
        };
        Ok(self.authority.authorize(caller.principal(), scope))
    }

    /// Without a cluster a pod has no pull secrets to read, and is looked up with none.
    pub async fn authorize_pod(
        &self,
        caller: &Caller,
        pod: PodScope,
    ) -> Result<Authorized<Scope>, Failure> {
        self.enter(caller, Permission::GET_IMAGES, &pod.namespace).await?;
        let scope = if self.cluster.is_some() { Scope::Pod(Arc::new(pod)) } else { Scope::None };
        Ok(self.authority.authorize(caller.principal(), scope))
    }

    pub async fn authorize_scope(
        &self,
        caller: &Caller,
        permission: Permission,
        pod: PodScope,
    ) -> Result<Authorized<Scope>, Failure> {
        self.enter(caller, permission, &pod.namespace).await?;
        Ok(self.authority.authorize(caller.principal(), Scope::Pod(Arc::new(pod))))
    }

    /// A request's namespace is a claim until this has passed.
    pub async fn enter(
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

    async fn scope_of(&self, workload: proto::WorkloadRef) -> Result<Arc<PodScope>, Failure> {
        let kind = Kind::of_workload(&workload.kind).ok_or_else(|| {
            let (kind, kinds) =
                (excerpt(&workload.kind), Kind::WORKLOADS.map(Kind::name).join(", "));
            invalid(format!("the workload kind \"{kind}\" is not one of {kinds}"))
        })?;
        let cluster = self.cluster.as_ref().ok_or_else(no_cluster)?;
        cluster.scope_of(&workload.namespace, kind, &workload.name).await
    }
}
