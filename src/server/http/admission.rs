//! AdmissionReview v1.

use std::{sync::LazyLock, time::Duration};

use base64::{Engine, engine::general_purpose::STANDARD};
use percent_encoding::percent_decode_str;
use regex::bytes::Regex;
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

use super::{
    exchange::Exchange,
    reply::{Refusal, Reply, json_reply, parse},
    tokens::Tokens,
};
use crate::{
    admission::{Change, Decision, Rules},
    api::{Api, Call, Caller},
    image::Reason,
    support::excerpt,
};

const API_VERSION: &str = "admission.k8s.io/v1";
/// An update carries two objects of up to 3 MiB.
const MAX_REQUEST_MIB: usize = 7;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Route {
    pub rules: Rules,
    pub tokens: Option<Tokens>,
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

impl Route {
    /// `token` is the rest of the path, and may be empty.
    pub async fn answer(
        &self,
        api: &Api,
        token: &str,
        exchange: &mut Exchange,
    ) -> Result<Reply, Refusal> {
        let token = percent_decode_str(token).decode_utf8_lossy();
        let caller = match &self.tokens {
            _ if token.is_empty() => exchange.caller.clone(),
            // The API server, which is trusted with every namespace.
            Some(tokens) if tokens.accept(&token) => Caller::Local,
            _ => {
                return Err(Refusal::unknown_caller(
                    "the path's token is not in --admit-token-file",
                ));
            }
        };
        let call = api.begin(caller, Some(exchange.timeout_or(DEFAULT_TIMEOUT)?)).await?;
        let body = match exchange.read(Some(&call), MAX_REQUEST_MIB).await {
            // An HTTP error would admit the pod under `failurePolicy: Ignore`.
            Err(refusal) if refusal.failure.reason == Reason::TooLarge => {
                let Some(uid) = uid_of_unread(exchange).await else { return Err(refusal) };
                let decision = Decision::for_unread_pod(self.rules, &refusal.failure);
                return reply(&call, uid, response(decision)).await;
            }
            body => body?,
        };
        let Review { api_version, request } = parse("an AdmissionReview", &body)?;
        if api_version != API_VERSION {
            return Err(Refusal::invalid(&format!("apiVersion must be {API_VERSION}")));
        }
        let response = match change(&request)? {
            Some(change) => response(api.admit_pod(&call, self.rules, change).await?),
            None if is_pod(&request) => json!({"allowed": true}),
            // A pinned ReplicaSet no longer matches its Deployment, which then makes new ones for ever.
            None => json!({"allowed": true, "warnings": [format!(
                "imgmeta: only pods are admitted; take {} out of the webhook's rules",
                excerpt(&request.kind.kind)
            )]}),
        };
        reply(&call, request.uid, response).await
    }
}

async fn reply(call: &Call, uid: String, mut response: Value) -> Result<Reply, Refusal> {
    response["uid"] = uid.into();
    let review =
        json!({"apiVersion": API_VERSION, "kind": "AdmissionReview", "response": response});
    // What was reserved for the request covers a patch to it.
    json_reply(call, 0, review).await
}

/// A refusal must name its review. The API server writes the uid first, ahead of any pod.
async fn uid_of_unread(exchange: &mut Exchange) -> Option<String> {
    #[expect(clippy::expect_used, reason = "the pattern is fixed")]
    static UID: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#""request":\{"uid":"([0-9A-Za-z-]+)""#).expect("the pattern is valid")
    });
    let start = exchange.read_start(256).await;
    String::from_utf8(UID.captures(&start)?[1].to_vec()).ok()
}

fn is_pod(request: &Request) -> bool {
    request.kind.group.is_empty() && request.kind.kind == "Pod"
}

/// `None` for what admission has no say in.
fn change<'a>(request: &'a Request) -> Result<Option<Change<'a>>, Refusal> {
    let json = |name: &str, object: Option<&'a RawValue>| {
        let missing = || Refusal::invalid(&format!("request.{name} is missing"));
        object.map(|object| object.get().as_bytes()).ok_or_else(missing)
    };
    let old = match request.operation.as_str() {
        "CREATE" if is_pod(request) => None,
        "UPDATE" if is_pod(request) => Some(json("oldObject", request.old_object)?),
        _ => return Ok(None),
    };
    let (namespace, user) = (&request.namespace, &request.user_info.username);
    Ok(Some(Change { namespace, user, pod: json("object", request.object)?, old }))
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
