//! `--max-calls` and `--max-streams`, which no one caller can use up.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{
    image::{Failure, Reason},
    sync::{WeakMap, budget::Tenant},
};

/// A number of permits. A caller gets another only while it holds fewer than are free, so the
/// first can take half, the next a quarter, and one that holds none is refused last.
pub(super) struct Limit {
    /// What is counted, and its flag.
    name: &'static str,
    free: Arc<Semaphore>,
    /// Each of a caller's permits holds one reference to its value.
    holders: WeakMap<Tenant, ()>,
}

/// One call's or one stream's part of a [`Limit`], given back on drop.
pub(super) struct CallPermit {
    _permit: OwnedSemaphorePermit,
    _holder: Option<Arc<()>>,
}

impl Limit {
    pub fn new(name: &'static str, permits: usize) -> Self {
        Self { name, free: Arc::new(Semaphore::new(permits)), holders: WeakMap::default() }
    }

    /// `None` is a trusted caller, which may take all that is free.
    pub fn acquire(&self, caller: Option<Tenant>) -> Result<CallPermit, Failure> {
        let name = self.name;
        let permit = self.free.clone().try_acquire_owned();
        let permit = permit
            .map_err(|_| Reason::Overloaded.because(format!("the limit of {name} is reached")))?;
        let holder = caller.map(|caller| self.holders.get(caller, || ()));
        let held_before = holder.as_ref().map_or(0, |holder| Arc::strong_count(holder) - 1);
        if held_before > self.free.available_permits() {
            return Err(Reason::Overloaded.because(format!("this caller has its share of {name}")));
        }
        Ok(CallPermit { _permit: permit, _holder: holder })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_caller_leaves_half_of_what_it_found_free() {
        let limit = Limit::new("calls", 16);
        let take_all = |caller: Option<&str>| {
            Vec::from_iter(std::iter::from_fn(|| limit.acquire(caller.map(Tenant::of)).ok()))
        };
        let held = [Some("first"), Some("second"), None].map(take_all);
        assert_eq!(held.each_ref().map(Vec::len), [8, 4, 4]);
        drop(held);
        assert_eq!(take_all(Some("second")).len(), 8);
    }
}
