//! AdmissionReview v1.

mod tokenless;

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
    admission::{AdmissionResponse, Change, ObjectKind, Rules, Sealer, Webhook},
    api::{Api, Caller, TokenFile},
    image::Reason,
};

const API_VERSION: &str = "admission.k8s.io/v1";
/// An update carries two objects of up to 3 MiB.
const MAX_REQUEST_MIB: usize = 7;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// The state of the admission paths.
struct Admission {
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
    #[serde(default)]
    dry_run: bool,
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
    let admission = rules.map(|rules| Arc::new(Admission { api, rules, tokens }));
    let off = || post(async || HttpError::not_found("admission is off: set --admit"));
    let (reset, sealed) = match &admission {
        Some(admission) => {
            (post(tokenless::reset), post(tokenless::sealed).with_state(admission.clone()))
        }
        None => (off(), off()),
    };
    let tokenless = Router::new().route("/reset", reset).route("/sealed", sealed);
    Webhook::ALL.into_iter().fold(tokenless, |router, webhook| {
        let handler = match &admission {
            Some(admission) => post(admit).with_state((admission.clone(), webhook)),
            None => off(),
        };
        let path = format!("/{}", webhook.name());
        router.route(&path, handler.clone()).route(&format!("{path}/{{*token}}"), handler)
    })
}

async fn admit(
    State((admission, webhook)): State<(Arc<Admission>, Webhook)>,
    Wildcard(token): Wildcard,
    parameters: Parameters,
    caller: Caller,
    mut body: Body,
) -> Result<Response, HttpError> {
    let Admission { api, rules, tokens } = &*admission;
    let caller = if token.is_empty() {
        caller
    } else {
        let unknown = || HttpError::unknown_caller("the path's token is not in --admit-token-file");
        let holder = tokens.as_ref().and_then(|tokens| tokens.holder(&token));
        caller.replaced_by(holder.ok_or_else(unknown)?)
    };
    let call = api.begin(caller, Some(parameters.timeout_or(DEFAULT_TIMEOUT)?)).await?;
    let body = match body::read(&mut body, &call, MAX_REQUEST_MIB).await {
        // An HTTP error would admit the pod under `failurePolicy: Ignore`.
        Err(error) if error.failure.reason == Reason::TooLarge => {
            let Some(uid) = uid_of_unread(&mut body).await else { return Err(error) };
            let decision = api.admit_unread(rules, webhook, &error.failure);
            return json_reply(&call, 0, envelope(uid, decision.into_response())).await;
        }
        body => body?,
    };
    let request = request_in(&body)?;
    let sealer = tokens.as_ref().map_or_else(|| Sealer::new(Vec::new()), TokenFile::sealer);
    let response = match change(&request)? {
        Some(change) => {
            api.admit_with_facts(&call, rules, webhook, change, &sealer).await?.into_response()
        }
        None => AdmissionResponse::default(),
    };
    // What was reserved for the request covers a patch to it.
    json_reply(&call, 0, envelope(request.uid, response)).await
}

fn request_in(body: &[u8]) -> Result<Request<'_>, HttpError> {
    let Review { api_version, request } = parse("an AdmissionReview", body)?;
    if api_version != API_VERSION {
        return Err(HttpError::invalid(&format!("apiVersion must be {API_VERSION}")));
    }
    Ok(request)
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

/// `None` for what admission has no say in.
fn change<'a>(request: &'a Request) -> Result<Option<Change<'a>>, HttpError> {
    let json = |name: &str, object: Option<&'a RawValue>| {
        let missing = || HttpError::invalid(&format!("request.{name} is missing"));
        object.map(|object| object.get().as_bytes()).ok_or_else(missing)
    };
    let old = match request.operation.as_str() {
        "CREATE" => None,
        "UPDATE" => Some(json("oldObject", request.old_object)?),
        _ => return Ok(None),
    };
    let is_pod = request.kind.group.is_empty() && request.kind.kind == "Pod";
    Ok(Some(Change {
        namespace: &request.namespace,
        user: &request.user_info.username,
        kind: if is_pod { ObjectKind::Pod } else { ObjectKind::Template },
        is_dry_run: request.dry_run,
        object: json("object", request.object)?,
        old,
    }))
}

/// The AdmissionReview that answers the one with this uid.
fn envelope(uid: String, answer: AdmissionResponse) -> Value {
    let mut response =
        json!({"uid": uid, "allowed": answer.refusal.is_none(), "warnings": answer.warnings});
    if let Some(message) = answer.refusal {
        response["status"] = json!({"code": 403, "reason": "Forbidden", "message": message});
    } else if !answer.patch.is_empty() {
        response["patchType"] = "JSONPatch".into();
        response["patch"] = STANDARD.encode(json!(answer.patch).to_string()).into();
    }
    json!({"apiVersion": API_VERSION, "kind": "AdmissionReview", "response": response})
}
