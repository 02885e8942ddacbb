//! Limits that keep one tenant or one slow registry from using up the daemon. Hits pass none of them.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{sleep, timeout},
};

use super::Request;
use crate::{
    credentials::Access,
    image::{Failure, Reason},
    registry,
    support::Key,
    sync::WeakMap,
};

const WARMER_POLL: Duration = Duration::from_millis(20);
/// Another tenant's pull may hang, so it is waited for a fifth of a request's limit, and at most this.
const MAX_TURN_TIMEOUT: Duration = Duration::from_secs(5);
/// How many slow pulls of one object are waited for, one after another, before all pull their own.
const RELAYS: u8 = 3;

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
    fetching_for_warmer: Pools,
    pulling: Pools,
}

pub type Share = OwnedSemaphorePermit;
pub type Turn = OwnedSemaphorePermit;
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
            fetching_for_warmer: Pools::new(limits.warming_concurrency()),
            pulling: Pools::new(1),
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

    /// A place in the tenant's share of the registry, if one is free now.
    pub fn try_share(&self, request: &Request, access: &Access) -> Option<Share> {
        // A caller who joined the warmer's flight would wait behind every other caller.
        if request.is_warming() && self.registry(access).available_permits() == 0 {
            return None;
        }
        self.share(request, access).try_acquire_owned().ok()
    }

    /// The turn to pull `object` for everyone, if nobody has it.
    pub fn try_turn(&self, object: Key) -> Option<Turn> {
        self.pulling.get(object).try_acquire_owned().ok()
    }

    /// `None` if those who have the turn take too long, given the limit on one request.
    pub async fn turn(&self, mut object: Key, request_timeout: Duration) -> Option<Turn> {
        let patience = MAX_TURN_TIMEOUT.min(request_timeout / 5);
        for _ in 0..RELAYS {
            match timeout(patience, self.pulling.get(object).acquire_owned()).await {
                Ok(turn) => return turn.ok(),
                Err(_) => object = Key::of(&[&object.0]),
            }
        }
        None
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
            let places = self.registry(access);
            if !request.is_warming() {
                return Some(vec![share, places.acquire_owned().await.ok()?]);
            }
            // The warmer never joins the queue, so a free place goes to any caller who is in it.
            loop {
                match places.clone().try_acquire_owned() {
                    Ok(place) => return Some(vec![share, place]),
                    Err(_) => sleep(WARMER_POLL).await,
                }
            }
        };
        timeout(patience, both).await.ok().flatten().ok_or_else(|| {
            registry::Error::Overloaded(format!(
                "no fetch from {host} could start within {patience:?} (--namespace-concurrency, --registry-concurrency)"
            ))
        })
    }

    fn share(&self, request: &Request, access: &Access) -> Arc<Semaphore> {
        let pools = if request.is_warming() {
            &self.fetching_for_warmer
        } else {
            &self.fetching_for_tenant
        };
        pools.get(Key::of(&[&tenant(request).0, &registry_key(access.host()).0]))
    }

    fn registry(&self, access: &Access) -> Arc<Semaphore> {
        self.fetching_from_registry.get(registry_key(access.host()))
    }
}

/// Warming has a share of its own, so it never takes a namespace's.
pub fn tenant(request: &Request) -> Key {
    match request.is_warming() {
        true => Key::of(&[b"warmer"]),
        false => Key::of(&[&request.scope.tenant().to_bytes()]),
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
