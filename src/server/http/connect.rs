//! The unary calls, in the Connect protocol.

use std::{borrow::Cow, time::Duration};

use bytes::Bytes;
use http::StatusCode;
use prost::Message;
use prost_reflect::DynamicMessage;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{
    exchange::Exchange,
    reply::{JSON, Refusal, Reply, json_reply, malformed, parse, reply, room_for},
};
use crate::{
    api::{Api, Call},
    image::Reason,
    proto,
    support::{excerpt, json::count_values, without_bom},
};

const PROTO: &str = "application/proto";
const MAX_REQUEST_MIB: usize = 4;
/// Each takes far more memory as a field than as text.
const MAX_VALUES: usize = 10_000;

#[derive(Clone, Copy)]
enum Codec {
    Json,
    Proto,
}

pub async fn answer(api: &Api, method: &str, exchange: &mut Exchange) -> Result<Reply, Refusal> {
    let call = &api.begin(exchange.caller.clone(), timeout(exchange)?).await?;
    let codec = Codec::of(exchange)?;
    let body = exchange.read(Some(call), MAX_REQUEST_MIB).await?;

    macro_rules! unary {
        ($operation:ident) => {
            unary!($operation, codec.decode(method, &{ body })?)
        };
        ($operation:ident, $request:expr) => {{
            let request = $request;
            let message = Box::pin(api.$operation(call, request)).await?;
            codec.encode(call, message).await
        }};
    }
    match method {
        "GetImageConfig" => unary!(get_image_config),
        "ResolveDigest" => unary!(resolve_digest),
        "ResolvePod" => unary!(resolve_pod, codec.decode_pod(body)?),
        "Explain" => unary!(explain),
        "ListBindings" => unary!(list_bindings),
        "SelectTag" => unary!(select_tag),
        "ListReferrers" => unary!(list_referrers),
        "GetArtifact" => unary!(get_artifact),
        "Invalidate" => unary!(invalidate),
        "ListTags" | "WatchImage" | "WatchBindings" => Err(Refusal::new(
            StatusCode::NOT_IMPLEMENTED,
            &format!("{method} is a stream; call it over gRPC"),
        )),
        _ => Err(Refusal::new(
            StatusCode::NOT_FOUND,
            &format!("there is no method \"{}\"", excerpt(method)),
        )),
    }
}

fn timeout(exchange: &Exchange) -> Result<Option<Duration>, Refusal> {
    let millis = exchange.header("connect-timeout-ms").map(str::parse).transpose();
    let millis =
        millis.map_err(|_| Refusal::invalid("Connect-Timeout-Ms must be a whole number"))?;
    Ok(millis.map(Duration::from_millis))
}

impl Codec {
    fn of(exchange: &Exchange) -> Result<Self, Refusal> {
        if exchange.header("content-encoding").is_some_and(|encoding| encoding != "identity") {
            let why = "requests cannot be compressed; the only encoding is identity";
            return Err(Refusal::new(StatusCode::NOT_IMPLEMENTED, why));
        }
        // Kyverno sends no type.
        let stated = exchange.header("content-type").unwrap_or(JSON);
        match stated.split(';').next().unwrap_or_default().trim() {
            name if name.eq_ignore_ascii_case(JSON) => Ok(Self::Json),
            name if name.eq_ignore_ascii_case(PROTO) => Ok(Self::Proto),
            _ => Err(Refusal::new(
                StatusCode::UNSUPPORTED_MEDIA_TYPE,
                "send \"Content-Type: application/json\", as `curl --json` does",
            )),
        }
    }

    fn decode<T: Message + Default>(self, method: &str, body: &[u8]) -> Result<T, Refusal> {
        let name = [method, "Request"].concat();
        let wire = match self {
            Self::Json => Cow::Owned(from_json(&name, without_bom(body))?.encode_to_vec()),
            Self::Proto => Cow::Borrowed(body),
        };
        T::decode(&*wire).map_err(|error| Refusal::invalid(&format!("invalid {name}: {error}")))
    }

    /// `pod` is JSON already, so it is passed on as `pod_json` and never built as a `Struct`.
    fn decode_pod(self, body: Vec<u8>) -> Result<proto::ResolvePodRequest, Refusal> {
        #[derive(Deserialize)]
        struct WithPod<'a> {
            #[serde(borrow)]
            pod: Option<&'a RawValue>,
        }
        let body = Bytes::from(body);
        let pod = match self {
            Self::Json => parse::<WithPod>("a ResolvePodRequest", &body)?.pod,
            Self::Proto => None,
        };
        let Some(pod) = pod.map(RawValue::get) else { return self.decode("ResolvePod", &body) };
        let start = pod.as_ptr().addr() - body.as_ptr().addr();
        let span = start..start + pod.len();
        let rest = [&body[..span.start], b"null", &body[span.end..]].concat();
        let request: proto::ResolvePodRequest = self.decode("ResolvePod", &rest)?;
        if !request.pod_json.is_empty() {
            return Err(Refusal::invalid("set pod or pod_json, not both"));
        }
        Ok(proto::ResolvePodRequest { pod_json: body.slice(span), ..request })
    }

    async fn encode(
        self,
        call: &Call,
        message: impl Message + Serialize,
    ) -> Result<Reply, Refusal> {
        match self {
            Self::Json => json_reply(call, room_for(&message), message).await,
            Self::Proto => {
                let memory = call.reserve_reply(message.encoded_len()).await?;
                Ok(reply(StatusCode::OK, PROTO, memory.attach(message.encode_to_vec().into())))
            }
        }
    }
}

fn from_json(name: &str, json: &[u8]) -> Result<DynamicMessage, Refusal> {
    if count_values(json) > MAX_VALUES {
        let why = format!("the request exceeds the limit of {MAX_VALUES} values");
        return Err(Refusal::of(StatusCode::PAYLOAD_TOO_LARGE, Reason::TooLarge.because(why)));
    }
    let mut text = serde_json::Deserializer::from_slice(json);
    let message = DynamicMessage::deserialize(proto::descriptor(name), &mut text);
    message.and_then(|message| text.end().map(|()| message)).map_err(|error| {
        let (mut again, mut track) =
            (serde_json::Deserializer::from_slice(json), serde_path_to_error::Track::new());
        let traced = serde_path_to_error::Deserializer::new(&mut again, &mut track);
        _ = DynamicMessage::deserialize(proto::descriptor(name), traced);
        malformed(&format!("a valid {name}"), &error, Some(&track.path()))
    })
}
