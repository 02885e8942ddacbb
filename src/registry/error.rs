//! What can go wrong between the daemon and a registry.

use std::{fmt, time::Duration};

use http::StatusCode;

use crate::{
    credentials::ProviderError,
    image::{Digest, Failure, InvalidContent, Reason},
    support::tls::Fault,
    sync::{Stopping, budget::Exhausted},
};

/// No variant holds a URL, which may be signed, or unescaped text from a registry.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Refused(Refusal),
    #[error("cannot reach {host}: {cause}")]
    Unreachable { host: String, cause: String },
    #[error("{host} did not answer within {}", humantime::format_duration(*limit))]
    Timeout { host: String, limit: Duration },
    #[error("{host} answered {answer}")]
    Server { host: String, answer: StatusReply },
    #[error("{host} is rate-limiting this credential; retry in {}s", retry_after.as_secs_f64().ceil())]
    RateLimited { host: String, retry_after: Duration },
    #[error("the pulls left at {host} are kept for callers")]
    QuotaReserved { host: String, retry_after: Duration },
    #[error("{host} answered {answer}")]
    Unexpected { host: String, answer: StatusReply },
    #[error(
        "{host} answered {status} with a web page, as a proxy or a sign-in form in its way would"
    )]
    WebPage { host: String, status: StatusCode },
    #[error("{host} {fault}")]
    Protocol { host: String, fault: &'static str },
    #[error("TLS with {host} failed: {cause}; {}", remedy(*fault))]
    Tls { host: String, fault: Fault, cause: String },
    #[error("{0}")]
    NotAllowed(String),
    #[error("{what} exceeds the limit of {limit}")]
    TooLarge { what: &'static str, limit: String },
    #[error("the content served for {0} does not match that digest or its stated size")]
    DigestMismatch(Digest),
    #[error(transparent)]
    Content(#[from] InvalidContent),
    #[error(transparent)]
    Provider(#[from] ProviderError),
    #[error("it has no login for this image")]
    NoLogin,
    /// The daemon's own queue or memory is full.
    #[error("{0}")]
    Overloaded(String),
}

fn remedy(fault: Fault) -> String {
    const CLIENT: &str = "if it wants a client certificate, give one in --hosts-dir";
    match fault {
        Fault::Untrusted => {
            "if a private CA signed it, name that CA in --ca-file or --hosts-dir".into()
        }
        Fault::NotTls => "if it speaks plain HTTP, name it in --plain-http".into(),
        Fault::Handshake => CLIENT.into(),
        Fault::NothingInCommon => format!("{}; or {CLIENT}", fault.advice()),
        Fault::Invalid | Fault::Unsupported => fault.advice().into(),
    }
}

impl From<Exhausted> for Error {
    fn from(exhausted: Exhausted) -> Self {
        Self::Overloaded(exhausted.to_string())
    }
}

impl From<Stopping> for Error {
    fn from(_: Stopping) -> Self {
        Self::stopping()
    }
}

/// A status, with the registry's own explanation if it gave one.
#[derive(Clone, Debug)]
pub struct StatusReply {
    pub status: StatusCode,
    pub detail: Option<String>,
}

impl fmt::Display for StatusReply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.status.fmt(f)?;
        self.detail.iter().try_for_each(|detail| write!(f, " ({detail})"))
    }
}

/// The registry's "no": this credential may not have it, or there is no such thing.
#[derive(Clone, Debug, PartialEq, serde::Deserialize, serde::Serialize)]
pub struct Refusal {
    pub status: u16,
    pub message: String,
    /// Whether it came after the top manifest had been served.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_midway: bool,
}

impl Refusal {
    pub fn new(host: &str, answer: &StatusReply) -> Self {
        Self::saying(answer.status, format!("{host} answered {answer}"))
    }

    pub fn saying(status: StatusCode, message: String) -> Self {
        Self { status: status.as_u16(), message, is_midway: false }
    }

    pub fn is_missing(&self) -> bool {
        matches!(self.status, 404 | 410)
    }

    /// Whether a rule of the registry's withholds the image, as Harbor's on vulnerabilities does.
    pub fn is_block(&self) -> bool {
        matches!(self.status, 402 | 409 | 412 | 423 | 451)
    }

    /// Whether a reply of this status says no, rather than that the request went wrong.
    pub fn is_said_by(status: StatusCode) -> bool {
        let refusal = Self::saying(status, String::new());
        matches!(refusal.status, 401 | 403) || refusal.is_missing() || refusal.is_block()
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl Error {
    /// Whether the registry could not say yes or no.
    pub fn is_outage(&self) -> bool {
        match self {
            Self::Unreachable { .. }
            | Self::Timeout { .. }
            | Self::Server { .. }
            | Self::WebPage { .. }
            | Self::RateLimited { .. }
            | Self::Provider(ProviderError::Unavailable(_)) => true,
            Self::Refused(_)
            | Self::Unexpected { .. }
            | Self::Protocol { .. }
            | Self::Tls { .. }
            | Self::NotAllowed(_)
            | Self::TooLarge { .. }
            | Self::DigestMismatch(_)
            | Self::Content(_)
            | Self::Provider(ProviderError::Failed(_) | ProviderError::Exited(_))
            | Self::NoLogin
            | Self::QuotaReserved { .. }
            | Self::Overloaded(_) => false,
        }
    }

    /// Whether the registry failed in a way that no other credential would have changed.
    pub fn is_registry_outage(&self) -> bool {
        self.is_outage() && self.reason() == Reason::RegistryUnavailable
    }

    /// The only errors under which a stale answer may be given.
    pub fn allows_stale(&self) -> bool {
        self.is_outage() || matches!(self, Self::Overloaded(_))
    }

    /// Whether the server objects to the request's form, so that another form may do.
    pub(super) fn is_objection(&self) -> bool {
        match self {
            Self::Unexpected { .. } => true,
            Self::WebPage { status, .. } => {
                status.is_client_error() && !Refusal::is_said_by(*status)
            }
            _ => false,
        }
    }

    /// Of the reply that this comes of.
    pub(super) fn status(&self) -> Option<u16> {
        match self {
            Self::Refused(refusal) => Some(refusal.status),
            Self::Server { answer, .. } | Self::Unexpected { answer, .. } => {
                Some(answer.status.as_u16())
            }
            Self::WebPage { status, .. } => Some(status.as_u16()),
            _ => None,
        }
    }

    pub fn stopping() -> Self {
        Self::Overloaded("the daemon is stopping".to_owned())
    }

    pub fn is_missing(&self) -> bool {
        matches!(self, Self::Refused(refusal) if refusal.is_missing())
    }

    pub fn reason(&self) -> Reason {
        match self {
            Self::Refused(refusal) if refusal.is_missing() => Reason::ImageNotFound,
            Self::Refused(refusal) if refusal.is_block() => Reason::ImageBlocked,
            Self::Refused(_) | Self::NoLogin => Reason::CredentialsRejected,
            Self::Unreachable { .. }
            | Self::Timeout { .. }
            | Self::Server { .. }
            | Self::Unexpected { .. }
            | Self::WebPage { .. }
            | Self::Protocol { .. } => Reason::RegistryUnavailable,
            Self::RateLimited { .. } | Self::QuotaReserved { .. } => Reason::RateLimited,
            Self::Tls { .. } => Reason::TlsFailed,
            Self::NotAllowed(_) => Reason::RegistryNotAllowed,
            Self::TooLarge { .. } => Reason::TooLarge,
            Self::DigestMismatch(_) => Reason::DigestMismatch,
            Self::Content(content) => content.reason(),
            Self::Provider(_) => Reason::ProviderFailed,
            Self::Overloaded(_) => Reason::Overloaded,
        }
    }
}

impl From<&Error> for Failure {
    fn from(error: &Error) -> Self {
        let retry_after = match error {
            Error::RateLimited { retry_after, .. } | Error::QuotaReserved { retry_after, .. } => {
                Some(*retry_after)
            }
            _ => None,
        };
        Self { retry_after, ..error.reason().because(error) }
    }
}
