//! A caller's pod, or a workload's template, from JSON.

use std::collections::HashSet;

use serde::de::DeserializeOwned;

use super::{Pod, PodSpec, lenient};
use crate::{
    image::{Failure, Reason},
    support::{excerpt, without_bom},
};

const MAX_DISTINCT_IMAGES: usize = 256;
/// With image volumes. Many may name one image.
const MAX_CONTAINERS: usize = 1024;

lenient! {
    struct Workload {
        spec: WorkloadSpec,
    }

    struct WorkloadSpec {
        template: Option<Template>,
        job_template: Option<Box<Workload>>,
    }

    struct Template {
        spec: PodSpec,
    }
}

impl Pod {
    /// A workload is any other kind with a `spec.template`, or a `spec.jobTemplate` that has one.
    pub fn parse(json: &[u8]) -> Result<Self, Failure> {
        let (json, invalid) =
            (without_bom(json), |message| Reason::InvalidRequest.because(message));
        let mut pod: Self = read(json)?;
        let is_pod =
            pod.kind == "Pod" || (pod.kind.is_empty() && pod.spec.images().next().is_some());
        if !is_pod {
            let WorkloadSpec { template, job_template } = read::<Workload>(json)?.spec;
            match template.or_else(|| job_template?.spec.template) {
                Some(template) => pod.spec = template.spec,
                None if pod.kind.is_empty() => {}
                None => {
                    let kind = excerpt(&pod.kind);
                    return Err(invalid(format!(
                        "this is a {kind}, not a Pod, and has no pod template"
                    )));
                }
            }
        }
        if pod.spec.containers().next().is_none() {
            return Err(invalid("the pod has no spec.containers".to_owned()));
        }
        check_size(&pod.spec)?;
        Ok(pod)
    }
}

fn check_size(spec: &PodSpec) -> Result<(), Failure> {
    let count = spec.images().count();
    if count > MAX_CONTAINERS {
        return Err(Reason::TooLarge.because(format!(
            "the pod has more than the limit of {MAX_CONTAINERS} containers and image volumes"
        )));
    }
    let distinct = || spec.images().map(|named| named.image).collect::<HashSet<_>>().len();
    if count > MAX_DISTINCT_IMAGES && distinct() > MAX_DISTINCT_IMAGES {
        return Err(Reason::TooLarge.because(format!(
            "the pod names more than the limit of {MAX_DISTINCT_IMAGES} different images"
        )));
    }
    Ok(())
}

fn read<T: DeserializeOwned>(json: &[u8]) -> Result<T, Failure> {
    serde_json::from_slice(json).map_err(|error| {
        Reason::InvalidRequest
            .because(format!("the pod is unreadable: {}", fault::<T>(json, &error)))
    })
}

/// Names the field but not its value, as serde's own message would: arguments may hold a password.
fn fault<T: DeserializeOwned>(json: &[u8], error: &serde_json::Error) -> String {
    let traced =
        serde_path_to_error::deserialize::<_, T>(&mut serde_json::Deserializer::from_slice(json));
    let (Err(traced), true) = (traced, error.is_data()) else {
        return format!("invalid JSON at line {} column {}", error.line(), error.column());
    };
    let wants_string = error
        .to_string()
        .rsplit(", expected ")
        .next()
        .is_some_and(|rest| rest.starts_with("a string"));
    let advice = if wants_string { "must be a string; quote it" } else { "has the wrong type" };
    format!("{} {advice}", excerpt(&traced.path().to_string()))
}
