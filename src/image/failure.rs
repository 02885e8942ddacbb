//! Why a call failed, in the terms of the API.

use std::time::Duration;

use crate::sync::budget::Exhausted;

macro_rules! reasons {
    ($($variant:ident = $name:literal,)*) => {
        /// `ErrorInfo.reason`. The names are stable.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Reason { $($variant,)* }

        impl Reason {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub fn as_str(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }
        }
    };
}

reasons! {
    InvalidReference = "INVALID_REFERENCE",
    InvalidRequest = "INVALID_REQUEST",
    ImageNotFound = "IMAGE_NOT_FOUND",
    PlatformNotFound = "PLATFORM_NOT_FOUND",
    WorkloadNotFound = "WORKLOAD_NOT_FOUND",
    NoMatchingTag = "NO_MATCHING_TAG",
    AttachmentNotFound = "ATTACHMENT_NOT_FOUND",
    NotSigned = "NOT_SIGNED",
    NoTrustRule = "NO_TRUST_RULE",
    CredentialsRejected = "CREDENTIALS_REJECTED",
    NamespaceNotAllowed = "NAMESPACE_NOT_ALLOWED",
    RegistryNotAllowed = "REGISTRY_NOT_ALLOWED",
    CallerUnknown = "CALLER_UNKNOWN",
    MalformedCredentials = "MALFORMED_CREDENTIALS",
    SecretUnreadable = "SECRET_UNREADABLE",
    NoCluster = "NO_CLUSTER",
    NotAnImage = "NOT_AN_IMAGE",
    ImageBlocked = "IMAGE_BLOCKED",
    RunsAsRoot = "RUNS_AS_ROOT",
    TlsFailed = "TLS_FAILED",
    TooLarge = "TOO_LARGE",
    RegistryUnavailable = "REGISTRY_UNAVAILABLE",
    ClusterUnavailable = "CLUSTER_UNAVAILABLE",
    ProviderFailed = "PROVIDER_FAILED",
    ShuttingDown = "SHUTTING_DOWN",
    RateLimited = "RATE_LIMITED",
    Overloaded = "OVERLOADED",
    DigestMismatch = "DIGEST_MISMATCH",
}

impl Reason {
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|reason| reason.as_str() == name)
    }

    pub fn because(self, message: impl ToString) -> Failure {
        Failure { reason: self, message: message.to_string(), retry_after: None }
    }

    /// Whether an image is known not to verify. After any other failure, that is not known.
    pub fn is_unverified(self) -> bool {
        matches!(self, Self::NotSigned | Self::NoTrustRule)
    }

    /// Whether the same call may succeed later with nothing changed by its caller.
    pub fn is_transient(self) -> bool {
        matches!(
            self,
            Self::RegistryUnavailable
                | Self::ClusterUnavailable
                | Self::ProviderFailed
                | Self::ShuttingDown
                | Self::RateLimited
                | Self::Overloaded
        )
    }
}

/// An error as callers see it: a stable reason, and a message for people.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub reason: Reason,
    pub message: String,
    pub retry_after: Option<Duration>,
}

impl Failure {
    pub fn stopping() -> Self {
        Reason::ShuttingDown.because("the daemon is shutting down")
    }
}

impl From<Exhausted> for Failure {
    fn from(exhausted: Exhausted) -> Self {
        Reason::Overloaded.because(exhausted)
    }
}
