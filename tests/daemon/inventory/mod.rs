//! Warming and the inventory.
