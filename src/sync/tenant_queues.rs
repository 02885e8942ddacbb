//! The order in which tenants are served: the one with the least work running goes next.

use std::{
    collections::{BTreeMap, HashMap},
    hash::Hash,
};

/// A queue of items for each tenant, and a count of each tenant's items that are running.
///
/// The next item comes from the tenant with the fewest running, and equals take turns. So a tenant
/// gains nothing by queueing a thousand items, or by items that never finish.
///
/// This is the ordering inside a `FairQueue`. Use it directly where the items are too many to give
/// each a task that waits.
pub struct TenantQueues<K, T> {
    /// Only the tenants that have an item waiting or running.
    tenants: HashMap<K, Queue<T>>,
    /// The tenants that have an item waiting, by [`Queue::precedence`].
    order: BTreeMap<(usize, i64), K>,
    running: usize,
    /// Goes up with each push and pop.
    sequence: i64,
}

/// Where an item waits in its tenant's queue. The lowest goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    rank: u32,
    sequence: i64,
}

struct Queue<T> {
    waiting: BTreeMap<Position, T>,
    running: usize,
    /// The sequence number at which the tenant was last served, or else arrived.
    served_at: i64,
}

impl<T> Queue<T> {
    fn precedence(&self) -> (usize, i64) {
        (self.running, self.served_at)
    }
}

impl<K, T> Default for TenantQueues<K, T> {
    fn default() -> Self {
        Self { tenants: HashMap::new(), order: BTreeMap::new(), running: 0, sequence: 0 }
    }
}

impl<K: Clone + Eq + Hash, T> TenantQueues<K, T> {
    /// Queues `item` behind the tenant's items of the same or a lower rank.
    pub fn push(&mut self, tenant: &K, rank: u32, item: T) -> Position {
        self.sequence += 1;
        self.insert(tenant, Position { rank, sequence: self.sequence }, item)
    }

    /// Queues `item` ahead of all the tenant's items.
    pub fn push_front(&mut self, tenant: &K, item: T) -> Position {
        self.sequence += 1;
        self.insert(tenant, Position { rank: 0, sequence: -self.sequence }, item)
    }

    /// Takes back an item. `None` if it is no longer waiting.
    pub fn remove(&mut self, tenant: &K, position: Position) -> Option<T> {
        self.update(tenant, |queue| queue.waiting.remove(&position))?
    }

    /// Starts the next item of a tenant that has fewer than `limit` running and is eligible.
    /// The item counts as running until [`Self::finish`].
    pub fn pop(&mut self, limit: usize, is_eligible: impl Fn(&K) -> bool) -> Option<(K, T)> {
        let within_limit = self.order.range(..(limit, i64::MIN));
        let tenant = within_limit.map(|(_, tenant)| tenant).find(|it| is_eligible(it))?.clone();
        self.sequence += 1;
        self.running += 1;
        let sequence = self.sequence;
        let (_, item) = self.update(&tenant, |queue| {
            queue.running += 1;
            queue.served_at = sequence;
            queue.waiting.pop_first()
        })??;
        Some((tenant, item))
    }

    /// Ends one of the tenant's running items.
    pub fn finish(&mut self, tenant: &K) {
        self.running -= 1;
        self.update(tenant, |queue| queue.running -= 1);
    }

    pub fn running(&self) -> usize {
        self.running
    }

    pub fn running_for(&self, tenant: &K) -> usize {
        self.tenants.get(tenant).map_or(0, |queue| queue.running)
    }

    pub fn has_waiting(&self) -> bool {
        !self.order.is_empty()
    }

    /// The tenants that have an item waiting or running.
    pub fn tenants(&self) -> impl Iterator<Item = &K> {
        self.tenants.keys()
    }

    fn insert(&mut self, tenant: &K, position: Position, item: T) -> Position {
        let empty = Queue { waiting: BTreeMap::new(), running: 0, served_at: self.sequence };
        self.tenants.entry(tenant.clone()).or_insert(empty);
        self.update(tenant, |queue| queue.waiting.insert(position, item));
        position
    }

    /// Changes one tenant's queue, and keeps `order` and `tenants` in step with it.
    fn update<R>(&mut self, tenant: &K, change: impl FnOnce(&mut Queue<T>) -> R) -> Option<R> {
        let queue = self.tenants.get_mut(tenant)?;
        self.order.remove(&queue.precedence());
        let result = change(queue);
        if !queue.waiting.is_empty() {
            self.order.insert(queue.precedence(), tenant.clone());
        } else if queue.running == 0 {
            self.tenants.remove(tenant);
        }
        Some(result)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs the items one at a time, and gives their order.
    fn drain(queues: &mut TenantQueues<char, u32>) -> Vec<u32> {
        let mut items = Vec::new();
        while let Some((tenant, item)) = queues.pop(usize::MAX, |_| true) {
            queues.finish(&tenant);
            items.push(item);
        }
        items
    }

    #[test]
    fn a_tenants_items_go_by_rank_and_then_by_age() {
        let mut queues = TenantQueues::default();
        queues.push(&'a', 7, 5);
        queues.push(&'a', 0, 3);
        let removed = queues.push(&'a', 0, 99);
        queues.push(&'a', 0, 4);
        queues.push_front(&'a', 2);
        queues.push_front(&'a', 1);
        assert_eq!(queues.remove(&'a', removed), Some(99));
        assert_eq!(queues.remove(&'a', removed), None);
        assert_eq!(drain(&mut queues), [1, 2, 3, 4, 5]);
    }

    #[test]
    fn tenants_take_turns_and_are_then_forgotten() {
        let mut queues = TenantQueues::default();
        for (tenant, item) in [('a', 1), ('a', 3), ('a', 5), ('a', 6), ('b', 2), ('b', 4)] {
            queues.push(&tenant, 0, item);
        }
        assert_eq!(drain(&mut queues), [1, 2, 3, 4, 5, 6]);
        assert_eq!(queues.tenants().count(), 0);
    }

    #[test]
    fn a_tenant_at_its_limit_or_not_eligible_is_passed_over() {
        let mut queues = TenantQueues::default();
        for (tenant, item) in [('a', 1), ('a', 2), ('b', 3)] {
            queues.push(&tenant, 0, item);
        }
        assert_eq!(queues.pop(1, |tenant| *tenant != 'a'), Some(('b', 3)));
        assert_eq!(queues.pop(1, |_| true), Some(('a', 1)));
        assert_eq!(queues.pop(1, |_| true), None);
        assert_eq!(queues.pop(2, |_| true), Some(('a', 2)));
    }
}
