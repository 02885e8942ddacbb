//! Gatekeeper's external data protocol.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{
    exchange::Exchange,
    reply::{JSON, Refusal, Reply, json_reply, parse, reply},
};
use crate::{
    api::{
        Api,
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
    response: Response,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Response {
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

pub async fn answer(api: &Api, path: &str, exchange: &mut Exchange) -> Result<Reply, Refusal> {
    let kinds = key_kinds(path, exchange)?;
    let timeout = exchange.timeout_or(DEFAULT_TIMEOUT)?;
    let call = api.begin(exchange.caller.clone(), Some(timeout)).await?;
    let body = exchange.read(Some(&call), MAX_REQUEST_MIB).await?;
    let keys =
        parse::<ProviderRequest>("a ProviderRequest", &body)?.request.keys.unwrap_or_default();
    let found = match api.external_data(&call, &keys, &kinds).await {
        Ok(found) => found,
        // The request was sound. As a system error, the outage is not cached.
        Err(failure) if failure.reason.is_transient() => {
            return Ok(refused(&Refusal { status: http::StatusCode::OK, failure }));
        }
        Err(failure) => return Err(failure.into()),
    };
    // JSON has names, empty fields and base64 on top of the wire form.
    let room = |data: &Data| data.encoded_len() / 2 * 3 + 1024;
    let room = body.len() * 2 + found.iter().flatten().map(room).sum::<usize>();
    let item = |(key, found): (String, Result<Data, Failure>)| match found {
        Ok(value) => Item::Found { key, value },
        Err(failure) => Item::Failed { key, error: describe(&failure) },
    };
    let items = keys.into_iter().zip(found).map(item).collect();
    json_reply(&call, room, envelope(items, String::new())).await
}

/// A URL that names an identity is a mutator's too.
fn key_kinds(path: &str, exchange: &Exchange) -> Result<KeyKinds, Refusal> {
    let pod = exchange.parameter("namespace").map(|namespace| proto::PodIdentity {
        namespace,
        service_account: exchange.parameter("serviceAccount").unwrap_or_default(),
        pull_secrets: Vec::new(),
    });
    match path {
        "" if pod.is_none() => Ok(KeyKinds::Any),
        "" | "pin" => Ok(KeyKinds::BareImages(pod)),
        _ => Err(Refusal::new(
            http::StatusCode::NOT_FOUND,
            "the paths are /gatekeeper and /gatekeeper/pin",
        )),
    }
}

/// Gatekeeper decodes this form whatever the status.
pub fn refused(refusal: &Refusal) -> Reply {
    let body = serde_json::json!(envelope(Vec::new(), describe(&refusal.failure)));
    reply(refusal.status, JSON, body.to_string())
}

fn envelope(items: Vec<Item>, system_error: String) -> ProviderResponse {
    ProviderResponse {
        api_version: "externaldata.gatekeeper.sh/v1beta1",
        kind: "ProviderResponse",
        response: Response { idempotent: true, items, system_error },
    }
}

fn describe(failure: &Failure) -> String {
    format!("{}: {failure}", failure.reason.as_str())
}
