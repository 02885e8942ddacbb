//! The limits on what a tenant's objects make the daemon read and keep.

use crate::image::{Failure, Reason};

/// etcd stores up to 1.5 MiB, which is somewhat longer as JSON.
pub const MAX_OBJECT_BYTES: usize = 4 << 20;
/// Decoded, a value takes many times the bytes of its JSON. An ordinary pod has a few hundred.
pub const MAX_OBJECT_VALUES: usize = 100_000;
/// With image volumes, as for a pod that a caller sends.
pub const MAX_CONTAINERS: usize = 1024;
/// The bytes of memory for what is kept of one workload.
pub const MAX_TEMPLATE_WEIGHT: usize = 1 << 20;

/// Why nothing but its name is kept of a watched object.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Untracked {
    TooLong,
    TooManyValues,
    TooManyContainers,
    TooHeavy,
    Undecodable,
    NamespaceFull,
}

impl Untracked {
    /// `object` is its kind and name.
    pub fn failure(self, object: &str) -> Failure {
        let (reason, cause) = match self {
            Self::TooLong => {
                (Reason::TooLarge, format!("its JSON exceeds {} MiB", MAX_OBJECT_BYTES >> 20))
            }
            Self::TooManyValues => {
                (Reason::TooLarge, format!("its JSON has more than {MAX_OBJECT_VALUES} values"))
            }
            Self::TooManyContainers => (
                Reason::TooLarge,
                format!("it has more than {MAX_CONTAINERS} containers and image volumes"),
            ),
            Self::TooHeavy => (
                Reason::TooLarge,
                format!(
                    "its images, pull secrets, node affinity and tag policies exceed {} MiB",
                    MAX_TEMPLATE_WEIGHT >> 20
                ),
            ),
            Self::Undecodable => {
                (Reason::InvalidRequest, "one of its fields has the wrong type".to_owned())
            }
            Self::NamespaceFull => (
                Reason::Overloaded,
                "its namespace's objects exceed their share of memory (--memory-limit)".to_owned(),
            ),
        };
        reason.because(format!("{object} is not tracked: {cause}"))
    }

    /// As its metric says.
    pub fn label(self) -> &'static str {
        match self {
            Self::TooLong | Self::TooManyValues | Self::TooManyContainers | Self::TooHeavy => {
                "too_large"
            }
            Self::Undecodable => "undecodable",
            Self::NamespaceFull => "namespace_full",
        }
    }
}
