//! The generated API. Fields of type `ImageConfig` hold its encoding here: see `build.rs`.

#![allow(clippy::enum_variant_names, reason = "generated")]

pub mod json;
pub mod wire;

use std::fmt;

include!(concat!(env!("OUT_DIR"), "/daemon/imgmeta.v1.rs"));

pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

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
