//! The two paths that are fit for `failurePolicy: Fail`, whose errors show the path to a pod's author.
//!
//! Anybody may call them. Until a seal has been verified, each answer is made from the request alone.

use std::sync::Arc;

use axum::{body::Body, extract::State, response::Response};
use http::StatusCode;

use super::{Admission, DEFAULT_TIMEOUT, MAX_REQUEST_MIB, change, envelope, request_in};
use crate::{
    admission::{self, AdmissionResponse, ObjectKind, Webhook},
    api::{Caller, report},
    image::Failure,
    server::http::{
        body,
        extract::Parameters,
        reply::{HttpError, JSON, json_reply, reply},
    },
};

/// Takes off the facts that a request brings along.
pub async fn reset(caller: Caller, mut body: Body) -> Result<Response, HttpError> {
    let body = read(&mut body, &caller).await?;
    let request = request_in(&body)?;
    let patch = change(&request)?.as_ref().map(admission::reset).transpose()?.unwrap_or_default();
    Ok(reply_to_anybody(request.uid, AdmissionResponse { patch, ..AdmissionResponse::default() }))
}

/// `/validate`, for a pod that a caller with the token has just had sealed.
pub async fn sealed(
    State(admission): State<Arc<Admission>>,
    parameters: Parameters,
    caller: Caller,
    mut body: Body,
) -> Result<Response, HttpError> {
    let Admission { api, rules, tokens } = &*admission;
    let tokens = tokens.as_ref().ok_or_else(|| HttpError::not_found("set --admit-token-file"))?;
    let timeout = parameters.timeout_or(DEFAULT_TIMEOUT)?;
    let body = read(&mut body, &caller).await?;
    let request = request_in(&body)?;
    let Some(change) = change(&request)?.filter(|change| change.kind == ObjectKind::Pod) else {
        return Ok(reply_to_anybody(request.uid, AdmissionResponse::default()));
    };
    let holder = match tokens.sealed_for(&change) {
        Ok(Some(holder)) => holder,
        Ok(None) => return Ok(reply_to_anybody(request.uid, AdmissionResponse::default())),
        Err(failure) => return Ok(reply_to_anybody(request.uid, refusal(&failure))),
    };
    let call = api.begin(caller.replaced_by(holder), Some(timeout)).await?;
    call.reserve_request(body.len()).await?;
    let response = api.admit_pod(&call, rules, Webhook::Validate, change).await?.into_response();
    json_reply(&call, 0, envelope(request.uid, response)).await
}

/// The body, and what parsing it will take, count against the caller's connection.
async fn read(body: &mut Body, caller: &Caller) -> Result<Vec<u8>, HttpError> {
    let body = body::read_unproven(body, caller, MAX_REQUEST_MIB).await?;
    caller.hold_json(&body)?;
    Ok(body)
}

/// It is not logged as a refusal, since a stranger could write any namespace and workload into it.
fn refusal(failure: &Failure) -> AdmissionResponse {
    report(failure);
    let refusal = Some(format!("the pod: {}: {failure}", failure.reason.as_str()));
    AdmissionResponse { refusal, ..AdmissionResponse::default() }
}

fn reply_to_anybody(uid: String, response: AdmissionResponse) -> Response {
    reply(StatusCode::OK, JSON, envelope(uid, response).to_string())
}
