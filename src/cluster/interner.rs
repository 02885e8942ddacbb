//! One copy of each value that a namespace's objects have in common.

use std::{collections::HashMap, hash::Hash, sync::Arc};

/// The distinct values in use, each with its number of users.
pub struct Interner<T>(HashMap<Arc<T>, u32>);

impl<T> Default for Interner<T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<T: Eq + Hash> Interner<T> {
    /// Adds a user, and swaps `value` for the one copy. `on_new` first gets one that has none.
    pub fn share(&mut self, value: &mut Arc<T>, on_new: impl FnOnce(&mut Arc<T>)) {
        match self.0.remove_entry(value) {
            Some((known, users)) => {
                *value = known.clone();
                self.0.insert(known, users + 1);
            }
            None => {
                on_new(value);
                self.0.insert(value.clone(), 1);
            }
        }
    }

    /// Takes a user away. True if that was the last.
    pub fn release(&mut self, value: &Arc<T>) -> bool {
        let Some(users) = self.0.get_mut(value) else { return false };
        *users -= 1;
        *users == 0 && self.0.remove(value).is_some()
    }
}
