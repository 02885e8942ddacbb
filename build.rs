//! Compiles `proto/` with protox, so that a build needs no `protoc`.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;
use prost_types::{
    FieldDescriptorProto, FileDescriptorSet,
    field_descriptor_proto::{Label, Type},
};
use tonic_prost_build::{Builder, Config};

const CONFIG: &str = ".imgmeta.v1.ImageConfig";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    let descriptors = protox::compile(["imgmeta/v1/imgmeta.proto"], ["proto"])?;
    fs::write(out_dir.join("descriptors.bin"), descriptors.encode_to_vec())?;

    // The API as any client sees it, for tests and examples.
    tonic_prost_build::configure().build_server(false).compile_fds(descriptors.clone())?;

    let daemon_dir = out_dir.join("daemon");
    fs::create_dir_all(&daemon_dir)?;
    let mut named = Config::new();
    named.enable_type_names();
    with_json_replies(tonic_prost_build::configure(), &descriptors)
        .out_dir(daemon_dir)
        .use_arc_self(true)
        .bytes(".")
        .btree_map(".")
        .skip_debug([".imgmeta.v1.Identity", ".imgmeta.v1.ResolvePodRequest"])
        .compile_fds_with_config(with_configs_as_bytes(descriptors), named)?;
    Ok(())
}

/// A message field and a bytes field are the same on the wire. Declaring each `ImageConfig` field
/// as bytes lets the daemon encode a config once and copy it into every reply.
fn with_configs_as_bytes(mut descriptors: FileDescriptorSet) -> FileDescriptorSet {
    let messages = descriptors.file.iter_mut().flat_map(|file| &mut file.message_type);
    for field in messages.flat_map(|message| &mut message.field) {
        if field.type_name() == CONFIG {
            field.set_type(Type::Bytes);
            field.type_name = None;
        }
    }
    descriptors
}

/// Derives protobuf's JSON form for all that a reply can hold, so that a hit needs no reflection.
fn with_json_replies(mut builder: Builder, descriptors: &FileDescriptorSet) -> Builder {
    let own = descriptors.file.iter().filter(|file| file.package() == "imgmeta.v1");
    for message in own.flat_map(|file| &file.message_type) {
        // An optional field is declared as a oneof of its own.
        let is_in_oneof =
            |field: &FieldDescriptorProto| field.oneof_index.is_some() && !field.proto3_optional();
        if message.name().ends_with("Request") || message.field.iter().any(is_in_oneof) {
            continue;
        }
        let path = format!(".imgmeta.v1.{}", message.name());
        builder = builder.message_attribute(&path, "#[derive(serde::Serialize)]");
        for field in &message.field {
            let attribute = format!("#[serde({})]", json_form(field));
            builder = builder.field_attribute(format!("{path}.{}", field.name()), attribute);
        }
    }
    builder
}

/// The functions are in `proto::json`.
fn json_form(field: &FieldDescriptorProto) -> String {
    let (kind, name) = (field.r#type(), field.type_name());
    let is_single = field.label() != Label::Repeated;
    let function = match kind {
        Type::Int64 => Some("text".to_owned()),
        Type::Bytes => Some("base64".to_owned()),
        // Several messages have an `Event` of their own.
        Type::Enum if name.ends_with(".Event") => name.rsplit('.').nth(1).map(str::to_lowercase),
        Type::Enum => {
            let plural = if is_single { "" } else { "s" };
            name.rsplit('.').next().map(|name| name.to_lowercase() + plural)
        }
        _ if name == CONFIG => Some(if is_single { "config" } else { "configs" }.to_owned()),
        _ => name.starts_with(".google.protobuf.").then(|| "time".to_owned()),
    };
    let is_unset = if name == CONFIG { "bytes::Bytes::is_empty" } else { "Option::is_none" };
    let may_be_unset = (kind == Type::Message && is_single) || field.proto3_optional();
    let parts = [
        Some(format!("rename = {:?}", field.json_name())),
        function.map(|function| format!("serialize_with = \"json::{function}\"")),
        may_be_unset.then(|| format!("skip_serializing_if = {is_unset:?}")),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}
