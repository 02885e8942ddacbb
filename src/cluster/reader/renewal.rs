//! Which answers are renewed with nobody asking, so that a hit finds them current.

use std::{cmp::Reverse, collections::HashMap, sync::Arc};

use super::answer::{Answer, Payload};
use crate::{
    credentials::ReadSettings,
    sync::{Cached, Refreshable},
};

/// Every tenant has this many answers renewed before any has more.
const BATCH: usize = 4;

/// How many answers the rate can keep current.
pub fn limit(settings: &ReadSettings) -> usize {
    (f64::from(settings.renewal_rate) * settings.renewal_period().as_secs_f64()) as usize
}

/// Ranks the answers in use, and gives the keys of the first. Among the tenants' first batches,
/// what callers used last goes first, and then what warming did; and so on for their second.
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

    let mut counts = HashMap::new();
    let mut ranked = Vec::new();
    for (key, tenant, _) in in_use {
        let count: &mut usize = counts.entry(tenant).or_default();
        ranked.push((key, *count / BATCH));
        *count += 1;
    }
    ranked.sort_by_key(|(_, batch)| *batch);
    ranked.into_iter().take(limit(settings)).map(|(key, _)| key).collect()
}
