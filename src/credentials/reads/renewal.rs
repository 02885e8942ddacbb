//! Which answers are renewed with nobody asking, so that a hit finds them current.

use std::{cmp::Reverse, collections::HashMap, sync::Arc};

use super::{entries::Entry, read::ReadSettings};

/// Every tenant gets this many places before any gets more.
const PLACES_A_TURN: usize = 4;

/// How many answers the rate can keep current.
pub fn places(settings: &ReadSettings) -> usize {
    (f64::from(settings.renewal_rate) * settings.renewal_period().as_secs_f64()) as usize
}

/// What callers used last goes first, and then what warming did.
pub fn choose<K, T>(
    entries: impl Iterator<Item = (K, Arc<Entry<T>>)>,
    settings: &ReadSettings,
) -> Vec<K> {
    let mut in_use: Vec<_> = entries
        .filter_map(|(key, entry)| Some((key, entry.tenant, entry.source.as_ref()?.usage())))
        .filter(|(.., usage)| usage.by_anyone.elapsed() < settings.memory())
        .collect();
    in_use.sort_unstable_by_key(|(.., usage)| Reverse(*usage));
    let mut taken = HashMap::new();
    let mut with_turn = Vec::from_iter(in_use.into_iter().map(|(key, tenant, _)| {
        let earlier = taken.entry(tenant).and_modify(|count| *count += 1).or_insert(0);
        (key, *earlier / PLACES_A_TURN)
    }));
    with_turn.sort_by_key(|(_, turn)| *turn);
    with_turn.into_iter().take(places(settings)).map(|(key, _)| key).collect()
}
