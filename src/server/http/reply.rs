//! Replies, and errors in the Connect protocol's form.

use axum::{
    body::Body,
    response::{IntoResponse, Response},
};
use base64::{Engine, engine::general_purpose::STANDARD_NO_PAD};
use http::{
    HeaderValue, StatusCode,
    header::{CONTENT_TYPE, RETRY_AFTER},
};
use prost::Message;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tonic::{Code, Status};

use crate::{
    api::{self, Call},
    image::{Failure, Reason},
    support::{excerpt, without_bom},
};

pub const JSON: &str = "application/json";

pub fn reply(status: StatusCode, media_type: &'static str, body: impl Into<Body>) -> Response {
    let mut reply = Response::new(body.into());
    *reply.status_mut() = status;
    reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(media_type));
    reply
}

/// `length` is an estimate for the text, whose memory stays reserved until it is sent.
pub async fn json_reply(
    call: &Call,
    length: usize,
    value: impl Serialize,
) -> Result<Response, HttpError> {
    let mut memory = call.reserve_reply(length).await?;
    let mut text = Vec::with_capacity(length);
    serde_json::to_writer(&mut text, &value).map_err(no_json_form)?;
    text.shrink_to_fit();
    Ok(reply(StatusCode::OK, JSON, memory.attach(text.into())))
}

pub fn no_json_form(error: serde_json::Error) -> HttpError {
    let why = format!("the answer has no JSON form: {}", excerpt(&error.to_string()));
    HttpError::new(StatusCode::INTERNAL_SERVER_ERROR, &why)
}

/// About how long a message is as JSON, which has names, empty fields and base64 on top.
pub fn json_length(encoded_len: usize) -> usize {
    encoded_len / 2 * 3 + 1024
}

/// Names the field at fault but not its value, which may be a password.
pub fn parse<'a, T: Deserialize<'a>>(what: &str, body: &'a [u8]) -> Result<T, HttpError> {
    let body = without_bom(body);
    serde_json::from_slice(body).map_err(|error| {
        let mut again = serde_json::Deserializer::from_slice(body);
        let path = serde_path_to_error::deserialize::<_, T>(&mut again).err();
        malformed(what, &error, path.as_ref().map(serde_path_to_error::Error::path))
    })
}

/// The error for a body that is not `what`, with the path to the field at fault.
pub fn malformed(
    what: &str,
    error: &serde_json::Error,
    path: Option<&serde_path_to_error::Path>,
) -> HttpError {
    let text = error.to_string();
    let path = path.filter(|path| path.iter().len() > 0);
    let quotes_no_value =
        ["missing field", "duplicate field", "unrecognized field", "multiple fields"];
    let fault = match path {
        _ if !error.is_data() => {
            format!("invalid JSON at line {} column {}", error.line(), error.column())
        }
        _ if quotes_no_value.iter().any(|start| text.starts_with(start)) => excerpt(&text),
        Some(path) => format!("{} has the wrong type or form", excerpt(&path.to_string())),
        None => "expected a JSON object".to_owned(),
    };
    HttpError::invalid(&format!("the body is not {what}: {fault}"))
}

/// A failure, with the status that it is sent under.
pub struct HttpError {
    pub status: StatusCode,
    pub failure: Failure,
}

/// An operation's failure, which it has reported.
impl From<Failure> for HttpError {
    fn from(failure: Failure) -> Self {
        Self { status: connect_code(crate::server::grpc::code(failure.reason)).1, failure }
    }
}

impl HttpError {
    /// For what the transport refuses itself.
    pub fn of(status: StatusCode, failure: Failure) -> Self {
        api::report(&failure);
        Self { status, failure }
    }

    pub fn new(status: StatusCode, why: &str) -> Self {
        Self::of(status, Reason::InvalidRequest.because(why))
    }

    pub fn invalid(why: &str) -> Self {
        Self::new(StatusCode::BAD_REQUEST, why)
    }

    pub fn not_found(why: &str) -> Self {
        Self::new(StatusCode::NOT_FOUND, why)
    }

    pub fn too_large(why: String) -> Self {
        Self::of(StatusCode::PAYLOAD_TOO_LARGE, Reason::TooLarge.because(why))
    }

    pub fn unknown_caller(why: &str) -> Self {
        Self::of(StatusCode::UNAUTHORIZED, Reason::CallerUnknown.because(why))
    }

    /// The Connect protocol's form. `reason` is an addition, for policies that cannot decode `details`.
    pub fn to_json(&self) -> serde_json::Value {
        let (status, reason) = (self.status, self.failure.reason);
        let grpc = Status::from(self.failure.clone());
        let code = match (status, reason) {
            (StatusCode::INTERNAL_SERVER_ERROR, Reason::InvalidRequest) => Code::Internal,
            (StatusCode::NOT_FOUND | StatusCode::NOT_IMPLEMENTED, Reason::InvalidRequest) => {
                Code::Unimplemented
            }
            _ => grpc.code(),
        };
        let details = tonic_types::pb::Status::decode(grpc.details()).unwrap_or_default().details;
        let details = details.iter().map(|detail| {
            let name = detail.type_url.rsplit('/').next();
            json!({"type": name, "value": STANDARD_NO_PAD.encode(&detail.value)})
        });
        json!({
            "code": connect_code(code).0,
            "message": grpc.message(),
            "reason": reason.as_str(),
            "details": Vec::from_iter(details),
        })
    }
}

impl IntoResponse for HttpError {
    fn into_response(self) -> Response {
        let mut reply = reply(self.status, JSON, self.to_json().to_string());
        if let Some(delay) = self.failure.retry_after {
            reply.headers_mut().insert(RETRY_AFTER, (delay.as_secs_f64().ceil() as u64).into());
        }
        reply
    }
}

fn connect_code(code: Code) -> (&'static str, StatusCode) {
    match code {
        Code::InvalidArgument => ("invalid_argument", StatusCode::BAD_REQUEST),
        Code::FailedPrecondition => ("failed_precondition", StatusCode::BAD_REQUEST),
        Code::Unauthenticated => ("unauthenticated", StatusCode::UNAUTHORIZED),
        Code::PermissionDenied => ("permission_denied", StatusCode::FORBIDDEN),
        Code::NotFound => ("not_found", StatusCode::NOT_FOUND),
        Code::ResourceExhausted => ("resource_exhausted", StatusCode::TOO_MANY_REQUESTS),
        Code::Unimplemented => ("unimplemented", StatusCode::NOT_IMPLEMENTED),
        Code::Unavailable => ("unavailable", StatusCode::SERVICE_UNAVAILABLE),
        Code::DataLoss => ("data_loss", StatusCode::INTERNAL_SERVER_ERROR),
        _ => ("internal", StatusCode::INTERNAL_SERVER_ERROR),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_reason_has_a_connect_code_of_its_own() {
        for reason in Reason::ALL {
            let (name, _) = connect_code(crate::server::grpc::code(*reason));
            assert_ne!(name, "internal", "{reason:?}");
        }
    }
}
