//! The unary calls, in the Connect protocol.

use std::{sync::Arc, time::Duration};

use axum::{
    Router,
    extract::{FromRequest, FromRequestParts, Request, State},
    response::Response,
    routing::post,
};
use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use prost::{Message, Name};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{
    body,
    extract::{Wildcard, header},
    reply::{HttpError, JSON, json_length, json_reply, malformed, parse, reply},
};
use crate::{
    api::{Api, Call, Caller},
    proto::{self, json::DecodeError},
    server::grpc::SERVICE_NAME,
    support::{excerpt, json::count_values, without_bom},
};

const PROTO: &str = "application/proto";
const MAX_REQUEST_MIB: usize = 4;
/// Each takes far more memory as a field than as text.
const MAX_VALUES: usize = 10_000;

/// How a call's request and reply are encoded.
#[derive(Clone, Copy)]
enum Codec {
    Json,
    Proto,
}

/// A call that has been begun, and whose body has then been read.
struct UnaryRequest {
    call: Call,
    codec: Codec,
    body: Vec<u8>,
}

pub fn routes(api: Arc<Api>) -> Router {
    /// The handler for one operation.
    macro_rules! unary {
        ($operation:ident, $decode:expr) => {{
            async fn handler(
                State(api): State<Arc<Api>>,
                UnaryRequest { call, codec, body }: UnaryRequest,
            ) -> Result<Response, HttpError> {
                let request = $decode(codec, body)?;
                let message = Box::pin(api.$operation(&call, request)).await?;
                codec.encode(&call, message).await
            }
            post(handler)
        }};
    }
    let path = |method: &str| format!("/{SERVICE_NAME}/{method}");
    Router::new()
        .route(&path("GetImageConfig"), unary!(get_image_config, Codec::decode))
        .route(&path("ResolveDigest"), unary!(resolve_digest, Codec::decode))
        .route(&path("ResolvePod"), unary!(resolve_pod, Codec::decode_pod))
        .route(&path("Explain"), unary!(explain, Codec::decode))
        .route(&path("ListBindings"), unary!(list_bindings, Codec::decode))
        .route(&path("SelectTag"), unary!(select_tag, Codec::decode))
        .route(&path("ListReferrers"), unary!(list_referrers, Codec::decode))
        .route(&path("GetArtifact"), unary!(get_artifact, Codec::decode))
        .route(&path("Invalidate"), unary!(invalidate, Codec::decode))
        .route(&path("{*method}"), post(other_method))
        .route(&format!("/{SERVICE_NAME}"), post(other_method))
        .with_state(api)
}

/// Takes the request, so that a stranger is refused here as by any method.
async fn other_method(Wildcard(method): Wildcard, _: UnaryRequest) -> HttpError {
    match method.as_str() {
        "ListTags" | "WatchImage" | "WatchBindings" => HttpError::new(
            StatusCode::NOT_IMPLEMENTED,
            &format!("{method} is a stream; call it over gRPC"),
        ),
        _ => HttpError::not_found(&format!("there is no method \"{}\"", excerpt(&method))),
    }
}

impl FromRequest<Arc<Api>> for UnaryRequest {
    type Rejection = HttpError;

    async fn from_request(request: Request, api: &Arc<Api>) -> Result<Self, HttpError> {
        let (mut head, mut body) = request.into_parts();
        let caller = Caller::from_request_parts(&mut head, api).await?;
        let call = api.begin(caller, timeout(&head.headers)?).await?;
        let codec = Codec::of(&head.headers)?;
        let body = body::read(&mut body, &call, MAX_REQUEST_MIB).await?;
        if let Codec::Proto = codec {
            call.reserve_protobuf(head.uri.path(), &body).await?;
        }
        Ok(Self { call, codec, body })
    }
}

fn timeout(headers: &HeaderMap) -> Result<Option<Duration>, HttpError> {
    let millis = header(headers, "connect-timeout-ms").map(str::parse).transpose();
    let millis =
        millis.map_err(|_| HttpError::invalid("Connect-Timeout-Ms must be a whole number"))?;
    Ok(millis.map(Duration::from_millis))
}

impl Codec {
    fn of(headers: &HeaderMap) -> Result<Self, HttpError> {
        if header(headers, "content-encoding").is_some_and(|encoding| encoding != "identity") {
            let why = "requests cannot be compressed; the only encoding is identity";
            return Err(HttpError::new(StatusCode::NOT_IMPLEMENTED, why));
        }
        // Kyverno sends no type.
        let stated = header(headers, "content-type").unwrap_or(JSON);
        match stated.split(';').next().unwrap_or_default().trim() {
            name if name.eq_ignore_ascii_case(JSON) => Ok(Self::Json),
            name if name.eq_ignore_ascii_case(PROTO) => Ok(Self::Proto),
            _ => Err(HttpError::new(
                StatusCode::UNSUPPORTED_MEDIA_TYPE,
                "send \"Content-Type: application/json\", as `curl --json` does",
            )),
        }
    }

    fn decode<T: Name + Default>(self, body: Vec<u8>) -> Result<T, HttpError> {
        let decoded = match self {
            Self::Json if count_values(&body) > MAX_VALUES => {
                let why = format!("the request exceeds the limit of {MAX_VALUES} values");
                return Err(HttpError::too_large(why));
            }
            Self::Json => proto::json::decode(without_bom(&body)),
            Self::Proto => T::decode(body.as_slice()).map_err(DecodeError::Wire),
        };
        decoded.map_err(|error| match error {
            DecodeError::Json(error, path) => {
                malformed(&format!("a valid {}", T::NAME), &error, Some(&path))
            }
            DecodeError::Wire(error) => {
                HttpError::invalid(&format!("invalid {}: {error}", T::NAME))
            }
        })
    }

    /// `pod` is JSON already, so it is passed on as `pod_json` and never built as a `Struct`.
    fn decode_pod(self, body: Vec<u8>) -> Result<proto::ResolvePodRequest, HttpError> {
        #[derive(Deserialize)]
        struct WithPod<'a> {
            #[serde(borrow)]
            pod: Option<&'a RawValue>,
        }
        let pod = match self {
            Self::Json => parse::<WithPod>("a ResolvePodRequest", &body)?.pod,
            Self::Proto => None,
        };
        let Some(pod) = pod.map(RawValue::get) else { return self.decode(body) };
        let start = pod.as_ptr().addr() - body.as_ptr().addr();
        let span = start..start + pod.len();
        let rest = [&body[..span.start], b"null", &body[span.end..]].concat();
        let request: proto::ResolvePodRequest = self.decode(rest)?;
        if !request.pod_json.is_empty() {
            return Err(HttpError::invalid("set pod or pod_json, not both"));
        }
        Ok(proto::ResolvePodRequest { pod_json: Bytes::from(body).slice(span), ..request })
    }

    async fn encode(
        self,
        call: &Call,
        message: impl Message + Serialize,
    ) -> Result<Response, HttpError> {
        match self {
            Self::Json => json_reply(call, json_length(message.encoded_len()), message).await,
            Self::Proto => {
                let mut memory = call.reserve_reply(message.encoded_len()).await?;
                Ok(reply(StatusCode::OK, PROTO, memory.attach(message.encode_to_vec().into())))
            }
        }
    }
}
