//! The request that admission is asked about.

use serde::Deserialize;
use serde_json::{Value, value::RawValue};

use super::{outline::PodOutline, owner::ObjectHead};
use crate::image::{Failure, Reason};

const MAX_TERMS: usize = 1000;

/// An object that is being created or, with `old`, updated. Both are JSON.
#[derive(Clone, Copy)]
pub struct Change<'a> {
    pub namespace: &'a str,
    pub user: &'a str,
    pub kind: ObjectKind,
    pub is_dry_run: bool,
    pub object: &'a [u8],
    pub old: Option<&'a [u8]>,
}

/// What kind of object a review is of.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ObjectKind {
    Pod,
    /// A workload, whose template is never patched or refused. A pinned ReplicaSet would no longer
    /// match its Deployment, which would then make new ones for ever.
    Template,
}

/// The part of a spec that is written back, so none of it may be dropped in reading.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Scheduling {
    pub affinity: Value,
    pub node_selector: Value,
    pub node_name: Option<String>,
}

#[derive(Deserialize)]
struct WithSpec<S> {
    spec: S,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Templates<'a> {
    #[serde(borrow)]
    template: Option<&'a RawValue>,
    #[serde(borrow)]
    job_template: Option<&'a RawValue>,
}

impl Change<'_> {
    /// `Kind/name` of what the author wrote, for logs.
    pub fn workload(&self) -> String {
        self.head().map(|head| head.workload()).unwrap_or_default()
    }

    pub(super) fn head(&self) -> Result<ObjectHead, Failure> {
        read(self.object)
    }

    /// Whether this is an update that touches no image. It is never refused, even for a pod that is
    /// past a limit, or nobody could take a finalizer off that pod.
    pub fn keeps_images(&self) -> Result<bool, Failure> {
        let Some(old) = self.old else { return Ok(false) };
        Ok(read::<PodOutline>(old)?.names_same_images(&read(self.object)?))
    }

    /// Each term of the required node affinity is copied and added to, for each system.
    pub(super) fn check_terms(&self) -> Result<(), Failure> {
        if self.object.len() > 3 * MAX_TERMS && read::<PodOutline>(self.object)?.terms() > MAX_TERMS
        {
            let why = format!("the pod has more than the limit of {MAX_TERMS} nodeSelectorTerms");
            return Err(Reason::TooLarge.because(why));
        }
        Ok(())
    }

    /// Whether this is an update that starts no rollout, such as a change of replicas.
    pub(super) fn keeps_template(&self) -> Result<bool, Failure> {
        let Some(old) = self.old else { return Ok(false) };
        Ok(template(old)? == template(self.object)?)
    }
}

impl Scheduling {
    pub(super) fn of(pod: &[u8]) -> Result<Self, Failure> {
        read(pod).map(|pod: WithSpec<Self>| pod.spec)
    }
}

/// As text, which the API server writes in one way only.
fn template(workload: &[u8]) -> Result<Option<&str>, Failure> {
    let WithSpec::<Templates> { spec } = read(workload)?;
    Ok(spec.template.or(spec.job_template).map(RawValue::get))
}

fn read<'a, T: Deserialize<'a>>(object: &'a [u8]) -> Result<T, Failure> {
    serde_json::from_slice(object)
        .map_err(|_| Reason::InvalidRequest.because("the pod's spec is malformed"))
}
