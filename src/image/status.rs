//! The `google.rpc.Code` of each reason.

use super::Reason;

const INVALID_ARGUMENT: i32 = 3;
const NOT_FOUND: i32 = 5;
const PERMISSION_DENIED: i32 = 7;
const RESOURCE_EXHAUSTED: i32 = 8;
const FAILED_PRECONDITION: i32 = 9;
const UNAVAILABLE: i32 = 14;
const DATA_LOSS: i32 = 15;
const UNAUTHENTICATED: i32 = 16;

impl Reason {
    pub fn code(self) -> i32 {
        use Reason::*;
        match self {
            InvalidReference | InvalidRequest => INVALID_ARGUMENT,
            ImageNotFound | PlatformNotFound | WorkloadNotFound | NoMatchingTag
            | AttachmentNotFound => NOT_FOUND,
            CredentialsRejected | NamespaceNotAllowed | RegistryNotAllowed => PERMISSION_DENIED,
            CallerUnknown => UNAUTHENTICATED,
            MalformedCredentials | SecretUnreadable | NoCluster | NotAnImage | ImageBlocked
            | RunsAsRoot | NotSigned | NoTrustRule | TlsFailed | TooLarge => FAILED_PRECONDITION,
            RegistryUnavailable | ClusterUnavailable | ProviderFailed | ShuttingDown => UNAVAILABLE,
            RateLimited | Overloaded => RESOURCE_EXHAUSTED,
            DigestMismatch => DATA_LOSS,
        }
    }
}
