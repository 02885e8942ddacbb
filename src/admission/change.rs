//! The request that admission is asked about.

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

use crate::image::{Failure, Reason, pod::Pod};

/// A pod that is being created or, with `old`, updated. Both are JSON.
pub struct Change<'a> {
    pub namespace: &'a str,
    pub user: &'a str,
    pub pod: &'a [u8],
    pub old: Option<&'a [u8]>,
}

/// The part of a spec that is written back, so none of it may be dropped in reading.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Scheduling {
    pub affinity: Value,
    pub node_selector: Value,
    pub node_name: Option<String>,
}

impl Change<'_> {
    /// Tenants can copy the annotation, but not the user.
    pub(super) fn is_mirror_pod(&self) -> Result<bool, Failure> {
        let pointer = "/metadata/annotations/kubernetes.io~1config.mirror";
        Ok(self.user.starts_with("system:node:")
            && self.read::<Value>()?.pointer(pointer).is_some())
    }

    /// Whether this is an update that touches no image. It is never refused, even for a pod that is
    /// past a limit, or nobody could take a finalizer off that pod.
    pub(super) fn keeps_images(&self) -> Result<bool, Failure> {
        let Some(old) = self.old else { return Ok(false) };
        let (old, new): (Pod, Pod) = (read(old)?, self.read()?);
        Ok(old.spec.images().map(|it| it.image).eq(new.spec.images().map(|it| it.image)))
    }

    pub(super) fn scheduling(&self) -> Result<Scheduling, Failure> {
        #[derive(Deserialize)]
        struct Placed {
            spec: Scheduling,
        }
        self.read().map(|pod: Placed| pod.spec)
    }

    pub(super) fn read<T: DeserializeOwned>(&self) -> Result<T, Failure> {
        read(self.pod)
    }
}

fn read<T: DeserializeOwned>(pod: &[u8]) -> Result<T, Failure> {
    serde_json::from_slice(pod)
        .map_err(|_| Reason::InvalidRequest.because("the pod's spec is malformed"))
}
