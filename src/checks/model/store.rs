//! What the tiers hold.

use std::collections::BTreeMap;

use tokio::time::Instant;

/// Which tier it is.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Place {
    Private { replica: usize },
    Shared,
}

/// What one tier holds. It outlasts every daemon.
#[derive(Default)]
pub struct Store {
    /// Every value that each name ever had.
    pub values: BTreeMap<String, Vec<Vec<u8>>>,
    pub claims: BTreeMap<String, Instant>,
    pub log: Vec<(Instant, Vec<u8>)>,
}
