//! Protobuf's JSON form.
//!
//! A reply is encoded by its `Serialize`, which `build.rs` derives so that a hit needs no
//! reflection. Empty fields are present, since a policy's rule on an absent `user` would be
//! undefined and let root through. A message that is not set stays absent.
//!
//! A request is decoded by [`decode`], through reflection, which knows every spelling that the form
//! allows.

use std::{fmt::Display, sync::LazyLock};

use base64::{display::Base64Display, engine::general_purpose::STANDARD};
use bytes::Bytes;
use prost::{Message, Name};
use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor};
use serde::{Serialize, Serializer, ser::Error};
use serde_path_to_error::{Path, Track};

use super::{
    AttachmentKind, BindingStatus, CacheStatus, DESCRIPTORS, ImageConfig, VerificationStatus,
    referrer, watch_bindings_response, watch_digests_response,
};

/// Why some bytes are not the message that was expected.
pub enum DecodeError {
    /// With the path to the field at fault. The error's text may quote a value.
    Json(serde_json::Error, Path),
    Wire(prost::DecodeError),
}

pub fn decode<T: Name + Default>(json: &[u8]) -> Result<T, DecodeError> {
    let mut text = serde_json::Deserializer::from_slice(json);
    let message = DynamicMessage::deserialize(descriptor::<T>(), &mut text);
    match message.and_then(|message| text.end().map(|()| message)) {
        Ok(message) => message.transcode_to().map_err(DecodeError::Wire),
        Err(error) => Err(DecodeError::Json(error, path_to_error(descriptor::<T>(), json))),
    }
}

/// Decodes again, since tracking the path would slow every sound request.
fn path_to_error(message: MessageDescriptor, json: &[u8]) -> Path {
    let mut text = serde_json::Deserializer::from_slice(json);
    let mut track = Track::new();
    let tracked = serde_path_to_error::Deserializer::new(&mut text, &mut track);
    _ = DynamicMessage::deserialize(message, tracked);
    track.path()
}

#[expect(clippy::expect_used, reason = "the descriptors and the types are generated together")]
fn descriptor<T: Name>() -> MessageDescriptor {
    descriptors().get_message_by_name(&T::full_name()).expect("a message of the API")
}

#[expect(clippy::expect_used, reason = "build.rs wrote them")]
pub(super) fn descriptors() -> &'static DescriptorPool {
    /// Built on first use, since most daemons get only small gRPC calls.
    static POOL: LazyLock<DescriptorPool> =
        LazyLock::new(|| DescriptorPool::decode(DESCRIPTORS).expect("valid descriptors"));
    &POOL
}

// The rest encode the fields whose form is not serde's own. `build.rs` names these functions.

pub fn text<S: Serializer>(value: &impl Display, to: S) -> Result<S::Ok, S::Error> {
    to.collect_str(value)
}

/// A timestamp or a duration. One that is not set is skipped before this.
pub fn time<S: Serializer>(value: &Option<impl Display>, to: S) -> Result<S::Ok, S::Error> {
    value.as_ref().map(ToString::to_string).serialize(to)
}

pub fn base64<S: Serializer>(bytes: &Bytes, to: S) -> Result<S::Ok, S::Error> {
    to.collect_str(&Base64Display::new(bytes, &STANDARD))
}

pub fn config<S: Serializer>(encoded: &Bytes, to: S) -> Result<S::Ok, S::Error> {
    ImageConfig::decode(encoded.clone()).map_err(S::Error::custom)?.serialize(to)
}

pub fn configs<S: Serializer>(encoded: &[Bytes], to: S) -> Result<S::Ok, S::Error> {
    #[derive(Serialize)]
    #[serde(transparent)]
    struct Config(#[serde(serialize_with = "config")] Bytes);

    to.collect_seq(encoded.iter().cloned().map(Config))
}

pub fn attachmentkinds<S: Serializer>(numbers: &[i32], to: S) -> Result<S::Ok, S::Error> {
    #[derive(Serialize)]
    #[serde(transparent)]
    struct Kind(#[serde(serialize_with = "attachmentkind")] i32);

    to.collect_seq(numbers.iter().copied().map(Kind))
}

macro_rules! by_name {
    ($($function:ident: $type:ty,)*) => {$(
        pub fn $function<S: Serializer>(number: &i32, to: S) -> Result<S::Ok, S::Error> {
            match <$type>::try_from(*number) {
                Ok(value) => value.as_str_name().serialize(to),
                // The command line may be older than the daemon that it asks.
                Err(_) => number.serialize(to),
            }
        }
    )*};
}

by_name! {
    attachmentkind: AttachmentKind,
    verificationstatus: VerificationStatus,
    bindingstatus: BindingStatus,
    cachestatus: CacheStatus,
    manifestrelation: super::ManifestRelation,
    pullsecretstate: super::PullSecretState,
    discovery: referrer::Discovery,
    watchbindingsresponse: watch_bindings_response::Event,
    watchdigestsresponse: watch_digests_response::Event,
}

#[cfg(test)]
mod tests {
    use prost_reflect::{DynamicMessage, Kind, MessageDescriptor, SerializeOptions};
    use serde_json::{Value, json};

    use crate::proto::*;

    /// A value in every field, at every depth.
    fn filled(message: &MessageDescriptor) -> Value {
        let value = |kind: Kind| match kind {
            Kind::Message(inner) => match inner.name() {
                "Timestamp" => json!("2024-02-29T01:02:03.040Z"),
                "Duration" => json!("1.500s"),
                _ => filled(&inner),
            },
            Kind::Enum(names) => json!(names.values().last().unwrap().name()),
            Kind::String => json!("\"é\n"),
            Kind::Bytes => json!("+/8="),
            Kind::Bool => json!(true),
            _ => json!(7),
        };
        let field = |field: prost_reflect::FieldDescriptor| match field.kind() {
            _ if field.is_map() => (field.json_name().to_owned(), json!({"b": "1", "a": ""})),
            kind if field.is_list() => (field.json_name().to_owned(), json!([value(kind)])),
            kind => (field.json_name().to_owned(), value(kind)),
        };
        message.fields().map(field).collect()
    }

    fn check<T: prost::Name + Default + serde::Serialize>() {
        let descriptor = super::descriptor::<T>();
        let full = DynamicMessage::deserialize(descriptor.clone(), filled(&descriptor)).unwrap();
        let options = SerializeOptions::new().skip_default_fields(false);
        for message in [DynamicMessage::new(descriptor), full] {
            let reflected = message.serialize_with_options(serde_json::value::Serializer, &options);
            let derived = json!(message.transcode_to::<T>().unwrap());
            assert_eq!(derived, reflected.unwrap(), "{}", T::NAME);
        }
    }

    #[test]
    fn each_reply_has_the_json_that_reflection_gives() {
        macro_rules! check {
            ($($reply:ident)*) => { $(check::<$reply>();)* };
        }
        check! {
            GetImageConfigResponse ResolveDigestResponse ResolvePodResponse ExplainResponse
            ListBindingsResponse ListManifestsResponse SelectTagResponse ListReferrersResponse GetArtifactResponse
            InvalidateResponse WatchBindingsResponse ListTagsResponse ResolvedContainer ImageConfig
            WatchImageResponse GetAttachmentResponse VerifyImageResponse WatchDigestsResponse
        }
    }

    #[test]
    fn an_unknown_value_of_an_enum_is_its_number() {
        assert_eq!(json!(WatchBindingsResponse { event: 99, ..Default::default() })["event"], 99);
    }
}
