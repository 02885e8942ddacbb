//! Which answers are renewed with nobody asking, so that a hit finds them current.

use std::{cmp::Reverse, iter, sync::Arc};

use super::answer::{Answer, Payload, ReadSettings};
use crate::sync::{Cached, Refreshable, TenantQueues};

/// How many answers the rate can keep current.
pub fn limit(settings: &ReadSettings) -> usize {
    (f64::from(settings.renewal_rate) * settings.renewal_period().as_secs_f64()) as usize
}

/// The keys to renew, in a fair queue's order: what callers use before what only warming does, and
/// tenants in turn. The most recently used arrive first.
pub fn choose<K, T: Payload>(
    entries: impl Iterator<Item = (K, Arc<Cached<Answer<T>>>)>,
    settings: &ReadSettings,
) -> Vec<K> {
    let mut in_use = Vec::new();
    for (key, cached) in entries {
        let Some(loaded) = cached.loaded() else { continue };
        let Some(query) = loaded.value.query() else { continue };
        let last_use = query.last_use();
        if last_use.by_anyone.elapsed() < settings.retention() {
            in_use.push((key, loaded.value.tenant(), last_use));
        }
    }
    in_use.sort_unstable_by_key(|(.., last_use)| Reverse(*last_use));

    let mut by_callers = TenantQueues::default();
    let mut by_warming = TenantQueues::default();
    for (key, tenant, last_use) in in_use {
        let queues = if last_use.by_caller.is_some() { &mut by_callers } else { &mut by_warming };
        queues.push(&tenant, 0, key);
    }
    let next =
        || by_callers.pop(usize::MAX, |_| true).or_else(|| by_warming.pop(usize::MAX, |_| true));
    iter::from_fn(next).take(limit(settings)).map(|(_, key)| key).collect()
}
