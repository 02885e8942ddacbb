//! Compiles `proto/` with protox, so that a build needs no `protoc`.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;
use prost_types::{FileDescriptorSet, field_descriptor_proto::Type};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    let descriptors = protox::compile(["imgmeta/v1/imgmeta.proto"], ["proto"])?;
    fs::write(out_dir.join("descriptors.bin"), descriptors.encode_to_vec())?;

    // The API as any client sees it, for tests and examples.
    tonic_prost_build::configure().build_server(false).compile_fds(descriptors.clone())?;

    let daemon_dir = out_dir.join("daemon");
    fs::create_dir_all(&daemon_dir)?;
    tonic_prost_build::configure()
        .out_dir(daemon_dir)
        .use_arc_self(true)
        .bytes(".")
        .btree_map(".")
        .skip_debug([".imgmeta.v1.Identity", ".imgmeta.v1.ResolvePodRequest"])
        .compile_fds(with_configs_as_bytes(descriptors))?;
    Ok(())
}

/// A message field and a bytes field are the same on the wire. Declaring each `ImageConfig` field
/// as bytes lets the daemon encode a config once and copy it into every reply.
fn with_configs_as_bytes(mut descriptors: FileDescriptorSet) -> FileDescriptorSet {
    let messages = descriptors.file.iter_mut().flat_map(|file| &mut file.message_type);
    for field in messages.flat_map(|message| &mut message.field) {
        if field.type_name() == ".imgmeta.v1.ImageConfig" {
            field.set_type(Type::Bytes);
            field.type_name = None;
        }
    }
    descriptors
}
