//! The fields whose JSON form in protobuf is not serde's. `build.rs` names these functions.

use std::fmt::Display;

use base64::{display::Base64Display, engine::general_purpose::STANDARD};
use bytes::Bytes;
use prost::Message;
use serde::{Serialize, Serializer, ser::Error};

use super::{BindingStatus, CacheStatus, ImageConfig, referrer, watch_bindings_response};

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

macro_rules! by_name {
    ($($function:ident: $type:ty,)*) => {$(
        pub fn $function<S: Serializer>(number: &i32, to: S) -> Result<S::Ok, S::Error> {
            <$type>::try_from(*number).map_err(S::Error::custom)?.as_str_name().serialize(to)
        }
    )*};
}

by_name! {
    bindingstatus: BindingStatus,
    cachestatus: CacheStatus,
    discovery: referrer::Discovery,
    event: watch_bindings_response::Event,
}

#[cfg(test)]
mod tests {
    use prost_reflect::{DynamicMessage, Kind, MessageDescriptor};
    use serde_json::{Value, json};

    use crate::proto::{self, *};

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

    fn check<T: prost::Message + Default + serde::Serialize>(name: &str) {
        let descriptor = proto::descriptor(name);
        let full = DynamicMessage::deserialize(descriptor.clone(), filled(&descriptor)).unwrap();
        for message in [T::default(), full.transcode_to().unwrap()] {
            assert_eq!(json!(message), json!(proto::json(name, &message).unwrap()), "{name}");
        }
    }

    #[test]
    fn each_reply_has_the_json_that_reflection_gives() {
        macro_rules! check {
            ($($reply:ident)*) => { $(check::<$reply>(stringify!($reply));)* };
        }
        check! {
            GetImageConfigResponse ResolveDigestResponse ResolvePodResponse ExplainResponse
            ListBindingsResponse SelectTagResponse ListReferrersResponse GetArtifactResponse
            InvalidateResponse WatchBindingsResponse ListTagsResponse ResolvedContainer ImageConfig
        }
    }
}
