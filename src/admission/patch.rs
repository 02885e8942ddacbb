//! JSON Patch, as far as admission uses it.

use serde::Serialize;
use serde_json::Value;

use crate::image::pod::{PodImage, Role};

/// One step of a JSON Patch.
#[derive(Debug, Serialize)]
pub struct Operation {
    op: &'static str,
    path: String,
    value: Value,
}

impl Operation {
    /// Also replaces a field that is there.
    pub fn add(path: String, value: impl Into<Value>) -> Self {
        Self { op: "add", path, value: value.into() }
    }
}

/// Where a pod names `image`.
pub fn path(image: &PodImage) -> String {
    let (list, field) = match image.role {
        Role::Init => ("initContainers", "image"),
        Role::Regular => ("containers", "image"),
        Role::Ephemeral => ("ephemeralContainers", "image"),
        Role::Volume => ("volumes", "image/reference"),
    };
    format!("/spec/{list}/{}/{field}", image.position)
}
