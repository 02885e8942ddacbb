//! The structs of opencontainers/image-spec, into which a node decodes what it pulls.

#![allow(dead_code, reason = "a field of the wrong type stops a pull, whether it is used or not")]

use crate::support::go_json::{
    Anything, Binary, Empty, List, Map, Present, Text, Time, go_structs,
};

pub const MAX_INDEX_ENTRIES: usize = 1024;
/// An element may be two bytes of JSON, and is a hundred times that once decoded.
const MAX_LAYERS: usize = 8192;

go_structs! {
    /// An index or a manifest.
    pub struct Document<'a> {
        "schemaVersion" => schema_version: i64,
        "mediaType" => media_type: Text<'a>,
        "artifactType" => artifact_type: Text<'a>,
        "manifests" => manifests: Present<List<Descriptor<'a>, MAX_INDEX_ENTRIES>>,
        "config" => config: Present<Descriptor<'a>>,
        "layers" => layers: Present<List<Descriptor<'a>, MAX_LAYERS>>,
        "fsLayers" => schema_one_layers: Present<Anything>,
        "subject" => subject: Option<Descriptor<'a>>,
        "annotations" => annotations: Map<'a, Text<'a>>,
    }

    pub struct Descriptor<'a> {
        "mediaType" => media_type: Text<'a>,
        "digest" => digest: Text<'a>,
        "size" => size: i64,
        "urls" => urls: List<Text<'a>>,
        "annotations" => annotations: Map<'a, Text<'a>>,
        "data" => data: Binary,
        "platform" => platform: Option<Platform<'a>>,
        "artifactType" => artifact_type: Text<'a>,
    }

    pub struct Platform<'a> {
        "architecture" => architecture: Text<'a>,
        "os" => os: Text<'a>,
        "os.version" => os_version: Text<'a>,
        "os.features" => os_features: List<Text<'a>>,
        "variant" => variant: Text<'a>,
    }

    pub struct ConfigFile<'a> {
        "created" => created: Option<Time>,
        "author" => author: Text<'a>,
        "architecture" => architecture: Text<'a>,
        "os" => os: Text<'a>,
        "os.version" => os_version: Text<'a>,
        "os.features" => os_features: List<Text<'a>>,
        "variant" => variant: Text<'a>,
        "config" => config: Runtime<'a>,
        "rootfs" => rootfs: RootFs<'a>,
        "history" => history: List<History<'a>>,
    }

    pub struct Runtime<'a> {
        "User" => user: Text<'a>,
        "ExposedPorts" => exposed_ports: Map<'a, Empty>,
        "Env" => env: List<Text<'a>>,
        "Entrypoint" => entrypoint: List<Text<'a>>,
        "Cmd" => cmd: List<Text<'a>>,
        "Volumes" => volumes: Map<'a, Empty>,
        "WorkingDir" => working_dir: Text<'a>,
        "Labels" => labels: Map<'a, Text<'a>>,
        "StopSignal" => stop_signal: Text<'a>,
        "ArgsEscaped" => args_escaped: bool,
    }

    pub struct RootFs<'a> {
        "type" => kind: Text<'a>,
        "diff_ids" => diff_ids: List<Text<'a>>,
    }

    pub struct History<'a> {
        "created" => created: Option<Time>,
        "created_by" => created_by: Text<'a>,
        "author" => author: Text<'a>,
        "comment" => comment: Text<'a>,
        "empty_layer" => empty_layer: bool,
    }
}
