//! AdmissionReview v1.

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use axum::{Router, body::Body, extract::State, response::Response, routing::post};
use base64::{Engine, engine::general_purpose::STANDARD};
use regex::bytes::Regex;
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

use super::{
    body,
    extract::{Parameters, Wildcard},
    reply::{HttpError, json_reply, parse},
};
use crate::{
    admission::{Change, Decision, Rules},
    api::{Api, Call, Caller, TokenFile},
    image::Reason,
    support::excerpt,
};

const API_VERSION: &str = "admission.k8s.io/v1";
/// An update carries two objects of up to 3 MiB.
const MAX_REQUEST_MIB: usize = 7;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// The state of the admission paths.
struct Webhook {
    api: Arc<Api>,
    rules: Rules,
    tokens: Option<TokenFile>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Review<'a> {
    api_version: String,
    #[serde(borrow)]
    request: Request<'a>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Request<'a> {
    uid: String,
    kind: Kind,
    operation: String,
    #[serde(default)]
    namespace: String,
    #[serde(default)]
    user_info: User,
    #[serde(borrow)]
    object: Option<&'a RawValue>,
    #[serde(borrow)]
    old_object: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Kind {
    #[serde(default)]
    group: String,
    kind: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct User {
    username: String,
}

/// Without `rules`, the paths only say how to turn them on.
pub fn routes(api: Arc<Api>, rules: Option<Rules>, tokens: Option<TokenFile>) -> Router {
    let handler = match rules {
        Some(rules) => post(admit).with_state(Arc::new(Webhook { api, rules, tokens })),
        None => post(async || HttpError::not_found("admission is off: set --admit")),
    };
    Router::new().route("/admission", handler.clone()).route("/admission/{*token}", handler)
}

async fn admit(
    State(webhook): State<Arc<Webhook>>,
    Wildcard(token): Wildcard,
    parameters: Parameters,
    caller: Caller,
    mut body: Body,
) -> Result<Response, HttpError> {
    let Webhook { api, rules, tokens } = &*webhook;
    let caller = if token.is_empty() {
        caller
    } else {
        let unknown = || HttpError::unknown_caller("the path's token is not in --admit-token-file");
        tokens.as_ref().and_then(|tokens| tokens.holder(&token)).ok_or_else(unknown)?
    };
    let call = api.begin(caller, Some(parameters.timeout_or(DEFAULT_TIMEOUT)?)).await?;
    let body = match body::read(&mut body, Some(&call), MAX_REQUEST_MIB).await {
        // An HTTP error would admit the pod under `failurePolicy: Ignore`.
        Err(error) if error.failure.reason == Reason::TooLarge => {
            let Some(uid) = uid_of_unread(&mut body).await else { return Err(error) };
            let decision = Decision::for_unread_pod(*rules, &error.failure);
            return reply(&call, uid, response(decision)).await;
        }
        body => body?,
    };
    let Review { api_version, request } = parse("an AdmissionReview", &body)?;
    if api_version != API_VERSION {
        return Err(HttpError::invalid(&format!("apiVersion must be {API_VERSION}")));
    }
    let response = match change(&request)? {
        Some(change) => response(api.admit_pod(&call, *rules, change).await?),
        None if is_pod(&request) => json!({"allowed": true}),
        // A pinned ReplicaSet no longer matches its Deployment, which then makes new ones for ever.
        None => json!({"allowed": true, "warnings": [format!(
            "imgmeta: only pods are admitted; take {} out of the webhook's rules",
            excerpt(&request.kind.kind)
        )]}),
    };
    reply(&call, request.uid, response).await
}

async fn reply(call: &Call, uid: String, mut response: Value) -> Result<Response, HttpError> {
    response["uid"] = uid.into();
    let review =
        json!({"apiVersion": API_VERSION, "kind": "AdmissionReview", "response": response});
    // What was reserved for the request covers a patch to it.
    json_reply(call, 0, review).await
}

/// A refusal must name its review. The API server writes the uid first, ahead of any pod.
async fn uid_of_unread(body: &mut Body) -> Option<String> {
    #[expect(clippy::expect_used, reason = "the pattern is fixed")]
    static UID: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#""request":\{"uid":"([0-9A-Za-z-]+)""#).expect("the pattern is valid")
    });
    let start = body::read_start(body, 256).await;
    String::from_utf8(UID.captures(&start)?[1].to_vec()).ok()
}

fn is_pod(request: &Request) -> bool {
    request.kind.group.is_empty() && request.kind.kind == "Pod"
}

/// `None` for what admission has no say in.
fn change<'a>(request: &'a Request) -> Result<Option<Change<'a>>, HttpError> {
    let json = |name: &str, object: Option<&'a RawValue>| {
        let missing = || HttpError::invalid(&format!("request.{name} is missing"));
        object.map(|object| object.get().as_bytes()).ok_or_else(missing)
    };
    let old = match request.operation.as_str() {
        "CREATE" if is_pod(request) => None,
        "UPDATE" if is_pod(request) => Some(json("oldObject", request.old_object)?),
        _ => return Ok(None),
    };
    Ok(Some(Change {
        namespace: &request.namespace,
        user: &request.user_info.username,
        pod: json("object", request.object)?,
        old,
    }))
}

fn response(decision: Decision) -> Value {
    let refusal = decision.refusal();
    let mut response = json!({"allowed": refusal.is_none(), "warnings": decision.warnings});
    if let Some(message) = refusal {
        response["status"] = json!({"code": 403, "reason": "Forbidden", "message": message});
    } else if !decision.patch.is_empty() {
        response["patchType"] = "JSONPatch".into();
        response["patch"] = STANDARD.encode(json!(decision.patch).to_string()).into();
    }
    response
}
