//! The generated API. Fields of type `ImageConfig` hold its encoding here: see `build.rs`.

#![allow(clippy::enum_variant_names, reason = "generated")]

mod forms;

use std::{fmt, sync::LazyLock};

use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor, SerializeOptions};
use serde::{Serialize, Serializer};

include!(concat!(env!("OUT_DIR"), "/daemon/imgmeta.v1.rs"));

pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// Built on first use, since most daemons speak only gRPC.
#[expect(clippy::expect_used, reason = "they are fixed at build time")]
static POOL: LazyLock<DescriptorPool> =
    LazyLock::new(|| DescriptorPool::decode(DESCRIPTORS).expect("build.rs wrote them"));

/// `name` is a message's within the package, such as `GetImageConfigRequest`.
#[expect(clippy::expect_used, reason = "no name comes from outside")]
pub fn descriptor(name: &str) -> MessageDescriptor {
    POOL.get_message_by_name(&["imgmeta.v1.", name].concat()).expect("a message of the API")
}

/// Protobuf's JSON form with empty fields present, since a policy's rule on an absent `user`
/// would be undefined and let root through. A message that is not set stays absent.
///
/// A reply's own `Serialize` gives the same, without the cost of reflection.
pub struct Json(DynamicMessage);

/// `name` is as for [`descriptor`].
pub fn json(name: &str, message: &impl Message) -> Result<Json, prost::DecodeError> {
    DynamicMessage::decode(descriptor(name), message.encode_to_vec().as_slice()).map(Json)
}

impl Serialize for Json {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let options = SerializeOptions::new().skip_default_fields(false);
        self.0.serialize_with_options(serializer, &options)
    }
}

impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.source {
            None => f.write_str("None"),
            Some(identity::Source::Pod(pod)) => pod.fmt(f),
            Some(identity::Source::Workload(workload)) => workload.fmt(f),
            Some(identity::Source::DockerConfig(_)) => f.write_str("DockerConfig([redacted])"),
        }
    }
}

/// Leaves out the pod, whose environment may hold passwords.
impl fmt::Debug for ResolvePodRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResolvePodRequest")
            .field("namespace", &self.namespace)
            .finish_non_exhaustive()
    }
}
