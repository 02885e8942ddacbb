//! The proof that a scope may be used, which every look-up starts from.

use super::Scope;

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
}

impl<S> Authorized<S> {
    pub fn scope(&self) -> &S {
        &self.scope
    }

    pub fn principal(&self) -> Principal {
        self.principal
    }
}

impl Authorized<Scope> {
    /// A remote caller that named no namespace, and so passed no access review.
    pub fn is_stranger(&self) -> bool {
        self.principal != Principal::Local && self.scope.namespace().is_none()
    }
}

/// The right to authorize. A daemon has two, and neither can be copied or made elsewhere.
pub struct Authority(());

pub struct Authorities {
    /// For the caller checks in `api`.
    pub callers: Authority,
    /// For warming, which uses only each workload's own scope.
    pub workloads: Authority,
}

impl Authorities {
    pub(super) fn new() -> Self {
        Self { callers: Authority(()), workloads: Authority(()) }
    }
}

impl Authority {
    pub fn authorize(&self, principal: Principal, scope: Scope) -> Authorized<Scope> {
        Authorized { scope, principal }
    }
}
