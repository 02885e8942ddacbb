//! The proof that a scope may be used, which every look-up starts from.

use super::Scope;
use crate::sync::budget::Tenant;

/// On whose behalf a look-up runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Principal {
    /// A container of the daemon's own pod.
    Local,
    /// An authenticated caller.
    Remote,
    Warmer,
}

/// A scope that its principal was found entitled to. Only an [`Authority`] makes one.
#[derive(Clone, Debug)]
pub struct Authorized<S> {
    scope: S,
    principal: Principal,
    tenant: Tenant,
}

impl<S> Authorized<S> {
    pub fn scope(&self) -> &S {
        &self.scope
    }

    pub fn principal(&self) -> Principal {
        self.principal
    }

    /// Whose share of memory and cache its work takes.
    pub fn tenant(&self) -> Tenant {
        self.tenant
    }
}

impl Authorized<Scope> {
    /// A remote caller that named no namespace, and so passed no access review.
    pub fn is_stranger(&self) -> bool {
        self.principal != Principal::Local && self.scope.namespace().is_none()
    }
}

/// Whose share of memory and queues a namespace's work takes.
pub fn namespace_tenant(namespace: &str) -> Tenant {
    Tenant::of(("namespace", namespace))
}

/// The right to authorize. A daemon has two, and neither can be copied or made elsewhere.
pub struct Authority(());

/// A daemon's two authorities.
pub struct Authorities {
    /// For the caller checks in `api`.
    pub callers: Authority,
    /// For warming, which uses only each workload's own scope.
    pub workloads: Authority,
}

/// Lets the module that wires the daemon keep [`Authorities::new`] to itself, which visibility
/// cannot do from here. That module implements this, with a type that only it can make, and the
/// compiler allows no second implementation.
pub trait MadeBy {
    type Maker;
}

impl Authorities {
    pub fn new(_: <Self as MadeBy>::Maker) -> Self {
        Self { callers: Authority(()), workloads: Authority(()) }
    }

    #[cfg(test)]
    pub fn for_tests() -> Self {
        Self { callers: Authority(()), workloads: Authority(()) }
    }
}

impl Authority {
    pub fn authorize(&self, principal: Principal, scope: Scope) -> Authorized<Scope> {
        let tenant = match &scope {
            Scope::Pod(pod) => namespace_tenant(&pod.namespace),
            // Or a remote caller would get a new share with each space that it adds to its config.
            _ if principal != Principal::Local => Tenant::of("stranger"),
            Scope::Inline(config) => Tenant::of(("inline", config)),
            Scope::None => Tenant::of("none"),
        };
        Authorized { scope, principal, tenant }
    }
}
