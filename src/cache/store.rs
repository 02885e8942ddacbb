//! The map behind grants and content, bounded in bytes. The oldest entry makes room, unless it has
//! been read since it joined the queue, or is in use: then it goes round again. So a hit moves nothing.
//!
//! Not moka, as the smaller caches are, because its bookkeeping is three times the size of a grant.

use std::time::Duration;

use hashlink::LinkedHashMap;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::key::Key;

/// A node's links and its share of the table.
const NODE_OVERHEAD: usize = 48;

pub struct Store<V> {
    capacity: usize,
    idle_limit: Duration,
    /// Whether a value is being read by some other way than `get`.
    is_in_use: fn(&V) -> bool,
    state: Mutex<State<V>>,
}

struct State<V> {
    /// In the order that they were queued.
    slots: LinkedHashMap<Key, Slot<V>>,
    weight: usize,
}

struct Slot<V> {
    value: V,
    /// Narrow, so that it shares a word with `is_read`.
    weight: u32,
    queued: Instant,
    is_read: bool,
}

impl<V: Clone> Store<V> {
    /// An entry that nobody reads stays for between one and two `idle_limit`s, room allowing.
    pub fn new(capacity: u64, idle_limit: Duration, is_in_use: fn(&V) -> bool) -> Self {
        Self {
            capacity: usize::try_from(capacity).unwrap_or(usize::MAX),
            idle_limit,
            is_in_use,
            state: Mutex::new(State { slots: LinkedHashMap::new(), weight: 0 }),
        }
    }

    pub fn get(&self, key: &Key) -> Option<V> {
        let mut state = self.state.lock();
        let slot = state.slots.get_mut(key)?;
        slot.is_read = true;
        Some(slot.value.clone())
    }

    /// `heap_bytes` is what `value` holds beyond its own size. One that cannot fit is not kept.
    pub fn insert(&self, key: Key, value: V, heap_bytes: usize) {
        let weight = NODE_OVERHEAD + size_of::<(Key, Slot<V>)>() + heap_bytes;
        let mut state = self.state.lock();
        state.remove(&key);
        if let Some(weight) = u32::try_from(weight).ok().filter(|_| weight <= self.capacity) {
            self.make_room(&mut state, weight as usize);
            state.slots.insert(key, Slot { value, weight, queued: Instant::now(), is_read: false });
            state.weight += weight as usize;
        }
    }

    /// `change` must leave the value's weight as it is.
    pub fn update(&self, key: &Key, change: impl FnOnce(&mut V)) {
        if let Some(slot) = self.state.lock().slots.get_mut(key) {
            change(&mut slot.value);
        }
    }

    pub fn remove(&self, key: &Key) {
        self.state.lock().remove(key);
    }

    /// In bytes and entries.
    pub fn size(&self) -> (u64, u64) {
        let mut state = self.state.lock();
        self.make_room(&mut state, 0);
        (state.weight as u64, state.slots.len() as u64)
    }

    fn make_room(&self, state: &mut State<V>, needed: usize) {
        let now = Instant::now();
        // Two rounds take out all that is not in use. After them, the bound matters more.
        let mut reprieves = 2 * state.slots.len();
        while let Some((&key, oldest)) = state.slots.iter_mut().next()
            && (state.weight + needed > self.capacity || now - oldest.queued > self.idle_limit)
        {
            let is_wanted = std::mem::take(&mut oldest.is_read) || (self.is_in_use)(&oldest.value);
            if is_wanted && reprieves > 0 {
                reprieves -= 1;
                oldest.queued = now;
                state.slots.to_back(&key);
            } else {
                state.remove(&key);
            }
        }
    }
}

impl<V> State<V> {
    fn remove(&mut self, key: &Key) {
        self.weight -= self.slots.remove(key).map_or(0, |slot| slot.weight as usize);
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    fn key(name: u8) -> Key {
        Key::of(&[&[name]])
    }

    fn held(store: &Store<u8>) -> Vec<u8> {
        store.state.lock().slots.values().map(|slot| slot.value).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn the_oldest_entry_that_was_not_read_makes_room() {
        let store = Store::new(3500, HOUR, |_| false);
        (1..=3).for_each(|name| store.insert(key(name), name, 1000));
        assert_eq!(store.get(&key(1)), Some(1));
        store.insert(key(4), 4, 1000);
        assert_eq!(held(&store), [3, 1, 4]);
    }

    #[tokio::test(start_paused = true)]
    async fn what_is_in_use_goes_last_but_never_breaks_the_bound() {
        let store = Store::new(3500, HOUR, |name: &u8| name % 2 == 1);
        (1..=5).for_each(|name| store.insert(key(name), name, 1000));
        assert_eq!(held(&store), [3, 1, 5]);
        store.insert(key(7), 7, 1000);
        assert_eq!(held(&store), [1, 5, 7]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_value_too_large_takes_out_only_the_one_it_replaces() {
        let store = Store::new(3500, HOUR, |_| false);
        (1..=2).for_each(|name| store.insert(key(name), name, 1000));
        let (both, _) = store.size();
        store.insert(key(2), 9, 3500);
        assert_eq!((held(&store), store.size()), (vec![1], (both / 2, 1)));
    }

    #[tokio::test(start_paused = true)]
    async fn what_nobody_reads_goes() {
        let store = Store::new(3500, HOUR, |_| false);
        (1..=2).for_each(|name| store.insert(key(name), name, 0));
        sleep(HOUR).await;
        store.get(&key(1));
        sleep(HOUR / 2).await;
        assert_eq!((store.size().1, held(&store)), (1, vec![1]));
    }
}
