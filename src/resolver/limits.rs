//! Limits that keep one tenant or one slow registry from using up the daemon. Hits pass none of them.

use std::{sync::Arc, time::Duration};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Request;
use crate::{
    credentials::{Access, Scope},
    model::{Failure, Reason},
    registry,
    support::{Key, WeakMap},
};

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub registry_concurrency: usize,
    pub namespace_concurrency: usize,
    pub max_pending: usize,
}

impl Limits {
    /// A quarter of a registry's places is always kept for callers.
    pub fn warming_concurrency(&self) -> usize {
        (self.registry_concurrency * 3 / 4).max(1)
    }
}

pub struct Limiter {
    waiting: Pools,
    waiting_for_tenant: Pools,
    waiting_on_registry: Pools,
    waiting_for_tenant_on_registry: Pools,
    fetching_from_registry: Pools,
    fetching_for_tenant: Pools,
}

pub type Share = OwnedSemaphorePermit;
pub type Pass = Vec<OwnedSemaphorePermit>;

impl Limiter {
    pub fn new(limits: Limits) -> Self {
        Self {
            waiting: Pools::new(limits.max_pending * 2),
            waiting_for_tenant: Pools::new(limits.max_pending),
            waiting_on_registry: Pools::new(limits.max_pending),
            waiting_for_tenant_on_registry: Pools::new(limits.max_pending.div_ceil(2)),
            fetching_from_registry: Pools::new(limits.registry_concurrency),
            fetching_for_tenant: Pools::new(limits.namespace_concurrency),
        }
    }

    /// Counts a caller that has missed, or sheds it. The warmer bounds itself.
    pub fn admit(&self, request: &Request, registry: &str) -> Result<Pass, Failure> {
        if request.is_warming() {
            return Ok(Pass::new());
        }
        let tenant = tenant(request);
        [
            (
                &self.waiting_for_tenant_on_registry,
                Key::of(&[&tenant.0, &registry_key(registry).0]),
                "this namespace on this registry",
            ),
            (&self.waiting_for_tenant, tenant, "this namespace"),
            (&self.waiting_on_registry, registry_key(registry), "this registry"),
            (&self.waiting, Key::of(&[]), "registries"),
        ]
        .into_iter()
        .map(|(pools, key, whom)| {
            pools.get(key).try_acquire_owned().map_err(|_| {
                Reason::Overloaded.because(format!(
                    "{} look-ups are already waiting for {whom} (--max-pending)",
                    pools.size
                ))
            })
        })
        .collect()
    }

    pub fn has_callers(&self, registry: &str) -> bool {
        self.waiting_on_registry.get(registry_key(registry)).available_permits()
            < self.waiting_on_registry.size
    }

    /// A place in the tenant's share of the registry, if one is free now.
    pub fn try_share(&self, request: &Request, access: &Access) -> Option<Share> {
        self.share(request, access).try_acquire_owned().ok()
    }

    /// Waits for room to fetch: first within the tenant's share, then at the registry.
    pub async fn slot(
        &self,
        request: &Request,
        access: &Access,
        share: Option<Share>,
        patience: Duration,
    ) -> Result<Pass, registry::Error> {
        let host = access.host();
        let both = async {
            let share = match share {
                Some(share) => share,
                None => self.share(request, access).acquire_owned().await.ok()?,
            };
            Some(vec![
                share,
                self.fetching_from_registry.get(registry_key(host)).acquire_owned().await.ok()?,
            ])
        };
        tokio::time::timeout(patience, both).await.ok().flatten().ok_or_else(|| {
            registry::Error::Overloaded(format!(
                "no fetch from {host} could start within {patience:?} (--namespace-concurrency, --registry-concurrency)"
            ))
        })
    }

    fn share(&self, request: &Request, access: &Access) -> Arc<Semaphore> {
        self.fetching_for_tenant.get(Key::of(&[&tenant(request).0, &registry_key(access.host()).0]))
    }
}

/// Warming has a share of its own, so it never takes a namespace's.
pub fn tenant(request: &Request) -> Key {
    match request.scope.scope() {
        _ if request.is_warming() => Key::of(&[b"warmer"]),
        // Or a remote caller would get a new share with each space that it adds to its config.
        _ if request.scope.is_stranger() => Key::of(&[b"stranger"]),
        Scope::None => Key::of(&[b"none"]),
        Scope::Inline(config) => Key::of(&[b"inline", config]),
        Scope::Pod(pod) => Key::of(&[b"namespace", pod.namespace.as_bytes()]),
    }
}

fn registry_key(registry: &str) -> Key {
    Key::of(&[registry.to_ascii_lowercase().as_bytes()])
}

/// A semaphore per key.
struct Pools {
    size: usize,
    pools: WeakMap<Key, Semaphore>,
}

impl Pools {
    fn new(size: usize) -> Self {
        Self { size, pools: WeakMap::default() }
    }

    fn get(&self, key: Key) -> Arc<Semaphore> {
        self.pools.get(key, || Semaphore::new(self.size))
    }
}
