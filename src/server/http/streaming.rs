//! The replies of streaming calls: in Connect's envelopes, or as lines of JSON for curl and scripts.

use std::convert::Infallible;

use axum::{body::Body, response::Response};
use bytes::Bytes;
use futures::{StreamExt, stream};
use http::StatusCode;
use prost::Message;
use serde::Serialize;
use serde_json::json;

use super::reply::{HttpError, no_json_form, reply};
use crate::{
    api::{Call, Replies},
    server::connection::LongLived,
};

pub const CONNECT_JSON: &str = "application/connect+json";
pub const CONNECT_PROTO: &str = "application/connect+proto";
const JSON_LINES: &str = "application/x-ndjson";

/// An envelope begins with its flags, and four bytes of length.
pub const ENVELOPE_BYTES: usize = 5;
const END_OF_STREAM: u8 = 0b10;

/// How a stream's messages are encoded and told apart.
#[derive(Clone, Copy, PartialEq)]
pub enum Framing {
    ConnectJson,
    ConnectProto,
    Lines,
}

/// The one message of a request in an envelope.
pub fn open_envelope(body: &[u8]) -> Result<&[u8], HttpError> {
    match body.split_first_chunk::<ENVELOPE_BYTES>() {
        Some((&[0, a, b, c, d], message))
            if u32::from_be_bytes([a, b, c, d]) as usize == message.len() =>
        {
            Ok(message)
        }
        _ => Err(HttpError::invalid(
            "the body is not one uncompressed message in Connect's envelope; send plain JSON as application/json",
        )),
    }
}

impl Framing {
    /// The reply to a call that has been `opened`, or has failed to.
    pub async fn reply<T: Message + Serialize + 'static>(
        self,
        call: &Call,
        opened: Result<Replies<T>, HttpError>,
    ) -> Result<Response, HttpError> {
        let replies = match opened {
            Ok(replies) => replies,
            Err(error) if self == Self::Lines => return Err(error),
            Err(error) => {
                return Ok(reply(StatusCode::OK, self.media_type(), self.end(Some(error))));
            }
        };
        let mut memory = call.reserve_reply(0).await?.into_stream();
        let frames = stream::unfold(Some(replies), move |replies| async move {
            let mut replies = replies?;
            let next = replies.next().await.map(|message| self.frame(&message?));
            Some(match next {
                Some(Ok(frame)) => (frame, Some(replies)),
                Some(Err(error)) => (self.end(Some(error)), None),
                None => (self.end(None), None),
            })
        });
        let frames = frames.map(move |frame| Ok::<_, Infallible>(memory.attach(frame)));
        let mut reply = reply(StatusCode::OK, self.media_type(), Body::from_stream(frames));
        reply.extensions_mut().insert(LongLived);
        Ok(reply)
    }

    fn media_type(self) -> &'static str {
        match self {
            Self::ConnectJson => CONNECT_JSON,
            Self::ConnectProto => CONNECT_PROTO,
            Self::Lines => JSON_LINES,
        }
    }

    fn frame(self, message: &(impl Message + Serialize)) -> Result<Bytes, HttpError> {
        let encoded = match self {
            Self::ConnectProto => message.encode_to_vec(),
            Self::ConnectJson | Self::Lines => serde_json::to_vec(message).map_err(no_json_form)?,
        };
        Ok(self.wrap(0, &encoded))
    }

    /// The last frame, which is JSON in every framing.
    fn end(self, error: Option<HttpError>) -> Bytes {
        let end = error.map_or(json!({}), |error| json!({"error": error.to_json()}));
        self.wrap(END_OF_STREAM, end.to_string().as_bytes())
    }

    fn wrap(self, flags: u8, encoded: &[u8]) -> Bytes {
        let length = (encoded.len() as u32).to_be_bytes();
        match self {
            Self::Lines => [encoded, b"\n"].concat().into(),
            Self::ConnectJson | Self::ConnectProto => {
                [&[flags], &length[..], encoded].concat().into()
            }
        }
    }
}
