//! Memory for a large value on its way to or from a tier. With none to be had, the value is a miss.

use std::sync::Arc;

use crate::sync::budget::{Budget, Reservation, Tenant};

/// A value up to this size takes no reservation, so that a stale answer needs no memory.
const SMALL_BYTES: usize = 64 << 10;

/// The memory that one value needs while it is sealed or opened.
pub struct ValueMemory(Reservation);

impl ValueMemory {
    pub fn new(budget: &Arc<Budget>) -> Self {
        Self(budget.account(Tenant::of("tiers")))
    }

    /// Grows to hold so many copies of a value. False if it cannot.
    pub fn fits(&mut self, copies: usize, bytes: usize) -> bool {
        let more = bytes.saturating_mul(copies).saturating_sub(self.0.bytes());
        bytes <= SMALL_BYTES || self.0.try_grow(more).is_ok()
    }
}
