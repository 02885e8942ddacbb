//! Errors in the form that registry clients decode.

use axum::response::{IntoResponse, Response};
use http::{
    HeaderValue, StatusCode,
    header::{RETRY_AFTER, WWW_AUTHENTICATE},
};
use serde_json::json;

use crate::{
    image::{Failure, Reason},
    server::http::reply::{HttpError, JSON, reply},
};

/// The header by which Docker's clients know a registry.
pub const API_VERSION: (&str, &str) = ("docker-distribution-api-version", "registry/2.0");

/// A failure, with one of the distribution spec's error codes.
pub struct RegistryError {
    code: &'static str,
    error: HttpError,
}

impl RegistryError {
    pub fn new(code: &'static str, error: HttpError) -> Self {
        Self { code, error }
    }
}

pub fn error_reply(error: HttpError) -> Response {
    RegistryError::from(error).into_response()
}

/// Gives a failure `code` if it says that there is no such thing.
pub fn unknown(code: &'static str) -> impl Fn(Failure) -> RegistryError {
    move |failure| match failure.reason {
        Reason::ImageNotFound => RegistryError::new(code, failure.into()),
        _ => failure.into(),
    }
}

impl From<Failure> for RegistryError {
    fn from(failure: Failure) -> Self {
        let mut error = HttpError::from(failure);
        error.status = match error.failure.reason {
            Reason::ImageBlocked | Reason::SecretUnreadable | Reason::MalformedCredentials => {
                StatusCode::FORBIDDEN
            }
            Reason::DigestMismatch | Reason::TlsFailed => StatusCode::BAD_GATEWAY,
            _ => error.status,
        };
        error.into()
    }
}

impl From<HttpError> for RegistryError {
    fn from(error: HttpError) -> Self {
        let code = match error.status {
            _ if error.failure.reason == Reason::InvalidReference => "NAME_INVALID",
            StatusCode::UNAUTHORIZED => "UNAUTHORIZED",
            StatusCode::FORBIDDEN => "DENIED",
            StatusCode::TOO_MANY_REQUESTS => "TOOMANYREQUESTS",
            // Not in the spec, which has no code for a server's failure. Distribution sends it.
            status if status.is_server_error() => "UNAVAILABLE",
            _ => "UNSUPPORTED",
        };
        Self { code, error }
    }
}

impl IntoResponse for RegistryError {
    fn into_response(self) -> Response {
        let Self { code, error: HttpError { status, failure } } = self;
        let detail = json!({"reason": failure.reason.as_str()});
        let body =
            json!({"errors": [{"code": code, "message": failure.message, "detail": detail}]});
        let mut reply = reply(status, JSON, body.to_string());
        let headers = reply.headers_mut();
        headers.insert(API_VERSION.0, HeaderValue::from_static(API_VERSION.1));
        if status == StatusCode::UNAUTHORIZED {
            headers.insert(WWW_AUTHENTICATE, HeaderValue::from_static("Basic realm=\"imgmeta\""));
        }
        if let Some(delay) = failure.retry_after {
            headers.insert(RETRY_AFTER, (delay.as_secs_f64().ceil() as u64).into());
        }
        reply
    }
}
