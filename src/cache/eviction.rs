//! What gives way when the cache is full: lists and artifacts first, and the heaviest tenant's own
//! entries before anyone else's. An entry that several tenants read counts as the lightest one's.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, HashMap},
};

use smallvec::SmallVec;
use tokio::time::Instant;

use crate::{support::Key, sync::budget::Tenant};

/// Up to one part in this many of the cache, lists and artifacts are evicted like any other entry.
const LIST_SHARE: u64 = 8;

/// What eviction needs to know of one entry.
#[derive(Clone)]
pub struct EntryUsage {
    pub key: Key,
    pub weight: u64,
    pub is_list_or_artifact: bool,
    pub readers: SmallVec<[Tenant; 2]>,
    pub last_read: Instant,
}

/// The entries to drop so that `new` fits. It may be among them.
pub fn choose(
    held: &mut Vec<EntryUsage>,
    new: EntryUsage,
    capacity: u64,
    goal: u64,
) -> Vec<EntryUsage> {
    if new.weight > capacity {
        return vec![new];
    }
    if !new.is_list_or_artifact {
        held.push(new);
        return down_to(held, capacity, goal);
    }
    let mut lists: Vec<_> = held.extract_if(.., |one| one.is_list_or_artifact).collect();
    let available = capacity.saturating_sub(weight_of(held));
    if new.weight > available {
        return vec![new];
    }
    // Only what must go, or a cache that is nearly full of images would keep no list at all.
    let excess =
        (weight_of(&lists) + new.weight).saturating_sub(available - (available - new.weight) / 4);
    lists.push(new);
    heaviest_first(&mut lists, excess)
}

/// The entries to drop so that the rest weigh about `goal`.
pub fn down_to(held: &mut Vec<EntryUsage>, capacity: u64, goal: u64) -> Vec<EntryUsage> {
    let excess = weight_of(held).saturating_sub(goal);
    let mut lists: Vec<_> = held.extract_if(.., |one| one.is_list_or_artifact).collect();
    let over_share = weight_of(&lists).saturating_sub(capacity / LIST_SHARE);
    let mut victims = heaviest_first(&mut lists, excess.min(over_share));
    held.extend(lists);
    let left = excess.saturating_sub(weight_of(&victims));
    victims.extend(heaviest_first(held, left));
    victims
}

fn weight_of(entries: &[EntryUsage]) -> u64 {
    entries.iter().map(|entry| entry.weight).sum()
}

/// Takes `bytes` out of `all`, each time from whichever tenant then holds most.
pub fn heaviest_first(all: &mut Vec<EntryUsage>, mut bytes: u64) -> Vec<EntryUsage> {
    let mut read: HashMap<Tenant, u64> = HashMap::new();
    for one in all.iter() {
        one.readers.iter().for_each(|reader| *read.entry(*reader).or_default() += one.weight);
    }
    // Last in this order is first to go.
    all.sort_unstable_by_key(|one| (one.is_list_or_artifact, Reverse(one.last_read)));
    let mut owned: HashMap<_, (u64, Vec<usize>)> = HashMap::new();
    for (position, one) in all.iter().enumerate() {
        let owner = one.readers.iter().min_by_key(|reader| (read[reader], **reader));
        let (weight, positions) = owned.entry(owner.copied()).or_default();
        *weight += one.weight;
        positions.push(position);
    }

    let mut tenants: BinaryHeap<_> = owned.into_values().collect();
    let mut is_victim = vec![false; all.len()];
    while bytes > 0
        && let Some((weight, mut positions)) = tenants.pop()
    {
        let Some(position) = positions.pop() else { continue };
        is_victim[position] = true;
        bytes = bytes.saturating_sub(all[position].weight);
        tenants.push((weight - all[position].weight, positions));
    }
    let mut is_victim = is_victim.into_iter();
    all.extract_if(.., |_| is_victim.next() == Some(true)).collect()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// Each is a name, a weight and its readers' letters. Later ones were read later, and a name
    /// that begins with "list" is a list. The last is the new one.
    fn victims(entries: &[(&'static str, u64, &str)]) -> Vec<&'static str> {
        let (key, start) = (|name: &str| Key::of(&[name.as_bytes()]), Instant::now());
        let usage = |(&(name, weight, readers), age): (&(&str, u64, &str), u64)| EntryUsage {
            key: key(name),
            weight,
            is_list_or_artifact: name.starts_with("list"),
            readers: readers.chars().map(Tenant::of).collect(),
            last_read: start + Duration::from_secs(age),
        };
        let mut held: Vec<_> = entries.iter().zip(0..).map(usage).collect();
        let new = held.pop().unwrap();
        let chosen = choose(&mut held, new, 100, 95);
        let names = entries.iter().map(|entry| entry.0);
        names.filter(|name| chosen.iter().any(|one| one.key == key(name))).collect()
    }

    #[test]
    fn the_heaviest_tenant_loses_its_oldest_but_not_what_a_light_one_reads_too() {
        let entries =
            [("quiet", 5, "q"), ("shared", 10, "hq"), ("old", 30, "h"), ("later", 30, "h")];
        assert_eq!(victims(&[&entries[..], &[("new", 30, "h")]].concat()), ["old"]);
    }

    #[test]
    fn an_entry_that_would_make_its_tenant_the_heaviest_is_itself_left_out() {
        assert_eq!(victims(&[("a", 30, "a"), ("b", 30, "b"), ("new", 50, "h")]), ["new"]);
    }

    #[test]
    fn a_list_never_displaces_an_image() {
        assert_eq!(victims(&[("image", 90, "a"), ("list", 20, "b")]), ["list"]);
        assert_eq!(
            victims(&[("image", 70, "a"), ("list 1", 20, "b"), ("list 2", 20, "b")]),
            ["list 1"]
        );
        assert_eq!(victims(&[("image", 60, "a"), ("list", 30, "b"), ("new", 20, "a")]), ["list"]);
    }

    #[test]
    fn large_images_do_not_cost_a_light_tenant_its_list() {
        assert_eq!(victims(&[("list", 5, "q"), ("old", 50, "h"), ("new", 50, "h")]), ["old"]);
    }
}
