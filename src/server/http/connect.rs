//! Every call, in the Connect protocol.

use std::{sync::Arc, time::Duration};

use axum::{
    Router,
    extract::{FromRequest, FromRequestParts, Request, State},
    response::Response,
    routing::post,
};
use bytes::Bytes;
use futures::TryStreamExt;
use http::{HeaderMap, StatusCode};
use prost::{Message, Name};
use serde::{Deserialize, Serialize};
use serde_json::{json, value::RawValue};

use super::{
    body,
    extract::{Wildcard, header},
    reply::{HttpError, JSON, json_length, json_reply, malformed, no_json_form, parse, reply},
    streaming::{CONNECT_JSON, CONNECT_PROTO, ENVELOPE_BYTES, Framing, open_envelope},
};
use crate::{
    api::{Api, Call, Caller, Replies},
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
struct ConnectRequest {
    call: Call,
    codec: Codec,
    /// Whether the body is in an envelope, as the protocol has it for a stream.
    is_enveloped: bool,
    body: Vec<u8>,
}

pub fn routes(api: Arc<Api>) -> Router {
    /// The handler for one operation.
    macro_rules! unary {
        ($operation:ident, $decode:expr) => {{
            async fn handler(
                State(api): State<Arc<Api>>,
                ConnectRequest { call, codec, is_enveloped, body }: ConnectRequest,
            ) -> Result<Response, HttpError> {
                if is_enveloped {
                    return Err(unsupported_type());
                }
                let request = $decode(codec, body)?;
                let message = Box::pin(api.$operation(&call, request)).await?;
                codec.encode(&call, message).await
            }
            post(handler)
        }};
    }
    /// The same for one that gives a stream.
    macro_rules! streaming {
        ($operation:ident) => {{
            async fn handler(
                State(api): State<Arc<Api>>,
                request: ConnectRequest,
            ) -> Result<Response, HttpError> {
                let (call, framing, message) = request.for_stream()?;
                let open = async { Ok(Box::pin(api.$operation(&call, message?)).await?) };
                framing.reply(&call, open.await).await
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
        .route(&path("ListManifests"), unary!(list_manifests, Codec::decode))
        .route(&path("GetArtifact"), unary!(get_artifact, Codec::decode))
        .route(&path("VerifyImage"), unary!(verify_image, Codec::decode))
        .route(&path("Invalidate"), unary!(invalidate, Codec::decode))
        .route(&path("ListTags"), post(list_tags))
        .route(&path("GetAttachment"), streaming!(get_attachment))
        .route(&path("WatchImage"), streaming!(watch_image))
        .route(&path("WatchBindings"), streaming!(watch_bindings))
        .route(&path("WatchDigests"), streaming!(watch_digests))
        .route(&path("{*method}"), post(other_method))
        .route(&format!("/{SERVICE_NAME}"), post(other_method))
        .with_state(api)
}

/// In plain JSON the batches make one reply, so that the first cannot pass for the whole list.
async fn list_tags(
    State(api): State<Arc<Api>>,
    request: ConnectRequest,
) -> Result<Response, HttpError> {
    let (call, framing, message) = request.for_stream()?;
    let open = async { Ok(Box::pin(api.list_tags(&call, message?)).await?) };
    let opened: Result<Replies<proto::ListTagsResponse>, HttpError> = open.await;
    if framing != Framing::Lines {
        return framing.reply(&call, opened).await;
    }
    let mut batches = opened?;
    let mut memory = call.reserve_reply(0).await?;
    let mut text = Vec::from(br#"{"tags":["#);
    let mut last = proto::ListTagsResponse::default();
    while let Some(batch) = batches.try_next().await? {
        memory.grow_by(json_length(batch.encoded_len()))?;
        for tag in &batch.tags {
            serde_json::to_writer(&mut text, tag).map_err(no_json_form)?;
            text.push(b',');
        }
        last = batch;
    }
    text.pop_if(|byte| *byte == b',');
    let provenance = json!(last.provenance);
    text.extend(format!(r#"],"provenance":{provenance},"listed":"{}"}}"#, last.listed).bytes());
    Ok(reply(StatusCode::OK, JSON, memory.attach(text.into())))
}

/// Takes the request, so that a stranger is refused here as by any method.
async fn other_method(Wildcard(method): Wildcard, _: ConnectRequest) -> HttpError {
    HttpError::not_found(&format!("there is no method \"{}\"", excerpt(&method)))
}

fn unsupported_type() -> HttpError {
    let why = "send \"Content-Type: application/json\", as `curl --json` does";
    HttpError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, why)
}

impl ConnectRequest {
    /// The message's error is kept apart, since a stream in envelopes reports it in the last.
    fn for_stream<T: Name + Default>(
        self,
    ) -> Result<(Call, Framing, Result<T, HttpError>), HttpError> {
        let Self { call, codec, is_enveloped, body } = self;
        let framing = match (codec, is_enveloped) {
            (Codec::Json, false) => return Ok((call, Framing::Lines, codec.decode(body))),
            (Codec::Proto, false) => return Err(unsupported_type()),
            (Codec::Json, true) => Framing::ConnectJson,
            (Codec::Proto, true) => Framing::ConnectProto,
        };
        let message = open_envelope(&body).and_then(|message| codec.decode(message.to_vec()));
        Ok((call, framing, message))
    }
}

impl FromRequest<Arc<Api>> for ConnectRequest {
    type Rejection = HttpError;

    async fn from_request(request: Request, api: &Arc<Api>) -> Result<Self, HttpError> {
        let (mut head, mut body) = request.into_parts();
        let caller = Caller::from_request_parts(&mut head, api).await?;
        let call = api.begin(caller, timeout(&head.headers)?).await?;
        let (codec, is_enveloped) = Codec::of(&head.headers)?;
        let body = body::read(&mut body, &call, MAX_REQUEST_MIB).await?;
        if let Codec::Proto = codec {
            let start = if is_enveloped { ENVELOPE_BYTES.min(body.len()) } else { 0 };
            call.reserve_protobuf(head.uri.path(), &body[start..]).await?;
        }
        Ok(Self { call, codec, is_enveloped, body })
    }
}

fn timeout(headers: &HeaderMap) -> Result<Option<Duration>, HttpError> {
    let millis = header(headers, "connect-timeout-ms").map(str::parse).transpose();
    let millis =
        millis.map_err(|_| HttpError::invalid("Connect-Timeout-Ms must be a whole number"))?;
    Ok(millis.map(Duration::from_millis))
}

impl Codec {
    /// Also says whether the body is in an envelope.
    fn of(headers: &HeaderMap) -> Result<(Self, bool), HttpError> {
        if header(headers, "content-encoding").is_some_and(|encoding| encoding != "identity") {
            let why = "requests cannot be compressed; the only encoding is identity";
            return Err(HttpError::new(StatusCode::NOT_IMPLEMENTED, why));
        }
        // Kyverno sends no type.
        let stated = header(headers, "content-type").unwrap_or(JSON);
        match stated.split(';').next().unwrap_or_default().trim() {
            name if name.eq_ignore_ascii_case(JSON) => Ok((Self::Json, false)),
            name if name.eq_ignore_ascii_case(PROTO) => Ok((Self::Proto, false)),
            name if name.eq_ignore_ascii_case(CONNECT_JSON) => Ok((Self::Json, true)),
            name if name.eq_ignore_ascii_case(CONNECT_PROTO) => Ok((Self::Proto, true)),
            _ => Err(unsupported_type()),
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
