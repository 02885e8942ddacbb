//! A response body that can send a cached config without first copying it into the message.

use std::{
    mem,
    pin::Pin,
    task::{Context, Poll},
};

use bytes::{Buf, Bytes, buf::Chain};
use http::{HeaderMap, HeaderValue, Response, header::CONTENT_TYPE};
use http_body::{Body, Frame, SizeHint};
use prost::{
    Message,
    encoding::{WireType, encode_key, encode_varint, encoded_len_varint, key_len},
};
use tonic::{Status, metadata::GRPC_CONTENT_TYPE};

use crate::proto::GetImageConfigResponse;

/// A message follows a compression flag and its length.
pub const PREFIX_BYTES: usize = 5;
pub const UNCOMPRESSED: u8 = 0;
/// The number of `GetImageConfigResponse.config`.
const CONFIG_FIELD: u32 = 3;

pub struct Reply(Remaining);

enum Remaining {
    Tonic(tonic::body::Body),
    Message(Chain<Bytes, Bytes>),
    Trailers,
    Nothing,
}

impl Reply {
    pub fn from_tonic(response: Response<tonic::body::Body>) -> Response<Self> {
        response.map(|body| Self(Remaining::Tonic(body)))
    }

    pub fn error(status: impl Into<Status>) -> Response<Self> {
        Self::from_tonic(status.into().into_http())
    }

    /// Fields may come in any order, so the config goes last, from where it is cached.
    pub fn config(mut message: GetImageConfigResponse) -> Response<Self> {
        let config = mem::take(&mut message.config);
        let config_length = config.len() as u64;
        let head_length =
            message.encoded_len() + key_len(CONFIG_FIELD) + encoded_len_varint(config_length);
        let Ok(length) = u32::try_from(head_length + config.len()) else {
            return Self::error(Status::resource_exhausted("the reply exceeds the limit of 4 GiB"));
        };
        let mut head = Vec::with_capacity(PREFIX_BYTES + head_length);
        head.push(UNCOMPRESSED);
        head.extend(length.to_be_bytes());
        message.encode_raw(&mut head);
        encode_key(CONFIG_FIELD, WireType::LengthDelimited, &mut head);
        encode_varint(config_length, &mut head);
        let mut response = Response::new(Self(Remaining::Message(Bytes::from(head).chain(config))));
        response.headers_mut().insert(CONTENT_TYPE, GRPC_CONTENT_TYPE);
        response
    }
}

impl Body for Reply {
    type Data = Chain<Bytes, Bytes>;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Self::Data>, Status>>> {
        if let Remaining::Tonic(body) = &mut self.0 {
            let frame = Pin::new(body).poll_frame(cx);
            return frame.map_ok(|frame| frame.map_data(|data| data.chain(Bytes::new())));
        }
        Poll::Ready(match mem::replace(&mut self.0, Remaining::Nothing) {
            Remaining::Message(data) => {
                self.0 = Remaining::Trailers;
                Some(Ok(Frame::data(data)))
            }
            Remaining::Trailers => {
                let mut trailers = HeaderMap::with_capacity(1);
                trailers.insert(Status::GRPC_STATUS, HeaderValue::from_static("0"));
                Some(Ok(Frame::trailers(trailers)))
            }
            Remaining::Tonic(_) | Remaining::Nothing => None,
        })
    }

    fn is_end_stream(&self) -> bool {
        match &self.0 {
            Remaining::Tonic(body) => body.is_end_stream(),
            Remaining::Message(_) | Remaining::Trailers => false,
            Remaining::Nothing => true,
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.0 {
            Remaining::Tonic(body) => body.size_hint(),
            _ => SizeHint::default(),
        }
    }
}
