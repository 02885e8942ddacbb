//! The name by which `api` still knows the inventory.

pub use crate::inventory::Inventory as Warmer;
