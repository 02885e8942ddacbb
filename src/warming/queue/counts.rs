//! How many look-ups each namespace has running, and whether it may start another.

use std::{collections::HashMap, sync::Arc};

/// A namespace may hold at most this many times what is still free, so that some always is.
const HELD_PER_FREE: usize = 3;

/// Running look-ups, by namespace.
#[derive(Default)]
pub struct Counts {
    total: usize,
    by_namespace: HashMap<Arc<str>, usize>,
}

impl Counts {
    pub fn total(&self) -> usize {
        self.total
    }

    pub fn of(&self, namespace: &str) -> usize {
        self.by_namespace.get(namespace).copied().unwrap_or(0)
    }

    /// The count of the namespace that has the most.
    pub fn largest(&self) -> usize {
        self.by_namespace.values().copied().max().unwrap_or(0)
    }

    /// Whether `namespace` may start another. Alone, it gets three quarters of `limit`.
    pub fn allows(&self, namespace: &str, limit: usize) -> bool {
        self.of(namespace) < limit.saturating_sub(self.total) * HELD_PER_FREE
    }

    pub fn add(&mut self, namespace: &Arc<str>) {
        self.total += 1;
        *self.by_namespace.entry(namespace.clone()).or_default() += 1;
    }

    pub fn remove(&mut self, namespace: &str) {
        self.total -= 1;
        match self.by_namespace.get_mut(namespace) {
            Some(count @ 2..) => *count -= 1,
            _ => _ = self.by_namespace.remove(namespace),
        }
    }
}
