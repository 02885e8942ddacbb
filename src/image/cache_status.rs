//! Where an answer came from.

/// Whether the registry was asked for an answer, and what came of that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheStatus {
    /// The registry was not asked.
    Hit,
    /// It was asked, and this credential had no such answer before.
    Miss,
    /// It confirmed this credential's earlier answer.
    Revalidated,
    /// It is unavailable, and this is its last answer to this credential.
    Stale,
    /// The operator's static entry.
    Static,
}
