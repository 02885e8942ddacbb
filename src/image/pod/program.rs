//! Images of which no machine code runs, so that the platform they state binds no pod.

use std::collections::BTreeMap;

use prost::Message;

use super::{Overrides, overrides::FirstWord};
use crate::image::ImageView;

/// Marks the manifests of an operator, which OLM copies out with a program of its own.
const BUNDLE_LABEL: &str = "operators.operatorframework.io.bundle.mediatype.v1";

/// The one field of `proto::ImageConfig` that is needed here.
#[derive(Message)]
struct ConfigLabels {
    #[prost(btree_map = "string, string", tag = "9")]
    labels: BTreeMap<String, String>,
}

/// Whether a node of any platform would do for a container, or for a volume, which has no
/// `overrides`. A node takes a lone manifest whatever platform it states.
pub fn runs_anywhere(view: &ImageView, overrides: Option<Overrides>) -> bool {
    let is_native =
        |own: Overrides| is_native(view, own.command != FirstWord::Absent, own.has_wasm_command);
    view.index.is_none() && (view.chosen.platform().is_none() || !overrides.is_some_and(is_native))
}

/// Whether the image alone leaves that open, for whoever does not know the container.
pub fn may_run_anywhere(view: &ImageView) -> bool {
    let is_native = |has_command| is_native(view, has_command, false);
    view.index.is_none() && !(is_native(false) && is_native(true))
}

pub(super) fn is_wasm_module(program: &str) -> bool {
    program.ends_with(".wasm")
}

/// Whether a container runs code that the image holds for a CPU.
///
/// A command from outside the image does not show otherwise: Tekton's, Argo's and a secret
/// injector's all go on to start the image's own program.
fn is_native(view: &ImageView, has_command: bool, has_wasm_command: bool) -> bool {
    let own = view.words.entrypoint.iter().chain(&view.words.cmd).next();
    let is_wasm = view.chosen.platform().is_some_and(|own| own.architecture().starts_with("wasm"))
        || has_wasm_command
        || (!has_command && own.is_some_and(|program| is_wasm_module(program)));
    let is_bundle = || {
        let config = ConfigLabels::decode(view.config.clone());
        config.is_ok_and(|config| config.labels.contains_key(BUNDLE_LABEL))
    };
    view.chosen.image.process.has_layers && !is_wasm && !(has_command && is_bundle())
}
