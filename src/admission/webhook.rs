//! The webhooks that the daemon can be registered as.

/// What a path does with a review. A namespace's label selects among the registrations, so the
/// daemon reads no Namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Webhook {
    /// Patches, and refuses nothing, since other webhooks have yet to change the pod.
    Mutate,
    /// Refuses a pod for what it is once every mutating webhook has had its turn.
    Validate,
    /// Tells the author what `Validate` would refuse.
    Warn,
    /// Only logs and counts what `Validate` would refuse.
    Audit,
    /// `Mutate` and `Validate` in one call, for a single registration.
    Combined,
}

impl Webhook {
    pub const ALL: [Self; 5] =
        [Self::Mutate, Self::Validate, Self::Warn, Self::Audit, Self::Combined];

    /// Its path without the slash, which is also its label in metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Mutate => "mutate",
            Self::Validate => "validate",
            Self::Warn => "warn",
            Self::Audit => "audit",
            Self::Combined => "admission",
        }
    }

    /// The value of `imgmeta/admit` that it is for.
    pub fn mode(self) -> &'static str {
        match self {
            Self::Mutate | Self::Validate | Self::Combined => "enabled",
            Self::Warn => "warn",
            Self::Audit => "audit",
        }
    }

    pub fn patches(self) -> bool {
        matches!(self, Self::Mutate | Self::Combined)
    }

    /// Whether it looks for reasons to refuse, even if it does not act on them.
    pub fn judges(self) -> bool {
        self != Self::Mutate
    }

    pub fn refuses(self) -> bool {
        matches!(self, Self::Validate | Self::Combined)
    }
}
