//! Views of the images that callers ask for, in front of the packed content.

use std::{
    hash::{BuildHasher, RandomState},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use super::FreshGrant;
use crate::{
    image::{ConfigQuery, ImageView},
    support::{Key, bounded_cache},
};

/// A larger image is rare, and would push out many others.
const MAX_VIEW_BYTES: usize = 64 << 10;

/// A small cache that decides nothing about access: a view opens only to a fresh grant for its digest.
pub struct Views {
    /// By the content's key, and a hash of the query whose key no tenant can know.
    views: moka::sync::Cache<(Key, u64), Arc<ImageView>>,
    hasher: RandomState,
    /// While memory is tight none is kept, and each hit works its view out again.
    is_suspended: AtomicBool,
}

impl Views {
    pub(super) fn new(capacity: u64, lifetime: Duration) -> Self {
        let views = bounded_cache(capacity, |view: &Arc<ImageView>| view.weight());
        Self {
            views: views.time_to_live(lifetime).build(),
            hasher: RandomState::new(),
            is_suspended: AtomicBool::new(false),
        }
    }

    pub fn get(&self, grant: &FreshGrant, query: &ConfigQuery) -> Option<Arc<ImageView>> {
        self.views.get(&self.key(grant, query)?)
    }

    pub fn keep(&self, grant: &FreshGrant, query: &ConfigQuery, view: &Arc<ImageView>) {
        if let Some(key) = self.key(grant, query)
            && !self.is_suspended.load(Ordering::Relaxed)
            && !query.includes_raw
            && view.weight() <= MAX_VIEW_BYTES
        {
            self.views.insert(key, view.clone());
        }
    }

    pub(super) fn set_suspended(&self, is_suspended: bool) {
        self.is_suspended.store(is_suspended, Ordering::Relaxed);
        if is_suspended {
            self.views.invalidate_all();
        }
    }

    /// Frees what has expired, and gives the bytes that are left.
    pub(super) fn settle(&self) -> u64 {
        self.views.run_pending_tasks();
        self.views.weighted_size()
    }

    fn key(&self, grant: &FreshGrant, query: &ConfigQuery) -> Option<(Key, u64)> {
        Some((grant.access().content_key(grant.digest()?, false), self.hasher.hash_one(query)))
    }
}
