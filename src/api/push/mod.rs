//! Push events. One is only a hint to look again: each caller still asks with its own credentials.
//!
//! A repository's first event is acted on at once. Later ones are gathered into batches, which
//! become rare under a flood, since each round sends every watcher back to the registry.

mod debounce;

use std::sync::Arc;

use debounce::Debouncer;

use super::{Api, Arrival, Call, report};
pub use crate::cache::replicas::{HEADER as REPLICA_HEADER, PATH as REPLICA_PATH};
use crate::{
    cache::Extent,
    image::{Failure, Name, Reason},
    resolver::Resolver,
    sync::budget::Tenant,
};

/// A tag that was pushed or deleted, or anything in a repository.
#[derive(Debug, PartialEq)]
pub struct Push(Extent);

impl Push {
    /// `None` for a name that no pod could have, and for a digest, whose content cannot change.
    pub fn of(name: &str) -> Option<Self> {
        if name.contains('@') {
            return None;
        }
        Some(Self(match Name::parse(name).ok()? {
            Name::Repository(repository) => Extent::Repository(repository),
            // A tag such as `sha256-HEX.sig` changes another manifest's list of referrers.
            Name::Image(image) if image.tag().is_some_and(is_attachment) => {
                Extent::of(image.repository(), None)
            }
            Name::Image(image) => Extent::of(image.repository(), image.tag()),
        }))
    }
}

fn is_attachment(tag: &str) -> bool {
    tag.starts_with("sha256-") || tag.starts_with("sha512-")
}

/// Turns registries' push events into invalidations.
pub struct Pushes {
    resolver: Arc<Resolver>,
    debouncer: Arc<Debouncer>,
}

impl Pushes {
    pub fn new(api: &Api) -> Self {
        Self { resolver: api.resolver.clone(), debouncer: Arc::default() }
    }

    /// The call only shows that the sender was checked, and has a place.
    pub fn announce(&self, _: &Call, Push(extent): Push) {
        let resolver = self.resolver.clone();
        self.debouncer.add(extent, move |extent| {
            let resolver = resolver.clone();
            async move { resolver.hint_push(&extent).await }
        });
    }
}

impl Api {
    /// Takes the invalidations that another replica has accepted. Their seal is its proof.
    pub async fn hear_replica(&self, sealed: &[u8], arrival: &Arrival) -> Result<(), Failure> {
        if self.resolver.hear_replica(sealed).await {
            arrival.prove(Tenant::of(REPLICA_PATH));
            return Ok(());
        }
        Err(Reason::CallerUnknown.because("only a replica may send this (--replicas)"))
            .inspect_err(report)
    }
}
