//! Gatekeeper's external data protocol.

use std::{sync::Arc, time::Duration};

use axum::{Router, body::Body, extract::State, response::Response, routing::post};
use http::StatusCode;
use serde::{Deserialize, Serialize};

use super::{
    body,
    extract::{Parameters, Wildcard},
    reply::{HttpError, JSON, json_length, json_reply, parse, reply},
};
use crate::{
    api::{
        Api, Caller,
        gatekeeper::{Data, KeyKinds},
    },
    image::Failure,
    proto,
};

const MAX_REQUEST_MIB: usize = 4;
/// Gatekeeper sends no deadline. Its own webhook has three seconds.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Deserialize)]
struct ProviderRequest {
    request: Keys,
}

#[derive(Deserialize)]
struct Keys {
    keys: Option<Vec<String>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ProviderResponse {
    api_version: &'static str,
    kind: &'static str,
    response: Items,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Items {
    idempotent: bool,
    items: Vec<Item>,
    system_error: String,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Item {
    Found { key: String, value: Data },
    Failed { key: String, error: String },
}

pub fn routes(api: Arc<Api>) -> Router {
    Router::new()
        .route("/gatekeeper", post(provide))
        .route("/gatekeeper/{*mode}", post(provide))
        .with_state(api)
}

async fn provide(
    State(api): State<Arc<Api>>,
    Wildcard(mode): Wildcard,
    parameters: Parameters,
    caller: Caller,
    body: Body,
) -> Response {
    answer(&api, &mode, &parameters, caller, body).await.unwrap_or_else(system_error)
}

async fn answer(
    api: &Api,
    mode: &str,
    parameters: &Parameters,
    caller: Caller,
    mut body: Body,
) -> Result<Response, HttpError> {
    let kinds = key_kinds(mode, parameters)?;
    let call = api.begin(caller, Some(parameters.timeout_or(DEFAULT_TIMEOUT)?)).await?;
    let body = body::read(&mut body, &call, MAX_REQUEST_MIB).await?;
    call.reserve_json(&body).await?;
    let keys =
        parse::<ProviderRequest>("a ProviderRequest", &body)?.request.keys.unwrap_or_default();
    let found = match api.external_data(&call, &keys, &kinds).await {
        Ok(found) => found,
        // The request was sound. As a system error, the outage is not cached.
        Err(failure) if failure.reason.is_transient() => {
            return Err(HttpError { status: StatusCode::OK, failure });
        }
        Err(failure) => return Err(failure.into()),
    };
    let values = found.iter().flatten().map(|data| json_length(data.encoded_len()));
    // The reply repeats each key, and an error may quote it again.
    let length = body.len() * 2 + values.sum::<usize>();
    let item = |(key, found): (String, Result<Data, Failure>)| match found {
        Ok(value) => Item::Found { key, value },
        Err(failure) => Item::Failed { key, error: describe(&failure) },
    };
    let items = keys.into_iter().zip(found).map(item).collect();
    json_reply(&call, length, provider_response(items, String::new())).await
}

/// A URL that names an identity is a mutator's too.
fn key_kinds(mode: &str, parameters: &Parameters) -> Result<KeyKinds, HttpError> {
    let pod = parameters.get("namespace").map(|namespace| proto::PodIdentity {
        namespace,
        service_account: parameters.get("serviceAccount").unwrap_or_default(),
        pull_secrets: Vec::new(),
    });
    match mode {
        "" if pod.is_none() => Ok(KeyKinds::Any),
        "" | "pin" => Ok(KeyKinds::BareImages(pod)),
        _ => Err(HttpError::not_found("the paths are /gatekeeper and /gatekeeper/pin")),
    }
}

/// Gatekeeper decodes this form whatever the status.
pub fn system_error(error: HttpError) -> Response {
    let body = serde_json::json!(provider_response(Vec::new(), describe(&error.failure)));
    reply(error.status, JSON, body.to_string())
}

fn provider_response(items: Vec<Item>, system_error: String) -> ProviderResponse {
    ProviderResponse {
        api_version: "externaldata.gatekeeper.sh/v1beta1",
        kind: "ProviderResponse",
        response: Items { idempotent: true, items, system_error },
    }
}

fn describe(failure: &Failure) -> String {
    format!("{}: {failure}", failure.reason.as_str())
}
