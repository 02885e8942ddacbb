//! How the daemon of one history is deployed.

/// The deployment that a seed stands for. Any ten seeds in a row give every one.
#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub has_mirror: bool,
    /// More than one need the shared tier.
    pub replicas: usize,
    /// Each replica has its own, which outlasts a restart.
    pub has_private_tier: bool,
    pub has_shared_tier: bool,
    /// Hostile tiers may keep anything from a daemon. Honest ones must carry all news.
    pub has_hostile_tiers: bool,
    /// So low that look-ups are shed.
    pub has_low_limits: bool,
    /// So small that entries in use are evicted.
    pub has_small_cache: bool,
}

impl Setup {
    pub fn of(seed: u64) -> Self {
        let plain = Self {
            has_mirror: seed.is_multiple_of(2),
            replicas: 1,
            has_private_tier: false,
            has_shared_tier: false,
            has_hostile_tiers: false,
            has_low_limits: false,
            has_small_cache: false,
        };
        let replicated =
            Self { replicas: 2, has_private_tier: true, has_shared_tier: true, ..plain };
        match seed % 5 {
            1 => plain,
            2 => replicated,
            3 => Self { has_hostile_tiers: true, ..replicated },
            4 => Self { has_private_tier: true, has_low_limits: true, ..plain },
            // Once with nothing behind the cache, and once with a tier to refill it.
            _ if plain.has_mirror => Self { has_small_cache: true, ..replicated },
            _ => Self { has_small_cache: true, ..plain },
        }
    }
}
