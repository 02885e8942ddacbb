//! JSON Patch, as far as admission uses it.

use serde::Serialize;
use serde_json::Value;

use crate::image::pod::{PodImage, Role};

/// One step of a JSON Patch.
#[derive(Debug, Serialize)]
pub struct Operation {
    op: &'static str,
    path: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    value: Option<Value>,
}

impl Operation {
    /// Also replaces a field that is there.
    pub fn add(path: String, value: impl Into<Value>) -> Self {
        Self { op: "add", path, value: Some(value.into()) }
    }

    pub fn remove(path: String) -> Self {
        Self { op: "remove", path, value: None }
    }

    /// The string that it puts at `path`, if it does.
    pub fn text_at(&self, path: &str) -> Option<&str> {
        if self.path == path { self.value.as_ref()?.as_str() } else { None }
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
