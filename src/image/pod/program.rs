//! Images of which no machine code runs, so that the platform they state binds no pod.

use std::collections::BTreeMap;

use prost::Message;

use crate::image::ImageView;

/// Marks the manifests of an operator, which OLM copies out with a program of its own.
const BUNDLE_LABEL: &str = "operators.operatorframework.io.bundle.mediatype.v1";

/// The one field of `proto::ImageConfig` that is needed here.
#[derive(Message)]
struct ConfigLabels {
    #[prost(btree_map = "string, string", tag = "9")]
    labels: BTreeMap<String, String>,
}

/// Whether a container with this `command` runs code that the image holds for a CPU.
///
/// A command from outside the image does not show otherwise: Tekton's, Argo's and a secret
/// injector's all go on to start the image's own program.
pub(super) fn is_native(view: &ImageView, command: &[String]) -> bool {
    let program = command.iter().chain(&view.words.entrypoint).chain(&view.words.cmd).next();
    let is_wasm = view.chosen.platform().is_some_and(|own| own.architecture().starts_with("wasm"))
        || program.is_some_and(|program| program.ends_with(".wasm"));
    let is_bundle = || {
        let config = ConfigLabels::decode(view.config.clone());
        config.is_ok_and(|config| config.labels.contains_key(BUNDLE_LABEL))
    };
    view.chosen.image.process.has_layers && !is_wasm && (command.is_empty() || !is_bundle())
}
