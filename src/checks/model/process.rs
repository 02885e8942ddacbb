//! One run of one replica, from its start until it is killed.

use std::collections::HashMap;

use tokio::time::Instant;

use super::settings::Host;

/// A position in `World::processes`.
pub type ProcessId = usize;

/// What the world has seen of one daemon.
pub struct Process {
    pub replica: usize,
    /// The tasks that it spawned may linger, but from then on they reach no registry and no tier.
    pub killed: Option<Instant>,
    /// Until when it has had a request under way at each host.
    pub busy_until: HashMap<Host, Instant>,
    /// When it last downloaded each blob, by its URL.
    pub downloads: HashMap<String, Instant>,
}
